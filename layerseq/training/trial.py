"""Runs a step on the members without changing them: their state advances in a copy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from layerseq.arrays import Leaf
from layerseq.containers import checks
from layerseq.paths import Node
from layerseq.rolling import storage
from layerseq.runtime.jit import jit
from layerseq.training.alone import Ready
from layerseq.training.batches import Chunk
from layerseq.training.members import Step
from layerseq.upstream.traces import is_on

if TYPE_CHECKING:
    from layerseq.training.team import Team


class Trial:
    """One pass of `step` over some data."""

    def __init__(self, team: "Team", step: Step):
        self._team, self._step = team, step
        self._advanced: dict[int, Leaf] = {}
        # Real copies of each member's objects, once a step has changed more than the values of arrays.
        self._copies: list[tuple[Node, ...]] | None = None
        self._jitted = jit(step, pack=team.members[0].pack)

    def run(self, chunk: Chunk) -> Iterator[list[Any]]:
        """For some of the batches at a time, each member's results, with a row for each batch."""
        team, start = self._team, 0
        placed = team.placement.chunk(chunk)
        while start < chunk.steps:
            if self._copies is None:
                ready = team.ready(self._step, placed, self._advanced)
                if not ready.is_regular or is_on("disable_jit"):
                    self._copies = self._copy(ready)
            if self._copies is not None:
                steps, results = 1, self._run_copies(self._copies, team.placement.local(placed), start)
            else:
                run, room = team.runner(ready, placed, None)
                steps = min(room, chunk.steps - start)
                with checks.collecting() as failures:
                    ran = run(start, steps)
                    logs = jax.device_get(ran.logs)
                if failures:
                    raise failures[0]
                self._advanced.update(zip(ready.trace.changed, ran.arrays, strict=True))
                results = [
                    team.result(ready.trace, logs, steps, number) for number in range(len(team.members))
                ]
            yield results
            start += steps

    def _copy(self, ready: Ready) -> list[tuple[Node, ...]]:
        copies = []
        for alone, arrays in self._team.apart(ready.arrays):
            graph, member = alone.state.graph, alone.member
            leaves = alone.state.layout.unpack(arrays, storage.unstack)
            nodes = graph.copies(graph.leading_to(graph.state, [graph.root]), leaves)
            own = (member.model, member.optimizer, member.loss_fn)
            copies.append(
                tuple(nodes[graph.numbers[id(item)]] if id(item) in graph.numbers else item for item in own)
            )
        return copies

    def _run_copies(self, copies: list[tuple[Node, ...]], chunk: Chunk, number: int) -> list[Any]:
        batch, position = chunk.filled(chunk.batch(number)), np.int32(chunk.first + number)
        with self._team.placement.context():
            results = [
                self._jitted(*copy, (member.seed, position), batch)
                for copy, member in zip(copies, self._team.members, strict=True)
            ]
        return jax.tree.map(lambda array: np.asarray(array)[None], results)
