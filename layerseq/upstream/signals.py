"""Holds signals back while weights are changing hands."""

# `signal` wraps these functions, and tries to turn each handler into an enum. That costs more than all the
# rest of a block, which runs in every step.
import _signal
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(int(number) for number in signal.valid_signals() if isinstance(number, signal.Signals))
# Not empty while the main thread is in a block. The last entry says whether signals pass all the same.
_OPEN: list[bool] = []

# Room for a `struct sigaction`, whose layout differs between systems. Linux's has 152 bytes.
_Action = ctypes.c_uint64 * 64
_sigaction = None
if os.name == "posix":
    # Unlike CDLL, PyDLL keeps the GIL, which a busy thread would be slow to give back.
    _sigaction = ctypes.PyDLL(None).sigaction


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Runs the Python handler of a signal that arrives during the block when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if _OPEN:
        with _letting_through(False):
            yield
        return
    handlers = _python_handlers()
    waiting: dict[int, FrameType | None] = {}
    is_open = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_open and _OPEN and _OPEN[-1]:
            handlers[number](number, frame)
        elif is_open:
            waiting[number] = frame
        else:  # One handler raised while the others were being put back.
            _set_python_handler(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_python_handler(number, defer)
        _OPEN.append(False)
        yield
    finally:
        try:
            _OPEN.clear()
            for number, handler in handlers.items():
                _set_python_handler(number, handler)
        finally:
            is_open = False
        for arrived, frame in waiting.items():
            handlers[arrived](arrived, frame)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Lets signals through in a part of an `uninterrupted` block. The caller must catch what they raise."""
    if _OPEN and threading.current_thread() is threading.main_thread():
        return _letting_through(True)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _letting_through(passes: bool) -> Iterator[None]:
    before = _OPEN[-1]
    try:
        _OPEN[-1] = passes
        yield
    finally:
        _OPEN[-1] = before


def _python_handlers() -> dict[int, Handler]:
    handlers = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
    return {number: handler for number, handler in handlers if callable(handler)}


def _set_python_handler(number: int, handler: Handler) -> None:
    """Changes the function that Python calls for a signal, and nothing that the system knows of it.

    `signal.signal` alone also replaces a handler in C, such as faulthandler's, and flags such as SA_RESTART.
    """
    action = _Action()
    if _sigaction is None or _sigaction(number, None, action) != 0:
        _signal.signal(number, handler)
        return
    try:
        _signal.signal(number, handler)
    finally:  # The new handler may run, and raise, as soon as it is set.
        _sigaction(number, action, None)
