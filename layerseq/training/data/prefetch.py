"""Reads an iterator ahead in a thread."""

import collections
import threading
from collections.abc import Iterator
from typing import TypeVar

from layerseq.upstream.signals import interruptible

Batch = TypeVar("Batch")


class ReadAhead(Iterator[Batch]):
    """The same items, of which at most `count` are read before they are asked for.

    An error comes in its turn. After `pause`, the items that were read ahead are kept for the next reader.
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
        """Without a thread, reads the next item now. Whatever that raises, even Ctrl-C, comes in its turn."""
        if self.count or self._ready or self._thread is not None or self._is_spent():
            return
        try:
            with interruptible():  # The source may be waiting for something that never comes.
                self._ready.append(next(self._items))
        except BaseException as error:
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
        except BaseException as error:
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
