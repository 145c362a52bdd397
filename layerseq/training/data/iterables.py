"""Batches that come ready from an iterable, such as a list, a generator or a DataLoader.

Most iterables cannot seek, so the open iterator and whatever was read ahead are kept: a later `fit` on the
same object then goes on without losing a batch.
"""

import collections
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from layerseq.arrays import Array, PyTree, describe
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.data import conversion
from layerseq.training.data.chunks import SAMPLED_BYTES, SAMPLED_NUMBERS, Source, checksum
from layerseq.training.data.sketch import Sketch, sketch_of
from layerseq.upstream.signals import interruptible

_SAMPLED_BATCHES = 64


class Batches(Source):
    """An iterable of batches. It is read ahead by `prefetch` batches, or by one within a `read`."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int):
        self.given = data
        self.is_indexed = isinstance(data, Sequence)
        self.is_iterator = isinstance(data, Iterator)
        self.on_batch: Callable[[Chunk], None] | None = None  # sees each batch before it is given out
        self._name = name
        self._data = data
        self._prefetch = prefetch
        self._open: _ReadAhead[Chunk] | None = None  # the rest of the present epoch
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
            self._open = _ReadAhead(map(self._chunk, self._rest_of_epoch()), self._prefetch)
        self._last = None
        try:
            self._last = next(self._open, None)
        except BaseException:  # The user's iterable may raise anything. This cleans up and raises it again.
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


Batch = TypeVar("Batch")


class _ReadAhead(Iterator[Batch]):
    """The same items, of which a thread reads at most `count` before they are asked for.

    An error is raised only after the items before it have been taken. After `pause`, the items that were read
    ahead are kept for the next reader.
    """

    def __init__(self, items: Iterator[Batch], count: int):
        self.count = count
        self._items = items
        self._ready: collections.deque[Batch] = collections.deque()
        self._error: BaseException | None = None  # what comes after those
        self._has_ended = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_paused = False

    def __next__(self) -> Batch:
        with self._changed:
            self._is_paused = False
            if self.count and self._thread is None and not self._is_spent():
                self._thread = threading.Thread(target=self._work, name="layerseq prefetch", daemon=True)
                self._thread.start()
            self._changed.wait_for(lambda: self._ready or self._thread is None)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self._has_ended:
                raise StopIteration
        return next(self._items)

    def read_one_ahead(self) -> None:
        """Without a thread, reads the next item now. What that raises, even Ctrl-C, waits for `__next__`."""
        if self.count or self._ready or self._thread is not None or self._is_spent():
            return
        try:
            with interruptible():  # The source may be waiting for something that never comes.
                self._ready.append(next(self._items))
        except BaseException as error:  # It is the user's code, and `__next__` raises this again.
            self._note_end(error)

    def put_back(self, item: Batch) -> None:
        """Makes this the next item."""
        with self._changed:
            self._ready.appendleft(item)

    @property
    def has_items(self) -> bool:
        """Whether it holds items that it has taken from the iterator."""
        return bool(self._ready) or self._thread is not None

    def pause(self) -> None:
        """Ends the thread, until another item is asked for."""
        with self._changed:
            self._is_paused = True
            self._changed.notify_all()
            thread = self._thread
        if thread is not None:
            thread.join(timeout=1)  # The source may be waiting for something that never comes.

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._must_end() or len(self._ready) < self.count)
                if self._must_end():
                    self._thread = None
                    self._changed.notify_all()
                    return
            self._read_one()

    def _must_end(self) -> bool:
        return self._is_paused or not self.count or self._is_spent()

    def _is_spent(self) -> bool:
        return self._has_ended or self._error is not None

    def _read_one(self) -> None:
        try:
            item = next(self._items)
        except BaseException as error:  # `__next__` raises it again, in the thread that trains.
            self._note_end(error)
            return
        with self._changed:
            self._ready.append(item)
            self._changed.notify_all()

    def _note_end(self, error: BaseException) -> None:
        """Keeps what ended the reading, for when the items before it have been taken."""
        if isinstance(error, StopIteration):
            # It is not kept itself: its traceback would keep the whole run alive, in a cycle.
            self._has_ended = True
        else:
            self._error = error
