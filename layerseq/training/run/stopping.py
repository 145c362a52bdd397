"""`EarlyStopping`."""

import dataclasses
import math
import weakref
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.errors import BadKeyError, BadTypeError, BadValueError, require_choice, require_count


@dataclasses.dataclass
class _Standing:
    """How one model has done."""

    best: float = math.inf  # with the sign that makes less better
    waited: int = 0
    seen: int = 0  # how many values of the metric
    values: list[tuple[nnx.Variable[jax.Array], Any]] = dataclasses.field(default_factory=list)


class EarlyStopping:
    """A callback that stops training when a metric has stopped improving.

    >>> model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.ones((4, 1))
    >>> loss_fn, stop = lambda model, x: model(x).mean(), ls.EarlyStopping(patience=2)
    >>> history = ls.fit(model, loss_fn, (x,), optax.sgd(0.0), epochs=99, validation=(x,), callbacks=[stop])
    >>> len(history["val_loss"])
    3

    It serves each member of an ensemble apart, and goes on from `fit`'s checkpoint.

    Args:
        monitor: A name in the history. For a training metric, it takes the mean since the last call.
        patience: How many validations in a row may bring no new best.
        mode: Whether the best is the "min" or the "max".
        restore_best: Whether the model gets its best weights and statistics back, however `fit` ends. The
            optimizer, with its moving average, stays at the last step.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 5,
        mode: Literal["min", "max"] = "min",
        restore_best: bool = True,
    ):
        if not isinstance(monitor, str):
            raise BadTypeError(f'monitor must be a name in the history, such as "val_loss"; got {monitor!r}.')
        require_choice("mode", mode, "min", "max")
        self.monitor, self.patience = monitor, require_count("patience", patience)
        self.mode, self.restore_best = mode, restore_best
        self._records: weakref.WeakKeyDictionary[nnx.Module, _Standing] = weakref.WeakKeyDictionary()

    def __call__(self, count: int, model: nnx.Module, history: Mapping[str, np.ndarray]) -> bool:
        self.require_among(history)
        record, values = self._records.setdefault(model, _Standing()), history[self.monitor]
        if values.ndim != 1:
            raise BadValueError(
                f"EarlyStopping needs one number, but '{self.monitor}' has the shape {values.shape[1:]}."
            )
        score = self._score(values, record.seen)
        record.seen = len(values)
        record.waited += 1
        if score < record.best:
            record.best = score
            record.waited = 0
            if self.restore_best:
                record.values = [
                    (variable, variable.get_raw_value()) for variable in _variables(model).values()
                ]
        return record.waited >= self.patience

    def _score(self, values: np.ndarray, seen: int) -> float:
        """The metric since the last call, with the sign that makes less better."""
        new = values[-1:] if self.monitor.startswith("val_") else values[seen:]
        if not len(new):
            return math.nan
        mean = float(np.mean(new))
        return mean if self.mode == "min" else -mean

    def require_among(self, names: Collection[str]) -> None:
        """@private Raises unless the history will have the metric."""
        if self.monitor not in names:
            lacks_validation = self.monitor.startswith("val_") and "val_loss" not in names
            hint = " Pass validation= to fit." if lacks_validation else ""
            raise BadKeyError(
                f"EarlyStopping monitors '{self.monitor}', but the history has {sorted(names)}.{hint}"
            )

    def begin(self, model: nnx.Module, saved: Mapping[str, Any] | None) -> None:
        """@private Starts a run, or goes on from what `saved` gave."""
        self._records[model] = record = _Standing()
        if saved is not None:
            record.best = float(saved["best"])
            record.waited, record.seen = int(saved["waited"]), int(saved["seen"])
            record.values = [
                (v, saved["values"][path]) for path, v in _variables(model).items() if path in saved["values"]
            ]

    def saved(self, model: nnx.Module) -> dict[str, Any]:
        """@private What a checkpoint keeps."""
        record = self._records[model]
        best = {id(variable): value for variable, value in record.values}
        values = {
            path: best[id(variable)] for path, variable in _variables(model).items() if id(variable) in best
        }
        return {"best": record.best, "waited": record.waited, "seen": record.seen, "values": values}

    def end(self, model: nnx.Module) -> None:
        """@private Gives the model its best values back."""
        for variable, value in self._records.pop(model, _Standing()).values:
            variable.set_raw_value(value)


def _variables(model: nnx.Module) -> dict[str, nnx.Variable[jax.Array]]:
    """The weights and statistics. Random streams go on."""
    found = ((parts, node) for parts, node in paths.walk(model) if isinstance(node, nnx.Variable))
    return {paths.join(parts): node for parts, node in found if not isinstance(node, nnx.RngState)}
