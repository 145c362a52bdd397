"""`explain`: which runs are packed, and why the others are not."""

from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.graph.difference import difference
from layerseq.graph.graph import Graph
from layerseq.inspection.tables import Tabular
from layerseq.packing import rows as packs
from layerseq.packing.fold import Report
from layerseq.packing.runs import Obstacle, Run, Survey, find_runs

_MOST_DIFFERENCES = 3


class Row(NamedTuple):
    """The layers from `start` up to `stop` of the container at `path`."""

    path: str
    start: int
    stop: int
    pattern: tuple[str, ...]
    repeats: int
    packed: bool
    reason: str | None
    fix: str | None


class Explanation(Tabular):
    """Prints as a table; `rows` holds the data."""

    def __init__(self, rows: list[Row]):
        self.rows = rows

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        lines = [
            [
                f"{row.path}[{row.start}:{row.stop}]",
                f"{row.repeats} x ({', '.join(row.pattern)})",
                "packed" if row.packed else f"not packed: {row.reason}. Fix: {row.fix}.",
            ]
            for row in self.rows
        ]
        count = sum(row.packed for row in self.rows)
        caption = (
            f"{count} packed {'run' if count == 1 else 'runs'}" if self.rows else "no runs of like layers"
        )
        return ["layers", "pattern", "result"], lines, caption


def explain(model: nnx.Module, x: Any, **kwargs: Any) -> Explanation:
    """Which runs of `model(x, **kwargs)` are packed under `ls.jit`; for each other, the reason and the fix.

    >>> model = ls.mlp([8] * 10, rngs=nnx.Rngs(0))
    >>> [(row.pattern, row.repeats, row.packed) for row in ls.explain(model, jnp.ones(8)).rows]
    [(('Linear', 'relu'), 8, True)]

    It traces a copy. Of the runs inside the repeats of a packed run, it lists those of the first.
    """
    graph, rows = Graph((model, x, kwargs)), []
    # A scalar keeps its value, so that a Switch calls its branch itself and not a copy of it.
    traced = {i: leaf for i, leaf in enumerate(graph.leaves) if i >= graph.starts[0] or np.ndim(leaf)}

    def trace(traced: dict[int, Any]) -> None:
        copy, x, kwargs = graph.blueprint.build([traced.get(i, v) for i, v in enumerate(graph.leaves)]).root
        reports: list[Report] = []
        with packs.packing(held_twice=True, reports=reports):
            copy(x, **kwargs)
        places = {id(node): parts for parts, node in paths.walk(copy)}
        for report in reports:
            if (path := _path(report, places)) is not None:
                rows.extend(sorted(_rows(path, report), key=lambda row: row.start))

    jax.eval_shape(trace, traced)
    return Explanation(list(dict.fromkeys(rows)))


def _path(report: Report, places: dict[int, paths.Parts]) -> str | None:
    """Where a fold's layers are; None if they are the copies inside a scan."""
    if id(report.owner) in places:
        return paths.join(places[id(report.owner)])
    known = [places[id(layer)] for layer in report.layers if id(layer) in places]
    return f"(slice from {paths.join(known[0])})" if known else None


def _rows(path: str, report: Report) -> Iterator[Row]:
    layers = report.layers
    names = [paths.name_of(layer) for layer in layers]

    def row(run: Run, obstacle: Obstacle | None) -> Row:
        pattern = tuple(names[run.start : run.start + run.period])
        return Row(path, run.start, run.stop, pattern, run.repeats, not obstacle, *(obstacle or (None, None)))

    yield from (row(run, obstacle) for run, obstacle in report.runs)
    # Layers that look like a run by their types, and are not.
    kinds = Survey(layers).kinds
    run_of = {i: run for run, _ in report.runs for i in range(run.start, run.stop)}
    lengths = [len(layer._layers) if isinstance(layer, paths.Container) else None for layer in layers]
    for run in find_runs(list(zip(names, lengths, strict=True))):
        pairs = [(i, i + run.period) for i in range(run.start, run.stop - run.period)]
        unlike = [(a, b) for a, b in pairs if kinds[a] != kinds[b] and run_of.get(a, a) != run_of.get(b, b)]
        for a, b in unlike[:_MOST_DIFFERENCES]:
            start = min(a, run.stop - 2 * run.period)
            yield row(Run(start, run.period, 2), _why_unlike(layers, a, b))


def _why_unlike(layers: Sequence[Any], a: int, b: int) -> Obstacle:
    which = f"layers {a} and {b}"
    if isinstance(layers[a], MethodType):
        return Obstacle(f"{which} are bound methods", "put the modules themselves in the list")
    if found := difference(layers[a], layers[b]):
        return Obstacle(
            f"{which} differ: {found}", "make them alike; a number may differ if it is in an array"
        )
    return Obstacle(
        f"{which} do not share the same modules with the rest", "share a module among all repeats or none"
    )
