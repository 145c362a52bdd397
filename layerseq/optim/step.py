"""The pure function behind `Optimizer.update`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq.arrays import on_device, placed_as, type_of
from layerseq.containers.checks import checked
from layerseq.errors import BadValueError
from layerseq.keys import Immutable
from layerseq.optim import accumulate, copies, initial
from layerseq.optim.settings import Edited, Options
from layerseq.optim.slots import Skeleton, working
from layerseq.optim.store import Bucket
from layerseq.optim.update import Group, Mask, Update, where_active
from layerseq.packs import rows
from layerseq.paths import Keywords
from layerseq.runtime.jit import jit


@dataclasses.dataclass(frozen=True)
class Settings(Immutable):
    """All that a step depends on besides arrays and the transformation."""

    options: Options
    skeleton: Skeleton
    wide: bool  # whether Optax sees bfloat16 as float32
    edited: Edited
    buckets: tuple[Bucket, ...]
    order: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]
    idle: str | None  # a parameter that is known to be skipped, or that a Switch may skip


class Inputs(NamedTuple):
    """The arrays of one group. A flag is True, False, or an array with an entry for each row."""

    value: jax.Array
    gradient: jax.Array
    used: Mask
    frozen: Mask


def summarise(flags: Sequence[Mask]) -> Mask:
    """The flags of a group's rows as True, False or a vector."""
    if all(isinstance(flag, bool) for flag in flags):
        return flags[0] if len(set(flags)) == 1 else np.array(flags)
    return rows.stack([jnp.any(flag) if np.ndim(flag) else flag for flag in flags]).astype(bool)


