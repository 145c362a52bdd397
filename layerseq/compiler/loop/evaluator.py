"""`Evaluator`: runs a step on the members without changing them. Their state advances in a copy."""

from collections.abc import Iterator
from typing import TypeVar, cast

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import PyTree
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.loop.all_pairs import require_matching_targets
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.compiled_loop import CompiledLoop, OnWait, loop_for
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.model_arrays import ModelArrays, Ready, StepFunction
from layerseq.compiler.packs import storage
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation
from layerseq.upstream.traces import is_on

Item = TypeVar("Item")


class Evaluator:
    """One pass of `step` over some data. With `seed`, the random streams draw by that too."""

    def __init__(
        self,
        arrays: MemberArrays,
        step: StepFunction,
        has_loss: bool,
        seed: np.ndarray | None,
        on_wait: OnWait,
    ):
        self._has_loss = has_loss
        self._on_wait = on_wait
        self._seed = seed
        self._arrays = arrays
        self._step = step
        self._advanced: dict[int, jax.Array] = {}  # the groups that the steps so far have changed
        # Real copies of the members, once a step has changed more than the values of arrays.
        self._copies: list[ModelArrays] = []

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
            with ready.traced:
                if self._has_loss:
                    require_matching_targets(self._arrays, self._step, chunk, ready)
                self._advance(ready)
                loop = None if is_on("disable_jit") else loop_for(self._arrays, ready, chunk, check=None)
                if loop is not None:
                    ready.traced.keep()
                    return self._looped_steps(loop, ready, start)
            shares = self._arrays.shares(ready.arrays)
            self._copies = list(map(_copy, self._arrays.each(), shares))
        local = self._arrays.placement.local(chunk)
        return 1, [self._single_step(copy, local, start) for copy in self._copies]

    def _advance(self, ready: Ready) -> None:
        """Puts the state that this pass has reached in place of the members' own."""
        if self._seed is not None:
            keys = new_keys(ready, self._seed)
            self._advanced.update(keys)
            if keys:  # From here on the streams advance by themselves.
                self._seed = None
        for number, array in self._advanced.items():
            ready.arrays[number] = array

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
        with Graph.LOCK, copy.placement.context():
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

    return ModelArrays(member.copied(copy_of), original.placement, holds=False)


def new_keys(ready: Ready, seed: np.ndarray) -> dict[int, jax.Array]:
    """A new array for each group of the state that has the keys of streams; none if the step cannot draw."""
    program, state = ready.trace.program, ready.traced.state
    if not program.variant("draws", lambda: jaxprs.contains(program.jaxpr, _is_random)):
        return {}
    groups = [number for number in range(len(state.groups)) if isinstance(state.node_of(number), nnx.RngKey)]
    keys = _folded([ready.arrays[number] for number in groups], seed)
    return dict(zip(groups, keys, strict=True))


def _is_random(equation: Equation) -> bool:
    return equation.primitive.name.startswith("random_")


@jax.jit
def _folded(groups: list[jax.Array], seed: jax.Array) -> list[jax.Array]:
    def fold(key: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, seed[0]), seed[1])

    return [jax.vmap(fold)(keys.reshape(-1)).reshape(keys.shape) for keys in groups]
