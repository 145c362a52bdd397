"""Lends a graph to a trace, runs a function, and brings out what that did.

A transform lets only arrays out. So the changes leave in two halves: their arrays through the transform, and
their description around it.

lending = Lending(graph)
arrays = transform(lambda: lending.run(function)[1])()
result = lending.finish(arrays)
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from layerseq.arrays import Leaf, PyTree
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Changes, Loan
from layerseq.compiler.packs.layout import Restore, traced_arrays

Value = TypeVar("Value")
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
    with Loan(graph, leaves, copied) as loan:
        value, result = function(loan)
        changes, new_leaves = loan.changes(result)
    return Lent(value, changes, new_leaves)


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


def lend_and_discard(
    graph: Graph, function: Callable[[Loan], Value], leaves: Sequence[Leaf], copied: Collection[int]
) -> Value:
    """Like `lend`, for a caller that wants no changes. It saves reading the whole graph for them."""
    with Loan(graph, leaves, copied) as loan:
        return function(loan)


def changed_leaves(graph: Graph, result: Any) -> list[Leaf]:
    """The leaves that `lend` would give, for a graph of copies that was changed with no need of a loan."""
    _, leaves = Loan(graph).changes(result)
    return leaves
