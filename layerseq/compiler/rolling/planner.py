"""Decides which repeats of a jaxpr become scans, and which steps are computed again."""

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layerseq import packing
from layerseq.arrays import bytes_of
from layerseq.compiler.rolling import remat as recompute
from layerseq.compiler.rolling.effects import EffectRules
from layerseq.compiler.rolling.flow import Dataflow, Seeds, for_any
from layerseq.compiler.rolling.plans import Checkpoint, Nested, Plan, Scan, Stage, Step, Values
from layerseq.compiler.rolling.repeats import Items, Stretch
from layerseq.compiler.rolling.scope import FoldSettings, Scope
from layerseq.compiler.rolling.tokens import Tokens
from layerseq.packing import Pack, Remat, Run
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Equation, Jaxpr

# Outside our containers, "auto" scans a loop that is no chain of layers only from this many repeats.
_FEWEST_OTHER_REPEATS = 16
_FEWEST_NESTED_STEPS = 4


class Piece(NamedTuple):
    """The items from `start` to `stop`: one, or a run with its scan and the steps of one repeat."""

    start: int
    stop: int
    scan: Scan | None = None
    body: Stretch | None = None


class _Candidate(NamedTuple):
    """A periodic range of items. The least comes first."""

    cost: int  # minus the steps that a scan would save
    period: int
    start: int
    stop: int
    is_checked: bool  # whether its repeats are known to be wired alike


class FoundLoop(NamedTuple):
    """A run, and why it stays a loop if it does."""

    steps: list[Step]
    repeats: int
    in_container: bool
    obstacle: str | None
    is_possible: bool  # whether `pack=True` would scan it


