"""One model in training, alone or in an ensemble, with what its steps need."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.autodiff.structure import Parameters
from layerseq.compiler import Chunk
from layerseq.optim.following import for_step
from layerseq.optim.optimizer import Optimizer, adopt, state_in
from layerseq.packing import Pack
from layerseq.training.step.stats import WatchFunction
from layerseq.training.step.steps import Loss, Optimizers, OwnStep, StepFunction, optimizers_in
from layerseq.training.step.updates import train_step


def seed_of(seed: int, member: int) -> np.ndarray:
    """The data of the key that a member's other keys come from."""
    return np.random.SeedSequence([seed, member]).generate_state(2)


@dataclasses.dataclass(eq=False)
class Member:
    """One model in training. Without an optimizer, it is only evaluated."""

    model: nnx.Module
    optimizer: Optimizers | None
    loss_fn: Loss
    key_data: np.ndarray  # from `seed_of`
    pack: Pack = "auto"
    watch: WatchFunction | None = None
    own_step: OwnStep | None = None
    # The steps before its optimizer's own. They count for the loss's `key`; without one, they are its `step`.
    earlier_steps: int = 0
    stopped: bool = False  # whether it sits out the present batches
    diverged_on: tuple[Chunk, int] | None = None  # the last batch whose step was not finite

    @property
    def seed(self) -> np.ndarray:
        """What decides the loss's `key` and `step`, as an argument of each step."""
        return np.array([*self.key_data, self.earlier_steps], np.uint32)

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """Each of its optimizers."""
        return optimizers_in(self.optimizer)

    @property
    def lead(self) -> Optimizer:
        """The first, which counts the steps and knows the place in the data."""
        return self.optimizers[0]

    @property
    def pair(self) -> tuple[nnx.Module, Optimizers]:
        """The model and the optimizers of a member that trains."""
        assert self.optimizer is not None
        return self.model, self.optimizer

    def follow_edits(self) -> None:
        """Brings its optimizers up to date with the model, or else none of them."""
        states = [
            for_step(state_in(each), self.model, Parameters(self.model, each.wrt)).state
            for each in self.optimizers
        ]
        for optimizer, state in zip(self.optimizers, states, strict=True):
            adopt(optimizer, state)

    def arguments(self, step: StepFunction, batch: PyTree) -> tuple[object, ...]:
        """The arguments of `step`. The loop puts the position of each batch in place of the zero."""
        arguments = self.model, self.optimizer, self.loss_fn, self.seed, np.int32(0), batch
        if self.own_step is not None:
            return *arguments, self.own_step
        if step is train_step and self.watch is not None:
            return *arguments, None, self.watch
        return arguments

    def copied(self, copy_of: Callable[[Any], Any]) -> Self:
        """This member with its objects replaced by `copy_of` each."""
        optimizer = jax.tree.map(copy_of, self.optimizer, is_leaf=paths.is_node)
        functions = {"loss_fn": copy_of(self.loss_fn), "own_step": copy_of(self.own_step)}
        return dataclasses.replace(self, model=copy_of(self.model), optimizer=optimizer, **functions)
