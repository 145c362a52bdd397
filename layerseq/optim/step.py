"""The pure function behind `Optimizer.update`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from layerseq.arrays import on_device, placed_as
from layerseq.compiler import jit
from layerseq.containers.alarms import checked
from layerseq.errors import BadValueError
from layerseq.optim import initial, own_slots
from layerseq.optim.flags import Flags, unless, where_active
from layerseq.optim.own_slots import Accumulator, StepContext, Stepped
from layerseq.optim.settings import Edited, Options
from layerseq.optim.slots import Skeleton, working
from layerseq.optim.store import Bucket, BucketArrays, Groups
from layerseq.optim.update import Adjust, GroupArrays, Update, Updated
from layerseq.paths import Immutable, Keywords


@dataclasses.dataclass(frozen=True)
class Settings(Immutable):
    """All that a step depends on besides arrays and the transformation."""

    options: Options
    skeleton: Skeleton
    wide: bool  # whether Optax sees bfloat16 as float32
    edited: Edited
    buckets: tuple[Bucket, ...]
    order: tuple[str, ...]  # the paths, as `ls.parameters` lists them
    groups: Groups
    idle: str | None  # a parameter that is known to be skipped, or that a Switch may skip


class Inputs(NamedTuple):
    """The arrays of one group."""

    value: jax.Array
    gradient: jax.Array
    used: Flags
    frozen: Flags


def step(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    inputs: list[Inputs],
    state: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The new value of each group and of each bucket."""
    stored = dict(zip(settings.buckets, state, strict=True))
    old = BucketArrays({bucket: on_device(array) for bucket, array in stored.items()})
    deferred = _zeros_for_deferred(settings, tx, inputs, stored)
    old.update(deferred)
    weights = [on_device(own.value) for own in inputs]
    groups = list(map(functools.partial(_for_optax, settings), settings.groups, weights, inputs))
    extra = dict(extra)
    frozen = [own.frozen for own in inputs]
    context = StepContext(
        settings.options, old, settings.order, weights, frozen, extra.pop(Accumulator.WEIGHT, None)
    )
    optax_state = {bucket: array for bucket, array in old.items() if bucket.slot not in own_slots.BY_NAME}

    def optax_step(groups: list[GroupArrays], adjust: Adjust) -> Stepped:
        updated = _run_optax(settings, tx, extra, groups, optax_state, adjust)
        return Stepped(updated.values, dict(zip(optax_state, updated.state, strict=True)))

    values, new = own_slots.around(optax_step, context, groups)

    new_values = []
    for value, group, own in zip(values, groups, inputs, strict=True):
        # An idle group gives the very array back, by which the caller sees that nothing moved. But one that
        # is idle now may have accumulated a gradient before.
        if group.active is False and settings.options.accumulate == 1:
            new_values.append(own.value)
        else:
            new_values.append(placed_as(value.astype(own.value.dtype), own.value))
    new_state = []
    for bucket, array in stored.items():
        if bucket in deferred:
            new_state.append(array)
        else:
            new_state.append(placed_as(new[bucket], array))
    return new_values, new_state


compiled_step = jit(step, pack=False)


def _zeros_for_deferred(
    settings: Settings,
    tx: optax.GradientTransformation,
    inputs: list[Inputs],
    stored: Mapping[Bucket, jax.Array],
) -> dict[Bucket, jax.Array]:
    """Zeros for the state that frozen parameters do not have yet. They end up as dead code."""
    types = {}
    for paths, own in zip(settings.groups, inputs, strict=True):
        shape = own.value.shape
        if len(paths) > 1:
            shape = shape[1:]
        types.update(dict.fromkeys(paths, jax.ShapeDtypeStruct(shape, own.value.dtype)))
    deferred = []
    for bucket, array in stored.items():
        path = bucket.owners[0]
        if path and initial.is_deferred(bucket.piece_shape(array.shape), types[path].shape):
            deferred.append(bucket)
    if not deferred:
        return {}

    values = [types[path] for path in settings.order]
    _, piece_types = initial.described(tx, settings.options, settings.wide, settings.order, values)
    zeros = {}
    for bucket in deferred:
        kind = piece_types[bucket.pieces()[0]]
        shape = kind.shape
        if bucket.stacked:
            shape = (len(bucket.owners), *shape)
        zeros[bucket] = jnp.zeros(shape, kind.dtype)
    return zeros


