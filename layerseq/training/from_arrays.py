"""Batches that are cut from arrays."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Leaf, describe, is_key
from layerseq.errors import BadValueError
from layerseq.graph import kinds
from layerseq.graph.graph import Graph
from layerseq.training import inputs
from layerseq.training.batches import SAMPLED_BYTES, Chunk, Data, Source, checksum, encode_batch

# Arrays up to this size are put on the device once. Larger ones, and files, are sent batch by batch.
MOST_BYTES_ON_DEVICE = 512 << 20
_MOST_STEPS = 4096
_MOST_INDICES = 1 << 17
_MOST_STREAMED_STEPS = 128
_STREAMED_BYTES = 1 << 20, 16 << 20  # the least and the most in a chunk that has several batches


class Arrays(Source):
    """A tuple of arrays, cut along the first axis."""

    size: int
    steps: int

    def __init__(
        self, name: str, data: tuple[Data, ...], batch_size: int | None, seed: int | None, stream: bool
    ):
        def convert(value: Any) -> Any:
            try:
                array = inputs.as_array(np.asarray(value) if isinstance(value, list) else value, name)
            except ValueError as error:
                raise BadValueError(f"{name} has a list that is no rectangular array: {error}") from None
            if not np.ndim(array):
                raise BadValueError(
                    f"{name} has {describe(value)}, with no axis of examples to cut batches from."
                )
            if not isinstance(array, np.memmap):
                inputs.require_fitting(array, name)
            self._given.append(value)
            is_here = (
                isinstance(array, jax.Array)
                and not stream
                and array.sharding.num_devices == 1
                and not array.committed
            )
            return array if is_here or is_key(array) or isinstance(array, np.ndarray) else np.asarray(array)

        self._name, self._seed, self._given = name, seed, list[Any]()
        self._spec, self._objects, self._leaves = encode_batch(
            inputs.map_leaves(convert, data, lambda n: isinstance(n, list))
        )
        lengths = [len(leaf) for leaf in self._leaves]
        if len(set(lengths)) > 1:
            raise BadValueError(
                f"the arrays in {name} have unequal lengths {lengths}; each needs one row per example."
            )
        if not any(lengths):
            raise BadValueError(f"{name} is empty: it has no examples.")
        self.size = lengths[0]
        self._batch = min(batch_size or self.size, self.size)
        self.steps = -(-self.size // self._batch)
        on_host = [leaf for leaf in self._leaves if isinstance(leaf, np.ndarray)]
        size = sum(leaf.size * inputs.narrow_dtype(leaf).itemsize for leaf in on_host)
        self._is_streamed = (
            stream or size > MOST_BYTES_ON_DEVICE or any(isinstance(a, np.memmap) for a in on_host)
        )
        if self._is_streamed and self.steps > 1:
            least, most = (limit // max(1, size // self.steps) for limit in _STREAMED_BYTES)
            self._room = max(
                1, min(_MOST_STREAMED_STEPS, most, max(least, 1 << (self.steps - 1).bit_length()))
            )
        else:
            self._room = (
                _MOST_STEPS if self.steps == 1 else max(1, min(_MOST_STEPS, _MOST_INDICES // self._batch))
            )
        self._on_device: list[jax.Array] | None = None
        self._is_exposed = False
        self._orders: dict[int, np.ndarray] = {}

    def expose_to(self, code: Any) -> None:
        on_host = [leaf for leaf in self._leaves if kinds.is_writable(leaf)]
        if on_host and not self._is_streamed:
            nodes = Graph(code).nodes
            arrays = [node for node in nodes if isinstance(node, np.ndarray)]
            self._is_exposed = not set(map(id, nodes)).isdisjoint(map(id, self._given)) or any(
                np.may_share_memory(array, leaf) for array in arrays for leaf in on_host
            )

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        if self._is_exposed:
            self._on_device = None
        left = int(min(most, (until - self.epoch) * self.steps - self.index))
        while left > 0:
            chunk = self._chunk(left)
            left -= chunk.steps
            epochs, index = divmod(self.index + chunk.steps, self.steps)
            self.seek(self.epoch + epochs, index, self.done + chunk.steps)
            self._orders = {
                epoch: order for epoch, order in self._orders.items() if epoch >= self.epoch or epoch < 0
            }
            yield chunk

    def peek(self) -> Chunk:
        return self._chunk(1)

    def fingerprint(self) -> int:
        return checksum(self._leaves, SAMPLED_BYTES)

    def _chunk(self, most: int) -> Chunk:
        """The next like batches. A short last batch keeps its own size."""
        full, spare = divmod(self.size, self._batch)
        steps, room = min(most, self._room), self._room
        if self.steps == 1:
            return Chunk(
                self._spec, self._objects, self._arrays(), None, steps, room, self.done, (self.size,)
            )
        if self.index == full:
            rows, steps, room = self._rows_of(self.epoch)[None, -spare:], 1, 1
        else:
            steps = min(steps, full - self.index) if spare else steps
            rows = np.zeros((room, self._batch), np.int32 if self.size < 2**31 else np.int64)
            filled, start = 0, self.index
            for epoch in range(self.epoch, self.epoch + (start + steps - 1) // full + 1):
                part = self._rows_of(epoch)[: full * self._batch].reshape(full, -1)[
                    start : start + steps - filled
                ]
                rows[filled : filled + len(part)], filled, start = part, filled + len(part), 0
        if not self._is_streamed:
            return Chunk(
                self._spec, self._objects, self._arrays(), rows, steps, room, self.done, rows.shape[1:]
            )
        leaves = [self._gathered(leaf, rows, steps) for leaf in self._leaves]
        return Chunk(self._spec, self._objects, leaves, None, steps, room, self.done, rows.shape[1:])

    def expect(self, steps: int) -> None:
        self._room = min(self._room, max(_MOST_STREAMED_STEPS, 1 << (steps - 1).bit_length()))

    def look_ahead(self, steps: int) -> None:
        for epoch in range(self.epoch, self.epoch + -(-steps // self.steps)) if self.steps > 1 else ():
            self._rows_of(epoch)

    def _rows_of(self, epoch: int) -> np.ndarray:
        epoch = -1 if self._seed is None else epoch
        if epoch not in self._orders:
            random = None if self._seed is None else np.random.default_rng([self._seed, epoch])
            self._orders[epoch] = np.arange(self.size) if random is None else random.permutation(self.size)
        return self._orders[epoch]

    def _arrays(self) -> list[Any]:
        """All the data: on the device unless it is streamed, and as a list of one batch if it is one."""
        if self._on_device is not None:
            return self._on_device
        arrays = [
            inputs.narrowed(leaf[None] if self.steps == 1 else leaf, self._name) for leaf in self._leaves
        ]
        if not self._is_streamed:
            arrays = self._on_device = list(map(inputs.to_device, arrays))
        return arrays

    def _gathered(self, leaf: Leaf, rows: np.ndarray, steps: int) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf[rows]
        if self._seed is None and rows[steps - 1, -1] - rows[0, 0] + 1 == rows[:steps].size:
            taken = leaf[rows[0, 0] : rows[steps - 1, -1] + 1].reshape(steps, rows.shape[1], *leaf.shape[1:])
        else:
            taken = leaf[rows[:steps]]
        taken = inputs.narrowed(taken, self._name)
        if steps == len(rows):
            return taken
        padded = np.empty((len(rows), *taken.shape[1:]), taken.dtype)
        padded[:steps] = taken
        return padded
