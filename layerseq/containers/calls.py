"""Calls one layer, so that profiles and errors say which it was.

In a deep model, a traceback shows the same few frames for every layer. So an exception gets a note with the
layer's path and its input, and each container that it passes through makes that path longer.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.containers import channels
from layerseq.containers.keywords import route
from layerseq.paths import Keywords, Layer, Node
from layerseq.upstream.packages import is_a

_ATTRIBUTE = "_layerseq_origin"


class _Origin(NamedTuple):
    """Where an exception came from, as far as it is known yet."""

    container: Node
    parts: paths.Parts  # from `container` to the layer
    details: str
    note: str


def call_layer(container: Node, label: paths.Label, layer: Layer, x: PyTree, kwargs: Keywords) -> PyTree:
    """`layer(x)`, with those of the keywords that it takes."""
    with inside_layer(container, label, layer, x):
        return called(layer, x, kwargs)


def called(layer: Layer, x: PyTree, kwargs: Keywords) -> PyTree:
    """The same, in a block that has been named already."""
    channels.require_same_place(layer, x)
    y = layer(x, **route(layer, kwargs))
    channels.note_place(layer, x, y)
    return y


@contextlib.contextmanager
def inside_layer(
    container: Node,
    label: paths.Label,
    layer: Layer,
    x: PyTree,
    named: Callable[[str], contextlib.AbstractContextManager[None]] = jax.named_scope,
) -> Iterator[None]:
    """Names the block after a layer, in profiles and in errors."""
    name = f"{label}_{paths.name_of(layer)}"
    try:
        with named(name):
            yield
    except Exception as error:  # A layer may raise anything. It only gains a note.
        _annotate(error, container, label, layer, x)
        raise


def _annotate(error: Exception, container: Node, label: paths.Label, layer: Layer, x: PyTree) -> None:
    parts: paths.Parts = (label,)
    details = f"({paths.name_of(layer)}), called with {describe(x)}"
    if is_a(x, "torch", "Tensor"):
        details += ". That is PyTorch's: pass x.numpy()"
    origins = vars(error).get(_ATTRIBUTE)
    if origins:  # A container further in has left a note, which gives way to one with the longer path.
        [inner] = origins
        error.__notes__.remove(inner.note)
        between = paths.locate(layer, inner.container) or ()
        parts += between + inner.parts
        details = inner.details
    note = f"in layer '{paths.join(_prefix(container) + parts)}' {details}"
    error.add_note(note)
    vars(error)[_ATTRIBUTE] = _Transient([_Origin(container, parts, details, note)])


class _Transient(list[_Origin]):
    """Keeps a model, and any tracers in it, out of a pickled exception."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _prefix(container: Node) -> paths.Parts:
    """The container's path in the outermost module that is being called. It does not know its parents."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_argcount]
    for frame in reversed(frames):
        first = frame.f_locals.get(frame.f_code.co_varnames[0])
        if not isinstance(first, nnx.Module):
            continue
        parts = paths.locate(first, container)
        if parts is not None:
            return parts
    return ()
