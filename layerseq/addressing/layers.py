"""`layers` and `replace`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.addressing.tree import tree
from layerseq.arrays import describe
from layerseq.autodiff.structure import require_module
from layerseq.containers import locations
from layerseq.containers.layer_list import require_settable
from layerseq.errors import BadKeyError, BadTypeError, BadValueError
from layerseq.paths import Layer

Where = type | str | Sequence[type | str]


def layers(model: nnx.Module, where: Where | None = None) -> dict[str, Any]:
    """The layers of a model by path, each before those inside it.

    >>> model = ls.Sequential({"body": ls.mlp([2, 4, 4], rngs=nnx.Rngs(0)), "out": jnp.tanh})
    >>> list(ls.layers(model))
    ['body', 'body/0', 'body/1', 'body/2', 'out']
    >>> list(ls.layers(model, nnx.Linear)), list(ls.layers(model, "*/1"))
    (['body/0', 'body/2'], ['body/1'])

    Args:
        model: Any NNX module. Its layers are the callable modules in it, and the functions in its containers
            and `nnx.List`s. A tied layer is listed at each of its paths.
        where: A class, a path, a glob or a list of these. In a glob, `*` stands for one part of a path or for
            some of its letters, and `**` for any number of parts.

    Raises:
        BadKeyError: If an entry of `where` matches nothing.
    """
    require_module(model)
    _, *places = tree(model, inside_flax=True).everything()  # The first is the model itself.
    found = {paths.join(place.parts): place.layer for place in places}
    if where is None:
        return found
    return select(model, found, where)


def select(model: nnx.Module, found: dict[str, Any], where: Where) -> dict[str, Any]:
    """Those of a model's layers that match."""
    entries = [where] if isinstance(where, str | type) else where
    if not isinstance(entries, Sequence) or not all(isinstance(entry, str | type) for entry in entries):
        raise BadTypeError(f"where takes a class, a path, a glob or a list of these; got {describe(where)}.")
    if not entries:
        raise BadKeyError("where is an empty list, which matches no layer.")
    chosen: dict[str, Any] = {}
    for entry in entries:
        chosen |= _matching(model, found, entry)
    # They come in the model's order. An exact path may name something that is not listed, which comes last.
    ordered = {path: layer for path, layer in found.items() if path in chosen}
    return ordered | chosen


def _matching(model: nnx.Module, found: dict[str, Any], entry: type | str) -> dict[str, Any]:
    if isinstance(entry, type):
        return _instances(found, entry)
    location = locations.find(model, entry)
    if location is not None:
        value = location.value
        if isinstance(value, nnx.Module) or not paths.is_node(value):
            return {entry: value}
    pattern = _pattern_of(entry)
    matches = {path: layer for path, layer in found.items() if pattern.fullmatch(f"{path}/")}
    if not matches:
        raise BadKeyError(f"no layer matches '{entry}'.{paths.suggestion(entry, found)}")
    return matches


def _instances(found: dict[str, Any], cls: type) -> dict[str, Any]:
    matches = {path: layer for path, layer in found.items() if isinstance(layer, cls)}
    if not matches:
        names = sorted({paths.name_of(layer) for layer in found.values()})
        raise BadKeyError(f"the model has no {cls.__name__}. It has {names}.")
    return matches


def _pattern_of(glob: str) -> re.Pattern[str]:
    """The pattern of the paths that match, each with a `/` after it so that all its parts look alike."""
    pattern = ""
    for part in glob.split("/"):
        if part == "**":
            pattern += "(?:[^/]+/)*"
        else:
            literals = map(re.escape, part.split("*"))
            pattern += "[^/]*".join(literals) + "/"
    if glob.endswith("/**"):  # A last `**` stands for at least one part.
        pattern += "[^/]+/"
    return re.compile(pattern)


def replace(model: nnx.Module, replacements: Mapping[str, Layer]) -> None:
    """Puts layers at paths, in place: all of them or, if one fails, none.

    >>> model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    >>> ls.replace(model, {"1": jnp.tanh})
    >>> model[1] is jnp.tanh
    True

    Optimizer state follows the Variables, so a layer that is wrapped in another keeps its moments. A layer
    that is tied to other paths is replaced at this path alone, which unties it.

    Args:
        model: Any NNX module.
        replacements: The new layer for each path. All paths are those of the model before the call.

    Raises:
        BadKeyError: If there is nothing at a path.
        BadTypeError: If a value is no layer.
        BadValueError: If two paths lead to one place, inside a tied layer, and are given different layers.
    """
    require_module(model)
    if not isinstance(replacements, Mapping):
        raise BadTypeError(f"replace takes a dict from path to layer, got {describe(replacements)}.")
    claimed: dict[tuple[int, Any], str] = {}
    changes = []
    for path, layer in replacements.items():
        location = locations.at(model, path)
        require_settable(location, layer, path)
        other = claimed.setdefault((id(location.holder), location.label), path)
        if replacements[other] is not layer:
            raise BadValueError(
                f"'{other}' and '{path}' are one place in a tied layer, so they need the same layer."
            )
        if layer is not location.value:
            changes.append((location, layer))
    one_per_holder = {id(location.holder): location for location, _ in changes}
    undo = [location.restorer() for location in one_per_holder.values()]
    try:
        for location, layer in changes:
            location.current().set(layer)
    except BaseException:
        for restore in undo:
            restore()
        raise
