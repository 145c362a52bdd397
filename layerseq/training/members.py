"""One model in training, with its optimizer, its loss and its log."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

from layerseq.arrays import PyTree
from layerseq.errors import DivergenceError
from layerseq.optim.optimizer import Optimizer
from layerseq.rolling.runs import Pack
from layerseq.runtime.cache import Call
from layerseq.training.history import Log
from layerseq.training.step import Loss

# `train_step` or another function of that form.
Step = Callable[..., Any]

_MOST_SKIPS = 100


def seed_of(seed: int, member: int) -> np.ndarray:
    """The data of the key that a member's other keys come from."""
    return np.random.SeedSequence([seed, member]).generate_state(2)


@dataclasses.dataclass(eq=False)
class Member:
    """One model in training."""

    model: nnx.Module
    optimizer: Optimizer | None
    loss_fn: Loss
    seed: np.ndarray
    pack: Pack = "auto"
    skips: bool = False  # whether it goes on after a step that is not finite
    log: Log = dataclasses.field(default_factory=Log)
    stopped: bool = False
    error: DivergenceError | None = None

    def record(self, metrics: dict[str, np.ndarray], is_finite: bool) -> float:
        """Logs some steps, and returns the last loss.

        Unless it `is_finite`, the last step was not applied.
        """
        loss, count = float(metrics["loss"][-1]), len(metrics["loss"]) - (not is_finite)
        self.log.add_steps({name: values[:count].copy() for name, values in metrics.items()})
        if not is_finite:
            position, skipped = self.log.steps + len(self.log.skipped), self.log.skipped
            before = list(range(position + 1 - _MOST_SKIPS, position))
            if not self.skips or skipped[-len(before) :] == before:
                self._diverge(loss)
            else:
                skipped.append(position)
        return loss

    def _diverge(self, loss: float) -> None:
        cause = (
            f"the loss is {loss}" if not np.isfinite(loss) else "the loss is finite, but its update is not"
        )
        if self.skips:
            cause += f", for the {_MOST_SKIPS}th time in a row"
        self.stopped = True
        self.error = DivergenceError(
            f"training diverged at step {self.log.steps}: {cause}. The model and the optimizer are as they "
            "were before it. Try a lower learning rate or gradient clipping, and check the data for NaN.",
            self.log.steps,
            self.log.history(),
        )

    def call(self, step: Step, batch: PyTree) -> Call:
        """The call of a step. Its leaves are the seed, the number of the batch, and the batch's own."""
        return Call.of(step, (self.model, self.optimizer, self.loss_fn, (self.seed, np.int32(0)), batch))
