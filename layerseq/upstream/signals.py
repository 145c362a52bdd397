"""Holds signals back while weights are changing hands, and undoes changes whenever a handler raises."""

# `signal` wraps these functions, and tries to turn each handler into an enum. That costs more than all the
# rest of a block, which runs in every step.
import _signal
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

Handler = Callable[[int, FrameType | None], object]
Result = TypeVar("Result")
Value = TypeVar("Value")

_SIGNALS = sorted(int(number) for number in signal.valid_signals() if isinstance(number, signal.Signals))
# Not empty while the main thread is in a block. The last entry says whether signals pass all the same.
_OPEN: list[bool] = []

# Room for a `struct sigaction`, whose layout differs between systems. Linux's has 152 bytes.
_Action = ctypes.c_uint64 * 64
_sigaction = None
if os.name == "posix":
    # Unlike CDLL, PyDLL keeps the GIL, which a busy thread would be slow to give back.
    _sigaction = ctypes.PyDLL(None).sigaction


def while_changed(
    change: Callable[[], object], undo: Callable[[], object], function: Callable[[], Result]
) -> Result:
    """`function()`, between `change()` and `undo()`. `undo` may run twice, or after half a change.

    A `with` block cannot promise as much: a signal's handler may raise before the first line of `__exit__`.
    """
    try:
        change()
        return function()
    finally:
        try:
            undo()
        except BaseException:  # A signal's handler has cut it short.
            undo()
            raise


def while_set(variable: ContextVar[Value], value: Value, function: Callable[[], Result]) -> Result:
    """`function()`, with this value in the variable."""
    before = variable.get()
    return while_changed(lambda: variable.set(value), lambda: variable.set(before), function)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Runs the Python handler of a signal that arrives during the block when the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if _OPEN:
        before = _OPEN[-1]
        try:
            _let_through(False)
            yield
        finally:
            _let_through(before)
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


def interruptible(function: Callable[[], Result]) -> Result:
    """`function()`, with signals let through an `uninterrupted` block. The caller catches what they raise."""
    if not _OPEN or threading.current_thread() is not threading.main_thread():
        return function()
    before = _OPEN[-1]
    return while_changed(lambda: _let_through(True), lambda: _let_through(before), function)


def _let_through(passes: bool) -> None:
    _OPEN[-1] = passes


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
