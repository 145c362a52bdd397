"""A checkpoint inside a checkpoint, as plain data: a second state of a model and its optimizer.

A file of `fit` may need two states of one model, such as the best and the last, and the model may have been
edited in between. As plain data, the second needs no `allow=` or `tx=` when the outer file is loaded, and
`ls.assign` does not take its weights for the model's.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.checkpoint import file, save_load, upgrade
from layerseq.checkpoint.decode import rebuild
from layerseq.checkpoint.encode import Description
from layerseq.checkpoint.fill import fill
from layerseq.compiler import Graph
from layerseq.errors import StructureError
from layerseq.optim.optimizer import Optimizer

ModelAndOptimizer = tuple[nnx.Module, Optimizer | tuple[Optimizer, ...]]
Embedded = dict[str, Any]


def places_in(pair: ModelAndOptimizer) -> dict[int, str]:
    """The path of each module and Variable, by its id."""
    return {id(node): paths.join(parts) for parts, node in paths.walk(pair)}


def embed(pair: ModelAndOptimizer, outer_places: dict[int, str]) -> Embedded:
    """The present state of `pair`. `outer_places` is `places_in` of the state that the outer file holds."""
    description, tensors = save_load.described(pair)
    places = places_in(pair)
    same = {path: outer_places[identity] for identity, path in places.items() if identity in outer_places}
    return {
        "format": upgrade.FORMAT,
        "architecture": json.dumps({**description.architecture, "same": same}, separators=(",", ":")),
        "tensors": tensors,
    }


class _Reader(file.Reader):
    """Reads an embedded state. It checks nothing, since the outer file's checksums cover all of it."""

    def __init__(self, path: Path, embedded: Embedded):
        self.path = path
        self.architecture = json.loads(embedded["architecture"])
        upgrade.to_current(self.architecture, embedded["format"])
        self._tensors = dict(embedded["tensors"])

    def tensor(self, name: str) -> np.ndarray:
        return np.asarray(self._tensors.pop(name))


def load_into(pair: ModelAndOptimizer, embedded: Embedded, path: Path) -> None:
    """Gives a model and its optimizer, which hold the state of the outer file at `path`, the embedded one."""
    with file.as_corrupt(path):
        try:
            fill(_Reader(path, embedded), pair, (), None)
        except StructureError:  # The model was edited between the two states.
            _rebuild_into(pair, _Reader(path, embedded))


def _rebuild_into(pair: ModelAndOptimizer, reader: _Reader) -> None:
    """Rebuilds the state. Each object that both states have stays the very same, for the user may hold it."""
    _, optimizer = pair
    tx = optimizer.tx if isinstance(optimizer, Optimizer) else [each.tx for each in optimizer]
    live = Description(pair)
    rebuilt = rebuild(reader, live.named.values(), False, None, tx)
    outer = {paths.join(parts): node for parts, node in paths.walk(pair)}
    counterparts = {}
    for parts, node in paths.walk(rebuilt):
        place = reader.architecture["same"].get(paths.join(parts))
        if place is not None:
            counterparts[id(node)] = outer[place]
    Graph(rebuilt, skip_data=True).write_into(counterparts)