def step(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    inputs: list[Inputs],
    state: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The new value of each group and of each bucket."""
    options, stored = settings.options, dict(zip(settings.buckets, state, strict=True))
    shapes = {
        path: type_of(i.value).shape[len(g) > 1 :]
        for g, i in zip(settings.groups, inputs, strict=True)
        for path in g
    }
    deferred = [
        b
        for b, array in stored.items()
        if b.owners[0] and initial.is_deferred(_row(array, b), shapes[b.owners[0]])
    ]
    old = {bucket: on_device(array) for bucket, array in stored.items()} | _stand_ins(
        settings, tx, inputs, deferred
    )
    groups = [_group(settings, paths, own, old) for paths, own in zip(settings.groups, inputs, strict=True)]
    kept: dict[Bucket, jax.Array] = {}
    inner = {
        bucket: array for bucket, array in old.items() if bucket.slot not in (copies.AVERAGE, copies.MASTER)
    }
    if options.accumulate > 1:
        groups, due, kept = accumulate.gather(
            groups, [own.frozen for own in inputs], inner, options.accumulate
        )

    values, new = _update(settings, tx, extra, groups, inner)
    for group, value in zip(groups, values, strict=True):
        for bucket, picked in _buckets_of(group.paths, old, copies.MASTER, copies.AVERAGE):
            is_master = bucket.slot == copies.MASTER
            new[bucket] = (
                picked(value) if is_master else copies.averaged(old[bucket], picked(value), options.ema or 0)
            )
    if options.accumulate > 1:
        values = [jnp.where(due, value, group.value) for value, group in zip(values, groups, strict=True)]
        new = {bucket: jnp.where(due, array, old[bucket]) for bucket, array in new.items()}

    results = [
        own.value if group.active is False else placed_as(value.astype(own.value.dtype), own.value)
        for value, group, own in zip(values, groups, inputs, strict=True)
    ]
    new |= kept
    return results, [array if b in deferred else placed_as(new[b], array) for b, array in stored.items()]


compiled_step = jit(step, pack=False)


def _row(array: jax.Array, bucket: Bucket) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape[bucket.stacked :], array.dtype)


def _stand_ins(
    settings: Settings, tx: optax.GradientTransformation, inputs: list[Inputs], deferred: list[Bucket]
) -> dict[Bucket, jax.Array]:
    """Zeros for the state that frozen parameters do not have yet.

    Nothing reads them, so they are dead code.
    """
    if not deferred:
        return {}
    pairs = zip(settings.groups, inputs, strict=True)
    types = {path: _row(own.value, Bucket("", paths)) for paths, own in pairs for path in paths}
    kinds = initial.described(
        tx, settings.options, settings.wide, settings.order, [types[p] for p in settings.order]
    )[1]
    first = {bucket: kinds[bucket.pieces()[0]] for bucket in deferred}
    return {b: jnp.zeros((len(b.owners),) * b.stacked + kind.shape, kind.dtype) for b, kind in first.items()}


def _buckets_of(
    paths: tuple[str, ...], state: dict[Bucket, jax.Array], *slots: str
) -> list[tuple[Bucket, Any]]:
    """A group's buckets in these slots, each with the function that picks its rows out of the group's."""
    found: list[tuple[Bucket, Any]] = []
    for slot in slots:
        if Bucket(slot, paths) in state:
            found.append((Bucket(slot, paths), lambda array: array))
        elif len(paths) > 1:
            row_of = {path: row for row, path in enumerate(paths)}
            for bucket in (b for b in state if b.slot == slot and b.owners[0] in row_of):
                picked = np.array([row_of[str(owner)] for owner in bucket.owners])
                found.append(
                    (
                        bucket,
                        functools.partial(jnp.take, indices=picked if bucket.stacked else picked[0], axis=0),
                    )
                )
    return found


def _group(settings: Settings, paths: tuple[str, ...], own: Inputs, state: dict[Bucket, jax.Array]) -> Group:
    """The arrays of a group as Optax gets them."""
    value, gradient, stacked = on_device(own.value), on_device(own.gradient), len(paths) > 1
    if masters := _buckets_of(paths, state, copies.MASTER):
        master = state[masters[0][0]]
        if len(masters) > 1:
            by_path = {
                o: row
                for b, _ in masters
                for o, row in zip(b.owners, state[b] if b.stacked else [state[b]], strict=True)
            }
            master = jnp.stack([by_path[path] for path in paths])
        value = copies.current_master(master, value, stacked)
    skip = settings.options.unused == "skip"
    if not skip:
        gradient = where_active(own.used, gradient, jnp.zeros_like(gradient), stacked)
    active = _unless(own.used if skip else True, own.frozen)
    return Group(paths, working(value, settings.wide), working(gradient, settings.wide), active)


def _unless(used: Mask, frozen: Mask) -> Mask:
    if frozen is False or used is False:
        return used
    return False if frozen is True else used & ~frozen


def _update(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    groups: list[Group],
    state: dict[Bucket, jax.Array],
) -> tuple[list[jax.Array], dict[Bucket, jax.Array]]:
    """Optax's update, or an error if it ties parameters together in a way that these cannot go on in."""
    counters = dict(settings.options.counters)
    values, new, couples, joins = Update(settings.skeleton, groups, state, counters).run(
        tx, settings.order, extra
    )
    kinds = ", ".join(dict.fromkeys(kind for kind in settings.skeleton.kinds if kind != "EmptyState"))
    cause = f"this transformation ({kinds or 'stateless'}) ties all parameters together"
    skipping = f"{cause}, so it cannot be skipped. "
    skipping += 'Build the Optimizer with unused="zero" to give it a zero gradient.'
    if (
        joins
        and settings.edited.reordered
        and any(b.owners == (None,) and a.size > 1 for b, a in state.items())
    ):
        raise BadValueError(
            "the model was edited, but this transformation keeps its state in one array for all parameters, "
            "which cannot follow an edit. Build a new Optimizer."
        )
    if couples and settings.idle is not None:
        if "MultiSteps" in kinds or "ApplyEvery" in kinds:
            skipping += " To gather gradients, use accumulate=k."
        if undeclared := settings.skeleton.undeclared():
            skipping += f' If it has a step counter, declare it: counters={{"{undeclared[0]}": "parameter"}}.'
        raise BadValueError(f"'{settings.idle}' is unused, but {skipping}")
    if couples and settings.edited.grown:
        raise BadValueError(
            f"the model has new parameters, but {cause}, so they cannot start fresh. Build a new Optimizer."
        )
    if couples and (doubtful := [group for group in groups if group.active is not True]):
        # The flags come from the values of a tangent that JAX rebuilt. A lone zero may well be used.
        certain = [group._replace(active=True) for group in groups]
        values, new, _, _ = Update(settings.skeleton, certain, state, counters).run(tx, settings.order, extra)
        idle = sum(jnp.sum(~g.active) for g in doubtful if g.value.size > len(g.paths))
        values = checked(values, idle > 0, BadValueError, f"a parameter is unused, but {skipping}", idle)
    return values, dict(zip(state, new, strict=True))
