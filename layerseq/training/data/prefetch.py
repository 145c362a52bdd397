"""Reads an iterator ahead in a thread."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

Batch = TypeVar("Batch")


def read_ahead(items: Iterator[Batch], count: int) -> Generator[Batch, None, None]:
    """The same items, of which at most `count` are read before they are asked for.

    An error comes in its turn.
    """
    if not count:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(count), threading.Event()

    def work() -> None:
        while room.acquire() and not closed.is_set():
            try:
                ready.put((next(items), None))
            except BaseException as error:
                ready.put((None, error))
                return

    thread = threading.Thread(target=work, name="layerseq prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        thread.join(timeout=1)  # The source may be waiting for something that never comes.
