"""A model as a tree of layers. Unlike `paths.walk`, it lists a tied layer at each of its places."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.containers.branches import Splat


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


def tree(model: Any, parts: paths.Parts = (), above: tuple[int, ...] = ()) -> Place:
    """The layers of `model`. Flax's own layers are not opened."""
    is_open = isinstance(model, nnx.Sequential) or not type(model).__module__.startswith("flax.")
    below = _places(model, parts, (*above, id(model))) if isinstance(model, nnx.Module) and is_open else ()
    return Place(parts, model, list(below))


def held_functions(module: Any) -> dict[str, Any]:
    """The attributes in which a container keeps a layer that is a bare function."""
    name = "layer" if isinstance(module, Splat) else "merge" if isinstance(module, paths.Container) else ""
    function = vars(module).get(name)
    return {name: function} if callable(function) and not isinstance(function, nnx.Pytree) else {}


def _places(value: Any, parts: paths.Parts, above: tuple[int, ...]) -> Iterator[Place]:
    slots = len(value._layers) if isinstance(value, paths.Container) else 0
    functions = held_functions(value) if isinstance(value, nnx.Module) else {}
    for number, (label, child) in enumerate(paths.children(value)):
        if (
            id(child) in above
            or label in functions
            or isinstance(child, nnx.Variable | nnx.Rngs | nnx.RngStream)
        ):
            continue
        if number < slots or (isinstance(child, nnx.Module) and callable(child)):
            yield tree(child, (*parts, label), above)
        else:
            yield from _places(child, (*parts, label), (*above, id(child)))
    yield from (Place((*parts, label), function, []) for label, function in functions.items())
