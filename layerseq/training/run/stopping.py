"""`EarlyStopping`, and the state that it keeps for each model.

That state is apart from the callback's settings, since one stopper serves a whole ensemble, and a checkpoint
saves and restores it.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import numpy as np
from flax import nnx

from layerseq.errors import (
    BadKeyError,
    BadTypeError,
    BadValueError,
    UsageError,
    require_choice,
    require_count,
)
from layerseq.paths import Private
from layerseq.training.run.member_snapshot import Snapshot

MetricMode = Literal["min", "max"]

_LOSSES = {"loss", "error", "err"}
_LESS_IS_BETTER = _LOSSES | {"mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl", "bpd", "wer", "cer"}
_MORE_IS_BETTER = {"accuracy", "acc", "auc", "auroc", "auprc", "f1", "precision", "recall", "r2"}
_MORE_IS_BETTER |= {"iou", "miou", "dice", "psnr", "ssim", "bleu", "reward"}
_NEGATIONS = {"neg", "negative", "minus", "inverse"}


class StopperState(NamedTuple):
    """A stopper's best score for one model, and how long it has waited for a better one."""

    best: float = math.inf  # with the sign that makes less better
    waited: int = 0  # validations since the best
    seen: int = 0  # how many values of the metric it has read
    snapshot: Snapshot | None = None  # of the best


class CallContext(NamedTuple):
    """What `fit` tells a stopper while it calls back, which a callback's arguments have no place for."""

    scored: Snapshot  # the model that earned the score: another callback may have changed it since
    may_lack_metric: bool  # whether the metric may be one that no batch has given yet


class _Memory(Private):
    """What a stopper knows, by the id of each model. Its snapshots keep the models, and so their ids."""

    def __init__(self) -> None:
        self.states: dict[int, StopperState] = {}
        self.contexts: dict[int, CallContext] = {}

    def state_of(self, model: nnx.Module) -> StopperState:
        """The state for a model, or a fresh one if the stopper has not seen it."""
        return self.states.get(id(model), StopperState())


class EarlyStopping:
    """A callback that stops training when a metric has stopped improving.

    >>> model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.ones((4, 1))
    >>> loss_fn, stop = lambda model, x: model(x).mean(), ls.EarlyStopping(patience=2)
    >>> history = ls.fit(model, loss_fn, (x,), optax.sgd(0.0), epochs=99, validation=(x,), callbacks=[stop])
    >>> len(history["val_loss"])
    3

    It runs after the other callbacks, and keeps the model as it was when it earned its score. It serves each
    member of an ensemble apart, and goes on from `fit`'s checkpoint.

    Args:
        monitor: A name in the history. For a training metric, it takes the mean since the last call. Steps
            and validations that lack the metric do not count.
        patience: How many validations in a row may bring no new best.
        mode: Whether the best is the "min" or the "max". By default it follows from the usual names, such
            as loss, error, mae, accuracy, auc and f1.
        restore_best: Whether `fit` calls `restore` before it returns.

    Raises:
        BadValueError: If there is no `mode`, and the name does not tell.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 5,
        mode: MetricMode | None = None,
        restore_best: bool = True,
    ):
        if not isinstance(monitor, str):
            raise BadTypeError(f'monitor must be a name in the history, such as "val_loss"; got {monitor!r}.')
        if mode is None:
            mode = _mode_of(monitor)
        require_choice("mode", mode, "min", "max")
        self.monitor = monitor
        self.patience = require_count("patience", patience)
        self.mode = mode
        self.restore_best = restore_best
        self._memory = _Memory()

    def __call__(self, count: int, model: nnx.Module, history: Mapping[str, np.ndarray]) -> bool:
        context = self._memory.contexts.get(id(model))
        if context and context.may_lack_metric and self.monitor not in history:
            return False
        require_monitored(self, history)
        state = self._memory.state_of(model)
        values = history[self.monitor]
        score = self._score(values, state.seen)
        state = state._replace(seen=len(values))
        if score is not None and score < state.best:
            snapshot = context.scored if context else Snapshot(model, None)
            state = state._replace(best=score, waited=0, snapshot=snapshot)
        elif score is not None:
            state = state._replace(waited=state.waited + 1)
        self._memory.states[id(model)] = state
        return state.waited >= self.patience

    def restore(self, model: nnx.Module) -> None:
        """Takes a model of the last run, and its optimizer, back to their best validation.

        That covers layers, weights, statistics, random streams, moments and the moving average. `fit` does
        it before it returns. An exception leaves the last completed step, and this gives the best instead.

        Args:
            model: The model that was trained, or one member of the ensemble.

        Raises:
            UsageError: If it has not seen a finite value of the metric for this model.
        """
        snapshot = self._memory.state_of(model).snapshot
        if snapshot is None:
            raise UsageError(
                f"this EarlyStopping has seen no '{self.monitor}' of this model in its last run, so there is "
                "no best to restore. Pass the model that fit trained, after at least one validation."
            )
        snapshot.restore()

    def _score(self, values: np.ndarray, seen: int) -> float | None:
        """The metric since the last call, with the sign that makes less better; None if there is none."""
        if values.ndim != 1:
            raise BadValueError(
                f"EarlyStopping needs one number, but '{self.monitor}' has the shape {values.shape[1:]}."
            )
        new = values[seen:]
        if self.monitor.startswith("val_"):
            new = new[-1:]
        if self.monitor != "val_loss":  # That is never missing, so there a NaN is a bad score.
            new = new[~np.isnan(new)]
        if not len(new):
            return None
        return signed(float(np.mean(new)), self.mode)


def signed(value: float, mode: MetricMode) -> float:
    """A value of the metric, with the sign that makes less better."""
    return value if mode == "min" else -value


def require_monitored(stopper: EarlyStopping, names: Collection[str]) -> None:
    """Raises unless the stopper's metric is among these names."""
    if stopper.monitor in names:
        return
    message = f"EarlyStopping monitors '{stopper.monitor}', but the history has {sorted(names)}."
    if stopper.monitor.startswith("val_") and "val_loss" not in names:
        message += " Pass validation= to fit."
    raise BadKeyError(message)


def _mode_of(monitor: str) -> MetricMode:
    words = set(re.findall(r"[a-z0-9]+", monitor.lower()))
    words |= set(re.findall(r"[a-z]+", monitor.lower()))  # for "acc5"
    is_less = not words.isdisjoint(_LESS_IS_BETTER)
    is_more = not words.isdisjoint(_MORE_IS_BETTER) and words.isdisjoint(_LOSSES)  # "dice_loss" is a loss.
    if is_less == is_more or not words.isdisjoint(_NEGATIONS):
        raise BadValueError(
            f"EarlyStopping cannot tell from the name whether less or more of '{monitor}' is better. "
            'Pass mode="min" or mode="max".'
        )
    return "min" if is_less else "max"
