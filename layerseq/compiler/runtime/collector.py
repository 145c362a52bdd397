"""Keeps Python's garbage collector from searching, again and again, what a walk or a trace is building.

In a deep model the pause about halves the time of a trace.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Puts off the collection of cycles until the block has ended."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
