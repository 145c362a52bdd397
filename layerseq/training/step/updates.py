"""One step of training, as plain Python: the user's own `train_step`, or one down the loss's gradient."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.autodiff.pure import call_with
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent
from layerseq.autodiff.transforms import grad, value_and_grad
from layerseq.compiler import Graph
from layerseq.errors import BadTypeError, BadValueError, UsageError
from layerseq.optim.following import for_step, linked_parameters
from layerseq.optim.masks import restore_zeros
from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.optim.own_slots import Accumulator
from layerseq.paths import Keywords
from layerseq.training.step.metrics import Metrics, flattened, loggable, mark_idle, weight_of
from layerseq.training.step.stats import ValuesBeforeStep, WatchFunction
from layerseq.training.step.steps import (
    Loss,
    Optimizers,
    OwnStep,
    count_of,
    loss_of_step,
    optimizers_in,
    supplied_to,
    training_loss,
)
from layerseq.upstream.optax import keywords

_NEGLIGIBLE_WEIGHT = 1e-20

# Updates a model on a batch, given its optimizers and its seed, and gives the loss and the metrics.
_Update = Callable[[nnx.Module, Any, jax.Array, PyTree], Metrics]


def train_step(
    model: nnx.Module,
    optimizer: Optimizers,
    loss_fn: Loss,
    seed: jax.Array,
    position: jax.Array,
    batch: PyTree,
    own_step: OwnStep | None = None,
    watch: WatchFunction | None = None,
) -> Metrics:
    """Takes one step, and gives the loss and the metrics."""
    update: _Update = functools.partial(_gradient_update, loss_fn, watch)
    if own_step is not None:
        update = functools.partial(_own_update, own_step)
    optimizers = optimizers_in(optimizer)
    counts = [state_in(each).count for each in optimizers]
    for each in optimizers:
        restore_zeros(state_in(each))

    metrics = update(model, optimizer, seed, batch)

    for number, (each, count) in enumerate(zip(optimizers, counts, strict=True)):
        state_in(each).set_count(count + 1)  # However many updates the step has made.
        prefix = f"{number}/" if len(optimizers) > 1 else ""
        # Optax leaves in its state the values that it has just used.
        for name, value in each.hyperparams.items():
            if name.rpartition("/")[2] == "learning_rate":
                metrics.setdefault(prefix + name, value)
    return loggable(metrics)


def _gradient_update(
    loss_fn: Loss,
    watch: WatchFunction | None,
    model: nnx.Module,
    optimizer: Optimizer,
    seed: jax.Array,
    batch: PyTree,
) -> Metrics:
    before = None if watch is None else ValuesBeforeStep(model)
    loss_of = loss_of_step(loss_fn, optimizer, seed)
    (loss, metrics), tangent = value_and_grad(loss_of, has_aux=True, wrt=optimizer.wrt)(model, *batch)
    available: Keywords = {"value": loss, "grad": tangent}
    wanted = keywords(optimizer.tx)
    if "value_fn" in wanted:
        _, found = for_step(state_in(optimizer), model, Parameters(model, optimizer.wrt))
        available["value_fn"] = lambda values: call_with(values, found, loss_of, model, *batch)[0]
    extra = {name: value for name, value in available.items() if name in wanted}
    weight = weight_of("loss", metrics)
    if weight is not None and optimizer.accumulate > 1:
        _require_constant_weight(loss_of, model, optimizer, batch)
        # If no batch has any weight, what was added to the Mean, such as a penalty, must still count.
        extra[Accumulator.WEIGHT] = jnp.where(weight == 0, _NEGLIGIBLE_WEIGHT, weight)
    optimizer.update(model, tangent, **extra)
    if before and watch:
        metrics = flattened(before.watched(watch, tangent), taken=metrics)
    if _is_idle(model, optimizer, tangent):
        mark_idle(metrics, 0)
    return metrics


def _require_constant_weight(loss_of: Loss, model: nnx.Module, optimizer: Optimizer, batch: PyTree) -> None:
    """The accumulator weighs each batch's gradient, and has no room for the gradient of that weight."""

    def weight(model: nnx.Module) -> jax.Array:
        _, metrics = loss_of(model, *batch)
        return weight_of("loss", metrics)

    tangent = grad(weight, wrt=optimizer.wrt, update_state=False)(model)
    for path, flag in zip(tangent, tangent._flags, strict=True):
        if flag is not False:
            raise BadValueError(
                f"the weights of the loss's Mean depend on '{path}', so accumulated batches would not equal "
                "one large batch. Pass them through jax.lax.stop_gradient, or train without accumulate."
            )


def _is_idle(model: nnx.Module, optimizer: Optimizer, tangent: Tangent) -> bool:
    """Whether the loss is known to use none of the optimizer's parameters."""
    link = state_in(optimizer).link
    flags = tangent._flags
    if link is not None and link.model is not model:
        own = set(map(id, link.variables))
        variables = Parameters(model, optimizer.wrt).variables
        flags = [flag for flag, variable in zip(flags, variables, strict=True) if id(variable) in own]
    return all(flag is False for flag in flags)


def _own_update(
    own_step: OwnStep, model: nnx.Module, optimizer: Optimizers, seed: jax.Array, batch: PyTree
) -> Metrics:
    def step(model: nnx.Module, *batch: PyTree, **keywords: jax.Array) -> object:
        result = own_step(model, optimizer, *batch, **keywords)
        if result is None:
            raise BadTypeError("train_step must return its loss, alone or with a dict of metrics.")
        return result

    trained = list(map(_trained_by, optimizers_in(optimizer)))
    foreign = _foreign_optimizer_state(own_step, model, optimizer)
    trained_before, foreign_before = list(map(_values, trained)), _values(foreign)
    supplied = supplied_to(own_step, count_of(optimizer, seed), seed, None)
    _, metrics = training_loss(step, supplied, model, *batch)
    if not all(map(operator.is_, _values(foreign), foreign_before)):
        raise UsageError(
            "train_step updates an optimizer that fit was not given, so a checkpoint and early stopping "
            "would leave its state behind. Pass fit a tuple of all the ls.Optimizers, and use those "
            "in the step's second argument."
        )
    for number, (variables, before) in enumerate(zip(trained, trained_before, strict=True)):
        if variables and all(map(operator.is_, _values(variables), before)):
            mark_idle(metrics, number)
    return metrics


def _trained_by(optimizer: Optimizer) -> list[nnx.Variable[Any]]:
    state = state_in(optimizer)
    assert state.link is not None
    return [
        variable for variable in linked_parameters(state, state.link).variables if not is_frozen(variable)
    ]


def _foreign_optimizer_state(
    own_step: OwnStep, model: nnx.Module, optimizer: Optimizers
) -> list[nnx.Variable[Any]]:
    """That of any optimizer in the step's reach, also of Flax's, which is no part of the run."""
    own = paths.ids_under(model)
    for state in map(state_in, optimizers_in(optimizer)):
        own.update(map(id, [*state.store.variables, state.clock]))
    variables = Graph((own_step, model), skip_data=True).variables.values()
    return [each for each in variables if isinstance(each, nnx.OptState) and id(each) not in own]


def _values(variables: Sequence[nnx.Variable[Any]]) -> list[object]:
    return [variable.get_raw_value() for variable in variables]
