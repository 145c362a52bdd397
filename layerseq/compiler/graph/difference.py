"""Says in words where two graphs differ."""

import collections
import reprlib
import types
from typing import Any

import numpy as np

from layerseq import paths
from layerseq.arrays import describe, kind_of, type_of
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.specs import Many


def difference(a: Graph, b: Graph) -> str | None:
    """The first thing that keeps two graphs from sharing a trace, or None if they are alike."""
    for number, (x, y) in enumerate(zip(a.records, b.records, strict=False)):
        if x != y:
            return _node_difference(a, b, number)
    if a.key() != b.key():
        return "they differ in their ties, or in the order of their attributes"
    for node, one, other in zip(a.node_of_leaf, a.leaves, b.leaves, strict=True):
        # A graph that is kept has forgotten its values.
        if one is not None and other is not None and kind_of(one) != kind_of(other):
            ours, theirs = describe(type_of(one)), describe(type_of(other))
            if ours == theirs:
                return f"{a.place_of(node)} is of another type"
            return f"{a.place_of(node)} is {ours} against {theirs}"
    return None


def numbers_in(graph: Graph) -> dict[tuple[object, ...], str]:
    """The Python numbers outside the modules, by their paths. Those in sets and queues have no place."""
    numbers = {}
    for number, (node, (names, items)) in enumerate(zip(graph.nodes, graph.contents, strict=True)):
        if graph.modes[number] is Mode.MODULE or isinstance(node, set | collections.deque):
            continue
        for position, item in enumerate(items):
            parts = item if isinstance(item, tuple) else (item,)
            found = [part for part in parts if type(part) in (int, float) or isinstance(part, np.number)]
            if found:
                name = names[position] if position < len(names) else position
                numbers[*graph.paths[number], name] = repr(found)
    return numbers


def _node_difference(a: Graph, b: Graph, number: int) -> str:
    one, other = a.nodes[number], b.nodes[number]
    x, y = a.records[number], b.records[number]
    ours, theirs = a.contents[number], b.contents[number]
    if x.head != y.head and one is other:
        return f"{a.place_of(number)} has other attributes"
    if x.head != y.head:
        return f"{a.place_of(number)} is {_contrast(one, other)}"
    if isinstance(one, paths.Container) and isinstance(other, paths.Container):
        count, other_count = len(one._layers), len(other._layers)
        if count != other_count:
            return f"{a.place_of(number)} has {count} layers against {other_count}"
    if x.names != y.names:
        odd = [
            name
            for name in (*ours.names, *theirs.names)
            if name not in ours.names or name not in theirs.names
        ]
        if odd:
            return f"{a.place_of(number, odd[0])} is in only one"
        return f"{a.place_of(number)} has another order"
    if len(ours.items) != len(theirs.items):
        return f"{a.place_of(number)} has {len(ours.items)} items against {len(theirs.items)}"
    position = next(i for i, pair in enumerate(zip(x.specs, y.specs, strict=False)) if pair[0] != pair[1])
    if type(x.specs[position]) is Many:
        return f"{a.place_of(number)} has other items"
    place = a.place_of(number, a.label(number, position))
    return f"{place} is {_contrast(ours.items[position], theirs.items[position])}"


def _contrast(a: Any, b: Any) -> str:
    one, other = _show(a), _show(b)
    return f"{one} against {other}" if one != other else f"another {one}"


def _show(value: Any) -> str:
    if isinstance(value, int | float | str | types.NoneType):
        return reprlib.repr(value)
    return describe(value) if hasattr(value, "shape") else paths.name_of(value)
