"""`Source`: what a run asks of its data, whether that is arrays or an iterable.

Batches come in chunks, each for one compiled call, so that Python need not run between two steps.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Array, is_key
from layerseq.compiler import Chunk
from layerseq.training.data.sketch import Sketch

# How much of each array of the data is read to tell it from other data.
SAMPLED_BYTES = 16 << 20
SAMPLED_NUMBERS = 4 << 20

# A tuple or dict of arrays, or an iterable of batches.
Data = tuple[Any, ...] | Mapping[Any, Any] | Iterable[Any]


class Source:
    """Batches without end, epoch after epoch.

    It has given `index` batches of epoch `epoch`, and `done` in all.
    """

    size: int | None = None  # examples
    steps: int | None = None  # batches in an epoch
    is_indexed = False  # whether any batch can be had without reading those before it
    device: jax.Device | None = None  # where to keep the data, if not on the default device
    epoch = index = done = 0

    def seek(self, epoch: int, index: int, done: int) -> None:
        """Goes to a position."""
        self.epoch, self.index, self.done = epoch, index, done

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
        """The first batch of the next epoch, without using it up."""
        raise NotImplementedError

    def distinct_chunks(self, steps: float) -> list[Chunk]:
        """A chunk for each batch shape in the next `steps` batches, as far as is known without reading."""
        return []

    def example(self) -> Chunk | None:
        """One batch that is the same for every start of a run, if there is one by now."""
        raise NotImplementedError

    def sketches(self) -> list[Sketch] | None:
        """What tells this data from other data, where that can be read without harm."""
        raise NotImplementedError

    def checksum(self) -> int | None:
        """What checkpoints of format 2 have in place of the sketches."""
        raise NotImplementedError

    def expose_to(self, code: Sequence[object]) -> None:
        """Announces callbacks, which may write to the data and so outdate a copy on the device."""

    def expect(self, steps: int) -> None:
        """Announces that no read will be longer than this, so that chunks need no more room."""

    def look_ahead(self, steps: int) -> None:
        """Prepares the next batches of this `read`, while the device is busy with `steps` steps."""

    def close(self) -> None:
        """Ends any reading ahead."""


def checksum(arrays: Iterable[Array], most_bytes: int) -> int:
    """A checksum of evenly spaced rows, up to so many bytes of each array."""
    total = 0
    for array in arrays:
        if is_key(array):
            array = jax.random.key_data(array)
        if array.ndim:
            array = array[:: array.nbytes // most_bytes + 1]
        total = zlib.crc32(np.asarray(array).tobytes(), total)
    return total
