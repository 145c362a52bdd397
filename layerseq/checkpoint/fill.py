"""`load(into=)`: loads a file into an existing object.

Everything is read and checked before anything is changed, so a load that fails leaves the object as it was.
"""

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
from layerseq.checkpoint.tensors import Device, Json, JsonObject, Shaped
from layerseq.optim.optimizer import Optimizer
from layerseq.paths import Node
from layerseq.upstream.signals import uninterrupted


class _Filler(Decoder):
    """Decodes with the target's own modules, classes and lambdas in place of new ones."""

    def __init__(self, reader: Reader, allow: Any, device: Device, target: Description):
        self.pairing = Pairing(reader.architecture, target)
        resolver = names.Resolver(reader.architecture["names"], allow)
        resolver.found.update(self.pairing.names)
        super().__init__(reader, resolver, False, device)
        self.nodes = {saved: target.nodes[number] for saved, number in self.pairing.nodes.items()}

    def array(self, entry: JsonObject) -> Any:
        device = self.device
        if device is None:
            device = _place_of(self.pairing.arrays.get(entry["tensor"]))
        return tensors.from_tensor(entry, self.reader.tensor(entry["tensor"]), device)

    def check_class(self, name: str, cls: type, fields: Collection[str]) -> None:
        """Nothing to check: `Pairing` has compared the target with the file, attribute by attribute."""

    def opaque(self, entry: list[Json]) -> Any:
        if id(entry) not in self.pairing.opaque:
            return super().opaque(entry)
        value = self.pairing.opaque[id(entry)]
        opened = paths.open_pytree(value)
        if opened is None:
            return value
        _, treedef = opened
        return treedef.unflatten(self.items(entry[2]))


def _place_of(old: Shaped | None) -> Device:
    """The sharding that one of the target's arrays is committed to, or None if JAX is free to move it."""
    if isinstance(old, jax.ShapeDtypeStruct):
        return old.sharding
    if isinstance(old, jax.Array) and getattr(old, "committed", False):
        return old.sharding
    return None


def fill(reader: Reader, target: Any, allow: Any, device: Device) -> Any:
    """Gives `target` the file's state, and returns it, with the file's plain values in it."""
    decoder = _Filler(reader, allow, device, Description(target, reader.architecture["slots"]))
    records = reader.architecture["nodes"]
    writes = [_prepare_write(node, records[number], decoder) for number, node in decoder.nodes.items()]
    loaded = decoder.value(reader.architecture["root"])
    with uninterrupted():
        for write in writes:
            write()
        for node in decoder.nodes.values():
            adapt(node)
    return _in_place(target, loaded)


def _prepare_write(node: Node, record: JsonObject, decoder: _Filler) -> Callable[[], None]:
    """Reads and checks the state of one node. The function returned puts it in."""
    if isinstance(node, nnx.Variable):
        frozen = record["metadata"].get(FROZEN) is True
        return functools.partial(_set_variable, node, decoder.value(record["value"]), frozen)
    if isinstance(node, Optimizer):
        return optimizers.restore(node, record["optimizer"], decoder.value)
    return functools.partial(_set_attributes, node, _module_state(node, record, decoder))


def _set_attributes(node: Node, state: dict[str, Any]) -> None:
    vars(node).pop(paths.COLUMNS, None)
    vars(node).update(state)


def _module_state(node: Node, record: JsonObject, decoder: _Filler) -> dict[str, Any]:
    """The attributes that hold state outside any Variable."""
    state = {}
    for name, entry in record["attributes"].items():
        if may_be_bare(node, name) and entry:
            entry = _with_bare_arrays(entry, decoder)
        if name in (*RESTORED, paths.COLUMNS):
            state[name] = decoder.plain(entry)
        elif holds(entry, "array"):
            state[name] = decoder.value(entry)
    if isinstance(node, paths.Container):
        require_container_state(state)
        if holds(record["layers"], "array"):
            state["_layers"] = decoder.items(record["layers"])
    return state


def _with_bare_arrays(entry: list[Json], decoder: _Filler) -> list[Json]:
    """A saved dict in which each Variable that the target lacks is replaced by its array."""
    records = decoder.reader.architecture["nodes"]
    tag, keys, items = entry
    replaced = []
    for item in items:
        if item[0] == "node" and item[1] not in decoder.nodes:
            item = records[item[1]]["value"]
        replaced.append(item)
    return [tag, keys, replaced]


def _set_variable(variable: nnx.Variable[Any], value: Any, frozen: bool) -> None:
    variable.set_raw_value(value)
    if frozen:
        variable.set_metadata(FROZEN, True)
    elif variable.has_metadata(FROZEN):
        variable.del_metadata(FROZEN)


def _in_place(target: Any, loaded: Any) -> Any:
    """`loaded`, in the target's own dicts and lists, so that a caller who keeps those sees the values."""
    kind = type(loaded)
    if type(target) is not kind:
        return loaded
    if kind is dict:
        merged = {key: _in_place(target.get(key), value) for key, value in loaded.items()}
        target.clear()
        target.update(merged)
        return target
    if kind is list:
        if len(target) == len(loaded):
            loaded = list(map(_in_place, target, loaded))
        target[:] = loaded
        return target
    if kind is tuple and len(target) == len(loaded):
        return tuple(map(_in_place, target, loaded))
    return loaded
