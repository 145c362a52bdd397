"""Says in words how two module graphs differ."""

import reprlib
from typing import Any

from layerseq import paths
from layerseq.graph.graph import Graph
from layerseq.graph.specs import Const, Spec
from layerseq.graph.tracing import describe, kind_of, type_of


def difference(first: Any, second: Any) -> str | None:
    """The first thing that keeps two graphs from sharing compiled code, or None if they are alike."""
    a, b = Graph(first), Graph(second)
    where = {id(node): parts for parts, node in paths.walk(first)}

    def place(number: int, *name: str) -> str:
        return paths.join((*where.get(id(a.nodes[number]), ()), *name))

    if type(a.blueprint.root) is Const and a.blueprint.root != b.blueprint.root:
        return _contrast(a.blueprint.root, b.blueprint.root)
    for number, (x, y) in enumerate(zip(a.blueprint.records, b.blueprint.records, strict=False)):
        if x.cls is not y.cls:
            return f"'{place(number)}' is a {x.cls.__name__} against a {y.cls.__name__}".removeprefix(
                "'' is "
            )
        if isinstance(a.nodes[number], paths.Container) and (
            found := _slot_difference(a.nodes[number], b.nodes[number], where.get(id(a.nodes[number]), ()))
        ):
            return found
        ours, theirs = dict(zip(x.names, x.specs, strict=True)), dict(zip(y.names, y.specs, strict=True))
        for name in sorted((ours.keys() | theirs.keys()) - paths.BOOKKEEPING):
            if ours.get(name) == theirs.get(name):
                continue
            if name == "metadata":
                one, other = (graph.nodes[number].get_metadata(exclude_required=True) for graph in (a, b))
                return f"'{place(number)}' has the metadata {one} against {other}"
            return f"'{place(number, name)}' is {_contrast(ours.get(name), theirs.get(name))}"
    if a.blueprint != b.blueprint:
        return "they differ in their ties or in what they capture"
    for field, x, y in zip(a.fields(), a.leaves, b.leaves, strict=True):
        if kind_of(x) != kind_of(y):
            name = place(field.node, *[field.name] * (field.name != "value")) if field else "an array"
            one, other = describe(type_of(x)), describe(type_of(y))
            return f"'{name}' " + (
                f"is {one} against {other}" if one != other else "differs in weak type or sharding"
            )
    return None


def _slot_difference(a: paths.Container, b: paths.Container, parts: paths.Parts) -> str | None:
    ours, theirs = paths.layers_of(a), paths.layers_of(b)
    under = f" under '{paths.join(parts)}'" if parts else ""
    if len(ours) != len(theirs):
        return f"there are {len(ours)} layers{under} against {len(theirs)}"
    for label, x, y in zip(paths.labels_of(a), ours, theirs, strict=True):
        if paths.name_of(x) != paths.name_of(y):
            return f"'{paths.join((*parts, label))}' is {paths.name_of(x)} against {paths.name_of(y)}"
    return f"the layers{under} were edited in different ways" if a._serials != b._serials else None


def _contrast(a: Spec, b: Spec) -> str:
    one, other = _show(a), _show(b)
    return f"{one} against {other}" if one != other else f"{one} with other code or captured values"


def _show(spec: Spec) -> str:
    if type(spec) is not Const:
        return "missing" if spec is None else "a value"
    return paths.name_of(spec.value) if callable(spec.value) else reprlib.repr(spec.value)
