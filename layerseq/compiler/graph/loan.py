"""Lends the objects of a graph to a transform, and brings out what was done to them.

loan = Loan(graph, tracers)                            # the real objects will hold tracers, and may change
changes, leaves = loan.run(lambda: loan.changes(f()))  # they are as before once this has ended
result = changes.apply(graph, leaves)                  # outside the transform

A transform lets only arrays out. So `Lending` brings the changes out in two halves: their arrays through the
transform, and their description around it.
"""

import argparse
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import jax

from layerseq.arrays import Leaf, Placeholder, PyTree
from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.encoder import Encoder, Mode, NodeRecord
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.kinds import Kind
from layerseq.compiler.graph.specs import Const, Spec, decode
from layerseq.compiler.keys import Identity
from layerseq.compiler.packs.layout import Restore, traced_arrays
from layerseq.paths import Node
from layerseq.upstream import flax, functions
from layerseq.upstream.packages import package_of
from layerseq.upstream.signals import while_changed
from layerseq.upstream.traces import is_tracer

Result = TypeVar("Result")


class Kept(Placeholder):
    """Stands for a leaf of the graph that an edited node still holds."""

    def __init__(self, leaf: int):
        self.leaf = leaf


class Changes(NamedTuple):
    """What a function returned, and what it did to a graph.

    Its leaves travel apart: those of the result, the edits and the created nodes, then one for each target.
    """

    result: Spec
    edits: tuple[tuple[int, Kind, NodeRecord], ...]  # the nodes in which more than arrays changed
    created: tuple[tuple[Kind, Any, NodeRecord], ...]  # each with an empty object of its class
    targets: tuple[int, ...]  # the leaves of the graph that were replaced

    def apply(self, graph: Graph, leaves: Sequence[Leaf], nodes: Sequence[Node] | None = None) -> Any:
        """Makes the changes, and returns the result. `nodes` are the graph's as they were numbered then."""
        nodes = list(graph.nodes if nodes is None else nodes)
        edited = [nodes[number] for number, _, _ in self.edits]
        for node in edited + [graph.nodes[graph.node_of_leaf[index]] for index in self.targets]:
            flax.require_writable(node)
        first = len(nodes)
        if self.created:
            ties = flax.present_ties()
            for kind, empty, _ in self.created:
                nodes.append(kind.blank(empty, lambda cell: cell))
                flax.tie(nodes[-1], ties)
        supply = iter([graph.current_leaf(leaf.leaf) if type(leaf) is Kept else leaf for leaf in leaves])
        result = decode(self.result, supply, nodes)
        new = [(number, kind, record) for number, (kind, _, record) in enumerate(self.created, first)]
        writes = [(kind, nodes[n], record.contents(supply, nodes)) for n, kind, record in (*self.edits, *new)]
        for kind, node, contents in reversed(writes):
            kind.write(node, contents)
        graph.replace(dict(zip(self.targets, supply, strict=True)))
        return result


class Loan:
    """During `run`, the state of `graph` belongs to the present trace, and holds `leaves`.

    The nodes in `copied` are left alone, and copies stand in their places.
    """

    def __init__(self, graph: Graph, leaves: Sequence[Leaf] | None = None, copied: Collection[int] = ()):
        self._graph = graph
        self._copied = copied
        self._leaves = graph.leaves if leaves is None else leaves
        self._lent = [number for number in graph.state if number not in copied]
        self._ties = [flax.ties_of(graph.nodes[number]) for number in self._lent]
        self._orders = [tuple(flax.table_of(graph.nodes[number])) for number in self._lent]
        self._written: list[int] = []  # the outside nodes that were given tracers
        self.nodes = graph.copies(copied, self._leaves)
        self._before = {
            n: graph.kinds[n].read(self.nodes[n]) for n in copied if graph.modes[n] is Mode.OUTSIDE
        }

    @property
    def root(self) -> Any:
        """The graph's root, made of the nodes and the leaves of the loan."""
        return decode(self._graph.root, iter(self._leaves), self.nodes)

    def run(self, function: Callable[[], Result]) -> Result:
        """`function()`. However that ends, the objects are as they were before."""
        return while_changed(self._lend, self._restore, function)

    def _lend(self) -> None:
        graph, ties = self._graph, flax.present_ties()
        for number in self._lent:
            flax.tie(self.nodes[number], ties)
        new = [i for i, leaf in enumerate(self._leaves) if leaf is not graph.leaves[i]]
        graph.replace(
            {index: self._leaves[index] for index in new if graph.node_of_leaf[index] not in self._copied}
        )

    def _restore(self) -> None:
        graph = self._graph
        for number in (*self._lent, *self._written):
            kind, node, before = graph.kinds[number], graph.nodes[number], graph.contents[number]
            if not kind.read(node).is_same(before):
                kind.write(node, before)
        for number, ties, order in zip(self._lent, self._ties, self._orders, strict=True):
            flax.tie(graph.nodes[number], ties)
            _put_in_order(flax.table_of(graph.nodes[number]), order)

    def changes(self, result: Any = None) -> tuple[Changes, list[Leaf]]:
        """What has changed so far, and the leaves of `result` and of those changes."""
        graph = self._graph
        known = graph.numbers | {id(self.nodes[number]): number for number in self._copied}
        encoder = _NewObjects(known, len(self.nodes))
        spec = encoder.encode(result, Mode.TREE)
        edits, targets = [], {}
        for number in graph.state:
            start = len(encoder.leaves)
            span = range(graph.starts[number], graph.starts[number + 1])
            record = encoder.read(graph.kinds[number], self.nodes[number], Mode.MODULE)
            new = encoder.leaves[start:]
            if record == graph.records[number]:
                for index, leaf in zip(span, new, strict=True):
                    if leaf is not self._leaves[index]:
                        targets[index] = leaf
                del encoder.leaves[start:]
            else:
                edits.append((number, graph.kinds[number], record))
                kept = {id(self._leaves[index]): Kept(index) for index in span}
                encoder.leaves[start:] = [kept.get(id(leaf), leaf) for leaf in new]
        for number in self._edited_outside(known):
            kind = graph.kinds[number]
            edits.append((number, kind, encoder.read(kind, self.nodes[number], Mode.OUTSIDE)))
        created = encoder.finish()
        changes = Changes(spec, tuple(edits), created, tuple(targets))
        return changes, [*encoder.leaves, *targets.values()]

    def _edited_outside(self, known: dict[int, int]) -> list[int]:
        """The outside nodes whose changes must be carried out.

        Any other Python effect has happened already.
        """
        graph, found = self._graph, []
        for number, (kind, node) in enumerate(zip(graph.kinds, self.nodes, strict=True)):
            if graph.modes[number] is Mode.MODULE or not kind.can_write:
                continue
            if kind.read(node).is_same(self._before.get(number, graph.contents[number])):
                continue
            trial = _NewObjects(known, len(self.nodes))
            trial.read(kind, node, Mode.OUTSIDE)
            trial.finish()
            if number in self._copied or any(map(is_tracer, trial.leaves)):
                found.append(number)
        self._written = [number for number in found if number not in self._copied]
        return found


