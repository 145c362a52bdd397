"""One model in training, alone or in an ensemble, with what its steps need."""

import dataclasses

import numpy as np
from flax import nnx

from layerseq.arrays import PyTree
from layerseq.compiler.runtime.call import Call
from layerseq.optim.optimizer import Optimizer
from layerseq.packing import Pack
from layerseq.training.data.chunks import Chunk
from layerseq.training.step.steps import Loss, StepFunction, train_step
from layerseq.training.step.watching import WatchFunction


def seed_of(seed: int, member: int) -> np.ndarray:
    """The data of the key that a member's other keys come from."""
    return np.random.SeedSequence([seed, member]).generate_state(2)


@dataclasses.dataclass(eq=False)
class Member:
    """One model in training. Without an optimizer, it is only evaluated."""

    model: nnx.Module
    optimizer: Optimizer | None
    loss_fn: Loss
    seed: np.ndarray
    pack: Pack = "auto"
    watch: WatchFunction | None = None
    stopped: bool = False  # whether it sits out the present batches
    diverged_on: tuple[Chunk, int] | None = None  # the last batch whose step was not finite

    @property
    def pair(self) -> tuple[nnx.Module, Optimizer]:
        """The model and the optimizer of a member that trains."""
        assert self.optimizer is not None
        return self.model, self.optimizer

    def call(self, step: StepFunction, batch: PyTree) -> Call:
        """The call of a step. Its leaves are the seed, the position of the batch, and the batch's own."""
        arguments = self.model, self.optimizer, self.loss_fn, self.seed, np.int32(0), batch
        if step is train_step and self.watch is not None:
            return Call.of(step, (*arguments, self.watch))
        return Call.of(step, arguments)
