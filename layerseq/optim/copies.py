"""The two copies of the weights that an optimizer may keep: their moving average, and float32 masters."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from layerseq.optim.settings import Options
from layerseq.optim.slots import PieceKey, working

AVERAGE = "ema"
MASTER = "master"
SLOTS = frozenset({MASTER, AVERAGE})
# An average starts at the weights of its first step, which may be assigned long after it is made. A real
# average is -0.0 only where its weight is zero too, so this mark needs no flag beside it.
_NOT_STARTED = -0.0


def has_master(value: jax.Array, options: Options) -> bool:
    """Whether a weight has a float32 copy."""
    return options.master and value.dtype.itemsize < 4


def initial(values: Mapping[str, jax.Array], options: Options) -> dict[PieceKey, jax.Array]:
    """Both copies of these weights."""
    pieces: dict[PieceKey, jax.Array] = {}
    for path, value in values.items():
        if options.ema is not None:
            wide = working(value, wide=True)  # An average in 16 bits would round its small steps away.
            pieces[AVERAGE, path] = jnp.full_like(wide, _NOT_STARTED, wide.dtype)
        if has_master(value, options):
            pieces[MASTER, path] = value.astype(jnp.float32)
    return pieces


def current_master(master: jax.Array, value: jax.Array, stacked: bool) -> jax.Array:
    """The master, or the weight itself in each row that was written to from outside."""
    first_axis = 1 if stacked else 0
    axes = tuple(range(first_axis, value.ndim))
    is_ours = jnp.all(master.astype(value.dtype) == value, axes, keepdims=True)
    return jnp.where(is_ours, master, value.astype(master.dtype))


def started(average: jax.Array, value: jax.Array) -> jax.Array:
    """The average, which is the weight itself until the first step."""
    is_waiting = (average == 0) & jnp.signbit(jnp.real(average))
    # As a sum, it is seen to pass an infinity on, and `fit` need not check it after each step.
    return average + jnp.where(is_waiting, value.astype(average.dtype), 0)


def averaged(old: jax.Array, new: jax.Array, decay: float) -> jax.Array:
    """The average after one more update. In this form, that of a weight which never moves keeps its bits."""
    return old + (1 - decay) * (new.astype(old.dtype) - old)
