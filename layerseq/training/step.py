"""One training step and one validation step, as pure functions of the packed state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.autodiff.structure import Parameters
from layerseq.autodiff.transforms import require_scalar, value_and_grad
from layerseq.errors import BadTypeError, BadValueError
from layerseq.graph.encoder import is_array_type
from layerseq.graph.graph import Blueprint, Changes
from layerseq.graph.specs import Spec, decode
from layerseq.graph.tracing import describe, type_of
from layerseq.packing import rows
from layerseq.packing.rows import Layout, Parcel

Metrics = dict[str, jax.Array]


class Stepped(NamedTuple):
    """A step that keeps the form of the state: the arrays that it replaces, by position."""

    arrays: dict[int, jax.Array]
    metrics: Metrics
    finite: jax.Array


class Reshaped(NamedTuple):
    """A step that adds Variables or changes a type. It cannot run in a loop, or in place."""

    parcel: Parcel
    metrics: Metrics
    finite: jax.Array


def evaluate(loss_fn: Callable[..., Any], model: Any, *batch: Any) -> tuple[Any, Metrics]:
    """The loss, and a dict of it and the metrics."""
    result = loss_fn(model, *batch)
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping):
        raise BadTypeError(
            f"loss_fn returns a scalar, or a scalar and a dict of metrics; got {describe(result)}."
        )
    require_scalar(loss)
    for name, value in metrics.items():
        if not isinstance(name, str) or name == "loss" or name.startswith("val_"):
            raise BadValueError(
                f"a metric cannot be called {name!r}: 'loss' and 'val_...' are the history's own."
            )
        if not is_array_type(type(value)):
            raise BadTypeError(f"the metric '{name}' must be a number or an array, got {describe(value)}.")
    return loss, {name: _loggable(value) for name, value in {"loss": loss, **metrics}.items()}


def _loggable(value: Any) -> jax.Array:
    array = jnp.asarray(value)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32 if is_narrow else array.dtype)


class Steps:
    """The steps for one structure of (model, optimizer, loss function) and of batch."""

    def __init__(self, layout: Layout):
        self.layout = layout
        # Set before each use. Equal specs may hold different objects, and a new trace must see the live ones.
        self.specs: tuple[Blueprint, Spec]
        self.train = jax.jit(self._train)
        self.validate = jax.jit(self._validate)

    def _validate(self, state: list[Any], batch: list[Any]) -> Metrics:
        with rows.packing(held_twice=False):
            model, _, loss_fn = self.specs[0].build(self.layout.unpack(state)).root
            if isinstance(model, nnx.Module):
                model.eval()
            return evaluate(loss_fn, model, *decode(self.specs[1], iter(batch), ()))[1]

    def _train(self, state: list[Any], batch: list[Any]) -> Stepped | Reshaped:
        with rows.packing(held_twice=False):
            leaves = self.layout.unpack(state)
            copy = self.specs[0].build(leaves)
            model, optimizer, loss_fn = copy.root
            arguments = decode(self.specs[1], iter(batch), ())
            loss_of = functools.partial(evaluate, loss_fn)
            (loss, metrics), tangent = value_and_grad(loss_of, True, optimizer.wrt)(model, *arguments)

            def value_fn(parameters: Mapping[str, Any]) -> Any:
                trial, _, trial_loss = self.specs[0].build(leaves).root
                found = Parameters(trial, optimizer.wrt)
                for path, variable, old in zip(
                    found.structure.paths, found.variables, found.values(), strict=True
                ):
                    variable.set_raw_value(parameters[path].astype(old.dtype))
                return evaluate(trial_loss, trial, *arguments)[0]

            before = Parameters(model, optimizer.wrt).values()
            _update(optimizer, model, tangent, {"value": loss, "grad": tangent, "value_fn": value_fn})
            after = Parameters(model, optimizer.wrt).values()
            watched = [new for new, old in zip(after, before, strict=True) if new is not old]
            if optimizer.accumulate > 1:  # A bad gradient must not wait in the accumulator.
                watched += tangent.values()
            checks = [jnp.isfinite(array).all() for array in (loss, *Layout.of(watched).pack(watched))]
            finite = functools.reduce(jnp.logical_and, checks)

            changes, new = copy.changes()
            arrays = self._replaced(state, leaves, changes, new)
            return (
                Reshaped(Parcel(new, changes), metrics, finite)
                if arrays is None
                else Stepped(arrays, metrics, finite)
            )

    def _replaced(
        self, state: list[Any], old: list[Any], changes: Changes, new: list[Any]
    ) -> dict[int, Any] | None:
        if changes.targets is None:
            return None
        leaves = list(old)
        for target, value in zip(changes.targets, new, strict=True):
            leaves[target] = value = value if isinstance(value, jax.Array) else jnp.asarray(value)
            a, b = type_of(value), type_of(old[target])
            if (a.shape, a.dtype, a.weak_type) != (b.shape, b.dtype, b.weak_type):
                return None
        return {i: array for i, array in enumerate(self.layout.pack(leaves)) if array is not state[i]}


def _update(optimizer: Any, model: Any, tangent: Any, offered: dict[str, Any]) -> None:
    """Updates, with those extra arguments that the transformation turns out to require."""
    extra: dict[str, Any] = {}
    while True:
        try:
            return optimizer.update(model, tangent, **extra)
        except (TypeError, ValueError) as error:
            text = str(error)
            wanted = [
                name
                for name in offered.keys() - extra.keys()
                if f"'{name}'" in text or f"pass {name} " in text
            ]
            if not wanted:
                raise
            extra.update((name, offered[name]) for name in sorted(wanted))
