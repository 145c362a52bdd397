"""`capture`: reads or changes the outputs of inner layers, without editing the model.

The hooks are put in by `inspection/taps.py`. This file chooses the layers, and refuses a call whose record
would mislead.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq.addressing.finding import layers
from layerseq.arrays import describe
from layerseq.containers.selection import Where, select
from layerseq.errors import BadTypeError, UsageError
from layerseq.inspection.taps import Hook, Tapped
from layerseq.paths import Keywords, Private, name_of, walk
from layerseq.upstream.traces import is_tracer, trace_id

Patch = Callable[[Any], Any]
_Outputs = dict[str, tuple[Any, ...]]  # by path, one for each call


def capture(
    model: nnx.Module, where: Where, patch: Mapping[str, Patch] | None = None, *, every_call: bool = False
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """A function that calls the model, and also gives the outputs of some of its layers.

    >>> model = ls.Sequential({"double": lambda x: 2 * x, "square": lambda x: x * x})
    >>> ls.capture(model, "double")(3)
    (36, {'double': 6})
    >>> ls.capture(model, "*", patch={"double": lambda h: h + 1})(3)
    (49, {'double': 7, 'square': 49})

    It is differentiable, and works under `ls.jit` and `fit`. The model changes only as a plain call changes
    it.

    Args:
        model: A callable NNX module.
        where: The layers to record, as for `ls.layers`.
        patch: For a path or a glob, a function of that layer's output, whose result is used and recorded
            instead. It applies to every call of the layer.
        every_call: Whether to record a list for each path, with the output of each call in order.

    Returns:
        A function of the model's arguments that gives `(output, seen)`. `seen` maps each path to its
        output, and lacks those that were not called. A tied layer is recorded and patched for each path
        apart.

    Raises:
        BadKeyError: If an entry of `where` or `patch` matches nothing.
        UsageError: From the function, if a recorded layer runs inside a transform of the model's own, or
            is called twice without `every_call`, or if no layer of a patch is called.
    """
    if not isinstance(patch, Mapping | None) or not all(map(callable, (patch or {}).values())):
        raise BadTypeError(f"patch takes a dict from path to function, got {describe(patch)}.")
    _targets(model, where, patch)  # A wrong path is refused now, and not at the first call.

    def call(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        recorded, patches = _targets(model, where, patch)
        seen: _Outputs = {}
        visits = _Visits()
        hooks = _hooks(recorded, patches, seen, visits)
        with _undone_on_error(model):
            output = Tapped(model, hooks)(*args, **kwargs)
            _require_patches_applied(patches, visits)
            _require_no_inner_tracers(seen, visits)
            called = [path for path in recorded if path in seen]
            if every_call:
                return output, {path: list(seen[path]) for path in called}
            return output, {path: _only_output(path, recorded[path], seen[path]) for path in called}

    return call


class _PatchEntry(NamedTuple):
    """One entry of `patch`, with the layers that its key matches."""

    key: str
    function: Patch
    layers: dict[str, Any]


def _targets(
    model: nnx.Module, where: Where, patch: Mapping[str, Patch] | None
) -> tuple[dict[str, Any], list[_PatchEntry]]:
    """The layers to record, and those of each patch. They are looked up on each call, so edits are seen."""
    if not callable(model):
        raise BadTypeError(f"the model must be a callable NNX module, got {type(model).__name__}.")
    found = layers(model)
    recorded = select(model, found, where)
    patches = []
    for key, function in (patch or {}).items():
        patches.append(_PatchEntry(key, function, select(model, found, key)))
    return recorded, patches


class _Visits(Private):
    """Which layers have been called, and the tracers that they made inside other transforms."""

    def __init__(self) -> None:
        self.trace = trace_id()
        self.called: set[str] = set()
        self.inner: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def _hooks(
    recorded: dict[str, Any], patches: list[_PatchEntry], seen: _Outputs, visits: _Visits
) -> dict[str, Hook]:
    """A hook for each layer that is recorded or patched."""
    watched = set(recorded)
    for entry in patches:
        watched.update(entry.layers)
    hooks: dict[str, Hook] = {}
    for path in watched:
        functions = [entry.function for entry in patches if path in entry.layers]
        record = seen if path in recorded else None
        hooks[path] = functools.partial(_hook, path, functions, record, visits)
    return hooks


def _hook(
    path: str,
    patches: list[Patch],
    seen: _Outputs | None,
    visits: _Visits,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Keywords,
) -> Any:
    output = call(*args, **kwargs)
    for patch in patches:
        output = patch(output)
    visits.called.add(path)
    if seen is not None:
        # A layer may be traced more than once for one call. The compiler's `Loan` undoes writes to `seen`
        # and makes them again exactly once, but leaves `visits` alone. So calls are counted in `seen`.
        seen[path] = (*seen.get(path, ()), output)
        if trace_id() != visits.trace:
            visits.inner.update({id(leaf): leaf for leaf in jax.tree.leaves(output) if is_tracer(leaf)})
    return output


@contextlib.contextmanager
def _undone_on_error(model: nnx.Module) -> Iterator[None]:
    """A call is refused only after it has run, and by then it has advanced statistics and random streams."""
    before = [(node, node.get_raw_value()) for _, node in walk(model) if isinstance(node, nnx.Variable)]
    try:
        yield
    except UsageError:
        for variable, value in before:
            if variable.get_raw_value() is not value:
                variable.set_raw_value(value)
        raise


def _require_patches_applied(patches: list[_PatchEntry], visits: _Visits) -> None:
    for entry in patches:
        if visits.called.isdisjoint(entry.layers):
            first = next(iter(entry.layers))
            raise UsageError(
                f"the patch of '{entry.key}' had no effect, because the model did not call '{first}' at that "
                "path. Patch a layer that this call runs, or the module around it."
            )


def _only_output(path: str, layer: Any, outputs: tuple[Any, ...]) -> Any:
    if len(outputs) > 1:
        raise UsageError(
            f"the layer '{path}' ({name_of(layer)}) was called {len(outputs)} times, so it has no single "
            "output. Pass every_call=True to get a list of outputs for each path."
        )
    return outputs[0]


def _require_no_inner_tracers(seen: _Outputs, visits: _Visits) -> None:
    for path, value in seen.items():
        if any(id(leaf) in visits.inner for leaf in jax.tree.leaves(value)):
            raise UsageError(
                f"'{path}' runs inside a transform of the model's own, such as vmap, scan or remat, so "
                "its output cannot be brought out. Capture the layer around that transform."
            )
