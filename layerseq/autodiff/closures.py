"""Finds the weights that code reaches through a closure, a global or a bound method, and not by a path.

In `Sequential(lambda x: linear(x))`, `linear` is no part of the model, so its weights would silently be
neither trained nor saved. The optimizer and `save` refuse such a model.
"""

import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import Filter, is_frozen
from layerseq.compiler import Follower, Graph
from layerseq.errors import StructureError
from layerseq.paths import Node
from layerseq.upstream import functions


class _Hidden(NamedTuple):
    """A Variable without a path, the layer that holds it if any, and the function that leads to it."""

    variable: nnx.Variable[Any]
    layer: Node
    function: paths.Visit


def variables_reached(function: object) -> frozenset[int]:
    """The ids of the Variables that a function leads to."""
    graph = Graph((function,), skip_data=True, arguments=1)
    nodes = (graph.nodes[number] for number, _ in _reached(graph, graph.roots(), set(), graph.children))
    return frozenset(id(node) for node in nodes if isinstance(node, nnx.Variable))


def require_paths(root: Node, wrt: Filter, consequence: str, known: Collection[int] = ()) -> None:
    """Raises if a function in `root` leads to a Variable that matches `wrt`, has no path and is not frozen.

    `consequence` ends the message's "its weights would ...". The nodes with the ids in `known` count as
    having a path.
    """
    matches = nnx.filterlib.to_predicate(wrt)
    for variable, layer, function in _hidden(root, known):
        if is_frozen(variable) or not matches(function.parts, variable):
            continue
        raise StructureError(
            f"'{paths.join(function.parts)}' ({paths.name_of(function.value)}) refers to a "
            f"{type(layer).__name__} that has no path in the model, so its weights would {consequence}. "
            "Make it a layer or an attribute of the model, or call ls.freeze on it if it is a constant. "
            "In a copy of a model, a function still refers to the layers of the original."
        )


def _hidden(root: Node, known: Collection[int]) -> Iterator[_Hidden]:
    with_path = set(known)
    callables = []
    for visit in paths.traverse(root, _with_functions, each_path=False):
        if paths.is_node(visit.value):
            with_path.add(id(visit.value))
        elif callable(visit.value) and not isinstance(visit.value, type):
            callables.append(visit)
    if not callables:
        return
    graph = Graph(tuple(visit.value for visit in callables), skip_data=True, arguments=len(callables))
    # What lies under a node with a path has a path too, and its functions are among the callables.
    seen = {graph.numbers[identity] for identity in with_path if identity in graph.numbers}
    for item, visit in enumerate(callables):
        children = _children_for(graph, visit.value, root)
        for number, above in _reached(graph, graph.roots(item), seen, children):
            variable = graph.nodes[number]
            if not isinstance(variable, nnx.Variable):
                continue
            layer = graph.nodes[above]
            yield _Hidden(variable, layer if paths.is_node(layer) else variable, visit)


def _with_functions(visit: paths.Visit) -> Sequence[paths.Child]:
    """The children by path, and the functions among a module's attributes, which `paths` leaves out."""
    value = visit.value
    if isinstance(value, nnx.Variable | Follower):
        return ()
    children = paths.children(value)
    if isinstance(value, nnx.Pytree):
        children += [(name, item) for name, item in vars(value).items() if type(item) is types.FunctionType]
    return children


def _children_for(graph: Graph, function: object, root: Node) -> Callable[[int], Iterable[int]]:
    """Gives, for the number of a node, those of its children that `function` may use.

    A lambda in a submodule often closes over the enclosing model only to read a setting, as in `self.scale`.
    Then only the attributes that it names are followed, or all that model's layers would count as hidden.
    """
    if not isinstance(function, types.FunctionType):
        return graph.children
    named = functions.names_in(function.__code__).read
    captured = {id(value) for value in functions.captured(function).values()}

    def children(number: int) -> Iterable[int]:
        node = graph.nodes[number]
        if id(node) not in captured or not isinstance(node, nnx.Module):
            return graph.children(number)
        calls_method = any(hasattr(type(node), name) for name in named)
        if calls_method or named.isdisjoint(vars(node)) or id(root) not in paths.ids_under(node):
            return graph.children(number)
        return graph.children(number, under=named)

    return children


def _reached(
    graph: Graph, starts: Iterable[int], seen: set[int], children: Callable[[int], Iterable[int]]
) -> Iterator[tuple[int, int]]:
    """Each node that is not yet `seen`, with the node that led to it."""
    pending = [(number, number) for number in starts]
    for number, above in pending:
        if number in seen:
            continue
        seen.add(number)
        yield number, above
        # A class leads to all that any of its methods names, and an optimizer to a model that it never calls.
        if not isinstance(graph.nodes[number], type | Follower):
            pending.extend((child, number) for child in children(number))
