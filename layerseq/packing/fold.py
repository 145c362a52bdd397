"""The left fold over layers: a plain loop, with scans and checkpoints where they are asked for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layerseq.graph.tracing import is_tracing
from layerseq.packing import rows
from layerseq.packing.remat import checkpointed, segment_length
from layerseq.packing.runs import Obstacle, Run, Survey
from layerseq.packing.scan import scan_run

# Takes a position, the layer there and the context (both perhaps copies), and the carry.
Step = Callable[[int, Any, Any, Any], Any]


class Report(NamedTuple):
    """What one fold did with each of its runs."""

    owner: Any
    layers: Sequence[Any]
    runs: list[tuple[Run, Obstacle | None]]


class Fold(NamedTuple):
    """A fold of `step` over `layers`. Whatever `step` needs that may hold Variables is in `context`."""

    layers: Sequence[Any]
    step: Step
    context: Any
    pack: bool | str = "auto"
    remat: Any = None
    owner: Any = None

    def __call__(self, carry: Any) -> Any:
        scope, position = rows.current_scope(), 0
        if scope and scope.reports is not None and self.remat is not None:
            return self._replace(remat=None)(carry)  # A report must name the layers, not their copies.
        if scope and is_tracing() and (self.pack is not False or scope.reports is not None):
            survey, report = Survey(self.layers), Report(self.owner, self.layers, [])
            if scope.reports is not None:
                scope.reports.append(report)
            for run in survey.runs:
                obstacle = survey.obstacle(run, self.pack, scope.held_twice)
                if obstacle is None:
                    carry = self._loop(range(position, run.start), carry)
                    units = [([self.layers[i] for i in unit], self.context) for unit in run.units()]
                    carry, done, obstacle = scan_run(units, carry, *self._advances(run), self.remat)
                    position = run.start + done * run.period
                report.runs.append((run, obstacle))
        return self._loop(range(position, len(self.layers)), carry)

    def _advances(self, run: Run) -> tuple[Callable[..., Any], Callable[..., Any]]:
        units = run.units()

        def advance(remat: Any, number: int, unit: Any, carry: Any) -> Any:
            return self._each(units[number], unit[0], unit[1], carry, remat)

        return functools.partial(advance, self.remat), functools.partial(advance, None)

    def _loop(self, positions: range, carry: Any) -> Any:
        remat = self.remat if is_tracing() else None
        if remat != "sqrt":
            return self._each(
                positions, self.layers[positions.start : positions.stop], self.context, carry, remat
            )
        length = segment_length(len(self.layers))
        for start in range(0, len(positions), length):
            part = positions[start : start + length]
            arguments = (part, self.layers[part.start : part.stop], self.context, carry, remat)
            carry = checkpointed(self._each, arguments, remat)
        return carry

    def _each(self, positions: range, layers: Sequence[Any], context: Any, carry: Any, remat: Any) -> Any:
        for position, layer in zip(positions, layers, strict=True):
            arguments = (position, layer, context, carry)
            carry = self.step(*arguments) if remat is None else checkpointed(self.step, arguments, remat)
        return carry
