"""`explain`: which loops are rolled into scans, and why the others are not."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing.tree import Place, tree
from layerseq.arrays import Leaf, PyTree, describe
from layerseq.graph.graph import Graph
from layerseq.inspection.observe import Mark, observe
from layerseq.inspection.tables import Tabular
from layerseq.packs.runs import FEWEST_REPEATS, find_runs
from layerseq.rolling import scope
from layerseq.rolling.planner import Found, Planner
from layerseq.rolling.scope import Scope
from layerseq.rolling.steps import Step
from layerseq.runtime.lending import changed_leaves
from layerseq.upstream import jaxprs, traces

_MOST_DIFFERENCES = 3


class Verdict(NamedTuple):
    """The layers from `start` up to `stop` of the list at `path`."""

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

    def __init__(self, rows: list[Verdict]):
        self.rows = rows

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        lines = [
            [
                f"{row.path}[{row.start}:{row.stop}]",
                f"{row.repeats} x ({', '.join(row.pattern)})",
                _result(row),
            ]
            for row in self.rows
        ]
        count = sum(row.packed for row in self.rows)
        caption = (
            f"{count} packed {'run' if count == 1 else 'runs'}" if self.rows else "no runs of like layers"
        )
        return ["layers", "pattern", "result"], lines, caption


def _result(row: Verdict) -> str:
    if row.packed:
        return "packed"
    return f"not packed: {row.reason}." + (f" Fix: {row.fix}." if row.fix else "")


def explain(model: nnx.Module, x: PyTree, *inputs: Any, **kwargs: Any) -> Explanation:
    """Which loops of `model(x, **kwargs)` become scans under `ls.jit`; for each other, why not.

    >>> model = ls.mlp([8] * 10, rngs=nnx.Rngs(0))
    >>> [(row.pattern, row.repeats, row.packed) for row in ls.explain(model, jnp.ones(8)).rows]
    [(('Linear', 'relu'), 8, True)]

    It traces a copy, and rolls that trace as for a gradient. Loops in your own modules count too. Of the runs
    inside the repeats of a packed run, it lists those of the first.

    Args:
        model: A callable NNX module.
        x: Its input. Only shapes and dtypes are used.
        *inputs: Further positional inputs.
        **kwargs: Keywords for the call.

    Returns:
        A table, whose `rows` have `path`, `start`, `stop`, `pattern`, `repeats`, `packed`, `reason` and
        `fix`.
    """
    graph, settings = Graph((model, (x, *inputs), kwargs)), Scope("auto", held_twice=True, order=1)
    # A scalar argument keeps its value, so that a Switch calls the branch that it names.
    traced = {i: leaf for i, leaf in enumerate(graph.leaves) if i >= graph.starts[0] or np.ndim(leaf)}

    def trace(traced: dict[int, Leaf]) -> list[Any]:
        copy = graph.copy([traced.get(index, leaf) for index, leaf in enumerate(graph.leaves)])
        with scope.entered(settings):
            before = Graph(copy)
            output = observe(lambda call: None, *copy)
            return [leaf for leaf in changed_leaves(before, output) if traces.is_tracer(leaf)]

    found: list[Found] = []
    with traces.fresh_caches():
        steps = Planner(settings, found).plan(jax.make_jaxpr(trace)(traced)).values.steps
    lists = _lists(tree(model))
    rows = [row for run in found if (row := _row(run, lists))]
    rows += _unlike(steps, lists, rows)
    order = {paths.join(parts): number for number, parts in enumerate(lists)}
    return Explanation(sorted(dict.fromkeys(rows), key=lambda row: (order.get(row.path, 0), row.start)))


Lists = dict[paths.Parts, list[Place]]


def _lists(root: Place) -> Lists:
    """The layers under each path."""
    lists: Lists = collections.defaultdict(list)
    for place in list(root.everything())[1:]:
        lists[place.parts[:-1]].append(place)
    return dict(lists)


def _marks(step: Step) -> list[paths.Parts]:
    return [mark.parts for mark in jaxprs.scopes_of(step.equation, Mark)]


def _row(run: Found, lists: Lists) -> Verdict | None:
    """A run in terms of the layers that its first two repeats lie in."""
    size = len(run.steps) // run.repeats
    pairs = zip(map(_marks, run.steps[:size]), map(_marks, run.steps[size:]), strict=False)
    moves = [next(((a, b) for a, b in zip(*pair, strict=False) if a != b), None) for pair in pairs]
    siblings = [(a, b) for a, b in filter(None, moves) if a[:-1] == b[:-1]]
    fix = None
    if run.obstacle:
        where = "" if run.in_container else " in ls.jit or ls.fit"
        fix = 'use pack="auto"' if "pack=False" in run.obstacle else f"use pack=True{where} to scan it anyway"
    if not siblings:  # It is a loop over something other than layers.
        path = paths.join([(), *_marks(run.steps[0])][-1])
        return (
            None
            if fix
            else Verdict(path, 0, run.repeats, (f"{size} operations",), run.repeats, True, None, None)
        )
    parent = collections.Counter(a[:-1] for a, _ in siblings).most_common(1)[0][0]
    position = {place.parts: number for number, place in enumerate(lists[parent])}
    firsts = [(position[a], position[b] - position[a]) for a, b in siblings if a[:-1] == parent]
    stride = collections.Counter(stride for _, stride in firsts).most_common(1)[0][0]
    # A repeat may begin in the middle of a layer: it stands for those that most of it lies in.
    start = min(n for n, _ in collections.Counter(first for first, _ in firsts).most_common(abs(stride)))
    start = max(0, min(start + min(stride, 0) * (run.repeats - 1), len(position) - abs(stride) * run.repeats))
    pattern = tuple(paths.name_of(place.layer) for place in lists[parent][start : start + abs(stride)])
    stop = min(start + abs(stride) * run.repeats, len(position))
    return Verdict(paths.join(parent), start, stop, pattern, run.repeats, not run.obstacle, run.obstacle, fix)


def _unlike(steps: list[Step], lists: Lists, rows: list[Verdict]) -> Iterator[Verdict]:
    """Layers that look like a run by their types, and whose traces are not."""
    traced = collections.defaultdict(list)
    for step in steps:
        for parts in _marks(step):
            traced[parts].append(step)
    known, repeated = list(rows), set[paths.Parts]()
    for parent, places in lists.items():
        if any(parent[:length] in repeated for length in range(len(parent) + 1)):
            continue
        path, names = paths.join(parent), [paths.name_of(place.layer) for place in places]
        row_of = {i: row for row in known if row.path == path for i in range(row.start, row.stop)}
        repeated.update(places[i].parts for i, row in row_of.items() if i >= row.start + len(row.pattern))
        for run in find_runs(
            [(name, len(place.children)) for name, place in zip(names, places, strict=True)]
        ):
            pairs = [(a, a + run.period) for a in range(run.start, run.stop - run.period)]
            apart = [(a, b) for a, b in pairs if a not in row_of or b not in row_of]
            reasons = [(a, _why(a, b, traced[places[a].parts], traced[places[b].parts])) for a, b in apart]
            known_reasons = [(a, why) for a, why in reasons if why and run.repeats >= FEWEST_REPEATS]
            is_whole = row_of.keys().isdisjoint(range(run.start, run.stop))
            for a, why in known_reasons[: 1 if is_whole else _MOST_DIFFERENCES]:
                start, repeats = (
                    (run.start, run.repeats) if is_whole else (min(a, run.stop - 2 * run.period), 2)
                )
                pattern = tuple(names[start : start + run.period])
                yield Verdict(path, start, start + run.period * repeats, pattern, repeats, False, *why)


def _why(a: int, b: int, ours: list[Step], theirs: list[Step]) -> tuple[str, str | None] | None:
    """Where the traces of two layers first differ, and the fix."""
    if not ours and not theirs:
        return None
    which = f"layers {a} and {b}"
    for number, (x, y) in enumerate(itertools.zip_longest(ours, theirs)):
        if x and y and x.token == y.token:
            continue
        one, other = _show(x), _show(y)
        if not number and x and y and _inputs(x)[:1] != _inputs(y)[:1] and one.split()[0] == other.split()[0]:
            change = f"{_inputs(x)[0]} becomes {_inputs(y)[0]}"
            return f"the carry keeps changing: {change}", "carry only arrays of fixed shape and dtype"
        inner = max((_marks(step)[-1] for step in (x, y) if step), key=len)
        contrast = (
            f"{one} against {other}" if one != other else f"{one} with another setting, rule or callback"
        )
        return f"{which} first differ in '{paths.join(inner)}': {contrast}", "let only their numbers differ"
    return f"{which} do the same, but to inputs that come from different places", None


def _inputs(step: Step) -> list[str]:
    return [describe(atom.aval) for atom in step.equation.invars]


def _show(step: Step | None) -> str:
    if step is None:
        return "nothing"
    inner = jaxprs.called_by(step.equation)
    name = inner.eqns[0].params.get("name") if inner and len(inner.eqns) == 1 else None
    name = step.equation.params.get("name", name) or step.equation.primitive.name
    return f"{name} of {', '.join(_inputs(step))}"
