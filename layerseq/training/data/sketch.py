"""Random projections of arrays, by which a checkpoint recognises its data and weights.

A hash would not do: two machines may differ in the last bits of the same computation.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, is_key

_ROW = 1021  # A prime, so that the columns of the data do not line up with it.
_SUMS = 3
# As parts of an array's norm.
_TOLERANCE = 1e-5
_NARROW_TOLERANCE = 1e-3  # of 16-bit numbers


class Sketch(NamedTuple):
    """An array's shape, some weighted sums of it, and by how much each sum may be off."""

    shape: list[int]
    sums: list[float]
    slack: float

    def matches(self, other: "Sketch") -> bool:
        """Whether the two arrays are the same but for rounding."""
        slack = max(self.slack, other.slack)
        return self.shape == other.shape and bool(np.allclose(self.sums, other.sums, rtol=0, atol=slack))


def sketch_of(array: Array, most_numbers: int, tolerance: float = _TOLERANCE) -> Sketch:
    """The sketch of about so many of an array's numbers, from evenly spaced rows."""
    if is_key(array):
        array = jax.random.key_data(array)
    shape = list(np.shape(array))
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        tolerance = max(tolerance, _NARROW_TOLERANCE)
    numbers = _sampled(np.atleast_1d(np.asarray(array)), most_numbers)
    matrix = np.zeros((math.ceil(numbers.size / _ROW), _ROW))
    matrix.reshape(-1)[: numbers.size] = numbers
    # Larger numbers would hide all others, or overflow in the norm.
    matrix[~(np.abs(matrix) < 1e30)] = 0.5
    sums = ((matrix @ _column_weights()) * _weights(len(matrix))).sum(0)
    return Sketch(shape, sums.tolist(), tolerance * float(np.linalg.norm(matrix)))


def _sampled(array: np.ndarray, most_numbers: int) -> np.ndarray:
    numbers = array[:: array.size // most_numbers + 1].reshape(-1)
    numbers = numbers[:: numbers.size // (2 * most_numbers) + 1]  # A single row may be too long.
    if np.iscomplexobj(numbers):
        return np.concatenate([numbers.real, numbers.imag])
    return numbers


def _weights(count: int) -> np.ndarray:
    """Numbers that look random. They are in files, and NumPy does not promise that its generators stay."""
    return np.sin(np.arange(1, count * _SUMS + 1, dtype=float) ** 2).reshape(count, _SUMS)


@functools.cache
def _column_weights() -> np.ndarray:
    return _weights(_ROW)


def all_match(ours: Sequence[Sketch], theirs: Sequence[Sketch]) -> bool:
    """Whether two lists of arrays are the same but for rounding."""
    return len(ours) == len(theirs) and all(map(Sketch.matches, ours, theirs))


def from_json(items: Iterable[Sequence[Any]]) -> list[Sketch]:
    """Sketches, from the lists that JSON makes of them."""
    return [Sketch(*item) for item in items]
