"""The pure function behind `Optimizer.update`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.errors import BadValueError
from layerseq.keys import Immutable
from layerseq.optim import accumulate
from layerseq.optim.slots import Skeleton
from layerseq.optim.store import Bucket
from layerseq.optim.update import Group, Update, where_active
from layerseq.rolling import rows
from layerseq.runtime.jit import jit


@dataclasses.dataclass(frozen=True)
class Settings(Immutable):
    """All that a step depends on besides arrays."""

    skeleton: Skeleton
    buckets: tuple[Bucket, ...]
    order: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]
    skip: bool
    accumulate: int
    idle: str | None  # a parameter that is skipped, or may be
    grown: bool  # whether parameters have joined since the first step


def summarise(flags: Sequence[Any]) -> Any:
    """The flags of a group's rows as True, False or a vector."""
    if all(isinstance(flag, bool) for flag in flags):
        return flags[0] if len(set(flags)) == 1 else np.array(flags)
    return rows.stack([jnp.any(flag) if np.ndim(flag) else flag for flag in flags]).astype(bool)


def step(
    settings: Settings, tx: Any, extra: dict[str, Any], arrays: list[tuple[Any, ...]], state: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The new value of each group and bucket. `arrays` has each group's value, gradient, used and frozen."""
    groups, frozen = [], [parts[3] for parts in arrays]
    for paths, (value, gradient, used, is_frozen) in zip(settings.groups, arrays, strict=True):
        if not settings.skip:
            gradient = where_active(used, gradient, jnp.zeros_like(gradient), len(paths) > 1)
        groups.append(Group(paths, value, gradient, _unless(used if settings.skip else True, is_frozen)))
    old, kept = dict(zip(settings.buckets, state, strict=True)), {}
    if settings.accumulate > 1:
        groups, due, kept = accumulate.gather(groups, frozen, old, settings.accumulate)

    values, new, couples = Update(settings.skeleton, groups, old).run(tx, settings.order, extra)
    if couples:
        _refuse_partial_update(settings)
    if settings.accumulate > 1:
        before = [group.value for group in groups], list(old.values())
        values, new = jax.tree.map(functools.partial(jnp.where, due), (values, new), before)
    kept.update(zip(old, new, strict=True))
    return values, [kept[bucket] for bucket in settings.buckets]


compiled_step = jit(step, pack=False)


def _unless(used: Any, frozen: Any) -> Any:
    if frozen is False or used is False:
        return used
    return False if frozen is True else used & ~frozen


def _refuse_partial_update(settings: Settings) -> None:
    kinds = ", ".join(dict.fromkeys(kind for kind in settings.skeleton.kinds if kind != "EmptyState"))
    cause = f"this transformation ({kinds or 'stateless'}) ties all parameters together"
    if settings.idle is not None:
        hint = (
            " To gather gradients, use accumulate=k."
            if "MultiSteps" in kinds or "ApplyEvery" in kinds
            else ""
        )
        raise BadValueError(
            f"'{settings.idle}' is unused, but {cause}, so it cannot be skipped. "
            f'Build the Optimizer with unused="zero" to give it a zero gradient.{hint}'
        )
    if settings.grown:
        raise BadValueError(
            f"the model has new parameters, but {cause}, so they cannot start fresh. Build a new Optimizer."
        )
