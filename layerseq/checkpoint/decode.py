"""Rebuilds values from a file's JSON, without running code that the file chooses.

A file may come from anyone. So objects are made without their constructors, classes come only from the table
in `names.py` or from `allow=`, and no string in a file is passed to `getattr`. A malformed entry raises a
plain `ValueError`, which `file.as_corrupt` turns into a `CheckpointError` that names the file.
"""

import enum
import functools
import graphlib
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import is_array_type
from layerseq.checkpoint import classes, names, optimizers, tensors, upgrade
from layerseq.checkpoint.encode import MAPPINGS, SEQUENCES
from layerseq.checkpoint.file import MOST_NESTING, Reader
from layerseq.checkpoint.flax_versions import adapt
from layerseq.checkpoint.tensors import Device, Json, JsonObject
from layerseq.errors import BadValueError, CheckpointError
from layerseq.optim.optimizer import Optimizer, adopt
from layerseq.optim.optimizer_state import MISSING, OptimizerState
from layerseq.paths import Node
from layerseq.upstream.flax import BOOKKEEPING


class Decoder:
    """Decodes the values of one file."""

    def __init__(self, reader: Reader, resolve: Callable[[str], Any], abstract: bool, device: Device):
        self.reader = reader
        self.resolve = resolve
        self.abstract = abstract
        self.device = device
        self.nodes: dict[int, Node] = {}
        self._depth = 0
        self._checked: set[tuple[str, frozenset[str]]] = set()

    def value(self, entry: Json) -> Any:
        """The value that `entry` describes."""
        if entry is None or type(entry) in (bool, int, str):
            return entry
        if self._depth >= MOST_NESTING:
            raise CheckpointError(f"the file nests values more than {MOST_NESTING} deep, which is the limit.")
        self._depth += 1
        try:
            return self._compound(entry)
        finally:
            self._depth -= 1

    def plain(self, entry: Json) -> Any:
        """The value that `entry` describes, which layerseq itself will use, and so must be plain data."""
        return require_plain(self.value(entry))

    def items(self, entries: list[Json]) -> list[Any]:
        """The values of a list."""
        return [self.value(entry) for entry in entries]

    def fields(self, entries: dict[str, Json]) -> dict[str, Any]:
        """The values of some attributes or keywords."""
        for name in entries:
            if name in ("__class__", "__dict__", *BOOKKEEPING):
                raise ValueError(f"it sets the attribute {name}")
        return {name: self.value(entry) for name, entry in entries.items()}

    def array(self, entry: JsonObject) -> Any:
        """One array."""
        if self.abstract and entry["kind"] != "scalar":
            return tensors.abstract(entry, self.device)
        return tensors.from_tensor(entry, self.reader.tensor(entry["tensor"]), self.device)

    def opaque(self, entry: list[Json]) -> Any:
        """Raises: a lambda, or like code that a file cannot hold, can only come from the `into=` object."""
        raise CheckpointError(
            f"the saved object holds code that a file cannot ({entry[1].partition(' ')[0]}). "
            "Build the model, and load into it: ls.load(path, into=model)."
        )

    def _compound(self, entry: Json) -> Any:
        match entry:
            case ["node", int(number)]:
                return self.nodes[number]
            case ["array", dict(description)]:
                return self.array(description)
            case ["float", float(number) | str(number)]:
                return float(number)
            case ["complex", str(real), str(imaginary)]:
                return complex(float(real), float(imaginary))
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["slice", list(bounds)]:
                return slice(*map(self.plain, bounds))
            case ["range", list(bounds)]:
                return range(*map(self.plain, bounds))
            case ["ellipsis"]:
                return ...
            case ["dtype", str(name)]:
                return tensors.parse_dtype(name)
            case ["partition_spec", list(axes)]:
                return jax.sharding.PartitionSpec(*map(self.plain, axes))
            case [str(tag), list(items)] if tag in SEQUENCES:
                return SEQUENCES[tag](self.items(items))
            case [str(tag), list(keys), list(items)] if tag in MAPPINGS:
                return MAPPINGS[tag](dict(zip(self.items(keys), self.items(items), strict=True)))
            case ["bare", function]:
                return paths.Bare(self.value(function))
            case ["name", str(name)]:
                return self.resolve(name)
            case ["partial", function, list(args), dict(keywords)]:
                return functools.partial(self.value(function), *self.items(args), **self.fields(keywords))
            case ["pytree_partial", function, list(args), dict(keywords)]:
                return jax.tree_util.Partial(self.value(function), *self.items(args), **self.fields(keywords))
            case ["enum", str(name), str(member)]:
                return self.subclass(name, enum.Enum).__members__[member]
            case ["namedtuple", str(name), list(items)]:
                cls = self.subclass(name, tuple)
                if len(items) == len(cls._fields):
                    return tuple.__new__(cls, self.items(items))
            case ["initializer", str(name), dict(keywords)] if _is_factory(name):
                return self.resolve(name)(**require_plain(self.fields(keywords)))
            case ["object", str(name), dict(fields)]:
                cls = self.resolve(name)
                if not issubclass(cls, nnx.Pytree | nnx.Variable):
                    return self._object(name, cls, fields)
            case ["opaque", str(), list()] | ["opaque", str(), list(), upgrade.INCOMPLETE]:
                return self.opaque(entry)
        raise ValueError(f"it has the entry {str(entry)[:60]}")

    def _object(self, name: str, cls: type, fields: JsonObject) -> object:
        # `object.__new__` refuses a SimpleNamespace, whose constructor is harmless.
        made = cls() if cls is types.SimpleNamespace else object.__new__(cls)
        slots = classes.slots_of(cls)
        for field, value in self.fields(fields).items():
            if field in slots:
                slots[field].__set__(made, value)
            else:
                vars(made)[field] = value
        self.check_class(name, cls, fields)
        return made

    def check_class(self, name: str, cls: type, fields: Collection[str]) -> None:
        """Raises if the class has gained an attribute since the save, which this object lacks."""
        form = name, frozenset(fields)
        if form in self._checked:
            return
        self._checked.add(form)
        assigned_then = None
        if ":" in name:  # Only the user's classes have a record.
            assigned_then = self.reader.architecture["assigned"][name]
        classes.require_not_grown(cls, fields, assigned_then)

    def subclass(self, name: str, base: Any) -> Any:
        """The class with this name, which must derive from `base`."""
        cls = self.resolve(name)
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise ValueError(f"it takes {name} for a {base.__name__}")
        return cls