def _put_in_order(table: dict[str, Any], order: tuple[str, ...]) -> None:
    """Flax's transforms sort the attributes of what they are given. A call need not repeat that."""
    if table and tuple(table) != order:
        for name in order:
            table[name] = table.pop(name)


class _NewObjects(Encoder):
    """Describes the objects that a function made, so that each call can make them again."""

    def node(self, value: Any, mode: Mode) -> Spec:
        if id(value) in self._known or mode is Mode.MODULE or _is_data(value):
            return super().node(value, mode)
        if is_tracer(value):
            return self.leaf(value)
        return Const(value, Identity(value))

    def read(self, kind: Kind, node: Node, mode: Mode) -> NodeRecord:
        return self.record(kind, node, kind.read(node), mode)

    def finish(self) -> tuple[tuple[Kind, Any, NodeRecord], ...]:
        """Reads the new nodes, and those that they lead to."""
        created = []
        for node, mode in zip(self.nodes, self.modes, strict=True):  # Both grow as they are read.
            kind = kinds.kind_of(node)
            created.append((kind, kind.blank(node, lambda cell: cell), self.read(kind, node, mode)))
        return tuple(created)


def _is_data(value: Any) -> bool:
    """Whether a new object may be made again. One of a framework's may be a singleton."""
    kind = kinds.kind_of(value)
    if type(kind) is not kinds.Instance:
        return False
    is_ours = package_of(type(value).__module__) == "layerseq"
    is_users = not functions.is_framework(type(value))
    return bool(is_ours or is_users or kind.base) or isinstance(value, SimpleNamespace | argparse.Namespace)


# Runs while the loan is open, and gives two things. The first stays in the trace, as a loss does. The second
# is the result, which is brought out with the changes, and so may hold modules or any other objects.
Borrower = Callable[[Loan], tuple[PyTree, Any]]


class Lent(NamedTuple):
    """What came of a loan. `changes.apply(graph, leaves)` makes the changes, and gives the result."""

    value: PyTree
    changes: Changes
    leaves: list[Leaf]


def lend(
    graph: Graph, function: Borrower, leaves: Sequence[Leaf] | None = None, copied: Collection[int] = ()
) -> Lent:
    """Runs `function` with `leaves` in the objects of `graph`, notes what it did, and undoes that.

    The nodes in `copied` are left alone. `function` finds their copies under `loan.root`.
    """
    loan = Loan(graph, leaves, copied)

    def borrow() -> Lent:
        value, result = function(loan)
        return Lent(value, *loan.changes(result))

    return loan.run(borrow)


class Lending:
    """`lend` across a transform: `run` inside it, and `finish` outside."""

    _changes: Changes
    _restore: Restore

    def __init__(self, graph: Graph, copied: Collection[int] = ()):
        self._graph = graph
        self._copied = copied

    def run(self, function: Borrower, leaves: Sequence[Leaf] | None = None) -> tuple[PyTree, list[jax.Array]]:
        """The value of `function`, and the arrays that the transform must let out."""
        lent = lend(self._graph, function, leaves, self._copied)
        arrays, self._restore = traced_arrays(lent.leaves)
        self._changes = lent.changes
        return lent.value, arrays

    def finish(self, arrays: Sequence[jax.Array]) -> Any:
        """Makes the changes of the last `run`, and gives its result."""
        return self._changes.apply(self._graph, self._restore(arrays))
