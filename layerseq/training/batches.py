"""Turns the user's data into chunks: several like batches, for one compiled call."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import Leaf, describe, is_key
from layerseq.errors import BadTypeError, BadValueError
from layerseq.graph import kinds
from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.graph import Graph
from layerseq.graph.specs import Spec, decode
from layerseq.paths import is_node
from layerseq.training import inputs
from layerseq.training.prefetch import read_ahead

# Arrays up to this size are put on the device once. Larger ones, and files, are sent batch by batch.
MOST_BYTES_ON_DEVICE = 512 << 20
_MOST_STEPS = 4096
_MOST_INDICES = 1 << 17
_MOST_STREAMED_STEPS = 128
_STREAMED_BYTES = 1 << 20, 16 << 20  # the least and the most in a chunk that has several batches
_SAMPLED_BYTES = 16 << 20


class Chunk(NamedTuple):
    """`steps` batches, with `room` for more.

    Batch i is `leaf[rows[i]]` of each leaf. Without `rows` it is `leaf[i]`, or `leaf[0]` if there is no
    other.
    """

    spec: Spec
    objects: list[Any]  # the things in a batch that are no arrays, and have an identity
    leaves: list[Leaf]
    rows: Any
    steps: int
    room: int
    first: int  # how many batches came before
    lengths: tuple[int, ...]  # of the arrays and lists in a batch

    def form(self) -> Any:
        """One batch, with abstract arrays."""
        size = () if self.rows is None else self.rows.shape[1:]
        shapes = [jax.ShapeDtypeStruct((*size, *leaf.shape[1:]), leaf.dtype) for leaf in self.leaves]
        return self.filled(shapes)

    def filled(self, leaves: list[Leaf]) -> Any:
        """One batch, with these arrays."""
        return decode(self.spec, iter(leaves), self.objects)

    def batch(self, number: int) -> list[Any]:
        """The arrays of one batch."""
        return [
            leaf[min(number, len(leaf) - 1) if self.rows is None else self.rows[number]]
            for leaf in self.leaves
        ]


def _encode(batch: Any) -> tuple[Spec, list[Any], list[Any]]:
    encoder = Encoder()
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
    epoch = index = done = 0

    def seek(self, epoch: int, index: int, done: int) -> None:
        """Goes to a position."""
        self.epoch, self.index, self.done = epoch, index, done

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

    def fingerprint(self) -> int | None:
        """A checksum of a sample of the data, where that can be read without harm."""
        return None

    def expose_to(self, code: Any) -> None:
        """Tells that this code will run between reads, and may write to the data."""

    def expect(self, steps: int) -> None:
        """Tells that no read will be longer than this."""

    def look_ahead(self, steps: int) -> None:
        """Uses the time in which the device works to prepare about as many steps, if that reads no data."""

    def close(self) -> None:
        """Ends any reading ahead."""


class Arrays(Source):
    """A tuple of arrays, cut along the first axis."""

    size: int
    steps: int

    def __init__(
        self, name: str, data: tuple[Any, ...], batch_size: int | None, seed: int | None, stream: bool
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
        self._spec, self._objects, self._leaves = _encode(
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
        return _checksum(self._leaves, _SAMPLED_BYTES)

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


class Batches(Source):
    """Any other iterable of batches. It is read ahead only by `prefetch` batches."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int):
        self._name, self._data, self._prefetch = name, data, prefetch
        self._open: Any = None
        try:
            self.steps = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        if self.steps == 0:
            raise BadValueError(f"{name} is empty: it has no batches.")

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        stop = self.done + most
        while self.done < stop and self.epoch < until:
            if self._open is None:
                # After a resume, an iterator goes on from where it is, and anything else starts again.
                passed = 0 if isinstance(self._data, Iterator) else self.index
                self._open = read_ahead(
                    map(self._chunk, itertools.islice(self._data, passed, None)), self._prefetch
                )
            chunk = next(self._open, None)
            if chunk is not None:
                self.seek(self.epoch, self.index + 1, self.done + 1)
                yield chunk._replace(first=self.done - 1)
            elif self.index:
                self.close()
                self.seek(self.epoch + 1, 0, self.done)
            else:
                raise self._empty()

    def _empty(self) -> BadValueError:
        if isinstance(self._data, Iterator) and self.done:
            return BadValueError(f"{self._name} is an iterator that ran out after {self.done} batches.")
        hint = " It may hand out a generator that is spent; make a new one in __iter__." * (self.epoch > 0)
        return BadValueError(f"{self._name} is empty: it gave no batches in epoch {self.epoch + 1}.{hint}")

    def peek(self) -> Chunk:
        iterator = iter(self._data)
        for batch in iterator:
            if iterator is self._data:
                self._data = itertools.chain([batch], iterator)
            return self._chunk(batch)
        raise self._empty()

    def fingerprint(self) -> int | None:
        if not isinstance(self._data, Sequence):
            return None
        sample = [self._data[number] for number in range(0, len(self._data), -(-len(self._data) // 64))]
        return _checksum(
            [leaf[0] for batch in sample for leaf in self._chunk(batch).leaves], _SAMPLED_BYTES // 64
        )

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None

    def _chunk(self, batch: Any) -> Chunk:
        if not isinstance(batch, tuple | list | Mapping):
            raise BadTypeError(
                f"{self._name} gave {describe(batch)} as a batch, not a tuple. "
                "Pass arrays in a tuple, data=(x, y), or yield tuples such as (x,)."
            )
        arguments = (batch,) if isinstance(batch, Mapping) else tuple(batch)
        arguments = inputs.map_leaves(
            lambda value: inputs.as_array(value, self._name), arguments, lambda _: False
        )
        spec, objects, leaves = _encode(arguments)
        lengths = tuple(inputs.lengths_in(arguments))
        if lengths and not any(lengths):
            raise BadValueError(f"{self._name} gave an empty batch: {describe(arguments)}.")
        arrays = [
            a if isinstance(a, jax.Array) else inputs.narrowed(np.asarray(a), self._name) for a in leaves
        ]
        return Chunk(spec, objects, [array[None] for array in arrays], None, 1, 1, 0, lengths)


def _checksum(leaves: Iterable[Any], most_bytes: int) -> int:
    total = 0
    for leaf in (jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves):
        sample = leaf[:: leaf.nbytes // most_bytes + 1] if leaf.ndim else leaf
        total = zlib.crc32(np.asarray(sample).tobytes(), total)
    return total


def source(
    name: str,
    data: Any,
    batch_size: int | None,
    seed: int | None = None,
    stream: bool = False,
    prefetch: int = 0,
) -> Source:
    """The source for `data`.

    Arrays are shuffled by `seed`, and with `stream` never put on the device whole.
    """
    if isinstance(data, tuple | Mapping):
        return Arrays(name, data if isinstance(data, tuple) else (data,), batch_size, seed, stream)
    if (
        hasattr(data, "__array__")
        or hasattr(data, "toarray")
        or isinstance(data, str)
        or not isinstance(data, Iterable)
    ):
        raise BadTypeError(
            f"{name} must be a tuple of arrays, such as (x, y) or (x,), a dict of arrays, or an iterable of "
            f"batches; got {describe(data)}."
        )
    return Batches(name, data, prefetch)
