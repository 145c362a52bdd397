"""Refuses float64 data whose variation would not survive the cast to float32."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from layerseq.errors import BadValueError

# A column is lost if rounding moves a value by more than this share of the column's range.
_MOST_ERROR = 0.01
# From here on, float32 cannot hold every whole number.
_LARGE = 2.0**24
# Integers are lost if more than this share of the distinct ones merge with another.
_MOST_MERGED = 0.1
# Fewer values than this may lie close together by chance.
_FEWEST_LARGE_ROWS = 4
_FEWEST_SMALL_VALUES = 8
# Up to this relative range, a column is a constant with the rounding errors of float64.
_LARGE_NOISE = 1e-15
_SMALL_NOISE = 1e-11
# A few rows clear ordinary data. Only a column that they do not clear is read, and a file only in part.
_SAMPLED_ROWS = 64
_MOST_ROWS_OF_A_FILE = 1 << 14


def require_spread(array: np.ndarray, name: str, labels: tuple[Hashable, ...] | None, frame: Any) -> None:
    """Raises if float32 loses a column of `array`, which is an entry of its last axis.

    `frame` is the pandas DataFrame that the array was made from, or None.
    """
    is_double = array.dtype.kind == "f" and array.dtype.itemsize > 4
    if not is_double or not array.ndim or not array.size:
        return
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return
    table = array[:, None] if array.ndim == 1 else array
    for number in _doubtful_columns(table):
        column = table[..., number]
        if isinstance(array, np.memmap):
            column = _spaced(column, _MOST_ROWS_OF_A_FILE)
        is_lost = _loses_range(column)
        if frame is not None and frame.dtypes.iloc[number].kind in "iu":
            column = frame.iloc[:, number].to_numpy()  # Above 2**53, float64 has merged them already.
            is_lost = is_lost or _merges(column)
        if not is_lost:
            continue
        place = f"an array of shape {array.shape} in {name}"
        if labels is not None:
            place = f"the column {labels[number]!r} of {name}"
        elif array.ndim > 1:
            place = f"column {number} of {place}"
        raise BadValueError(
            f"{place} runs from {np.nanmin(column)} to {np.nanmax(column)}, and float32, which JAX will "
            "give it, cannot tell such values apart. Subtract an offset first, as in t - t0, or pass ids as "
            "an integer array of their own, or set jax_enable_x64. If the differences do not matter, cast "
            'it yourself with .astype("float32").'
        )


def _spaced(array: np.ndarray, rows: int) -> np.ndarray:
    return array[:: max(1, len(array) // rows)]


def _doubtful_columns(table: np.ndarray) -> np.ndarray:
    """The columns that are large, or vary little for their size, in a sample of the rows."""
    sample = _spaced(table, _SAMPLED_ROWS)
    axes = tuple(range(table.ndim - 1))
    low, high = np.fmin.reduce(sample, axes), np.fmax.reduce(sample, axes)
    size = np.maximum(-low, high)
    with np.errstate(all="ignore"):  # Infinities are for the check of each step to report.
        is_narrow = (high > low) & ((high - low) * _MOST_ERROR < size * np.finfo(np.float32).eps)
    return np.flatnonzero(is_narrow | (size >= _LARGE))


def _loses_range(column: np.ndarray) -> bool:
    values = column[np.abs(column) <= np.finfo(np.float32).max]
    if values.size < _FEWEST_LARGE_ROWS:
        return False
    low, high = values.min(), values.max()
    size, spread = max(-low, high), high - low
    if np.abs(values - values.astype(np.float32)).max() <= _MOST_ERROR * spread:
        return False
    if size >= _LARGE:
        return bool(spread > _LARGE_NOISE * size)
    return bool(spread > _SMALL_NOISE * size) and len(np.unique(values)) >= _FEWEST_SMALL_VALUES


def _merges(integers: np.ndarray) -> bool:
    if len(integers) < _FEWEST_LARGE_ROWS:
        return False
    distinct = np.unique(integers)
    return len(np.unique(distinct.astype(np.float32))) < (1 - _MOST_MERGED) * len(distinct)
