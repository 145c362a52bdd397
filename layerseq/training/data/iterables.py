"""Batches that come ready from an iterable."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Array, PyTree, describe
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.data import conversion
from layerseq.training.data.chunks import SAMPLED_BYTES, SAMPLED_NUMBERS, Source, checksum
from layerseq.training.data.prefetch import ReadAhead
from layerseq.training.data.sketch import Sketch, sketch_of

_SAMPLED_BATCHES = 64


class Batches(Source):
    """Any other iterable of batches. It is read ahead by `prefetch` batches, or by one within a `read`."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int):
        self.given = data
        self.is_indexed = isinstance(data, Sequence)
        self.is_iterator = isinstance(data, Iterator)
        self.on_batch: Callable[[Chunk], None] | None = None  # sees each batch before it is given out
        self._name = name
        self._data = data
        self._prefetch = prefetch
        self._open: ReadAhead[Chunk] | None = None  # the rest of the present epoch
        self._stop: float = 0  # where the present `read` ends
        self._last: Chunk | None = None  # the batch that `_open` gave last
        try:
            self.steps = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        if self.steps == 0:
            raise BadValueError(f"{name} is empty: it has no batches.")

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        self._stop = self.done + most
        while self.done < self._stop and self.epoch < until:
            chunk = self._next()
            if chunk is not None:
                self.seek(self.epoch, self.index + 1, self.done + 1)
                chunk = chunk._replace(first=self.done - 1)
                if self.on_batch:
                    self.on_batch(chunk)
                yield chunk
            elif self.index:
                self._open = None
                self.seek(self.epoch + 1, 0, self.done)
            else:
                raise self._empty()

    def look_ahead(self, steps: int) -> None:
        if self._open is not None and self.done < self._stop:
            self._open.read_one_ahead()

    def _next(self) -> Chunk | None:
        if self._open is None:
            self._open = ReadAhead(map(self._chunk, self._rest_of_epoch()), self._prefetch)
        self._last = None
        try:
            self._last = next(self._open, None)
        except BaseException:
            self.close()
            if not self.is_iterator:  # A generator that has raised would look like the end of an epoch.
                self._open = None
            raise
        return self._last

    def _rest_of_epoch(self) -> Iterator[Any]:
        if self.is_iterator:
            return iter(self._data)
        if isinstance(self._data, Sequence) and self.index:
            return map(self._data.__getitem__, range(self.index, len(self._data)))
        return itertools.islice(self._data, self.index, None)

    def go_back(self, done: int) -> None:
        if self._open is not None and done < self.done:
            if self._last is not None and done == self.done - 1:
                self._open.put_back(self._last)
            else:
                self.close()
                self._open = None
        self._last = None
        super().go_back(done)

    @property
    def is_left_open(self) -> bool:
        """Whether a later run on the same object needs `take_over`, to go on where this one stands."""
        if self._open is None or self.is_indexed:
            return False
        return self._open.has_items or not self.is_iterator

    def take_over(self, earlier: "Batches") -> None:
        """Goes on with the open iterator of an earlier source of the same object."""
        self._open = earlier._open
        if self._open is not None:
            self._open.count = self._prefetch

    def _empty(self) -> BadValueError:
        if self.is_iterator and self.done:
            return BadValueError(f"{self._name} is an iterator that ran out after {self.done} batches.")
        message = f"{self._name} is empty: it gave no batches in epoch {self.epoch + 1}."
        if self.epoch:
            message += " It may hand out a generator that is spent; make a new one in __iter__."
        return BadValueError(message)

    def peek(self) -> Chunk:
        iterator = iter(self._data)
        for batch in iterator:
            if iterator is self._data:
                self._data = itertools.chain([batch], iterator)
            return self._chunk(batch)
        raise self._empty()

    def example(self) -> Chunk | None:
        if isinstance(self._data, Sequence):
            return self._chunk(self._data[0])
        return None

    def sketches(self) -> list[Sketch] | None:
        if not self.is_indexed:
            return None
        return [sketch_of(array, SAMPLED_NUMBERS // _SAMPLED_BATCHES) for array in self._sampled_arrays()]

    def checksum(self) -> int | None:
        if not self.is_indexed:
            return None
        return checksum(self._sampled_arrays(), SAMPLED_BYTES // _SAMPLED_BATCHES)

    def _sampled_arrays(self) -> Iterator[Array]:
        assert isinstance(self._data, Sequence)
        stride = math.ceil(len(self._data) / _SAMPLED_BATCHES)
        for number in range(0, len(self._data), stride):
            yield from self._chunk(self._data[number]).arrays_of(0)

    def close(self) -> None:
        if self._open is not None:
            self._open.pause()

    def _chunk(self, batch: PyTree) -> Chunk:
        if not isinstance(batch, tuple | list | Mapping):
            raise BadTypeError(
                f"{self._name} gave {describe(batch)} as a batch, not a tuple. "
                "Pass arrays in a tuple, data=(x, y), or yield tuples such as (x,)."
            )
        arguments = (batch,) if isinstance(batch, Mapping) else tuple(batch)
        arguments = conversion.batch_of(arguments, self._name)
        spec, objects, leaves = Chunk.encode(arguments)
        lengths = tuple(conversion.lengths_in(arguments))
        if lengths and not any(lengths):
            raise BadValueError(f"{self._name} gave an empty batch: {describe(arguments)}.")
        arrays = [self._array(leaf)[None] for leaf in leaves]
        return Chunk(spec, objects, arrays, rows=None, steps=1, room=1, first=0, lengths=lengths)

    def _array(self, leaf: Array | float) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        array = conversion.narrowed(np.asarray(leaf), self._name)
        # The source may refill the same array while this batch waits, or the device reads it.
        if np.may_share_memory(array, leaf):
            return array.copy()
        return array