class Planner:
    """Plans jaxprs for one trace. With `found`, it also lists there every run that it considered."""

    def __init__(self, scope: Scope, found: list[FoundLoop] | None = None):
        self._scope = scope
        self._found = found
        self.tokens = Tokens()
        self._flow = Dataflow()
        self._effects = EffectRules(self.tokens)
        self._nested: dict[tuple[int, Seeds], Plan] = {}

    def plan(self, jaxpr: Jaxpr, seeds: Seeds | None = None) -> Plan:
        """The plan for a jaxpr. `seeds` tell which derivative will be taken, if that is known."""
        if seeds is None:
            seeds = for_any(jaxpr) if self._scope.order else Seeds()
        values = Values(jaxpr, self.tokens, self._scope.order, self._flow, seeds)
        stretch = Stretch(values, values.steps, values.outputs)
        return Plan(values, self._code(stretch, 0, len(values.steps), 0, self._scope.pack))

    def _code(self, stretch: Stretch, start: int, stop: int, depth: int, pack: Pack) -> list[Stage]:
        """Plans steps that lie in `depth` layers. A call of a container is one item among them."""

        def fold_at(position: int) -> object:
            layers = stretch.steps[position].layers
            return layers[depth].fold if len(layers) > depth else position

        items = _items(stretch, start, stop, fold_at)
        stages: list[Stage] = []
        for first, last, scan, body in self._divide(items, pack, depth, None):
            step = stretch.steps[items.bounds[first]]
            if scan and body:
                stages.append(scan._replace(body=self._code(body, 0, len(body.steps), depth, "auto")))
            elif len(step.layers) == depth:
                stages.append(self._step(step))
            else:
                fold = step.layers[depth].fold
                stages += self._fold(stretch, items.bounds[first], items.bounds[last], depth, fold)
        return stages

    def _fold(self, stretch: Stretch, start: int, stop: int, depth: int, fold: FoldSettings) -> list[Stage]:
        """Plans one call of a container."""
        if fold.pack is None:
            return list(stretch.steps[start:stop])
        items = _items(stretch, start, stop, lambda position: id(stretch.steps[position].layers[depth]))
        remat = fold.remat if self._scope.order else None
        stages: list[Stage] = []
        pieces = self._divide(items, fold.pack, depth, fold)
        for is_loop, group in itertools.groupby(pieces, lambda piece: piece.scan is None):
            if is_loop:
                layers = [(items.bounds[first], items.bounds[last]) for first, last, _, _ in group]
                stages += self._layers(stretch, layers, depth, remat, fold.length)
                continue
            for _, _, scan, body in group:
                assert scan and body
                inner = self._fold(body, 0, len(body.steps), depth, FoldSettings("auto"))
                stages.append(scan._replace(body=inner, remat=remat or scan.remat))
        return stages

    def _layers(
        self, stretch: Stretch, layers: list[tuple[int, int]], depth: int, remat: Remat, length: int
    ) -> list[Stage]:
        """Plans layers that stay in a loop."""

        def saved(body: list[Stage], start: int, stop: int) -> list[Stage]:
            if remat is None:
                return body
            return [Checkpoint(body, stretch.read_after(start, stop), remat)]

        planned = [saved(self._code(stretch, *span, depth + 1, self._scope.pack), *span) for span in layers]
        size = recompute.segment_length(length) if remat == "sqrt" else 1
        stages: list[Stage] = []
        for first in range(0, len(layers), size):
            segment = list(itertools.chain(*planned[first : first + size]))
            spans = layers[first : first + size]
            if len(spans) > 1:
                segment = saved(segment, spans[0][0], spans[-1][1])
            stages += segment
        return stages

    def _step(self, step: Step) -> Stage:
        bodies = control_flow.bodies_of(step.equation)
        if not any(map(_may_repeat, bodies)):
            return step
        plans = []
        inner_seeds = self._flow.inside(step.equation, step.sources, step.sinks)
        for body, seeds in zip(bodies, inner_seeds, strict=True):
            if (id(body), seeds) not in self._nested:
                self._nested[id(body), seeds] = self.plan(body, seeds)
            plans.append(self._nested[id(body), seeds])
        return step if all(plan.is_plain for plan in plans) else Nested(step, plans)

    def _divide(self, items: Items, pack: Pack, depth: int, fold: FoldSettings | None) -> list[Piece]:
        """The items in order, with the runs that become scans."""
        is_listing = self._found is not None  # Then the runs that will stay loops are wanted too.
        fewest = 2 if pack is True or is_listing else packing.FEWEST_REPEATS
        chosen: list[Piece] = []
        taken = np.zeros(len(items), bool)
        refused: list[tuple[int, int, FoundLoop]] = []
        # The range that saves the most steps comes first. An estimate is checked when its turn comes.
        queue: list[_Candidate] = []

        def offer(start: int, stop: int, period: int, is_checked: bool) -> None:
            count = (stop - start) // period
            if count >= fewest:
                saving = (count - 1) * (items.bounds[start + period] - items.bounds[start])
                heapq.heappush(queue, _Candidate(-saving, period, start, stop, is_checked))

        if len(items) >= fewest and (pack is not False or is_listing):
            for start, stop, period in items.periodic(fewest):
                offer(start, stop, period, False)
        while queue:
            _, period, start, stop, is_checked = heapq.heappop(queue)
            if taken[start:stop].any():
                for low, high in _free_ranges(taken[start:stop]):
                    offer(start + low, start + high, period, False)
            elif not is_checked:
                # What comes before a loop, such as a stem, often ends as its layers do.
                for run in items.runs(start, stop, period, latest=fold is None):
                    offer(run.start, run.stop, period, True)
            else:
                run = items.in_steps(Run(start, period, (stop - start) // period))
                scan, body = items.stretch.scan_of(run)
                hazard = self._effects.obstacle(scan, body.steps, body.values, self._scope.order)
                reason = hazard or self._obstacle(scan, body, pack, depth, fold)
                steps = list(items.stretch.steps[run.start : run.stop])
                found = FoundLoop(steps, run.repeats, bool(fold), reason, hazard is None)
                if reason is not None:
                    refused.append((start, stop, found))
                    continue
                if self._scope.order and self._effects.can_recompute(body.steps):
                    scan = scan._replace(remat=recompute.default_for_scan())
                taken[start:stop] = True
                chosen.append(Piece(start, stop, scan, body))
                self._report(found)
        singles = [Piece(item, item + 1) for item in np.flatnonzero(~taken).tolist()]
        for start, stop, found in refused:
            if not taken[start:stop].any():
                taken[start:stop] = True
                self._report(found)
        return sorted(chosen + singles, key=lambda piece: piece.start)

    def _report(self, found: FoundLoop) -> None:
        if self._found is not None:
            self._found.append(found)

    def _obstacle(
        self, scan: Scan, body: Stretch, pack: Pack, depth: int, fold: FoldSettings | None
    ) -> str | None:
        """Why a scan is not wanted, or would not pay; None if it is to be made."""
        values = body.values
        first_rows = [column[0] for column in scan.rows.values()]
        own = [value for value in first_rows if value in values.given or value in values.constants]
        size = sum(bytes_of(values.types[value]) for value in own)
        inner = depth if fold is None else depth + 1
        nested = max((layer.fold.length for step in body.steps for layer in step.layers[inner:]), default=0)
        reason = packing.obstacle(pack, scan.repeats, size, nested, self._scope.held_twice)
        if reason or fold or pack is True:
            return reason
        is_costly = any(jaxprs.matches(step.equation, _is_product) for step in body.steps)
        has_weights = any(not _is_number(values, value) for value in own)
        if scan.carries and (is_costly or has_weights):
            return None
        if scan.repeats >= _FEWEST_OTHER_REPEATS and (scan.carries or is_costly):
            return None
        return "the compiler does better with a loop of so little work"


def _free_ranges(taken: np.ndarray) -> list[list[int]]:
    """The start and the stop of each range in which nothing is taken."""
    edges = np.flatnonzero(np.diff(np.concatenate([[True], taken, [True]])))
    return edges.reshape(-1, 2).tolist()


def _is_product(equation: Equation) -> bool:
    return equation.primitive.name in jaxprs.PRODUCTS


def _is_number(values: Values, value: int) -> bool:
    return value in values.constants and not values.types[value].shape


def _items(stretch: Stretch, start: int, stop: int, key: Callable[[int], object]) -> Items:
    """The steps from `start` to `stop`, grouped where neighbours have the same key."""
    firsts = [next(group) for _, group in itertools.groupby(range(start, stop), key)]
    return Items(stretch, [*firsts, stop])


def _may_repeat(jaxpr: Jaxpr) -> bool:
    inner = (body for equation in jaxpr.eqns for body in control_flow.bodies_of(equation))
    return len(jaxpr.eqns) >= _FEWEST_NESTED_STEPS or any(map(_may_repeat, inner))
