"""`explain`: which loops are rolled into scans, and why the others are not.

The compiler finds loops among the equations of a jaxpr. This translates them to the layers that a user knows.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeVar

from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, describe
from layerseq.compiler import FoundLoop, Step, find_loops
from layerseq.containers.tree import Place, tree
from layerseq.inspection.observe import Mark, observe
from layerseq.inspection.tables import Tabular
from layerseq.packing import FEWEST_REPEATS, Run, find_runs
from layerseq.upstream import jaxprs

Item = TypeVar("Item")

_MOST_DIFFERENCES = 3


class Finding(NamedTuple):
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

    def __init__(self, rows: list[Finding]):
        self.rows = rows

    def _contents(self) -> tuple[Sequence[str], Sequence[Sequence[str]], str]:
        lines = []
        for row in self.rows:
            layers = f"{row.path}[{row.start}:{row.stop}]"
            pattern = f"{row.repeats} x ({', '.join(row.pattern)})"
            lines.append([layers, pattern, _result(row)])
        return ["layers", "pattern", "result"], lines, self._caption()

    def _caption(self) -> str:
        if not self.rows:
            return "no runs of like layers"
        count = sum(row.packed for row in self.rows)
        if count == 1:
            return "1 packed run"
        return f"{count} packed runs"


def _result(row: Finding) -> str:
    if row.packed:
        return "packed"
    if row.fix:
        return f"not packed: {row.reason}. Fix: {row.fix}."
    return f"not packed: {row.reason}."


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
    found, steps = find_loops(functools.partial(observe, lambda call: None), model, (x, *inputs), kwargs)
    lists = _lists(tree(model))
    rows = []
    for run in found:
        finding = _finding_on(run, lists)
        if finding is not None:
            rows.append(finding)
    rows += _runs_by_type_only(steps, lists, rows)
    order = {paths.join(parts): number for number, parts in enumerate(lists)}
    distinct = dict.fromkeys(rows)
    return Explanation(sorted(distinct, key=lambda row: (order.get(row.path, 0), row.start)))


Lists = dict[paths.Parts, list[Place]]


def _lists(root: Place) -> Lists:
    """The layers under each path."""
    lists: Lists = collections.defaultdict(list)
    for place in list(root.everything())[1:]:
        lists[place.parts[:-1]].append(place)
    return dict(lists)


def _marks(step: Step) -> list[paths.Parts]:
    """The paths of the layers that a step lies in, outermost first."""
    return [mark.parts for mark in jaxprs.scopes_of(step.equation, Mark)]


def _finding_on(run: FoundLoop, lists: Lists) -> Finding | None:
    """A run in terms of the layers that its first two repeats lie in."""
    siblings = _sibling_pairs(run)
    if not siblings:
        return _finding_without_layers(run)
    [parent] = _commonest([first[:-1] for first, _ in siblings], 1)
    places = lists[parent]
    position = {place.parts: number for number, place in enumerate(places)}
    pairs = [(position[first], position[second]) for first, second in siblings if first[:-1] == parent]
    [stride] = _commonest([second - first for first, second in pairs], 1)
    period = abs(stride)
    length = period * run.repeats
    # A repeat may begin in the middle of a layer: it stands for those that most of it lies in.
    start = min(_commonest([first for first, _ in pairs], period))
    if stride < 0:  # The loop goes backwards, so its last repeat comes first in the list.
        start -= length - period
    start = max(0, min(start, len(position) - length))
    stop = min(start + length, len(position))
    pattern = tuple(paths.name_of(place.layer) for place in places[start : start + period])
    is_packed = not run.obstacle
    return Finding(paths.join(parent), start, stop, pattern, run.repeats, is_packed, run.obstacle, _fix(run))


def _sibling_pairs(run: FoundLoop) -> list[tuple[paths.Parts, paths.Parts]]:
    """For each step that is repeated in a sibling of its layer, the paths of the two."""
    size = len(run.steps) // run.repeats
    siblings = []
    for step, repeat in zip(run.steps[:size], run.steps[size:], strict=False):
        for first, second in zip(_marks(step), _marks(repeat), strict=False):
            if first == second:
                continue
            if first[:-1] == second[:-1]:
                siblings.append((first, second))
            break
    return siblings


def _commonest(items: list[Item], count: int) -> list[Item]:
    return [item for item, _ in collections.Counter(items).most_common(count)]


def _finding_without_layers(run: FoundLoop) -> Finding | None:
    """A loop over something other than layers is listed only if it is packed."""
    if run.obstacle:
        return None
    marks = _marks(run.steps[0])
    path = paths.join(marks[-1]) if marks else ""
    size = len(run.steps) // run.repeats
    return Finding(path, 0, run.repeats, (f"{size} operations",), run.repeats, True, None, None)


def _fix(run: FoundLoop) -> str | None:
    if not run.obstacle or not run.is_possible:
        return None
    if "pack=False" in run.obstacle:
        return 'use pack="auto"'
    if run.in_container:
        return "use pack=True to scan it anyway"
    return "use pack=True in ls.jit or ls.fit to scan it anyway"


def _runs_by_type_only(steps: list[Step], lists: Lists, known: list[Finding]) -> list[Finding]:
    """Findings on layers whose types repeat, but in whose traces the compiler found no loop."""
    steps_in = collections.defaultdict(list)
    for step in steps:
        for parts in _marks(step):
            steps_in[parts].append(step)
    findings: list[Finding] = []
    repeated: set[paths.Parts] = set()  # The layers of a known run after its first repeat.
    for parent, places in lists.items():
        if any(parent[:length] in repeated for length in range(len(parent) + 1)):
            continue
        path = paths.join(parent)
        covered = {i: row for row in known if row.path == path for i in range(row.start, row.stop)}
        for position, row in covered.items():
            if position >= row.start + len(row.pattern):
                repeated.add(places[position].parts)
        names = [paths.name_of(place.layer) for place in places]
        kinds = [(name, len(place.children)) for name, place in zip(names, places, strict=True)]
        layer_steps = [steps_in[place.parts] for place in places]
        for run in find_runs(kinds):
            if run.repeats >= FEWEST_REPEATS:
                findings.extend(_breaks_in(run, path, names, layer_steps, covered.keys()))
    return findings


def _breaks_in(
    run: Run, path: str, names: list[str], steps: list[list[Step]], covered: Set[int]
) -> Iterator[Finding]:
    """Why layers of like types were not rolled as one. Those at `covered` lie in runs that were found."""
    differences = []
    for a in range(run.start, run.stop - run.period):
        b = a + run.period
        if a in covered and b in covered:
            continue
        if steps[a] or steps[b]:
            differences.append((a, _why(a, b, steps[a], steps[b])))

    def finding(start: int, repeats: int, reason: str, fix: str | None) -> Finding:
        pattern = tuple(names[start : start + run.period])
        return Finding(path, start, start + run.period * repeats, pattern, repeats, False, reason, fix)

    if covered.isdisjoint(range(run.start, run.stop)):  # None of it was rolled, so one reason is enough.
        for _, why in differences[:1]:
            yield finding(run.start, run.repeats, *why)
        return
    last_pair = run.stop - 2 * run.period
    for a, why in differences[:_MOST_DIFFERENCES]:
        yield finding(min(a, last_pair), 2, *why)


def _why(a: int, b: int, ours: list[Step], theirs: list[Step]) -> tuple[str, str | None]:
    """Where the traces of two layers first differ, and the fix."""
    which = f"layers {a} and {b}"
    for number, (x, y) in enumerate(itertools.zip_longest(ours, theirs)):
        if x and y and x.token == y.token:
            continue
        if number == 0 and x and y and _has_another_input(x, y):
            change = f"{_inputs(x)[0]} becomes {_inputs(y)[0]}"
            return f"the carry keeps changing: {change}", "carry only arrays of fixed shape and dtype"
        inner = max((_marks(step)[-1] for step in (x, y) if step), key=len)
        reason = f"{which} first differ in '{paths.join(inner)}': {_contrast(x, y)}"
        return reason, "let only their numbers differ"
    return f"{which} do the same, but to inputs that come from different places", None


def _has_another_input(x: Step, y: Step) -> bool:
    """Whether two steps are one operation, on first inputs of different types."""
    is_one_operation = _show(x).split()[0] == _show(y).split()[0]
    return is_one_operation and _inputs(x)[:1] != _inputs(y)[:1]


def _contrast(x: Step | None, y: Step | None) -> str:
    one, other = _show(x), _show(y)
    if one == other:
        return f"{one} with another setting, rule or callback"
    return f"{one} against {other}"


def _inputs(step: Step) -> list[str]:
    return [describe(atom.aval) for atom in step.equation.invars]


def _show(step: Step | None) -> str:
    if step is None:
        return "nothing"
    inner = jaxprs.called_by(step.equation)
    inner_name = None
    if inner and len(inner.eqns) == 1:  # A wrapper with no name of its own goes by the function in it.
        inner_name = inner.eqns[0].params.get("name")
    name = step.equation.params.get("name", inner_name) or step.equation.primitive.name
    return f"{name} of {', '.join(_inputs(step))}"
