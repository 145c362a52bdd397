"""Chunks, which are several like batches for one compiled call, and what a source of them offers."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import Array, PyTree, is_key
from layerseq.compiler.graph.batches import ArgumentEncoder
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.specs import Spec, decode
from layerseq.errors import BadTypeError
from layerseq.paths import is_node
from layerseq.training.data.sketch import Sketch

# How much of each array of the data is read to tell it from other data.
SAMPLED_BYTES = 16 << 20
SAMPLED_NUMBERS = 4 << 20

# A tuple or dict of arrays, or an iterable of batches.
Data = tuple[Any, ...] | Mapping[Any, Any] | Iterable[Any]


class Chunk(NamedTuple):
    """`steps` batches, with `room` for more.

    Batch i is `leaf[rows[i]]` of each leaf. Without `rows` it is `leaf[i]`, or `leaf[0]` if there is no
    other.
    """

    spec: Spec
    objects: list[object]  # the things in a batch that are no arrays, and have an identity
    leaves: list[Array]
    rows: np.ndarray | None
    steps: int
    room: int
    first: int  # how many batches came before
    lengths: tuple[int, ...]  # of the arrays and lists in a batch

    def abstract_batch(self) -> PyTree:
        """One batch, with shapes and dtypes in place of its arrays."""
        examples = () if self.rows is None else self.rows.shape[1:]
        types = [jax.ShapeDtypeStruct((*examples, *leaf.shape[1:]), leaf.dtype) for leaf in self.leaves]
        return decode(self.spec, iter(types), self.objects)

    def arrays_of(self, number: int) -> list[Array]:
        """The arrays of one batch."""
        if self.rows is not None:
            return [leaf[self.rows[number]] for leaf in self.leaves]
        return [leaf[min(number, len(leaf) - 1)] for leaf in self.leaves]


def encode_batch(batch: PyTree) -> tuple[Spec, list[object], list[Any]]:
    """A batch's spec, objects, and arrays or numbers."""
    encoder = ArgumentEncoder()
    spec = encoder.encode(batch, Mode.TREE)
    if any(map(is_node, encoder.nodes)):
        raise BadTypeError("a batch holds an NNX module or Variable. Make it part of the model instead.")
    return spec, encoder.nodes, encoder.leaves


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

    def forms(self, steps: float) -> list[Chunk]:
        """A chunk of each form among the next so many batches, as far as that is known without reading."""
        return []

    def example(self) -> Chunk | None:
        """One batch that is the same for every start of a run, if there is one by now."""
        raise NotImplementedError

    def sketches(self) -> list[Sketch] | None:
        """What tells this data from other data, where that can be read without harm."""
        raise NotImplementedError

    def checksum(self) -> int | None:
        """What files of format 2 have in place of the sketches."""
        raise NotImplementedError

    def expose_to(self, code: Sequence[object]) -> None:
        """Tells that this code will run between reads, and may write to the data."""

    def expect(self, steps: int) -> None:
        """Tells that no read will be longer than this."""

    def look_ahead(self, steps: int) -> None:
        """Uses the time in which the device works on so many steps to prepare the next of this `read`."""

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
