"""Flags for the rows of a group of parameters: which are used, frozen or active."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.compiler import stack

# True or False for all rows, which costs nothing at run time, or a Boolean array with an entry for each.
Flags = bool | Array


def summarise(flags: Sequence[Flags]) -> Flags:
    """The flags of a group, from that of each row."""
    if not all(isinstance(flag, bool) for flag in flags):
        return stack([_as_scalar(flag) for flag in flags]).astype(bool)
    if len(set(flags)) == 1:
        return flags[0]
    return np.array(flags)


def _as_scalar(flag: Flags) -> jax.Array:
    if np.ndim(flag):
        return jnp.any(flag)
    if isinstance(flag, jax.Array):
        return flag
    return jnp.asarray(flag)


def unless(used: Flags, frozen: Flags) -> Flags:
    """The rows that are used and not frozen."""
    if frozen is False or used is False:
        return used
    if frozen is True:
        return False
    return used & ~frozen


def as_vector(flags: Flags, count: int) -> Array:
    """The flags with an entry for each of `count` rows."""
    if isinstance(flags, bool):
        return np.broadcast_to(flags, count)
    return flags


def where_active(active: Flags, new: jax.Array, old: jax.Array, stacked: bool) -> jax.Array:
    """`new` in the active rows, and `old` with its bits in the others."""
    if isinstance(active, bool):
        return new if active else old
    shape: tuple[int, ...] = ()
    if stacked:
        shape = (-1,) + (1,) * (new.ndim - 1)
    return jnp.where(active.reshape(shape), new, old)
