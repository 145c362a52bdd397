"""What `fit` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerseq.errors import DivergenceError


class History(dict[str, np.ndarray]):
    """A dict of NumPy arrays: `"loss"` and each metric per step, and `"val_..."` per epoch.

    `error` is None, or the `DivergenceError` that stopped this member of an ensemble.
    """

    error: DivergenceError | None = None


class Log:
    """Collects a history piece by piece."""

    def __init__(self, start: Mapping[str, np.ndarray] | None = None):
        self._pieces = {name: [values] for name, values in (start or {}).items()}
        self.steps = len(start["loss"]) if start else 0
        self._epochs = len(start.get("val_loss", ())) if start else 0

    def add_steps(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Appends some steps' loss and metrics."""
        self._add(metrics, self.steps, False)
        self.steps += len(metrics["loss"])

    def add_validation(self, metrics: Mapping[str, Any]) -> None:
        """Appends one epoch's validation results."""
        self._add(
            {f"val_{name}": np.asarray(value)[None] for name, value in metrics.items()}, self._epochs, True
        )
        self._epochs += 1

    def _add(self, metrics: Mapping[str, np.ndarray], before: int, is_validation: bool) -> None:
        # A metric that only some batches report is NaN at the others, so that all stay aligned.
        count = len(next(iter(metrics.values())))
        for name, pieces in self._pieces.items():
            if name not in metrics and name.startswith("val_") == is_validation:
                pieces.append(np.full((count, *pieces[0].shape[1:]), np.nan, np.float32))
        for name, values in metrics.items():
            if name not in self._pieces:
                self._pieces[name] = (
                    [np.full((before, *values.shape[1:]), np.nan, np.float32)] if before else []
                )
            self._pieces[name].append(values)

    def history(self) -> History:
        """All that has been logged, in arrays that the caller may keep."""
        for pieces in self._pieces.values():
            pieces[:] = [np.concatenate(pieces)]
        history = History({"loss": np.zeros(0, np.float32)})
        history.update((name, pieces[0].copy()) for name, pieces in self._pieces.items())
        return history
