"""What `fit` returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from layerseq.arrays import describe
from layerseq.errors import BadTypeError, BadValueError, DivergenceError, UsageError
from layerseq.readonly import RefusesWrites
from layerseq.training.run import plots

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(RefusesWrites[np.ndarray]):
    """A read-only dict of NumPy arrays: `"loss"` and each metric per step, and `"val_..."` per validation.

    Attributes:
        skipped: The positions, from 0, of the batches that `nonfinite="skip"` left out. They have no entries.
        validated: For each validation, how many steps came before it.
        logged: For each name that was given to `log`, how many steps came before each value.
        error: None, or the `DivergenceError` that stopped this member of an ensemble.
    """

    error: DivergenceError | None = None
    _refusal = "the history is read-only. Call history.log(name, value) to add a value, or make a dict of it."
    _is_closed = False  # whether it is a callback's, which has returned
    _on_log: Callable[[str], None] | None = None  # is told each name that a callback logs

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        skipped: Sequence[int] = (),
        validated: Sequence[int] = (),
        logged: Mapping[str, Sequence[int]] | None = None,
    ):
        super().__init__(arrays)
        self.skipped = list(skipped)
        self.validated = list(validated)
        self.logged = {name: list(steps) for name, steps in (logged or {}).items()}
        self._just_logged: set[str] = set()  # in this object, and so at its last step

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (dict(self), self.skipped, self.validated, self.logged), {"error": self.error}

    def log(self, name: str, value: ArrayLike) -> None:
        """Adds a value at the present step. In a callback it is saved, and `EarlyStopping` may monitor it.

        >>> def callback(epoch, model, history):
        ...     history.log("val_auc", 0.5 + epoch / 4)
        >>> model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.ones((4, 1))
        >>> loss_fn = lambda model, x: model(x).sum()
        >>> ls.fit(model, loss_fn, (x,), optax.sgd(0.1), epochs=2, callbacks=[callback])["val_auc"]
        array([0.5 , 0.75])

        Args:
            name: Any name that the loss and `watch` do not use.
            value: A number or an array. A second one in the same call of a callback replaces the first.

        Raises:
            BadValueError: If the name is taken, or the value has another shape than the earlier ones.
            UsageError: If the callback that got this history has returned.
        """
        if self._is_closed:
            raise UsageError(
                "this history belongs to a callback that has returned, so the value would be lost."
            )
        if not isinstance(name, str):
            raise BadTypeError(f"a metric's name must be a string, got {describe(name)}.")
        if name == "step" or (name in self and name not in self.logged):
            raise BadValueError(f"'{name}' is a metric of the run itself. Log your value under another name.")
        row = np.array(value)[None]
        if row.dtype.kind in "OSUMm":
            raise BadTypeError(f"the metric '{name}' must be a number or an array, got {describe(value)}.")
        earlier = self.get(name, row[:0])
        if earlier.shape[1:] != row.shape[1:]:
            raise BadValueError(f"'{name}' has had the shape {earlier.shape[1:]}, got {row.shape[1:]}.")
        step = len(self["loss"])
        steps = self.logged.get(name, [])
        if name in self._just_logged:
            steps = steps[:-1]
        values = np.concatenate([earlier[: len(steps)], row])
        values.flags.writeable = self["loss"].flags.writeable
        dict.__setitem__(self, name, values)
        self.logged[name] = [*steps, step]
        self._just_logged.add(name)
        if self._on_log:
            self._on_log(name)

    def records(self) -> list[dict[str, Any]]:
        """One dict for each step, as `pandas.DataFrame` takes them.

        >>> x = jnp.ones((4, 1))
        >>> history = ls.fit(ls.mlp([1, 1], rngs=nnx.Rngs(0)), lambda m, x: m(x).sum(), (x,), optax.sgd(0.1))
        >>> list(history.records()[0])
        ['step', 'loss']

        Returns:
            For each step, its number from 0, its loss and metrics, and those of a validation that followed
            it. The number is under "step", so a metric of that name is under "step (metric)".
        """
        rows: list[dict[str, Any]] = [{"step": step} for step in range(len(self["loss"]))]
        for name, values in self.items():
            column = "step (metric)" if name == "step" else name
            for step, value in zip(self._steps_of(name), values.tolist(), strict=True):
                if step > 0:  # What came before the first step has no row.
                    rows[step - 1][column] = value
        return rows

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the loss and each metric that is one number, with their validation results.

        The results of `ls.layer_stats` are drawn as layers against steps.

        Args:
            path: A file to save the picture to.

        Returns:
            The Matplotlib figure. A long curve is drawn faintly, under its means over windows of steps.

        Raises:
            UsageError: If Matplotlib is not installed.
        """
        curves = {
            name: plots.Curve(np.array(self._steps_of(name)), values.astype(float))
            for name, values in self.items()
            if values.ndim == 1
        }
        figure = plots.figure_of(curves)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure

    def _steps_of(self, name: str) -> Sequence[int]:
        """For each value of a metric, how many steps had been taken."""
        if name in self.logged:
            return self.logged[name]
        if name.startswith("val_"):
            return self.validated
        return range(1, len(self[name]) + 1)
