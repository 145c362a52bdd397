"""Picks layers by class, by path or by glob, so that every argument which names layers reads alike."""

import re
from collections.abc import Sequence
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.arrays import describe
from layerseq.containers import locations
from layerseq.containers.tree import tree
from layerseq.errors import BadKeyError, BadTypeError

Where = type | str | Sequence[type | str]


def all_layers(model: nnx.Module) -> dict[str, Any]:
    """The layers of a model by path, each before those inside it."""
    _, *places = tree(model, inside_flax=True).everything()  # The first is the model itself.
    return {paths.join(place.parts): place.layer for place in places}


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
