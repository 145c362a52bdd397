"""The ways to choose some units."""

from collections.abc import Sequence

import jax
import numpy as np

from layerseq.arrays import describe
from layerseq.errors import BadIndexError, BadTypeError, BadValueError

UnitIndex = int | slice | Sequence[int] | np.ndarray | jax.Array


def chosen(index: UnitIndex, count: int) -> np.ndarray:
    """The positions that `index` names among `count` units, in its order. There may be none."""
    if isinstance(index, slice):
        return np.arange(count)[index]
    if isinstance(index, tuple) and len(index) == 1:  # As from `np.where`.
        index = index[0]
    wrong = f"units are chosen by a list of integers, a Boolean mask or a slice; got {describe(index)}."
    try:
        array = np.atleast_1d(np.asarray(index))
    except ValueError:
        raise BadTypeError(wrong) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise BadTypeError(wrong)
    if array.dtype == bool:
        if len(array) != count:
            raise BadValueError(f"the mask has {len(array)} entries, but there are {count} units.")
        return np.flatnonzero(array)
    outside = [position for position in array.tolist() if not -count <= position < count]
    if outside:
        raise BadIndexError(f"unit {outside[0]} is out of range for {count} units.")
    positions = array.astype(int) % count
    repeated = np.flatnonzero(np.bincount(positions) > 1)
    if len(repeated):
        raise BadValueError(f"unit {repeated[0]} is chosen more than once.")
    return positions
