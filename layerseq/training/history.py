"""What `fit` returns."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from layerseq.arrays import Leaf
from layerseq.errors import DivergenceError, UsageError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 400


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
        rows: list[dict[str, Leaf]] = [{"step": step} for step in range(len(self["loss"]))]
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
        names = list(
            dict.fromkeys(name.removeprefix("val_") for name, values in self.items() if values.ndim == 1)
        )
        columns = min(3, len(names))
        shape = -(-len(names) // columns), columns
        figure, panels = pyplot.subplots(
            *shape, figsize=(4.5 * columns, 3.5 * shape[0]), squeeze=False, layout="constrained"
        )
        for axes, name in zip(panels.flat, names, strict=False):
            self._draw(axes, name)
        for axes in panels.flat[len(names) :]:
            axes.remove()
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _steps_of(self, name: str) -> Sequence[int]:
        """For each value of a metric, how many steps had been taken."""
        return self.validated if name.startswith("val_") else range(1, len(self[name]) + 1)

    def _draw(self, axes: Any, name: str) -> None:
        if name in self:
            values, steps = self[name].astype(float), np.array(self._steps_of(name))
            steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
            if (window := len(values) * 4 // _MOST_POINTS) > 3:
                axes.plot(steps, values, color="C0", alpha=0.2, linewidth=0.5)
                steps, values = (
                    a[: len(a) // window * window].reshape(-1, window).mean(1) for a in (steps, values)
                )
            axes.plot(steps, values, color="C0", marker="." if len(values) == 1 else "", label="training")
        if f"val_{name}" in self:
            axes.plot(self.validated, self[f"val_{name}"], ".-", color="C1", label="validation")
        shown = np.concatenate([line.get_ydata() for line in axes.lines])
        if name == "loss" and len(shown) and shown.min() > 0 and shown.max() > 20 * shown.min():
            axes.set_yscale("log")
        axes.set_xlabel("step")
        axes.set_ylabel(name, parse_math=False)
        axes.legend()


class Log:
    """Collects a history piece by piece."""

    def __init__(
        self,
        start: Mapping[str, np.ndarray] | None = None,
        skipped: Sequence[int] = (),
        validated: Sequence[int] = (),
    ):
        self._pieces = {name: [values] for name, values in (start or {}).items()}
        self.steps = len(start["loss"]) if start else 0
        self.skipped, self.validated = list(skipped), list(validated)

    def add_steps(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Appends some steps' loss and metrics."""
        self._add(metrics, self.steps, False)
        self.steps += len(metrics["loss"])

    def add_validation(self, metrics: Mapping[str, Leaf]) -> None:
        """Appends the results of one validation."""
        self._add(
            {f"val_{name}": np.asarray(value)[None] for name, value in metrics.items()},
            len(self.validated),
            True,
        )
        self.validated.append(self.steps)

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
        history.skipped, history.validated = list(self.skipped), list(self.validated)
        return history
