"""A model as a tree of layers. Unlike `paths.walk`, it lists a tied layer at each of its places."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.containers.keywords import Router
from layerseq.functions import package_of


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


def tree(
    model: Any, inside_flax: bool = False, parts: paths.Parts = (), above: tuple[int, ...] = ()
) -> Place:
    """The layers of `model`. Flax's own layers are opened only with `inside_flax`."""
    is_open = (
        inside_flax
        or not parts
        or isinstance(model, nnx.Sequential)
        or package_of(type(model).__module__) != "flax"
    )
    below = (
        _places(model, inside_flax, parts, (*above, id(model)))
        if isinstance(model, nnx.Module) and is_open
        else ()
    )
    return Place(parts, model, list(below))


def _places(value: Any, inside_flax: bool, parts: paths.Parts, above: tuple[int, ...]) -> Iterator[Place]:
    slots = len(value._layers) if isinstance(value, paths.Container) else 0
    children = list(enumerate(value)) if isinstance(value, nnx.List) else paths.children(value)
    # Our containers keep some layers in attributes. Any other function in an attribute is a setting.
    held = (
        {name: vars(value).get(name) for name in ("layer", "merge", "net")}
        if isinstance(value, Router)
        else {}
    )
    functions = {name: f for name, f in held.items() if callable(f) and not isinstance(f, nnx.Pytree)}
    for number, (label, child) in enumerate(children):
        is_held = number >= slots and label in functions
        if id(child) in above or is_held or isinstance(child, nnx.Variable | nnx.Rngs | nnx.RngStream | type):
            continue
        if number < slots or (
            callable(child) and (isinstance(child, nnx.Module) or isinstance(value, nnx.List))
        ):
            yield tree(child, inside_flax, (*parts, label), above)
        else:
            yield from _places(child, inside_flax, (*parts, label), (*above, id(child)))
    yield from (Place((*parts, label), function, []) for label, function in functions.items())
