"""A model as a tree of layers. Unlike `paths.walk`, it lists a tied layer at each of its places."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.containers.keywords import Router
from layerseq.paths import Child, Layer, Visit
from layerseq.upstream.packages import package_of

_NO_LAYERS = (nnx.Variable, nnx.Rngs, nnx.RngStream, type)


class Place(NamedTuple):
    """One layer at one path."""

    parts: paths.Parts
    layer: Any
    children: list["Place"]

    def everything(self) -> Iterator["Place"]:
        """This place and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.everything()


def tree(model: nnx.Module, inside_flax: bool = False) -> Place:
    """The layers of `model`. Flax's own layers are opened only with `inside_flax`."""
    root = Place((), model, [])
    # A list, a dict or a module without a call is no layer. What it holds belongs to the layer around it.
    around: dict[Visit, Place] = {}
    for visit in paths.traverse(model, functools.partial(_below, inside_flax), each_path=True):
        if visit.above is None:
            around[visit] = root
        elif _is_layer(visit):
            around[visit] = Place(visit.parts, visit.value, [])
            around[visit.above].children.append(around[visit])
        else:
            around[visit] = around[visit.above]
    return root


def _is_layer(visit: Visit) -> bool:
    if visit.above is None:
        return True
    holder, value = visit.above.value, visit.value
    if visit.number < _count_positions(holder):
        return not isinstance(value, _NO_LAYERS)
    if visit.parts[-1] in _held_functions(holder):
        return True
    if not callable(value) or isinstance(value, _NO_LAYERS):
        return False
    return isinstance(value, nnx.Module) or isinstance(holder, nnx.List)


def _below(inside_flax: bool, visit: Visit) -> list[Child]:
    """The children in which to look for layers."""
    value = visit.value
    if isinstance(value, _NO_LAYERS):
        return []
    if _is_layer(visit) and not _is_open(visit, inside_flax):
        return []
    if isinstance(value, nnx.List):  # `paths.children` would leave out its functions.
        return list(enumerate(value))
    children = paths.children(value)
    count = _count_positions(value)
    functions = _held_functions(value)
    attributes = [(label, child) for label, child in children[count:] if label not in functions]
    return [*children[:count], *attributes, *functions.items()]


def _is_open(visit: Visit, inside_flax: bool) -> bool:
    """Whether the layers inside this layer are listed."""
    layer = visit.value
    if not isinstance(layer, nnx.Module):
        return False
    if inside_flax or visit.above is None or isinstance(layer, nnx.Sequential):
        return True
    return package_of(type(layer).__module__) != "flax"


def _count_positions(value: object) -> int:
    """How many of the first children of `value` are the layers of a container."""
    if isinstance(value, paths.Container):
        return len(value._layers)
    return 0


def _held_functions(value: object) -> dict[str, Layer]:
    """The functions that our containers keep as layers in attributes. Any other one is a setting."""
    if not isinstance(value, Router):
        return {}
    functions = {}
    for name in ("layer", "merge", "net"):
        held = vars(value).get(name)
        if callable(held) and not isinstance(held, nnx.Pytree):
            functions[name] = held
    return functions
