"""One training step and one validation step, as plain Python. The runtime traces them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, describe, is_array_type
from layerseq.autodiff.structure import Parameters
from layerseq.autodiff.transforms import call_with, require_scalar, value_and_grad
from layerseq.errors import BadTypeError, BadValueError
from layerseq.optim.optimizer import Optimizer
from layerseq.paths import Keywords
from layerseq.upstream.optax import keywords

Metrics = dict[str, jax.Array]
Loss = Callable[..., Any]
Clock = tuple[jax.Array, jax.Array]  # the member's seed, and the position of the batch


def supplied(loss_fn: Loss) -> list[str]:
    """Which of `key` and `step` a loss asks for."""
    try:
        parameters = inspect.signature(loss_fn).parameters.values()
    except (TypeError, ValueError):  # Some builtins have no signature.
        return []
    return [
        p.name
        for p in parameters
        if p.name in ("key", "step") and p.kind is p.KEYWORD_ONLY and p.default is p.empty
    ]


def _keywords(loss_fn: Loss, optimizer: Optimizer | None, seed: Leaf, position: Leaf) -> dict[str, Any]:
    """The `key` and `step` for a loss: of a training step, or of the validation batch at `position`."""
    if not (wanted := supplied(loss_fn)):
        return {}
    count = jnp.int32(0) if optimizer is None else optimizer.clock().get_raw_value()
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position is not None)
    values = {"key": jax.random.fold_in(key, count if position is None else position), "step": count}
    return {name: values[name] for name in wanted}


def train_step(
    model: nnx.Module, optimizer: Optimizer, loss_fn: Loss, clock: Clock, batch: PyTree
) -> Metrics:
    """Takes one step, and gives the loss and the metrics."""
    loss_of = functools.partial(_evaluate, loss_fn, _keywords(loss_fn, optimizer, clock[0], None))
    (loss, metrics), tangent = value_and_grad(loss_of, True, optimizer.wrt)(model, *batch)
    offered = {"value": loss, "grad": tangent}
    wanted = keywords(optimizer.tx)
    if "value_fn" in wanted:
        found = optimizer.meet(model, Parameters(model, optimizer.wrt))
        offered["value_fn"] = lambda values: call_with(values, found, loss_of, model, *batch)[0]
    optimizer.update(model, tangent, **{name: value for name, value in offered.items() if name in wanted})
    return _loggable(metrics)


def validation_step(
    model: nnx.Module, optimizer: Optimizer | None, loss_fn: Loss, clock: Clock, batch: PyTree
) -> Metrics:
    """The loss and the metrics in eval mode, with the averaged weights if there are any."""
    averages = list(optimizer.averages(model)) if optimizer else []
    own = [(variable, variable.get_raw_value()) for variable, _ in averages]
    for variable, average in averages:
        variable.set_raw_value(average)
    with _evaluating(model):
        metrics = _evaluate(loss_fn, _keywords(loss_fn, optimizer, *clock), model, *batch)[1]
    for variable, value in own:
        variable.set_raw_value(value)
    return _loggable(metrics)


def prediction_step(
    model: nnx.Module, optimizer: None, call: Callable[..., Any], clock: Clock, batch: PyTree
) -> Any:
    """The model's output in eval mode, each array as one output of the program."""
    with _evaluating(model):
        return jax.tree.map(jnp.copy, call(model, *batch))


@contextlib.contextmanager
def _evaluating(model: nnx.Module) -> Iterator[None]:
    """Puts the model in eval mode for the time of the block, and drops what it sows there."""
    before = [(node, dict(vars(node))) for _, node in paths.walk(model) if isinstance(node, nnx.Module)]
    if isinstance(model, nnx.Module):
        model.eval()
    modes = [{name: v for name, v in old.items() if vars(node).get(name, v) is not v} for node, old in before]
    sown = [
        (v, v.get_raw_value()) for _, old in before for v in old.values() if isinstance(v, nnx.Intermediate)
    ]
    yield
    for variable, value in sown:
        variable.set_raw_value(value)
    for (node, old), mode in zip(before, modes, strict=True):
        vars(node).update(mode)
        for name in [
            name for name, v in vars(node).items() if name not in old and isinstance(v, nnx.Intermediate)
        ]:
            delattr(node, name)


def _evaluate(
    loss_fn: Loss, keywords: Keywords, model: nnx.Module, *batch: PyTree
) -> tuple[Any, dict[str, Any]]:
    """The loss, and a dict of it and the metrics."""
    result = loss_fn(model, *batch, **keywords)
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


def _loggable(metrics: Mapping[str, Leaf]) -> Metrics:
    """Each value as a new array, so that each is one output of the program, in order."""

    def widened(array: jax.Array) -> jax.Array:
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        return jnp.copy(array).astype(jnp.float32 if is_narrow else array.dtype)

    return {
        name: widened(jnp.asarray(metrics[name])) for name in ("loss", *sorted(metrics.keys() - {"loss"}))
    }