def require_plain(value: Any) -> Any:
    """`value`, if it is made of numbers, strings, arrays, dtypes and builtin containers alone."""
    kind = type(value)
    if kind in (list, tuple):
        for item in value:
            require_plain(item)
    elif kind is dict:
        for item in (*value.keys(), *value.values()):
            require_plain(item)
    elif isinstance(value, type):
        if not _is_scalar_class(value):
            raise ValueError(f"it has the class {value.__name__} where plain data belongs")
    elif not (kind in (str, bytes, bool, type(None)) or isinstance(value, np.dtype) or is_array_type(kind)):
        raise ValueError(f"it has a {kind.__name__} where plain data belongs")
    return value


def _is_scalar_class(cls: type) -> bool:
    """Whether a class serves as a dtype, as `float`, `np.float32` and `jnp.float32` do."""
    return issubclass(cls, np.generic) or cls in (bool, int, float, complex) or type(cls) is type(jnp.float32)


def _is_factory(name: str) -> bool:
    """Whether a name is that of a function that only returns an initializer."""
    prefix, _, function = name.rpartition(".")
    return prefix == "jax.nn.initializers" and function not in ("zeros", "ones")


def rebuild(reader: Reader, allow: Any, abstract: bool, device: Device, tx: Any) -> Any:
    """The object in a file, made anew."""
    records = reader.architecture["nodes"]
    decoder = Decoder(reader, _resolver(reader.architecture["names"], allow), abstract, device)
    optimizer_count = sum("optimizer" in record for record in records)
    transformations = _transformations(tx, optimizer_count)

    # Every node exists before any is filled, since records refer to each other in any order.
    required_metadata = nnx.Variable(None).get_metadata()
    for number, record in enumerate(records):
        decoder.nodes[number] = _blank_node(record, decoder, required_metadata)
    for record, node in zip(records, decoder.nodes.values(), strict=True):
        if isinstance(node, nnx.Variable):
            _fill_variable(node, record, decoder, required_metadata)
        elif isinstance(node, Optimizer) and "optimizer" in record:
            _fill_optimizer(node, record["optimizer"], decoder, transformations.pop(0))
        else:
            _fill_module(node, record, decoder)

    _require_no_container_in_itself(decoder.nodes.values())
    for node in decoder.nodes.values():
        adapt(node)
    root = decoder.value(reader.architecture["root"])
    optimizers.guess_unknown_models(records, decoder.nodes)
    return root