def _for_optax(settings: Settings, paths: tuple[str, ...], value: jax.Array, own: Inputs) -> GroupArrays:
    """The arrays of a group as Optax gets them."""
    gradient = on_device(own.gradient)
    stacked = len(paths) > 1
    if settings.options.unused == "skip":
        active = unless(own.used, own.frozen)
    else:
        gradient = where_active(own.used, gradient, jnp.zeros_like(gradient), stacked)
        active = unless(True, own.frozen)
    return GroupArrays(paths, working(value, settings.wide), working(gradient, settings.wide), active)


def _run_optax(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    groups: list[GroupArrays],
    state: Mapping[Bucket, jax.Array],
    adjust: Adjust,
) -> Updated:
    """Optax's update, or an error if it ties parameters together in a way that these cannot go on in."""
    counters = dict(settings.options.counters)
    updated = Update(settings.skeleton, groups, state, counters).run(tx, settings.order, extra, adjust)
    if updated.joins and settings.edited.reordered:
        _require_no_joined_state(state)
    if not updated.couples:
        return updated
    _require_all_in_step(settings)
    doubtful = [group for group in groups if group.active is not True]
    if not doubtful:
        return updated

    # The flags come from the values of a tangent that JAX rebuilt, so they are checked when the step runs.
    certain = [group._replace(active=True) for group in groups]
    updated = Update(settings.skeleton, certain, state, counters).run(tx, settings.order, extra, adjust)
    # A lone zero may well be used, so parameters of one number do not count.
    counts = [jnp.sum(~group.active) for group in doubtful if group.value.size > len(group.paths)]
    if not counts:
        return updated
    idle = jnp.asarray(sum(counts))
    message = f"a parameter is unused, but {_cannot_skip(settings.skeleton)}"
    return updated._replace(values=checked(updated.values, idle > 0, BadValueError, message, idle))


def _require_no_joined_state(state: Mapping[Bucket, jax.Array]) -> None:
    if any(bucket.is_global and array.size > 1 for bucket, array in state.items()):
        raise BadValueError(
            "the model was edited, but this transformation keeps its state in one array for all parameters, "
            "which cannot follow an edit. Build a new Optimizer."
        )


def _require_all_in_step(settings: Settings) -> None:
    """Raises if a parameter is skipped or has joined late, which a coupling transformation cannot allow."""
    skeleton = settings.skeleton
    if settings.idle is not None:
        message = f"'{settings.idle}' is unused, but {_cannot_skip(skeleton)}"
        if any("MultiSteps" in kind or "ApplyEvery" in kind for kind in skeleton.kinds):
            message += " To gather gradients, use accumulate=k."
        undeclared = skeleton.undeclared()
        if undeclared:
            message += f' If it has a step counter, declare it: counters={{"{undeclared[0]}": "parameter"}}.'
        raise BadValueError(message)
    if settings.edited.grown:
        raise BadValueError(
            f"the model has new parameters, but {_ties_all(skeleton)}, so they cannot start fresh. "
            "Build a new Optimizer."
        )


def _ties_all(skeleton: Skeleton) -> str:
    kinds = ", ".join(dict.fromkeys(kind for kind in skeleton.kinds if kind != "EmptyState"))
    return f"this transformation ({kinds or 'stateless'}) ties all parameters together"


def _cannot_skip(skeleton: Skeleton) -> str:
    return (
        f"{_ties_all(skeleton)}, so it cannot be skipped. "
        'Build the Optimizer with unused="zero" to give it a zero gradient.'
    )
