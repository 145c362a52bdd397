"""Traces the user's code only to look at it. Such a trace is not rolled, and leaves nothing behind."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from layerseq.arrays import Leaf, PyTree, type_of
from layerseq.compiler import Graph, Loan
from layerseq.upstream import traces
from layerseq.upstream.jaxprs import Jaxpr


def own_leaves(graph: Graph) -> list[int]:
    """The positions of the arrays that the first item of a graph's root holds, but has not sown."""
    nodes = [n for n in graph.state_under(graph.roots(0)) if not isinstance(graph.nodes[n], nnx.Intermediate)]
    return [index for node in nodes for index in range(graph.starts[node], graph.starts[node + 1])]


def trace_of(graph: Graph, function: Callable[..., Any], arguments: Sequence[PyTree] = ()) -> Jaxpr:
    """What `function(*arguments)` computes, where `graph` has a model, and then what else it reaches.

    The inputs are the model's `own_leaves`, and the arrays of the arguments, of which only the types count.
    The outputs are the results, and the leaves that it changes. Any other array in reach is a constant.
    """
    own = own_leaves(graph)

    def run(arrays: list[jax.Array], *arguments: PyTree) -> tuple[PyTree, list[Leaf]]:
        leaves = list(graph.leaves)
        for index, array in zip(own, arrays, strict=True):
            leaves[index] = array

        def call() -> tuple[PyTree, list[Leaf]]:
            result = function(*arguments)
            return result, [graph.current_leaf(index) for index in own if index in graph.variables]

        result, after = Loan(graph, leaves).run(call)
        lent = set(map(id, arrays))
        return result, [leaf for leaf in after if id(leaf) not in lent]

    types = jax.tree.map(_plain_type, ([graph.leaves[index] for index in own], *arguments))
    with Graph.LOCK, graph.leaving_nothing(), traces.fresh_caches():
        return jax.make_jaxpr(run)(*types)


def _plain_type(leaf: Leaf) -> jax.ShapeDtypeStruct:
    """A type that says nothing of devices."""
    kind = type_of(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
