"""Loads a file into an existing object: everything is read and checked before anything is changed."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import FROZEN
from layerseq.checkpoint import names, optimizers, tensors
from layerseq.checkpoint.compare import RESTORED, Pairing, holds
from layerseq.checkpoint.decode import Decoder, require_container_state
from layerseq.checkpoint.encode import Description
from layerseq.checkpoint.file import Reader
from layerseq.checkpoint.flax_versions import adapt, may_be_bare
from layerseq.checkpoint.tensors import Device, Json, JsonObject
from layerseq.paths import Node
from layerseq.runtime.interrupts import uninterrupted


class _Filler(Decoder):
    """Decodes with the target's own modules, classes and lambdas in place of new ones."""

    def __init__(self, reader: Reader, allow: Any, device: Device, target: Description):
        self.pairing = Pairing(reader.architecture, target)
        resolver = names.Resolver(reader.architecture["names"], allow)
        resolver.found.update(self.pairing.names)
        super().__init__(reader, resolver, False, device)
        self.nodes = {saved: target.nodes[number] for saved, number in self.pairing.nodes.items()}

    def array(self, entry: JsonObject) -> Any:
        old, device = self.pairing.arrays.get(entry["tensor"]), self.device
        if device is None and (isinstance(old, jax.ShapeDtypeStruct) or getattr(old, "committed", False)):
            device = old.sharding  # type: ignore[union-attr]
        return tensors.from_tensor(entry, self.reader.tensor(entry["tensor"]), device)

    def check_class(self, name: str, cls: type, fields: Collection[str]) -> None:
        """The target was compared attribute by attribute."""

    def opaque(self, entry: list[Json]) -> Any:
        if id(entry) not in self.pairing.opaque:
            return super().opaque(entry)
        value = self.pairing.opaque[id(entry)]
        opened = paths.open_pytree(value)
        return opened[1].unflatten(self.items(entry[2])) if opened else value


def fill(
    reader: Reader,
    target: Any,
    allow: Any,
    device: Device,
    before_writing: Callable[[Any], None] | None = None,
) -> Any:
    """Gives `target` the file's state, and returns it, with the file's plain values in it."""
    decoder = _Filler(reader, allow, device, Description(target))
    records = reader.architecture["nodes"]
    writes: list[Callable[[], Any]] = []
    for number, node in list(decoder.nodes.items()):
        record = records[number]
        if "value" in record:
            frozen = record["metadata"].get(FROZEN) is True
            writes.append(functools.partial(_set_variable, node, decoder.value(record["value"]), frozen))
        elif "optimizer" in record:
            writes.append(optimizers.restore(node, record["optimizer"], decoder.value))
        else:
            writes.append(functools.partial(node.__dict__.update, _module_state(node, record, decoder)))
    loaded = decoder.value(reader.architecture["root"])
    if before_writing:
        before_writing(loaded)
    with uninterrupted():
        for write in writes:
            write()
        for node in decoder.nodes.values():
            adapt(node)
    return _in_place(target, loaded)


def _module_state(node: Node, record: JsonObject, decoder: _Filler) -> dict[str, Any]:
    """The attributes that hold state outside any Variable."""
    state = {}
    for name, entry in record["attributes"].items():
        if may_be_bare(node, name) and entry:
            records = decoder.reader.architecture["nodes"]
            unpaired = [item[0] == "node" and item[1] not in decoder.nodes for item in entry[2]]
            items = [
                records[e[1]]["value"] if lone else e for e, lone in zip(entry[2], unpaired, strict=True)
            ]
            entry = [*entry[:2], items]
        if name in RESTORED or holds(entry, "array"):
            state[name] = decoder.plain(entry) if name in RESTORED else decoder.value(entry)
    if isinstance(node, paths.Container):
        require_container_state(state)
    if holds(record.get("layers"), "array"):
        state["_layers"] = decoder.items(record["layers"])
    return state


def _set_variable(variable: nnx.Variable[Any], value: Any, frozen: bool) -> None:
    variable.set_raw_value(value)
    if frozen:
        variable.set_metadata(FROZEN, True)
    elif variable.has_metadata(FROZEN):
        variable.del_metadata(FROZEN)


def _in_place(target: Any, loaded: Any) -> Any:
    if type(target) is type(loaded) is dict:
        merged = {key: _in_place(target.get(key), value) for key, value in loaded.items()}
        target.clear()
        target.update(merged)
    elif type(target) is type(loaded) is list:
        target[:] = list(map(_in_place, target, loaded)) if len(target) == len(loaded) else loaded
    elif type(target) is type(loaded) is tuple and len(target) == len(loaded):
        return tuple(map(_in_place, target, loaded))
    else:
        return loaded
    return target
