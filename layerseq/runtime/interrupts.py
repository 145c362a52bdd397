"""Holds signals back while weights are changing hands."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(number for number in signal.valid_signals() if isinstance(number, signal.Signals))
_OPEN: list[bool] = []  # Not empty while the main thread is in a block.


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Runs the Python handler of a signal that arrives during the block when the block has ended."""
    if _OPEN or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    waiting: dict[int, Any] = {}
    is_open = True

    def defer(number: int, frame: Any) -> None:
        if is_open:
            waiting[number] = frame
        else:  # One handler raised while the others were being put back.
            signal.signal(number, handlers[number])  # type: ignore[index]
            handlers[number](number, frame)  # type: ignore[index]

    try:
        for number in handlers:
            signal.signal(number, defer)
        _OPEN.append(True)
        yield
    finally:
        try:
            _OPEN.clear()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            is_open = False
        for arrived, frame in waiting.items():
            handlers[arrived](arrived, frame)  # type: ignore[index]
