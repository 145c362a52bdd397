"""What `fit` returns."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layerseq.errors import DivergenceError, UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WINDOWS = 100  # of a long curve
_FEWEST_IN_WINDOW = 4


class History(dict[str, np.ndarray]):
    """A dict of NumPy arrays: `"loss"` and each metric per step, and `"val_..."` per validation.

    Attributes:
        skipped: The positions, from 0, of the batches that `nonfinite="skip"` left out. They have no entries.
        validated: For each validation, how many steps came before it.
        error: None, or the `DivergenceError` that stopped this member of an ensemble.
    """

    skipped: Sequence[int] = ()
    validated: Sequence[int] = ()
    error: DivergenceError | None = None

    def records(self) -> list[dict[str, Any]]:
        """One dict for each step, as `pandas.DataFrame` takes them.

        >>> x = jnp.ones((4, 1))
        >>> history = ls.fit(ls.mlp([1, 1], rngs=nnx.Rngs(0)), lambda m, x: m(x).sum(), (x,), optax.sgd(0.1))
        >>> list(history.records()[0])
        ['step', 'loss']

        Returns:
            For each step, its number from 0, its loss and metrics, and those of a validation that followed
            it.
        """
        rows: list[dict[str, Any]] = [{"step": step} for step in range(len(self["loss"]))]
        for name, values in self.items():
            for step, value in zip(self._steps_of(name), values.tolist(), strict=True):
                if step > 0:
                    rows[step - 1][name] = value
        return rows

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the loss and each metric that is one number, with their validation results.

        Args:
            path: A file to save the picture to.

        Returns:
            The Matplotlib figure. A long curve is drawn faintly, under its means over windows of steps.

        Raises:
            UsageError: If Matplotlib is not installed.
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise UsageError("history.plot needs Matplotlib: pip install matplotlib.") from error
        scalars = [name for name, values in self.items() if values.ndim == 1]
        names = list(dict.fromkeys(name.removeprefix("val_") for name in scalars))
        columns = min(3, len(names))
        rows = math.ceil(len(names) / columns)
        size = 4.5 * columns, 3.5 * rows
        figure, panels = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
        for axes, name in zip(panels.flat, names, strict=False):
            self._draw(axes, name)
        for axes in panels.flat[len(names) :]:
            axes.remove()
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _steps_of(self, name: str) -> Sequence[int]:
        """For each value of a metric, how many steps had been taken."""
        if name.startswith("val_"):
            return self.validated
        return range(1, len(self[name]) + 1)

    def _draw(self, axes: "Axes", name: str) -> None:
        if name in self:
            _draw_curve(axes, np.array(self._steps_of(name)), self[name].astype(float))
        if f"val_{name}" in self:
            axes.plot(self.validated, self[f"val_{name}"], ".-", color="C1", label="validation")
        shown = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
        if name == "loss" and len(shown) and shown.min() > 0 and shown.max() > 20 * shown.min():
            axes.set_yscale("log")
        axes.set_xlabel("step")
        axes.set_ylabel(name, parse_math=False)
        axes.legend()


def _draw_curve(axes: "Axes", steps: np.ndarray, values: np.ndarray) -> None:
    is_finite = np.isfinite(values)
    steps, values = steps[is_finite], values[is_finite]
    window = len(values) // _WINDOWS
    if window >= _FEWEST_IN_WINDOW:
        axes.plot(steps, values, color="C0", alpha=0.2, linewidth=0.5)
        steps, values = _window_means(steps, window), _window_means(values, window)
    axes.plot(steps, values, color="C0", marker="." if len(values) == 1 else "", label="training")


def _window_means(values: np.ndarray, window: int) -> np.ndarray:
    return values[: len(values) // window * window].reshape(-1, window).mean(1)
