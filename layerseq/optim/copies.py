"""The two copies of the weights that an optimizer may keep: their moving average, and float32 masters."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from layerseq.optim.settings import Options
from layerseq.optim.slots import PieceKey, working

AVERAGE = "ema"
MASTER = "master"
SLOTS = (MASTER, AVERAGE)


def has_master(value: jax.Array, options: Options) -> bool:
    """Whether a weight has a float32 copy."""
    return options.master and value.dtype.itemsize < 4


def initial(values: Mapping[str, jax.Array], options: Options) -> dict[PieceKey, jax.Array]:
    """Both copies of these weights."""
    pieces: dict[PieceKey, jax.Array] = {}
    for path, value in values.items():
        if options.ema is not None:
            wide = working(value, wide=True)  # An average in 16 bits would round its small steps away.
            pieces[AVERAGE, path] = jnp.array(wide, wide.dtype)  # A copy, and not weakly typed.
        if has_master(value, options):
            pieces[MASTER, path] = value.astype(jnp.float32)
    return pieces


def current_master(master: jax.Array, value: jax.Array, stacked: bool) -> jax.Array:
    """The master, or the weight itself in each row that was written to from outside."""
    first_axis = 1 if stacked else 0
    axes = tuple(range(first_axis, value.ndim))
    is_ours = jnp.all(master.astype(value.dtype) == value, axes, keepdims=True)
    return jnp.where(is_ours, master, value.astype(master.dtype))


def averaged(old: jax.Array, new: jax.Array, decay: float) -> jax.Array:
    """The average after one more update. In this form, that of a weight which never moves keeps its bits."""
    return old + (1 - decay) * (new.astype(old.dtype) - old)
