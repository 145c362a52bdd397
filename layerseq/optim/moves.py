"""Rearranges an array along some axes, as an edit of units does to weights and to their optimizer state.

The work is done in NumPy, so that it compiles nothing, whatever the shapes and the positions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

FRESH = -1


class Move(NamedTuple):
    """For each position on an axis after an edit, the position that it had before, or `FRESH`."""

    axis: int
    sources: np.ndarray


class Change(NamedTuple):
    """What an edit does to one Variable. It has at most one move for each axis."""

    variable: nnx.Variable[jax.Array]
    moves: tuple[Move, ...]
    value: jax.Array  # the new one


def moved(array: np.ndarray, moves: Sequence[Move], fresh: np.ndarray) -> np.ndarray:
    """The rearranged array. What is fresh on any axis comes from `fresh`, which broadcasts to the result."""
    is_fresh = np.zeros((1,) * array.ndim, bool)
    for axis, sources in moves:
        array = np.take(array, sources, axis)
        others = tuple(other for other in range(array.ndim) if other != axis)
        is_fresh = is_fresh | np.expand_dims(sources == FRESH, others)
    return np.where(is_fresh, np.asarray(fresh, array.dtype), array)
