"""Refuses float64 data that float32, which JAX gives it, cannot carry: ids and timestamps."""

from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

import jax
import numpy as np
from numpy.typing import ArrayLike

from layerseq.errors import BadValueError

_LARGE = 2.0**24  # From here on, float32 cannot hold every whole number.
_MOST_ERROR = 0.01  # of a column's range
_NOISE = 1e-13  # A constant that was computed in float64 varies by up to this part of its size.
_SAMPLED_ROWS = 64
_MOST_ROWS_OF_A_FILE = 1 << 14


def require_distinct_integers(
    table: np.ndarray, name: str, labels: Sequence[Hashable], column_of: Callable[[int], ArrayLike]
) -> None:
    """Raises if two different integers in a column of a frame would become one number.

    `table` is the frame as one array. `column_of` gives a column as it was before that.
    """
    if not _is_rounded(table):
        return
    sizes = np.maximum(-np.fmin.reduce(table), np.fmax.reduce(table))
    for number in np.flatnonzero(sizes >= _LARGE).tolist():
        column = np.asarray(column_of(number))
        if column.dtype.kind in "iu":
            distinct = np.unique(column)
            if len(np.unique(distinct.astype(np.float32))) < len(distinct):
                _refuse(f"the column {labels[number]!r} of {name}", column)


def require_variation(array: np.ndarray, name: str, labels: Sequence[Hashable] | None) -> None:
    """Raises if rounding moves a value by over 1% of its column's range. Columns lie on the last axis."""
    if not _is_rounded(array):
        return
    table = array[:, None] if array.ndim == 1 else array
    for number in _narrow_columns(_spaced(table, _SAMPLED_ROWS)):
        column = table[..., number]
        if isinstance(array, np.memmap):
            column = _spaced(column, _MOST_ROWS_OF_A_FILE)
        if not _loses_range(column):
            continue
        place = f"an array of shape {array.shape} in {name}"
        if labels is not None:
            place = f"the column {labels[number]!r} of {name}"
        elif array.ndim > 1:
            place = f"column {number} of {place}"
        _refuse(place, column)


def _is_rounded(array: np.ndarray) -> bool:
    is_double = array.dtype.kind == "f" and array.dtype.itemsize > 4
    return bool(
        is_double and array.ndim and array.size and jax.dtypes.canonicalize_dtype(float).itemsize == 4
    )


def _spaced(array: np.ndarray, rows: int) -> np.ndarray:
    return array[:: max(1, len(array) // rows)]


def _narrow_columns(sample: np.ndarray) -> np.ndarray:
    """The columns that must be read in full. Any other has a wide enough range in these few rows alone."""
    axes = tuple(range(sample.ndim - 1))
    low, high = np.fmin.reduce(sample, axes), np.fmax.reduce(sample, axes)
    with np.errstate(all="ignore"):  # Infinities are for the check of each step to report.
        return np.flatnonzero((high - low) * _MOST_ERROR < np.maximum(-low, high) * np.finfo(np.float32).eps)


def _loses_range(column: np.ndarray) -> bool:
    values = column[np.abs(column) <= np.finfo(np.float32).max]
    if not values.size:
        return False
    spread = np.ptp(values)
    error = np.abs(values - values.astype(np.float32)).max()
    if error <= _MOST_ERROR * spread or spread <= _NOISE * np.abs(values).max():
        return False
    # In a small batch, two fractions may lie that close by chance.
    return len(np.unique(values)) > 2 or bool((values == np.round(values)).all())


def _refuse(place: str, column: np.ndarray) -> NoReturn:
    raise BadValueError(
        f"{place} runs from {np.nanmin(column)} to {np.nanmax(column)}, and float32, which JAX will give it, "
        "cannot tell such values apart. Subtract an offset first, as in t - t0, or pass ids as an integer "
        "array of their own, or set jax_enable_x64. If the differences do not matter, cast it yourself with "
        '.astype("float32").'
    )
