"""`Evaluator`: runs a step on the members without changing them. Their state advances in a copy."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import jax
import numpy as np

from layerseq.arrays import PyTree
from layerseq.compiler.loop.all_pairs import require_matching_targets
from layerseq.compiler.loop.compiled_loop import CompiledLoop, loop_for
from layerseq.compiler.loop.compiling import OnWait
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.model_arrays import ModelArrays, Ready
from layerseq.compiler.loop.new_draws import new_keys
from layerseq.compiler.packs import storage
from layerseq.compiler.runtime.tracker import LOCK
from layerseq.training.data.chunks import Chunk
from layerseq.training.step.steps import StepFunction, validation_step
from layerseq.upstream.traces import is_on

Item = TypeVar("Item")


class Evaluator:
    """One pass of `step` over some data. With `seed`, the random streams draw by that too."""

    def __init__(
        self,
        arrays: MemberArrays,
        step: StepFunction,
        seed: np.ndarray | None = None,
        on_wait: OnWait = lambda seconds: None,
    ):
        self._on_wait = on_wait
        self._seed = seed
        self.members = arrays.members
        self._arrays = arrays
        self._step = step
        self._advanced: dict[int, jax.Array] = {}  # the groups that the steps so far have changed
        # Real copies of the members, once a step has changed more than the values of arrays.
        self._copies: list[ModelArrays] = []

    def compile_ahead(self, chunks: Sequence[Chunk]) -> None:
        """Starts compiling for chunks that will come, so that their programs compile side by side."""
        if len(chunks) < 2 or is_on("disable_jit"):
            return
        for chunk in map(self._arrays.placement.chunk, chunks):
            ready = self._arrays.ready(self._step, chunk.abstract_batch())
            ready.traced.take_back()
            if not ready.is_repeatable or loop_for(self._arrays, ready, chunk, check=None) is None:
                return

    def run(self, chunk: Chunk) -> Iterator[list[PyTree]]:
        """For some of the batches at a time, each member's results, with a row for each batch."""
        chunk = self._arrays.placement.chunk(chunk)
        start = 0
        while start < chunk.steps:
            steps, results = self._next_steps(chunk, start)
            yield results
            start += steps

    def _next_steps(self, chunk: Chunk, start: int) -> tuple[int, list[PyTree]]:
        if not self._copies:
            ready = self._arrays.ready(self._step, chunk.abstract_batch())
            if self._step is validation_step:
                require_matching_targets(self._arrays, self._step, chunk, ready)
            if self._seed is not None:
                keys = new_keys(ready, self._seed)
                self._advanced.update(keys)
                if keys:  # From here on the streams advance by themselves.
                    self._seed = None
            for number, array in self._advanced.items():
                ready.arrays[number] = array
            loop = None if is_on("disable_jit") else loop_for(self._arrays, ready, chunk, check=None)
            if loop is not None:
                return self._looped_steps(loop, ready, start)
            ready.traced.take_back()
            shares = self._arrays.shares(ready.arrays)
            self._copies = list(map(_copy, self._arrays.each(), shares))
        local = self._arrays.placement.local(chunk)
        return 1, [self._single_step(copy, local, start) for copy in self._copies]

    def _looped_steps(self, loop: CompiledLoop, ready: Ready, start: int) -> tuple[int, list[PyTree]]:
        loop.compilation.wait(self._on_wait)
        with loop.running(start, min(loop.most_steps, loop.chunk.steps - start)) as started:
            call = loop.finish(started)
        if call.failure:
            raise call.failure
        self._advanced.update(zip(ready.trace.effects.changed, call.arrays, strict=True))
        return call.steps, loop.results(call)

    def _single_step(self, copy: ModelArrays, chunk: Chunk, number: int) -> PyTree:
        outcome = copy.run_once(self._step, chunk, number, eagerly=is_on("disable_jit"))
        with LOCK, copy.placement.context():
            result = outcome.commit()
        return jax.tree.map(lambda array: np.asarray(array)[None], result)


def _copy(original: ModelArrays, arrays: list[jax.Array]) -> ModelArrays:
    """A copy of a member and of all state that its loss reaches, with these arrays in it."""
    graph, member = original.state.graph, original.member
    leaves = original.state.layout.unpack(arrays, storage.unstack)
    nodes = graph.copies(graph.leading_to(graph.state, [graph.root]), leaves)

    def copy_of(item: Item) -> Item:
        number = graph.numbers.get(id(item))
        return item if number is None else cast(Item, nodes[number])

    copy = dataclasses.replace(
        member,
        model=copy_of(member.model),
        optimizer=copy_of(member.optimizer),
        loss_fn=copy_of(member.loss_fn),
    )
    return ModelArrays(copy, original.placement, holds=False)
