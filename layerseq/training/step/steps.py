"""How a step calls the user's loss, and the steps of validation and prediction. The compiler traces them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, Shape, describe
from layerseq.autodiff.transforms import scalar_of
from layerseq.compiler import Placement
from layerseq.containers.modes import set_mode
from layerseq.errors import BadTypeError, BadValueError
from layerseq.optim.averages import averages
from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.paths import Keywords
from layerseq.training.step.eval_keywords import with_eval_keywords
from layerseq.training.step.metrics import Metrics, entries_for, flattened, loggable, weight_of
from layerseq.upstream.statistics import on_single_values

Loss = Callable[..., Any]
Optimizers = Optimizer | tuple[Optimizer, ...]
# The user's function of `(model, optimizers, *batch)`, which updates and returns what a loss does.
OwnStep = Callable[..., Any]
# A function of the model, the optimizer, the loss, the member's seed, the batch's position, and the batch.
StepFunction = Callable[..., Any]


def optimizers_in(given: Optimizers | None) -> tuple[Optimizer, ...]:
    """The optimizers that `fit` was given, of which the first counts the steps."""
    if isinstance(given, Optimizer):
        return (given,)
    return given or ()


def trained_part(
    model: nnx.Module, loss_fn: Loss, seed: jax.Array, count: jax.Array, batch: PyTree
) -> list[jax.Array | None]:
    """All that a step after `count` others takes from the loss: its value, and the weight of a Mean."""
    loss, metrics = _loss_and_metrics(loss_fn, supplied_to(loss_fn, count, seed, None), model, *batch)
    return [loss, weight_of("loss", metrics)]


def validation_step(
    model: nnx.Module,
    optimizer: Optimizers | None,
    loss_fn: Loss,
    seed: jax.Array,
    position: jax.Array,
    batch: PyTree,
    own_step: OwnStep | None = None,
) -> Metrics:
    """The loss and the metrics in eval mode, with the averaged weights if there are any.

    It takes `own_step` only to reach the same arrays as training, so that a loop can keep those as they are.
    """
    with (
        averaged(model, optimizer),
        evaluating(model),
        with_eval_keywords(model, refuses_train=True) as evaluated,
    ):
        supplied = supplied_to(loss_fn, count_of(optimizer, seed), seed, position)
        _, metrics = _loss_and_metrics(loss_fn, supplied, evaluated, *batch)
    return loggable(metrics)


def prediction_step(
    model: nnx.Module, optimizer: None, call: Loss, seed: jax.Array, position: jax.Array, batch: PyTree
) -> PyTree:
    """The model's output in eval mode, each array as one output of the program."""
    with evaluating(model), with_eval_keywords(model, refuses_train=False) as evaluated:
        return jax.tree.map(jnp.copy, Placement.call(call, evaluated, batch, {}))


def wanted_keywords(loss_fn: Loss) -> list[str]:
    """Which of `key`, `step` and `train` a loss asks for."""
    try:
        parameters = inspect.signature(loss_fn).parameters.values()
    except (TypeError, ValueError):  # Some builtins have no signature.
        return []
    required = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    return [name for name in required if name in ("key", "step", "train")]


def count_of(optimizer: Optimizers | None, seed: jax.Array) -> jax.Array:
    """How many steps have been taken."""
    if optimizer is None:
        return _earlier_steps(seed)
    return state_in(optimizers_in(optimizer)[0]).count


def _earlier_steps(seed: jax.Array) -> jax.Array:
    return seed[2].astype(jnp.int32)


def supplied_to(loss_fn: Loss, count: jax.Array, seed: jax.Array, position: jax.Array | None) -> Keywords:
    """The keywords that a loss asks for: of a training step, or of the validation batch at `position`."""
    wanted = wanted_keywords(loss_fn)
    if not wanted:
        return {}
    root = jax.random.wrap_key_data(seed[:2], impl="threefry2x32")
    # Training and validation each have a stream of their own, so that their keys never coincide.
    if position is None:
        key = jax.random.fold_in(jax.random.fold_in(root, 0), _earlier_steps(seed) + count)
    else:
        key = jax.random.fold_in(jax.random.fold_in(root, 1), position)
    values = {"key": key, "step": count, "train": position is None}
    return {name: values[name] for name in wanted}


