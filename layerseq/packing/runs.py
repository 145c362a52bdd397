"""Finds the runs of like layers in a list, and decides which are worth a scan."""

from collections import Counter
from collections.abc import Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

from layerseq import paths
from layerseq.graph.graph import Graph
from layerseq.graph.tracing import kind_of, type_of

LONGEST_PATTERN = 32
# What "auto" asks of a run. docs/packing.md gives the reasons.
_FEWEST_REPEATS = 4
_WIDE_BYTES = 1 << 20
_FEWEST_WIDE_REPEATS = 48
_MOST_BYTES_HELD_TWICE = 256 << 20


class Run(NamedTuple):
    """`repeats` repeats of a pattern of `period` layers."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def units(self) -> list[range]:
        """The positions of each repeat."""
        return [range(start, start + self.period) for start in range(self.start, self.stop, self.period)]


class Obstacle(NamedTuple):
    """Why a run is not packed, and what the user can do about it."""

    reason: str
    fix: str


class Survey:
    """The runs in a list of layers."""

    def __init__(self, layers: Sequence[Any]):
        # A bound method would bring in its whole object, and is like no other layer anyway.
        self.graphs = [Graph(None if isinstance(layer, MethodType) else layer) for layer in layers]
        self._uses = Counter(id(node) for graph in self.graphs for node in graph.nodes)
        numbers: dict[Hashable, int] = {}
        self.kinds = [
            numbers.setdefault(
                index if isinstance(layer, MethodType) else self._signature(graph), len(numbers)
            )
            for index, (layer, graph) in enumerate(zip(layers, self.graphs, strict=True))
        ]
        self.runs = find_runs(self.kinds)

    def _signature(self, graph: Graph) -> Hashable:
        # A module that several layers share must be the very same one in every repeat.
        shared = tuple((i, id(node)) for i, node in enumerate(graph.nodes) if self._uses[id(node)] > 1)
        return graph.blueprint, tuple(map(kind_of, graph.leaves)), shared

    def columns(self, run: Run) -> list[list[tuple[int, int]]]:
        """For each array that every repeat has its own of, its places (see `Graph.places`)."""
        found = []
        for first in range(run.start, run.start + run.period):
            places = [graph.places() for graph in self.graphs[first : run.stop : run.period]]
            found += [list(c) for c in zip(*places, strict=True) if c[0] and self._uses[c[0][0]] == 1]
        return found

    def obstacle(self, run: Run, pack: bool | str, held_twice: bool) -> Obstacle | None:
        """Why the setting `pack` leaves this run to the loop, or None."""
        if pack is True:
            return None
        if pack is False:
            return Obstacle("the container has pack=False", 'use pack="auto"')
        unit = self.graphs[run.start : run.start + run.period]
        size = sum(t.size * t.dtype.itemsize for graph in unit for t in map(type_of, graph.leaves))
        nested = [len(n._layers) for graph in unit for n in graph.nodes if isinstance(n, paths.Container)]
        if run.repeats < _FEWEST_REPEATS:
            reason = f"a scan does not pay for fewer than {_FEWEST_REPEATS} repeats"
        elif size > _WIDE_BYTES and run.repeats < _FEWEST_WIDE_REPEATS:
            reason = "a loop is faster for few, wide layers"
        elif held_twice and size * run.repeats > _MOST_BYTES_HELD_TWICE:
            reason = f"ls.jit would hold {size * run.repeats >> 20} MiB of weights twice (fit packs them)"
        elif max(nested, default=0) > max(run.repeats, LONGEST_PATTERN):
            reason = "the longer runs inside these layers are packed instead"
        else:
            return None
        return Obstacle(reason, "use pack=True to scan it anyway")


def find_runs(kinds: Sequence[Hashable]) -> list[Run]:
    """From left to right, the pattern that repeats most often at each point."""
    runs, start = [], 0
    while start < len(kinds):
        best = Run(start, 1, 1)
        for period in range(1, LONGEST_PATTERN + 1):
            if period * (best.repeats + 1) > len(kinds) - start:
                break
            stop = start + period
            while stop < len(kinds) and kinds[stop] == kinds[stop - period]:
                stop += 1
            if (stop - start) // period > best.repeats:
                best = Run(start, period, (stop - start) // period)
        if best.repeats > 1:
            runs.append(best)
        start = best.stop
    return runs