def _resolver(wanted: list[str], allow: Any) -> names.Resolver:
    """A resolver that has found every name."""
    resolver = names.Resolver(wanted, allow)
    for name in wanted:
        if "<locals>" in name and name not in resolver.found:
            raise CheckpointError(
                f"the file names the local class {name}. "
                "Build the model and pass into=model, or list it in allow=."
            )
    resolver.require_all()
    return resolver


def _blank_node(record: JsonObject, decoder: Decoder, required_metadata: dict[str, Any]) -> Node:
    """An empty object of the record's class, made without its constructor."""
    if "value" in record:
        cls = decoder.subclass(record["class"], nnx.Variable)
        return cls.from_metadata(None, required_metadata)
    base = Optimizer if "optimizer" in record else nnx.Pytree
    node = object.__new__(decoder.subclass(record["class"], base))
    vars(node).update(vars(nnx.Module()))  # Flax's bookkeeping.
    return node


def _transformations(tx: Any, count: int) -> list[Any]:
    """The user's `tx=`, as one transformation for each of the file's `count` optimizers."""
    if type(tx) not in (list, tuple):
        return [tx] * count
    if len(tx) != count:
        raise BadValueError(f"the file holds {count} optimizers, but tx has {len(tx)} transformations.")
    return list(tx)


def _fill_variable(
    node: nnx.Variable[Any], record: JsonObject, decoder: Decoder, required_metadata: dict[str, Any]
) -> None:
    metadata = decoder.fields(record["metadata"]) | required_metadata
    value = decoder.value(record["value"])
    node.copy_from(type(node).from_metadata(value, metadata))


def _fill_optimizer(node: Optimizer, record: JsonObject, decoder: Decoder, tx: Any) -> None:
    wrt = decoder.value(record["wrt"])
    adopt(node, OptimizerState.empty(tx or MISSING, wrt, optimizers.options_of(record)))
    put_in = optimizers.restore(node, record, decoder.value)
    put_in()


def _fill_module(node: Node, record: JsonObject, decoder: Decoder) -> None:
    fields = decoder.fields(record["attributes"])
    data = set(record["data"])
    if isinstance(node, Optimizer):
        raise ValueError("it has an optimizer without state")
    if isinstance(node, paths.Container):
        fields["_layers"] = decoder.items(record["layers"])
        data.add("_layers")
        require_container_state(fields)
        if not len(fields["_layers"]) == len(fields["_names"]) == len(fields["_serials"]):
            raise ValueError("a container's layers and names differ in number")
    # A bare module learns which attributes are data, so that no setter of the class itself runs.
    blank = nnx.Module()
    for name in fields:
        if name != paths.COLUMNS:  # Flax has not seen that one in the saved module either.
            setattr(blank, name, nnx.data(None) if name in data else nnx.static(None))
    node.__dict__.update(vars(blank) | fields)
    decoder.check_class(record["class"], type(node), fields)


def require_container_state(fields: dict[str, Any]) -> None:
    """Raises unless those of a container's own fields that are among `fields` have their types."""
    for name, kinds in (("_names", (str, type(None))), ("_serials", (int,))):
        items = fields.get(name, ())
        if type(items) is not tuple or not all(type(item) in kinds for item in items):
            raise ValueError(f"a container's {name} are not what layerseq writes")
    if type(fields.get("_issued", 0)) is not int:
        raise ValueError("a container's _issued is not what layerseq writes")


def _require_no_container_in_itself(nodes: Iterable[Node]) -> None:
    containers = [node for node in nodes if isinstance(node, paths.Container)]
    try:
        graphlib.TopologicalSorter({id(node): map(id, node._layers) for node in containers}).prepare()
    except graphlib.CycleError:
        raise ValueError("it has a container that holds itself") from None
