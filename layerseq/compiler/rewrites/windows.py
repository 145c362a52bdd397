"""Slides a window over an array with slices, which XLA fuses and vectorizes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from layerseq.arrays import Shape

Padding = Sequence[tuple[int, int]]


class Window(NamedTuple):
    """Its entries lie `dilations` apart. It has `positions` places along each axis, `strides` apart."""

    shape: Shape
    dilations: Sequence[int]
    positions: Shape
    strides: Sequence[int]

    def swapped(self) -> "Window":
        """The same entries of the array, with the roles of a window's entries and of its places exchanged."""
        return Window(self.positions, self.strides, self.shape, self.dilations)

    def spans(self) -> Iterator[tuple[list[int], list[int]]]:
        """For each entry of the window, in row-major order, the start and the end of what it passes over."""
        for entry in itertools.product(*map(range, self.shape)):
            starts = [index * dilation for index, dilation in zip(entry, self.dilations, strict=True)]
            extents = zip(starts, self.positions, self.strides, strict=True)
            yield starts, [start + (count - 1) * stride + 1 for start, count, stride in extents]

    def slices(self, array: jax.Array) -> list[jax.Array]:
        """For each entry of the window, the array's value there at every position."""
        return [lax.slice(array, starts, ends, self.strides) for starts, ends in self.spans()]


def padded(array: jax.Array, value: float, padding: Padding, dilations: Sequence[int]) -> jax.Array:
    """An array with `value` around it and, with dilations, between its entries."""
    widths = [(low, high, dilation - 1) for (low, high), dilation in zip(padding, dilations, strict=True)]
    return lax.pad(array, np.array(value, array.dtype), widths) if np.any(widths) else array
