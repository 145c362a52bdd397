"""Cuts batches from arrays.

Arrays that fit are put on the device once, and a chunk holds only the indices of its examples, so that a step
waits for no transfer. Larger ones are streamed: each chunk's examples are gathered on the host.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Array, is_key, is_writable
from layerseq.compiler import Chunk, Graph
from layerseq.training.data import conversion
from layerseq.training.data.examples import Examples

# Arrays up to this size are put on the device once. Larger ones, and files, are sent batch by batch.
MOST_BYTES_ON_DEVICE = 512 << 20
# For each array. From twice this, XLA splits the gather of a batch among threads, which slows a tiny step.
_FEWEST_BYTES_ON_DEVICE = 256 << 10
# The limits of one chunk.
_MOST_STEPS = 4096
_MOST_INDICES = 1 << 17
_MOST_STREAMED_STEPS = 128
_FEWEST_STREAMED_BYTES = 1 << 20
_MOST_STREAMED_BYTES = 16 << 20


class Arrays(Examples):
    """Arrays, cut along the first axis. `seed` shuffles them; `stream` keeps them off the device."""

    may_draw = False

    def __init__(
        self, name: str, data: tuple[Any, ...], batch_size: int | None, seed: int | None, stream: bool
    ):
        self._columns: list[object] = []  # the user's own objects

        def convert(value: object) -> Array:
            self._columns.append(value)
            return conversion.column_of(value, name, stream)

        converted = conversion.map_leaves(convert, data, lambda node: isinstance(node, list))
        self._spec, self._objects, self._leaves = Chunk.encode(converted)
        size = conversion.common_length([len(leaf) for leaf in self._leaves], name)
        super().__init__(name, None, size, batch_size, seed)

        on_host = [leaf for leaf in self._leaves if isinstance(leaf, np.ndarray)]
        total_bytes = sum(leaf.size * conversion.narrow_dtype(leaf).itemsize for leaf in on_host)
        has_file = any(isinstance(leaf, np.memmap) for leaf in on_host)
        self._is_streamed = stream or has_file or total_bytes > MOST_BYTES_ON_DEVICE
        self._room = self._most_steps(total_bytes)
        self._on_device: list[Array] | None = None
        self._left = 0  # batches that the present `read` has yet to give
        self._next: Chunk | None = None  # its next chunk, if that was prepared ahead

    def _most_steps(self, total_bytes: int) -> int:
        """How many batches a chunk has room for. All chunks have the same, so that one program serves."""
        if self._is_one_batch:
            return _MOST_STEPS
        if not self._is_streamed:
            return max(1, min(_MOST_STEPS, _MOST_INDICES // self._batch_size))
        batch_bytes = max(1, total_bytes // self.size * self._batch_size)
        wanted = max(_FEWEST_STREAMED_BYTES // batch_bytes, _power_of_two_from(self.steps))
        return max(1, min(wanted, _MOST_STREAMED_STEPS, _MOST_STREAMED_BYTES // batch_bytes))

    def expose_to(self, code: Sequence[object]) -> None:
        writable = [leaf for leaf in self._leaves if is_writable(leaf)]
        if not writable or self._is_streamed:
            return
        reached = Graph(code).nodes
        arrays = [node for node in reached if isinstance(node, np.ndarray)]
        reaches_given = not set(map(id, reached)).isdisjoint(map(id, self._columns))
        shares_memory = any(np.may_share_memory(array, leaf) for array in arrays for leaf in writable)
        self.is_exposed = reaches_given or shares_memory

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        if self.is_exposed:  # The copy on the device may be out of date.
            self._on_device = None
        self._next = None
        left = self._steps_to(most, until)
        while left > 0:
            chunk = self._next or self._chunk(left)
            self._next = None
            left -= chunk.steps
            self._left = left
            self._advance(chunk.steps)
            yield chunk

    def peek(self) -> Chunk:
        return self._chunk(1)

    def example(self) -> Chunk:
        size = self._batch_size
        leaves = [conversion.narrowed(leaf[None, :size], self.name) for leaf in self._leaves]
        return Chunk(self._spec, self._objects, leaves, rows=None, steps=1, room=1, first=0, lengths=(size,))

    def samples(self, batches: int) -> Iterator[Array]:
        return iter(self._leaves)

    def look_ahead(self, steps: int) -> None:
        if not self._is_one_batch:
            for epoch in range(self.epoch, self.epoch + math.ceil(steps / self.steps)):
                self._order_of(epoch)
        if self._is_streamed and self._left and self._next is None:
            # Broad, since this only saves time: any error, such as for a file's integers that do not fit,
            # comes again when the chunk is due, after the steps before it.
            with contextlib.suppress(Exception):
                self._next = self._chunk(self._left)

    def distinct_chunks(self, steps: float) -> list[Chunk]:
        if steps < 1:
            return []
        index = self.index
        short_index = self._epoch_size // self._batch_size
        try:
            chunks = [self._chunk(1)]
            if index < short_index < min(self.steps, index + steps):
                self.index = short_index
                chunks.append(self._chunk(1))
        finally:
            self.index = index
        return chunks

    def _chunk(self, most: int) -> Chunk:
        """The next batches of one shape. A short last batch keeps its size, and so is a chunk of its own."""
        steps = min(most, self._room)
        if self._is_one_batch:
            leaves = self._whole_arrays()
            return Chunk(self._spec, self._objects, leaves, None, steps, self._room, self.done, (self.size,))
        full_batches, short_size = divmod(self._epoch_size, self._batch_size)
        if self.index == full_batches:
            steps = 1
            rows = self._order_of(self.epoch)[None, -short_size:]
        else:
            if short_size:
                steps = min(steps, full_batches - self.index)
            rows = self._full_rows(steps)
        chunk = Chunk(self._spec, self._objects, [], rows, steps, len(rows), self.done, rows.shape[1:])
        if self._is_streamed:
            leaves = [self._gathered(leaf, rows, steps) for leaf in self._leaves]
            return chunk._replace(leaves=leaves, rows=None)
        return chunk._replace(leaves=self._whole_arrays())

    def _full_rows(self, steps: int) -> np.ndarray:
        """The examples of each of the next full batches, through as many epochs as it takes."""
        per_epoch = self._epoch_size // self._batch_size
        rows = np.zeros((self._room, self._batch_size), np.int32 if self.size < 2**31 else np.int64)
        epoch, start, filled = self.epoch, self.index, 0
        while filled < steps:
            batches = self._order_of(epoch)[: per_epoch * self._batch_size].reshape(per_epoch, -1)
            taken = batches[start : start + steps - filled]
            rows[filled : filled + len(taken)] = taken
            epoch, start, filled = epoch + 1, 0, filled + len(taken)
        return rows

    def _whole_arrays(self) -> list[Array]:
        """All the data: on the device unless it is streamed, and as a list of one batch if it is one."""
        if self._on_device is not None:
            return self._on_device
        arrays = self._leaves
        if self._is_one_batch:
            arrays = [array[None] for array in arrays]
        arrays = [conversion.narrowed(array, self.name) for array in arrays]
        if not self._is_streamed:
            arrays = [self._placed(array) for array in arrays]
            self._on_device = arrays
        return arrays

    def _placed(self, array: Array) -> jax.Array:
        """An array on the device. Its length is rounded up, so that one program serves for like data sets."""
        if self._is_one_batch or is_key(array) or not array.size:
            return conversion.to_device(array, self.device, len(array))
        if array.nbytes > _FEWEST_BYTES_ON_DEVICE and isinstance(array, jax.Array):  # A copy would cost more.
            return conversion.to_device(array, self.device, len(array))
        unit = max(
            1, _FEWEST_BYTES_ON_DEVICE * self.size // array.nbytes, _power_of_two_from(self.size) // 16
        )
        return conversion.to_device(np.asarray(array), self.device, math.ceil(self.size / unit) * unit)

    def _gathered(self, leaf: Array, rows: np.ndarray, steps: int) -> Array:
        """The first `steps` batches of one array, with room for the rest."""
        if not isinstance(leaf, np.ndarray):
            return leaf[rows]
        used = rows[:steps]
        first, last = used[0, 0], used[-1, -1]
        if self._seed is None and last - first + 1 == used.size:  # A slice copies nothing.
            taken = leaf[first : last + 1].reshape(*used.shape, *leaf.shape[1:])
        else:
            taken = leaf[used]
        narrowed = conversion.narrowed(taken, self.name)
        if steps == len(rows):
            return narrowed
        padded = np.empty((len(rows), *narrowed.shape[1:]), narrowed.dtype)
        padded[:steps] = narrowed
        return padded


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
