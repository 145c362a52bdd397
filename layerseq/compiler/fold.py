"""What a loop over layers tells the compiler, and what the compiler makes of it."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from layerseq.arrays import Leaf
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Lending, Loan
from layerseq.compiler.rolling import remat as recompute
from layerseq.compiler.rolling import scope
from layerseq.compiler.rolling.flow import Seeds
from layerseq.compiler.rolling.planner import FoundLoop, Planner
from layerseq.compiler.rolling.plans import Step
from layerseq.packing import Pack, Remat
from layerseq.upstream import traces

Result = TypeVar("Result")


class Fold:
    """One call of a list of `length` layers. Without a `pack` of its own, it has that of the trace.

    In our own traces, `remat` is only a mark, which the roller applies to whole scans. Another library's
    transform may differentiate before the roller sees the trace, so there it is a real `jax.checkpoint`.
    """

    def __init__(self, length: int, pack: Pack | None = None, remat: Remat = None):
        active = scope.current()
        is_direct = scope.is_direct()
        self._length = length
        self._settings = None
        if active is not None:
            own_pack = active.pack if pack is None else pack
            self._settings = scope.FoldSettings(own_pack, remat if is_direct else None, length)
        self._remat = remat if traces.is_tracing() and not is_direct else None

    def named(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Marks the block as one of the layers, for the roller and in profiles."""
        if self._settings is None:
            return jax.named_scope(name)
        return jax.named_scope(scope.LayerScope(name, self._settings))

    def segments(self) -> list[range]:
        """The positions of the layers, in ranges that each go through `run_segment`."""
        if self._remat != "sqrt":
            return [range(self._length)]
        size = recompute.segment_length(self._length)
        return [range(start, min(start + size, self._length)) for start in range(0, self._length, size)]

    def run_segment(self, function: Callable[[], Result], reach: object) -> Result:
        """`function()`, which runs the layers of a segment, and changes nothing but what `reach` leads to."""
        if self._remat != "sqrt":
            return function()
        return self.run_layer(function, reach)

    def run_layer(self, function: Callable[[], Result], reach: object) -> Result:
        """The same for one layer. Its changes are made once, though the backward pass may run it again."""
        if self._remat is None:
            return function()
        lending = Lending(Graph(reach, skip_data=True))

        def run() -> list[jax.Array]:
            _, arrays = lending.run(lambda _: (None, function()))
            return arrays

        return lending.finish(jax.checkpoint(run, policy=recompute.policy_of(self._remat))())


def find_loops(function: Callable[..., Any], *arguments: object) -> tuple[list[FoundLoop], list[Step]]:
    """Every loop that the roller would consider in a gradient of this call, and all steps of its trace.

    The function gets copies of the arguments. A scalar among them keeps its value, and is not traced.
    """
    graph = Graph(arguments)
    settings = scope.Scope("auto", held_twice=True, order=1)
    traced = {
        index: leaf
        for index, leaf in enumerate(graph.leaves)
        if index >= graph.starts[0] or getattr(leaf, "ndim", 0) > 0
    }

    def trace(traced: dict[int, Leaf]) -> list[Leaf]:
        copy = graph.copy([traced.get(index, leaf) for index, leaf in enumerate(graph.leaves)])
        loan = Loan(Graph(copy))
        # What the call writes to the copies is an output too, or it would be dead code.
        _, leaves = loan.changes(scope.within(settings, lambda: function(*copy)))
        return [leaf for leaf in leaves if traces.is_tracer(leaf)]

    found: list[FoundLoop] = []
    with traces.fresh_caches():
        plan = Planner(settings, found).plan(jax.make_jaxpr(trace)(traced), Seeds())
    return found, plan.values.steps
