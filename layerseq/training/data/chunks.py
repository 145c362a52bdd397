"""`Source`: what a run asks of its data, whether that is arrays or an iterable.

Batches come in chunks, each for one compiled call, so that Python need not run between two steps.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import Array, PyTree, describe
from layerseq.compiler import Chunk, Graph
from layerseq.errors import BadValueError
from layerseq.training.data import conversion
from layerseq.training.data.state import Generators

# How much of each array is read to tell it from others.
NUMBERS_OF_AN_ARRAY = 4 << 20
NUMBERS_OF_A_BATCH = 1 << 14

# A tuple or dict of arrays, or an iterable of batches.
Data = tuple[Any, ...] | Mapping[Any, Any] | Iterable[Any]


class Place(NamedTuple):
    """A position in the data: after `index` batches of an epoch, and `done` in all."""

    epoch: int
    index: int  # type: ignore[assignment]
    done: int


class Source:
    """Batches without end, epoch after epoch, from the user's `given` object.

    It has given `index` batches of epoch `epoch`, and `done` in all.
    """

    size: int | None = None  # examples
    steps: int | None = None  # batches in an epoch
    last_batch = "short"
    is_indexed = False  # whether any batch can be had without reading those before it
    may_draw = True  # whether reading runs the user's code
    is_exposed = False  # whether a callback may write to the data
    has_read = False  # from a stream
    prefetch = 0
    device: jax.Device | None = None  # where to keep the data, if not on the default device
    epoch = index = done = 0

    def __init__(self, name: str, given: object):
        self.name = name
        self.given = given
        self._generators: Generators | None = None

    @property
    def generators(self) -> Generators:
        """Those that reading may draw from."""
        if self._generators is None:
            self._generators = Generators({self.name: self.given})
        return self._generators

    @generators.setter
    def generators(self, generators: Generators) -> None:
        self._generators = generators

    @property
    def place(self) -> Place:
        """Where it stands."""
        return Place(self.epoch, self.index, self.done)

    def next_unread(self) -> Place:
        """Where the user's object stands, which is further on if it was read ahead."""
        return self.place

    def seek(self, epoch: int, index: int, done: int) -> None:
        """Goes to a position."""
        self.epoch, self.index, self.done = epoch, index, done

    def leave_pass(self) -> None:
        """Drops any open iterator, so that the next batch comes from a new one."""

    def go_back(self, done: int) -> None:
        """Goes back to where it had given so many batches."""
        back = self.done - done
        if self.steps and back > self.index:
            self.seek(*divmod(self.epoch * self.steps + self.index - back, self.steps), done)
        else:
            self.seek(self.epoch, max(0, self.index - back), done)

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        """The next batches: `most` of them, or up to the start of epoch `until`."""
        raise NotImplementedError

    def whole(self) -> Iterator[Chunk]:
        """The batches of one epoch, numbered from 0."""
        self.seek(self.epoch, 0, 0)
        return self.read(until=self.epoch + 1)

    def peek(self) -> Chunk:
        """A batch, without using it up or moving a generator."""
        raise NotImplementedError

    def distinct_chunks(self, steps: float) -> list[Chunk]:
        """A chunk for each batch shape in the next `steps` batches, as far as is known without reading."""
        return []

    def example(self) -> Chunk:
        """One batch of indexed data, which is the same wherever a run begins."""
        raise NotImplementedError

    def samples(self, batches: int) -> Iterator[Array]:
        """Arrays that tell this data from other data: all, or those of so many evenly spaced batches."""
        raise NotImplementedError

    def expose_to(self, code: Sequence[object]) -> None:
        """Announces callbacks. If they can write to the data, it `is_exposed`."""
        if code and self.is_indexed:
            self.is_exposed = id(self.given) in Graph(code, skip_data=True).numbers

    def look_ahead(self, steps: int) -> None:
        """Prepares the next batches of this `read`, while the device is busy with `steps` steps."""

    def close(self) -> None:
        """Ends any reading ahead."""


def spaced_numbers(count: int, most: int) -> range:
    """At most so many of the numbers below `count`, evenly spaced."""
    return range(0, count, math.ceil(count / most))


def chunk_of(arguments: PyTree, name: str) -> Chunk:
    """One ready batch, as a chunk that has its own copy of the arrays."""
    arguments = conversion.batch_of(arguments, name)
    spec, objects, leaves = Chunk.encode(arguments)
    lengths = tuple(conversion.lengths_in(arguments))
    if lengths and not any(lengths):
        raise BadValueError(f"{name} gave an empty batch: {describe(arguments)}.")
    arrays = [_own_array(leaf, name)[None] for leaf in leaves]
    return Chunk(spec, objects, arrays, rows=None, steps=1, room=1, first=0, lengths=lengths)


def _own_array(leaf: Array | float, name: str) -> Array:
    if isinstance(leaf, jax.Array):
        return leaf
    array = conversion.narrowed(np.asarray(leaf), name)
    # The source may refill the same array while this batch waits, or the device reads it.
    if np.may_share_memory(array, leaf):
        return array.copy()
    return array
