"""Traces a call again on private copies, to learn which writes to Python objects are the function's own.

Another thread, such as a loader's, may write to a dict that the function only reads. Undoing that write would
lose it. No thread can reach the copies, so whatever changes in them is the function's doing.
"""

from collections.abc import Collection

from layerseq.arrays import type_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.kinds import Contents
from layerseq.compiler.runtime import tracing
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.passes import attempt
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import Trace


class Rehearsal:
    """A call on the objects as `state` found them, with copies of those whose ids are in `changed`.

    What a class, a Python module or an iterator leads to cannot be copied, and is the real object.
    """

    def __init__(self, state: State, call: Call, changed: Collection[int]):
        graph = state.graph
        targets = [graph.numbers[identity] for identity in changed if identity in graph.numbers]
        self.nodes = graph.copies(_copyable(graph, targets), graph.current_leaves())
        roots = [self.nodes[graph.numbers[id(root)]] for root in call.roots]
        self.call = call._replace(roots=roots)
        self.state = State(roots, state.pack, state.held_twice)

    def trace(self) -> Trace:
        """The trace of the call. It is never run."""
        types = list(map(type_of, [*self.state.read(), *self.call.leaves]))
        return tracing.trace(self.state, self.call, types, order=0)


def _copyable(graph: Graph, targets: list[int]) -> set[int]:
    return {number for number in graph.leading_to(targets, [graph.root]) if graph.kinds[number].can_copy}


def undo_own_writes(state: State, call: Call) -> None:
    """Undoes what a trace of `call` has written to Python objects since `state` was made."""
    graph = state.graph
    changed = graph.changed_outside()
    shared = graph.reached_through_code()
    private = [number for number in changed if number not in shared]
    if not private:
        graph.undo_outside(changed)
        return
    graph.undo_outside(shared.intersection(changed))
    rehearsal = Rehearsal(state, call, [id(graph.nodes[number]) for number in private])
    before = {number: graph.kinds[number].read(rehearsal.nodes[number]) for number in private}
    has_run = attempt("rehearse", rehearsal.trace, []) is not None
    graph.undo_outside(shared.intersection(graph.changed_outside()))
    if not has_run:  # Nothing tells the writes apart, and most often they are all the function's.
        graph.undo_outside(private)
        return
    for number in private:
        kind, node = graph.kinds[number], graph.nodes[number]
        after = kind.read(rehearsal.nodes[number])
        if not after.is_same(before[number]):
            kind.write(
                node, _restored(graph.contents[number], kind.read(node), _written(before[number], after))
            )


def _written(before: Contents, after: Contents) -> set[object] | None:
    """The keys or attributes that differ. None if the difference is not in named items alone."""
    rests = [Contents((), items[len(names) :]) for names, items in (before, after)]
    if not rests[0].is_same(rests[1]):
        return None
    old, new = (dict(zip(names, map(id, items), strict=False)) for names, items in (before, after))
    return {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}


def _restored(old: Contents, present: Contents, written: set[object] | None) -> Contents:
    """The old contents, with the present value of each named item that is not among the `written`."""
    if written is None:
        return old
    named = dict(zip(old.names, old.items, strict=False))
    others = {name: item for name, item in zip(*present, strict=False) if name not in written}
    named = {name: item for name, item in named.items() if name in written or name in others} | others
    return Contents(tuple(named), [*named.values(), *present.items[len(present.names) :]])
