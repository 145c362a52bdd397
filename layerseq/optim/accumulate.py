"""Gathers several tangents before one update. This stays outside Optax, which cannot tell idle from zero."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from layerseq.optim.slots import PieceKey
from layerseq.optim.store import Bucket, Store
from layerseq.optim.update import Group, Mask, where_active
from layerseq.runtime.holding import current_value

_SUM, _USED, _CALLS = "accumulate/sum", "accumulate/used", "accumulate/calls"


def initial(values: Mapping[str, jax.Array]) -> dict[PieceKey, jax.Array]:
    """The empty accumulator for these parameters."""
    pieces: dict[PieceKey, jax.Array] = {(_CALLS, None): jnp.zeros((), jnp.int32)}
    unused = jnp.zeros((), bool)
    for path, value in values.items():
        pieces[_SUM, path] = jnp.zeros_like(value, jnp.promote_types(value.dtype, jnp.float32))
        pieces[_USED, path] = unused
    return pieces


def waiting(store: Store) -> int:
    """How many tangents have been gathered and not yet applied."""
    return int(current_value(store.variable(_CALLS)).addressable_data(0))


def gather(
    groups: Sequence[Group], frozen: Sequence[Mask], state: dict[Bucket, jax.Array], every: int
) -> tuple[list[Group], jax.Array, dict[Bucket, jax.Array]]:
    """Moves the accumulator out of `state`, and adds the groups' gradients to it.

    Returns the groups with their mean gradients, whether an update is due, and the new accumulator.
    """
    calls = state.pop(Bucket(_CALLS, (None,))) + 1
    due = calls == every
    kept = {Bucket(_CALLS, (None,)): jnp.where(due, 0, calls)}
    means = []
    for group, is_frozen in zip(groups, frozen, strict=True):
        sums, flags = Bucket(_SUM, group.paths), Bucket(_USED, group.paths)
        total, used = state.pop(sums), state.pop(flags)
        total = where_active(group.active, total + group.gradient.astype(total.dtype), total, sums.stacked)
        used = (used.reshape(-1) | group.active).reshape(used.shape)
        kept[sums], kept[flags] = jnp.where(due, 0, total), used & ~due
        mean = (total / every).astype(group.gradient.dtype)
        means.append(group._replace(gradient=mean, active=used.reshape(-1) & jnp.logical_not(is_frozen)))
    return means, due, kept
