"""Random projections of arrays, by which a checkpoint recognises its data and weights.

A hash would not do: two machines may differ in the last bits of the same computation.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.arrays import Array, is_key
from layerseq.devices import put

_ROW = 1021  # A prime, so that the columns of the data do not line up with it.
_SUMS = 3
# What rounding may do, as a part of a column's size.
_TOLERANCE = 1e-5
_NARROW_TOLERANCE = 1e-3  # to 16-bit numbers


class Sketch(NamedTuple):
    """An array's shape, some weighted sums of it, and by how much each sum may be off."""

    shape: list[int]
    sums: list[float]
    slack: float

    def matches(self, other: "Sketch") -> bool:
        """Whether the two arrays are the same but for rounding."""
        slack = max(self.slack, other.slack)
        return self.shape == other.shape and bool(
            np.allclose(self.sums, other.sums, 0, slack, equal_nan=True)
        )

    def followed_by(self, others: Iterable["Sketch"]) -> "Sketch":
        """The sketch of a sequence of arrays, which begins as `NOTHING`. Its `shape` is a hash of theirs."""
        (shapes,), sums, slack = self
        for other in others:
            shapes = zlib.crc32(str(other.shape).encode(), shapes)
            weight = 2 + math.sin(shapes)  # It differs from one to the next, so that their order counts.
            sums = [total + weight * part for total, part in zip(sums, other.sums, strict=True)]
            slack = math.hypot(slack, weight * other.slack)
        return Sketch([shapes], sums, slack)


NOTHING = Sketch([0], [0.0] * _SUMS, 0.0)
# Makes the sketch of about so many of an array's numbers, from evenly spaced rows.
Sketcher = Callable[[Array, int], Sketch]


def sketch_of(array: Array, most_numbers: int) -> Sketch:
    """Integers count exactly. Floats count by their own column's size, so a large column hides no other."""
    array = _on_host(array)
    rows = np.atleast_1d(array)[:: array.size // most_numbers + 1]
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        checksum = zlib.crc32(rows.astype("<i8").tobytes())
        return Sketch([*array.shape, checksum], NOTHING.sums, 0.0)
    table = _real(rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 and rows.size else 1))
    sizes = np.sqrt(np.einsum("ij,ij->j", table, table) / max(1, len(table)))
    sizes[sizes == 0] = 1
    sums = _sums(table / sizes + np.log(sizes))
    return Sketch(list(array.shape), sums, _tolerance(array) * math.sqrt(table.size))


def format_3_sketch(array: Array, most_numbers: int) -> Sketch:
    """The sketch that files of format 3 have, in which numbers count by the size of the whole array."""
    array = _on_host(array)
    numbers = np.atleast_1d(array)[:: array.size // most_numbers + 1].reshape(-1)
    numbers = _real(numbers[:: numbers.size // (2 * most_numbers) + 1])
    return Sketch(list(array.shape), _sums(numbers), _tolerance(array) * float(np.linalg.norm(numbers)))


def _on_host(array: Array) -> np.ndarray:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:  # It is split over processes.
        assert isinstance(array.sharding, NamedSharding)
        array = put(array, NamedSharding(array.sharding.mesh, PartitionSpec())).addressable_data(0)
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    return np.asarray(array)


def _tolerance(array: np.ndarray) -> float:
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return _NARROW_TOLERANCE if is_narrow else _TOLERANCE


def _real(numbers: np.ndarray) -> np.ndarray:
    """Finite numbers in float64, with the imaginary parts after the real ones."""
    if np.iscomplexobj(numbers):
        numbers = np.concatenate([numbers.real, numbers.imag])
    numbers = numbers.astype(float)
    numbers[~(np.abs(numbers) < 1e30)] = 0.5  # Larger ones would hide all others, or overflow.
    return numbers


def _sums(numbers: np.ndarray) -> list[float]:
    matrix = np.zeros((math.ceil(numbers.size / _ROW), _ROW))
    matrix.reshape(-1)[: numbers.size] = numbers.reshape(-1)
    return ((matrix @ _column_weights()) * _weights(len(matrix))).sum(0).tolist()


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
