"""One training step and one validation step, as plain Python. The runtime traces them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import describe, is_array_type
from layerseq.autodiff.structure import Parameters
from layerseq.autodiff.transforms import call_with, require_scalar, value_and_grad
from layerseq.errors import BadTypeError, BadValueError
from layerseq.optim.optimizer import Optimizer
from layerseq.upstream.optax import keywords

Metrics = dict[str, jax.Array]
Loss = Callable[..., Any]


def train_step(model: nnx.Module, optimizer: Optimizer, loss_fn: Loss, clock: Any, batch: Any) -> Metrics:
    """Takes one step, and gives the loss and the metrics."""
    loss_of = functools.partial(_evaluate, loss_fn)
    (loss, metrics), tangent = value_and_grad(loss_of, True, optimizer.wrt)(model, *batch)
    offered = {"value": loss, "grad": tangent}
    wanted = keywords(optimizer.tx)
    if "value_fn" in wanted:
        found = optimizer.meet(model, Parameters(model, optimizer.wrt))
        offered["value_fn"] = lambda values: call_with(values, found, loss_of, model, *batch)[0]
    optimizer.update(model, tangent, **{name: value for name, value in offered.items() if name in wanted})
    return _loggable(metrics)


def validation_step(
    model: nnx.Module, optimizer: Optimizer, loss_fn: Loss, clock: Any, batch: Any
) -> Metrics:
    """The loss and the metrics in eval mode."""
    with _evaluating(model):
        return _loggable(_evaluate(loss_fn, model, *batch)[1])


@contextlib.contextmanager
def _evaluating(model: nnx.Module) -> Iterator[None]:
    """Puts the model in eval mode for the time of the block."""
    before = [(node, dict(vars(node))) for _, node in paths.walk(model) if isinstance(node, nnx.Module)]
    if isinstance(model, nnx.Module):
        model.eval()
    modes = [(node, {k: v for k, v in old.items() if vars(node).get(k, v) is not v}) for node, old in before]
    yield
    for node, old in modes:
        vars(node).update(old)


def _evaluate(loss_fn: Loss, model: nnx.Module, *batch: Any) -> tuple[Any, dict[str, Any]]:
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
    return loss, {"loss": loss, **metrics}


def _loggable(metrics: Mapping[str, Any]) -> Metrics:
    """Each value as a new array, so that each is one output of the program, in order."""

    def widened(array: jax.Array) -> jax.Array:
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        return jnp.copy(array).astype(jnp.float32 if is_narrow else array.dtype)

    return {
        name: widened(jnp.asarray(metrics[name])) for name in ("loss", *sorted(metrics.keys() - {"loss"}))
    }
