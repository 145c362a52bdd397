"""Compiles in threads. XLA does not hold the GIL, so a run's programs compile side by side."""

import threading
import time
from collections.abc import Callable

import jax

# Is told every so often for how many seconds a compilation has been waited for, and then None.
OnWait = Callable[[float | None], None]

_SECONDS_BETWEEN_REPORTS = 0.5


class Compilation:
    """One program on its way. Once it is through, calling its `jax.jit` finds it."""

    def __init__(self, lowered: jax.stages.Lowered):
        self._done = threading.Event()
        threading.Thread(target=self._compile, args=(lowered,), name="layerseq compile").start()

    def _compile(self, lowered: jax.stages.Lowered) -> None:
        try:
            lowered.compile()
        except Exception:  # The call compiles again, and raises it where the user can see it.
            pass
        finally:
            self._done.set()

    def wait(self, on_wait: OnWait) -> None:
        """Returns when it is through. Ctrl-C works meanwhile."""
        if self._done.is_set():
            return
        began = time.monotonic()
        while not self._done.wait(_SECONDS_BETWEEN_REPORTS):
            on_wait(time.monotonic() - began)
        on_wait(None)
