"""The progress bar of `fit`, `evaluate` and `predict`. It shows compiling too, lest that look like a hang."""

import sys
from typing import Any

import jax

_LONG_SECONDS = 2


class Progress:
    """Counts steps on a bar: by default on a terminal or in a notebook, and in one process only."""

    def __init__(self, wanted: bool | None, total: int | None, done: int, only_if_long: bool = False):
        delay = 0
        if wanted is None:
            delay = _LONG_SECONDS if only_if_long else 0
            wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar: Any = None
        self._shown: dict[str, str] = {}
        if wanted and jax.process_index() == 0:
            from tqdm.auto import tqdm  # In a notebook, importing it loads the widgets.

            self._bar = tqdm(
                total=total, initial=done, unit="step", dynamic_ncols=True, delay=delay, miniters=0
            )

    def advance(self, steps: int, **values: float) -> None:
        """Moves the bar on, and shows these values beside it."""
        if self._bar is not None:
            self._shown.update((name, f"{value:.4g}") for name, value in values.items())
            self._bar.set_postfix(self._shown, refresh=False)
            self._bar.update(steps)

    def show_compiling(self, seconds: float | None) -> None:
        """Shows for how long a program has been compiling, or with None that it is through."""
        if self._bar is not None:
            self._bar.set_description_str(
                "" if seconds is None else f"compiling, {seconds:.0f} s: ", refresh=False
            )
            self._bar.update(0)

    def close(self) -> None:
        """Ends the bar's line."""
        if self._bar is not None:
            self._bar.close()
