"""Refuses a weight that a differentiated model reaches by a way which cannot be copied.

A derivative is taken in a copy of the model. A weak reference or a `jax.jit` function in it still leads to
the real weights, which are constants there, and part of the gradient would be missing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

from flax import nnx

from layerseq.arrays import Leaf, Unreadable, type_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.specs import Spec, nodes_in
from layerseq.errors import UsageError
from layerseq.upstream import flax
from layerseq.upstream.signals import while_changed

Result = TypeVar("Result")


class _OutOfReach(Unreadable):
    def __init__(self, value: Leaf, graph: Graph, variable: int, way: int):
        self.type = type_of(value)
        self._where = graph, variable, way

    def error(self) -> UsageError:
        graph, variable, way = self._where
        return UsageError(
            f"the model reaches its own weight {graph.place_of(variable)} through {graph.place_of(way)}, a "
            f"{type(graph.nodes[way]).__name__}, and no gradient can pass that. Refer to the layer directly, "
            "as in self.tied = layer, and compile with ls.jit in place of jax.jit."
        )


def refused(
    graph: Graph,
    variables: Collection[int],
    model: Sequence[Spec],
    function: Sequence[Spec],
    call: Callable[[], Result],
) -> Result:
    """`call()`, in which reading one of these Variables by such a way is an error. An unused way is none."""
    found = _behind_uncopyable(graph, set(variables), model)
    real = {number: cast("nnx.Variable[Leaf]", graph.nodes[number]) for number in found}
    values = {number: flax.value_of(variable) for number, variable in real.items()}
    stand_ins = {number: _OutOfReach(values[number], graph, number, way) for number, way in found.items()}
    if found:
        # A function that closes over the model must see the real weights, so nothing can tell the two apart.
        for number in graph.reached_from(nodes_in(function)) & found.keys():
            stand_ins[number].refuse()

    def put(new: Mapping[int, Any]) -> None:
        for number, variable in real.items():
            flax.set_value(variable, new[number])

    return while_changed(lambda: put(stand_ins), lambda: put(values), call)


def _behind_uncopyable(graph: Graph, variables: set[int], model: Sequence[Spec]) -> dict[int, int]:
    """For each of the Variables that has one, a node in the model that leads to it and cannot be copied."""
    uncopied = [number for number, kind in enumerate(graph.kinds) if not kind.can_copy]
    candidates = [number for number in uncopied if graph.contents[number].items]
    leading = {}
    for way in candidates:
        found = graph.reached_from([way]) & variables
        if found:
            leading[way] = found
    if not leading:
        return {}
    in_model = graph.reached_from(nodes_in(model))
    return {variable: way for way, found in leading.items() if way in in_model for variable in found}