def _loss_and_metrics(
    loss_fn: Loss, keywords: Keywords, model: nnx.Module, *batch: PyTree
) -> tuple[jax.Array, Metrics]:
    """The loss, and a flat dict of it and the metrics."""
    result = Placement.call(loss_fn, model, batch, keywords)
    loss = result
    nested: Mapping[str, Any] = {}
    if isinstance(result, tuple) and len(result) == 2:
        loss, nested = result
    if not isinstance(nested, Mapping):
        raise BadTypeError(
            f"loss_fn returns a scalar, or a scalar and a dict of metrics; got {describe(result)}."
        )
    scalar_of(loss)
    metrics = flattened(nested, taken=entries_for("loss", loss))
    return metrics["loss"], metrics


def loss_of_step(loss_fn: Loss, optimizer: Optimizers, seed: jax.Array) -> Loss:
    """The function of `(model, *batch)` that gives the loss and the metrics of the optimizer's next step."""
    supplied = supplied_to(loss_fn, count_of(optimizer, seed), seed, None)
    return functools.partial(training_loss, loss_fn, supplied)


def training_loss(
    loss_fn: Loss, keywords: Keywords, model: nnx.Module, *batch: PyTree
) -> tuple[jax.Array, Metrics]:
    """The loss and the metrics, from a function that may update running statistics."""
    refuse = functools.partial(_refuse_single_values, model)
    return on_single_values(refuse, lambda: _loss_and_metrics(loss_fn, keywords, model, *batch))


def _refuse_single_values(model: nnx.Module, layer: nnx.Module, shape: Shape) -> NoReturn:
    parts = paths.locate(model, layer)
    name = f"'{paths.join(parts)}' ({paths.name_of(layer)})" if parts else f"a {paths.name_of(layer)}"
    raise BadValueError(
        f"{name} got an input of shape {shape} in train mode. That is one value for each feature, whose "
        'variance is zero, so its running statistics would be spoilt. Pass last_batch="fill" or "drop", or '
        "drop_last=True to a DataLoader. For batches of one example, use another norm."
    )


@contextlib.contextmanager
def averaged(model: nnx.Module, optimizer: Optimizers | None) -> Iterator[None]:
    """Gives the model its averaged weights for the time of the block."""
    pairs = [pair for each in optimizers_in(optimizer) for pair in averages(state_in(each), model)]
    own = [(variable, variable.get_raw_value()) for variable, _ in pairs]
    for variable, average in pairs:
        variable.set_raw_value(average)
    yield  # After an exception, the loan restores everything.
    for variable, value in own:
        variable.set_raw_value(value)


@contextlib.contextmanager
def evaluating(model: nnx.Module) -> Iterator[None]:
    """Puts the model in eval mode for the time of the block, and drops what it sows there."""
    nodes = [node for _, node in paths.walk(model)]
    modules = [node for node in nodes if isinstance(node, nnx.Pytree)]
    variables = [node for node in nodes if isinstance(node, nnx.Variable)]
    before = [dict(vars(module)) for module in modules]
    values = [variable.get_raw_value() for variable in variables]

    set_mode(model, evaluating=True)

    # A layer may keep its mode in any attribute, or in a Variable.
    modes = [_replaced(old, vars(module)) for module, old in zip(modules, before, strict=True)]
    added = [vars(module).keys() - old.keys() for module, old in zip(modules, before, strict=True)]
    restored = [
        (variable, value)
        for variable, value in zip(variables, values, strict=True)
        if isinstance(variable, nnx.Intermediate) or variable.get_raw_value() is not value
    ]
    yield
    for variable, value in restored:
        variable.set_raw_value(value)
    for module, old, mode, new in zip(modules, before, modes, added, strict=True):
        vars(module).update(mode)
        for name in vars(module).keys() - old.keys():
            if name in new or isinstance(vars(module)[name], nnx.Intermediate):
                delattr(module, name)


def _replaced(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, object]:
    """The old values of the attributes that have another one now."""
    return {name: value for name, value in old.items() if new.get(name, value) is not value}
