"""`Loop`: all that `fit`, `evaluate` and `predict` ask of the compiler."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from layerseq.arrays import PyTree
from layerseq.compiler.graph.specs import decode
from layerseq.compiler.loop.all_pairs import require_matching_targets
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.compiled_loop import OnWait, check_for, loop_for
from layerseq.compiler.loop.ensemble_arrays import EnsembleArrays, MemberArrays
from layerseq.compiler.loop.evaluator import Evaluator
from layerseq.compiler.loop.model_arrays import Member, ModelArrays, StepFunction
from layerseq.compiler.loop.placement import Placement, require_same_everywhere
from layerseq.compiler.loop.trainer import Trainer
from layerseq.errors import StructureError
from layerseq.upstream.traces import is_on

AnyMember = TypeVar("AnyMember", bound=Member)


class Loop(Generic[AnyMember]):
    """Runs steps on one member, or with `stacks` on several like ones as one program.

    A step is a plain Python function of a member's `arguments`. A loop that `trains` takes the arrays out of
    its members' Variables at the first step, and has them until `give_back`.
    """

    def __init__(self, members: list[AnyMember], placement: Placement, trains: bool, stacks: bool = False):
        self.members = members  # those that it computes
        self._all_members = members
        self._arrays: MemberArrays
        if stacks:
            self._arrays = EnsembleArrays(members, placement)
        else:
            (member,) = members
            self._arrays = ModelArrays(member, placement, holds=trains)

    @property
    def own_placement(self) -> Placement:
        """That of one member by itself. An ensemble's stacks may lie elsewhere."""
        return self._arrays.each()[0].placement

    def outputs_of(self, step: StepFunction, chunk: Chunk) -> PyTree:
        """What a step with a loss would give, with 0 for each array. It raises for a loss that cannot run."""
        self._regroup(step, chunk)
        ready = self._arrays.ready(step, chunk.abstract_batch())
        with ready.traced:
            require_matching_targets(self._arrays, step, chunk, ready)
            return decode(ready.trace.effects.changes.result, itertools.repeat(0), ())

    def _regroup(self, step: StepFunction, chunk: Chunk) -> None:
        """Stopped members stay in a stack, which spares a compilation, until an edit makes them unlike."""
        running = [member for member in self._all_members if not member.stopped]
        if not running or running == self.members or not isinstance(self._arrays, EnsembleArrays):
            return
        if all(member in self.members for member in running):
            with contextlib.suppress(StructureError):
                self._arrays.ready(step, chunk.abstract_batch())
                return
        self.give_back()
        self.members = running
        self._arrays = EnsembleArrays(running, self._arrays.placement)

    def compile_ahead(
        self, training: Iterable[tuple[StepFunction, Chunk]], others: Iterable[tuple[StepFunction, Chunk]]
    ) -> None:
        """Starts compiling for steps that will come, so that their programs compile side by side."""
        wanted = [(*pair, True) for pair in training] + [(*pair, False) for pair in others]
        if len(wanted) < 2 or is_on("disable_jit"):
            return
        for step, chunk, trains in wanted:
            chunk = self._arrays.placement.chunk(chunk)
            ready = self._arrays.ready(step, chunk.abstract_batch())
            with ready.traced:
                check = check_for(ready) if trains else None
                # Making a loop starts its compilation.
                if not ready.is_repeatable or loop_for(self._arrays, ready, chunk, check) is None:
                    return  # What comes later depends on this step.

    def train(
        self,
        step: StepFunction,
        chunk: Chunk,
        record: Callable[[AnyMember, Any, bool], None],
        meanwhile: Callable[[int], None],
        on_wait: OnWait,
    ) -> Iterator[int]:
        """Takes a step on each batch, and keeps the finite ones. After each call, it yields their number.

        The step gives a dict of arrays with the "loss" first. `record` gets a member's, with a row for each
        step of a call, and whether the last was kept. `meanwhile` is called while the device works.
        """
        self._regroup(step, chunk)
        if self._arrays.placement.is_shared:
            require_same_everywhere(chunk)
        return Trainer(self._arrays, step, record, meanwhile, on_wait).train(chunk)

    def evaluator(
        self,
        step: StepFunction,
        has_loss: bool,
        seed: np.ndarray | None = None,
        on_wait: OnWait = lambda seconds: None,
    ) -> Callable[[Chunk], Iterator[Sequence[PyTree]]]:
        """One pass of a step that changes no member. With `seed`, the random streams draw by that too.

        For some of a chunk's batches at a time, it yields each member's results, with a row for each batch.
        """
        return Evaluator(self._arrays, step, has_loss, seed, on_wait).run

    def give_back(self, check: bool = True, briefly: bool = False) -> None:
        """Makes the members current. If it is only `briefly`, taking their arrays again is quick.

        With `check`, it raises if somebody has written to a member meanwhile.
        """
        self._arrays.give_back(check, briefly)
