"""Translates between the user's paths, such as 'body/0', and the numbered arrays that a trace works on."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.compiler import Graph
from layerseq.errors import BadKeyError, BadTypeError, BadValueError
from layerseq.paths import Visit
from layerseq.upstream.packages import package_of


class ArrayPlace(NamedTuple):
    """An array of the model."""

    path: str
    name: paths.Label
    module: Any  # what holds it
    variable: nnx.Variable[Any] | None
    visits: list[Visit]  # one for each of its paths


def places_in(everything: Sequence[Visit], graph: Graph) -> dict[int, ArrayPlace]:
    """The place of each leaf that has a path, in the model's order."""
    holders = collections.defaultdict(list)
    for index, leaf in enumerate(graph.leaves):
        holders[id(graph.variables.get(index, leaf))].append(index)
    places: dict[int, ArrayPlace] = {}
    for visit in everything:
        indices = holders.get(id(visit.value), [])
        if not indices or visit.above is None:
            continue
        # One plain array may be several leaves, each in another module.
        own = [index for index in indices if graph.nodes[graph.node_of_leaf[index]] is visit.above.value]
        for index in own or indices:
            variable = graph.variables.get(index)
            place = ArrayPlace(paths.join(visit.parts), visit.parts[-1], visit.above.value, variable, [])
            places.setdefault(index, place).visits.append(visit)
    return places


def kernel_at(model: nnx.Module, path: str) -> nnx.Variable[Any]:
    """The Variable at a path, or the kernel of the layer there."""
    if not isinstance(path, str):
        raise BadTypeError(f"the path must be a string, such as 'body/0'; got {type(path).__name__}.")
    known = {paths.join(visit.parts): visit.value for visit in paths.visits(model)}
    if path not in known:
        raise BadKeyError(f"the model has nothing at '{path}'.{paths.suggestion(path, known)}")
    layer = known[path]
    if isinstance(layer, nnx.Variable):
        return layer
    own = {name: child for name, child in paths.children(layer) if isinstance(child, nnx.Variable)}
    for name in ("kernel", "embedding"):
        if name in own:
            return own[name]
    matrices = [child for child in own.values() if isinstance(child, nnx.Param) and child.ndim > 1]
    if len(matrices) == 1:
        return matrices[0]
    inner = [parts for parts, node in paths.walk(layer) if isinstance(node, nnx.Param)]
    advice = "Name a layer that has one."
    if inner:
        example = max(inner, key=lambda parts: parts[-1] == "kernel")
        advice = f"Name a layer or a Variable in it, such as '{paths.join((path, *example)).lstrip('/')}'."
    raise BadValueError(f"'{path}' ({paths.name_of(layer)}) has no one kernel of its own. {advice}")


def output_axis(model: nnx.Module, path: str) -> int | None:
    """The axis on which the kernel at a path has its outputs, or None if its layer's class does not tell."""
    visit = next(visit for visit in paths.visits(model) if paths.join(visit.parts) == path)
    layer = visit.value
    if not isinstance(layer, nnx.Module):  # The path names a Variable.
        holder = visit.above.value if visit.above else None
        return -2 if visit.parts[-1] == "kernel" and _has_transposed_kernel(holder) else -1
    own_classes = set(type(layer).__mro__) - set(nnx.Module.__mro__)
    is_flax = any(package_of(cls.__module__) == "flax" for cls in own_classes)
    if not is_flax or isinstance(layer, nnx.Einsum):
        return None
    return -2 if _has_transposed_kernel(layer) else -1


def _has_transposed_kernel(layer: object) -> bool:
    return isinstance(layer, nnx.ConvTranspose) and layer.transpose_kernel
