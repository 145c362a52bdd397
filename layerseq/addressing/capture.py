"""`capture`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from layerseq.addressing.layers import Where, layers, select
from layerseq.addressing.taps import Tapped
from layerseq.arrays import describe
from layerseq.errors import BadTypeError, UsageError
from layerseq.keys import Identity, Private
from layerseq.runtime.notices import warn
from layerseq.upstream.traces import is_tracer, trace_id

Patch = Callable[[Any], Any]


def capture(
    model: nnx.Module, where: Where, patch: Mapping[str, Patch] | None = None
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
            instead.

    Returns:
        A function of the model's arguments that gives `(output, seen)`. `seen` maps each path to the output
        of its last call, and lacks those that were not called. A tied layer is recorded and patched for each
        path apart.

    Raises:
        BadKeyError: If an entry of `where` or `patch` matches nothing.
        UsageError: From the function, if a recorded layer runs inside a transform of the model's own.
    """
    if not isinstance(patch, Mapping | None) or not all(map(callable, (patch or {}).values())):
        raise BadTypeError(f"patch takes a dict from path to function, got {describe(patch)}.")
    _targets(model, where, patch)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        recorded, patched = _targets(model, where, patch)
        seen: dict[str, Any] = {}
        visits = _Visits()
        hooks = {
            path: functools.partial(
                _hook,
                path,
                [f for paths, f in patched.values() if path in paths],
                seen if path in recorded else None,
                visits,
            )
            for path in {*recorded, *(path for paths, _ in patched.values() for path in paths)}
        }
        output = Tapped(model, hooks)(*args, **kwargs)
        for name, paths in (
            ("where", recorded),
            *((f"the patch of '{key}'", p) for key, (p, _) in patched.items()),
        ):
            if visits.called.isdisjoint(paths):
                first = next(iter(paths))
                warn(f"{name} had no effect, because the model did not call '{first}' at that path.")
        for path, value in seen.items():
            if not visits.inner.isdisjoint(map(Identity, jax.tree.leaves(value))):
                raise UsageError(
                    f"'{path}' runs inside a transform of the model's own, such as vmap, scan or remat, so "
                    "its output cannot be brought out. Capture the layer around that transform."
                )
        return output, {path: seen[path] for path in recorded if path in seen}

    return call


def _targets(
    model: nnx.Module, where: Where, patch: Mapping[str, Patch] | None
) -> tuple[dict[str, Any], dict[str, tuple[dict[str, Any], Patch]]]:
    """The layers to record, and those of each patch. They are looked up on each call, so edits are seen."""
    if not callable(model):
        raise BadTypeError(f"the model must be a callable NNX module, got {type(model).__name__}.")
    found = layers(model)
    recorded = select(model, found, where)
    patched = {key: (select(model, found, key), function) for key, function in (patch or {}).items()}
    return recorded, patched


class _Visits(Private):
    """Which layers have been called, and the tracers that they made inside other transforms."""

    def __init__(self) -> None:
        self.trace = trace_id()
        self.called: set[str] = set()
        self.inner: set[Identity] = set()


def _hook(
    path: str,
    patches: list[Patch],
    seen: dict[str, Any] | None,
    visits: _Visits,
    call: Callable[[], Any],
    *_: Any,
) -> Any:
    output = functools.reduce(lambda value, patch: patch(value), patches, call())
    visits.called.add(path)
    if seen is not None:
        seen[path] = output
        if trace_id() != visits.trace:
            visits.inner.update(Identity(leaf) for leaf in jax.tree.leaves(output) if is_tracer(leaf))
    return output
