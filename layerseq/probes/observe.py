"""Watches every layer of a model while it runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.containers.sequential import Chain
from layerseq.containers.tree import tree
from layerseq.errors import BadTypeError
from layerseq.keys import Private
from layerseq.paths import Keywords
from layerseq.probes.taps import Tapped


class Observation(NamedTuple):
    """One finished call of a layer."""

    parts: paths.Parts
    args: tuple[Any, ...]
    kwargs: Keywords
    output: PyTree


class Mark(str):
    """The name of the `jax.named_scope` of an observed layer."""

    parts: paths.Parts

    def __new__(cls, parts: paths.Parts) -> "Mark":
        mark = super().__new__(cls, paths.join(parts) or "model")
        mark.parts = parts
        return mark


class _Listener(Private):
    def __init__(self, notify: Callable[[Observation], None]):
        self._notify = notify

    def hook(
        self, parts: paths.Parts, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords
    ) -> Any:
        with jax.named_scope(Mark(parts)):
            output = call(*args, **kwargs)
        self._notify(Observation(parts, args, kwargs, output))
        return output


def observe(notify: Callable[[Observation], None], copy: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Calls `copy`, and `notify` as each layer in it returns. `copy` loses its `remat` settings."""
    if not isinstance(copy, nnx.Module) or not callable(copy):
        raise BadTypeError(f"the model must be a callable NNX module, got {type(copy).__name__}.")
    places, listener = list(tree(copy).everything()), _Listener(notify)
    for place in places:
        if isinstance(place.layer, Chain):
            vars(place.layer)["remat"] = None
    hooks = {paths.join(place.parts): functools.partial(listener.hook, place.parts) for place in places}
    return Tapped(copy, hooks)(*args, **kwargs)
