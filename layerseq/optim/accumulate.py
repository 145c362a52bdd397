"""Gathers several tangents before one update. This stays outside Optax, which cannot tell idle from zero."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerseq.optim.masks import Mask, where_active
from layerseq.optim.slots import PieceKey
from layerseq.optim.store import Bucket
from layerseq.optim.update import GroupArrays

_SUM = "accumulate/sum"  # the sum of a parameter's gradients since the last update
_USED = "accumulate/used"  # whether any of them was used
CALLS = "accumulate/calls"  # how many tangents there were
WEIGHT = "accumulate/weight"  # the sum of their weights. It is also the key of one weight among the extras.
SLOTS = (_SUM, _USED, CALLS, WEIGHT)


class Gathered(NamedTuple):
    """What one more tangent makes of the accumulator."""

    groups: list[GroupArrays]  # with their mean gradients
    due: jax.Array  # whether this call makes an update
    state: dict[Bucket, jax.Array]  # the new accumulator, which is empty again after an update


def initial(values: Mapping[str, jax.Array]) -> dict[PieceKey, jax.Array]:
    """The empty accumulator for these parameters."""
    pieces: dict[PieceKey, jax.Array] = {(CALLS, None): jnp.zeros((), jnp.int32)}
    pieces[WEIGHT, None] = jnp.zeros((), jnp.float32)
    unused = jnp.zeros((), bool)
    for path, value in values.items():
        dtype = jnp.promote_types(value.dtype, jnp.float32)  # A sum in 16 bits would lose small terms.
        pieces[_SUM, path] = jnp.zeros_like(value, dtype)
        pieces[_USED, path] = unused
    return pieces


def gather(
    groups: Sequence[GroupArrays],
    frozen: Sequence[Mask],
    state: Mapping[Bucket, jax.Array],
    every: int,
    weight: jax.Array | None,
) -> Gathered:
    """Adds the groups' gradients to the accumulator in `state`. Without a `weight`, they weigh 1."""
    calls_bucket = Bucket(CALLS, (None,))
    calls = state[calls_bucket] + 1
    due = calls == every
    weight_bucket = Bucket(WEIGHT, (None,))
    weights = state[weight_bucket] + (1 if weight is None else weight.astype(jnp.float32))
    new = {calls_bucket: jnp.where(due, 0, calls), weight_bucket: jnp.where(due, 0, weights)}
    divisor = jnp.where(weights == 0, 1, weights)
    means = []
    for group, is_frozen in zip(groups, frozen, strict=True):
        sum_bucket = Bucket(_SUM, group.paths)
        total = state[sum_bucket]
        gradient = group.gradient.astype(total.dtype)
        if weight is not None:
            gradient = gradient * weight.astype(total.dtype)
        total = where_active(group.active, total + gradient, total, group.stacked)

        # A mask is a vector, but the stored flag of a lone parameter is a scalar.
        used_bucket = Bucket(_USED, group.paths)
        used = state[used_bucket]
        used = (used.reshape(-1) | group.active).reshape(used.shape)

        new[sum_bucket] = jnp.where(due, 0, total)
        new[used_bucket] = used & ~due
        mean = (total / divisor).astype(group.gradient.dtype)
        active = used.reshape(-1) & jnp.logical_not(is_frozen)
        means.append(group._replace(gradient=mean, active=active))
    return Gathered(means, due, new)
