"""Batches that come ready from an iterable, such as a list, a generator or a DataLoader.

Most iterables cannot seek, so the open iterator and whatever was read ahead are kept: a later `fit` on the
same object then goes on without losing a batch.
"""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from layerseq.arrays import Array, PyTree
from layerseq.compiler import Chunk
from layerseq.errors import BadValueError, UsageError
from layerseq.training.data.chunks import Place, Source, chunk_of, spaced_numbers
from layerseq.training.data.state import has_state
from layerseq.upstream.loaders import batches_given_by
from layerseq.upstream.signals import interruptible
from layerseq.upstream.traces import with_present_settings


class Batches(Source):
    """An iterable of batches. It is read ahead by `prefetch` batches, or by one within a `read`."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int, arguments_of: Callable[[Any], PyTree]):
        super().__init__(name, data)
        self.is_indexed = isinstance(data, Sequence)
        self.is_iterator = isinstance(data, Iterator)
        self.prefetch = prefetch
        self.on_pass: Callable[[], None] | None = None  # is called before each new iterator is made
        self.on_batch: Callable[[Chunk], None] | None = None  # sees each batch before it is given out
        self.has_ended_pass = False  # whether it has read a pass to its end, and has not begun another
        self._data = data
        self._arguments_of = arguments_of
        self._peeked: Chunk | None = None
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
                self.has_ended_pass = True
            else:
                raise self._empty()

    def look_ahead(self, steps: int) -> None:
        if self._open is not None and self.done < self._stop:
            self._open.read_one_ahead()

    def next_unread(self) -> Place:
        if self._open is None:
            return self.place
        waiting = self._open.waiting
        if self._open.has_ended:
            return Place(self.epoch + 1, 0, self.done + waiting)
        return Place(self.epoch, self.index + waiting, self.done + waiting)

    def _next(self) -> Chunk | None:
        self._last = None
        self.has_read = True
        self.has_ended_pass = False
        try:
            if self._open is None:
                if self.on_pass:
                    self.on_pass()
                self._open = _ReadAhead(map(self._chunk, self._rest_of_epoch()))
            self._open.count = self.prefetch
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
        skipped = 0 if has_state(self._data) else self.index  # Such a loader knows where it stands.
        return itertools.islice(_undisturbed(iter(self._data), self.name), skipped, None)

    def leave_pass(self) -> None:
        self.close()
        self._open = None

    def go_back(self, done: int) -> None:
        if self._open is not None and done < self.done:
            if self._last is not None and done == self.done - 1:
                self._open.put_back(self._last)
            else:
                self.leave_pass()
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

    def _empty(self) -> BadValueError:
        if self.is_iterator and self.done:
            return BadValueError(f"{self.name} is an iterator that ran out after {self.done} batches.")
        message = f"{self.name} is empty: it gave no batches in epoch {self.epoch + 1}."
        if self.epoch:
            message += " It may hand out a generator that is spent; make a new one in __iter__."
        return BadValueError(message)

    def peek(self) -> Chunk:
        if self._peeked is None:
            # What an iterator draws for its batch counts, since that batch is kept.
            with contextlib.nullcontext() if self.is_iterator else self.generators.unmoved():
                self._peeked = self._first_batch()
        return self._peeked

    def _first_batch(self) -> Chunk:
        iterator = iter(self._data)
        for batch in iterator:
            if iterator is self._data:
                self._data = itertools.chain([batch], iterator)
            return self._chunk(batch)
        raise self._empty()

    def example(self) -> Chunk:
        assert isinstance(self._data, Sequence)
        return self._chunk(self._data[0])

    def batches(self) -> Iterator[Chunk]:
        """The batches of a pass of its own, beside any that is open."""
        return map(self._chunk, self._data)

    def samples(self, batches: int) -> Iterator[Array]:
        """A loader has no batches to pick, so it is read for a whole pass. An iterator would be spent."""
        chunks: Iterable[Chunk] = ()
        if isinstance(self._data, Sequence):
            chunks = (self._chunk(self._data[number]) for number in spaced_numbers(len(self._data), batches))
        elif not self.is_iterator:
            chunks = self.batches()
        for chunk in chunks:
            self._peeked = self._peeked or chunk
            yield from chunk.arrays_of(0)

    def close(self) -> None:
        if self._open is not None:
            self._open.pause()

    def _chunk(self, batch: PyTree) -> Chunk:
        return chunk_of(self._arguments_of(batch), self.name)


def _undisturbed(iterator: Iterator[Any], name: str) -> Iterator[Any]:
    """The same items, unless somebody else uses the iterator between two of them."""
    for item in iterator:
        given = batches_given_by(iterator)
        yield item
        if batches_given_by(iterator) != given:
            raise UsageError(
                f"{name} is a DataLoader with persistent_workers=True, and was iterated elsewhere in the "
                "middle of an epoch. It has one iterator for all, so that epoch has lost its place. Give the "
                "other use, such as evaluate, a DataLoader of its own."
            )


Batch = TypeVar("Batch")


class _ReadAhead(Iterator[Batch]):
    """The same items, of which a thread reads at most `count` before they are asked for.

    An error is raised only after the items before it have been taken. After `pause`, the items that were read
    ahead are kept for the next reader.
    """

    def __init__(self, items: Iterator[Batch]):
        self.count = 0
        self._items = items
        self._ready: collections.deque[Batch] = collections.deque()
        self._error: BaseException | None = None  # what comes after those
        self.has_ended = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_paused = False

    def __next__(self) -> Batch:
        with self._changed:
            self._is_paused = False
            if self.count and self._thread is None and not self._is_spent():
                work = with_present_settings(self._work)
                self._thread = threading.Thread(target=work, name="layerseq prefetch", daemon=True)
                self._thread.start()
            self._changed.wait_for(lambda: self._ready or self._thread is None)
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self.has_ended:
                raise StopIteration
        return next(self._items)

    def read_one_ahead(self) -> None:
        """Without a thread, reads the next item now. What that raises, even Ctrl-C, waits for `__next__`."""
        if self.count or self._ready or self._thread is not None or self._is_spent():
            return
        try:
            # The source may be waiting for something that never comes.
            interruptible(lambda: self._ready.append(next(self._items)))
        except BaseException as error:  # It is the user's code, and `__next__` raises this again.
            self._note_end(error)

    def put_back(self, item: Batch) -> None:
        """Makes this the next item."""
        with self._changed:
            self._ready.appendleft(item)

    @property
    def waiting(self) -> int:
        """How many items it has read ahead."""
        return len(self._ready)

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
        return self.has_ended or self._error is not None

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
            self.has_ended = True
        else:
            self._error = error
