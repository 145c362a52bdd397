"""Describes an object as JSON, and collects its arrays under their paths.

Unlike a pickle, the description only names classes and functions, so loading need not run anything. Each
module and Variable has one record, which others refer to by number, so tied weights stay tied.
"""

import collections
import contextlib
import dis
import enum
import functools
import inspect
import math
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core import FrozenDict

from layerseq import paths
from layerseq.arrays import require_not_held
from layerseq.autodiff.closures import require_paths
from layerseq.checkpoint import classes, names, optimizers, tensors
from layerseq.checkpoint.file import MOST_NESTING
from layerseq.checkpoint.tensors import Json, JsonObject, Shaped
from layerseq.errors import BadValueError
from layerseq.optim.optimizer import Optimizer
from layerseq.paths import Node, is_node
from layerseq.upstream import functions
from layerseq.upstream.flax import BOOKKEEPING

SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "frozen_dict": FrozenDict,
    "state": nnx.State,
    "state_axes": nnx.StateAxes,
}
_SHOWN_PARTS = 6  # of a path that is too long
_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}


class Description:
    """The architecture of `root` as JSON, with the live nodes, arrays and code that it refers to.

    Without `opens_slots`, an object that has `__slots__` is opaque, as it is in files before format 4.
    """

    def __init__(self, root: Node, opens_slots: bool = True):
        _require_shallow(root)
        optimizers.sync_all(root)
        self._opens_slots = opens_slots
        self._root = root
        self.nodes: list[Node] = []
        self.arrays: dict[str, Shaped] = {}
        self.named: dict[str, Any] = {}
        self.opaque: dict[int, Any] = {}  # id of an "opaque" entry -> the object behind it
        self.unloadable: list[str] = []  # the places that will need `into=`, as a warning shows them
        self._numbers: dict[int, int] = {}
        self._places = {id(node): parts for parts, node in paths.walk(root)}
        self._reached = set(self._places)
        self._depth = 0
        top = self.value(root, ())
        records = [self._record(node) for node in self.nodes]  # The list grows as it is read.
        assigned = {name: classes.assigned_by(item) for name, item in self.named.items() if ":" in name}
        self.architecture: JsonObject = {
            "root": top,
            "nodes": records,
            "names": list(self.named),
            "assigned": assigned,
            "slots": opens_slots,
        }

    def require_all_weights(self) -> None:
        """Raises if a function in the root closes over weights that are not frozen and would not be saved."""
        require_paths(self._root, (nnx.Param, nnx.BatchStat), "not be saved", known=self._numbers)

    def value(self, value: Any, parts: paths.Parts) -> Json:
        """The JSON for one value."""
        if value is None or type(value) in (bool, int, str):
            return value
        if self._depth >= MOST_NESTING:
            raise _too_deep(parts)
        self._depth += 1
        try:
            return self._data(value, parts) or self._code(value, parts)
        finally:
            self._depth -= 1

    def _items(self, pairs: Iterable[tuple[Any, Any]], parts: paths.Parts) -> list[Json]:
        return [self.value(item, (*parts, label)) for label, item in pairs]

    def _fields(self, fields: dict[str, Any], parts: paths.Parts) -> JsonObject:
        return dict(zip(fields, self._items(fields.items(), parts), strict=True))

    def _data(self, value: Any, parts: paths.Parts) -> list[Json] | None:
        """The entry for a node, an array, a number or a container; None for any other value."""
        kind = type(value)
        if is_node(value):
            return ["node", self._number(value, parts)]
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct) or _is_plain_numpy(value):
            return ["array", self._array(value, parts)]
        if kind is float:
            if not math.isfinite(value):  # JSON has no infinity and no NaN.
                return ["float", repr(value)]
            return ["float", value]
        if kind is complex:
            return ["complex", repr(value.real), repr(value.imag)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in (slice, range):
            return [kind.__name__, self._items(enumerate((value.start, value.stop, value.step)), parts)]
        if value is ...:
            return ["ellipsis"]
        if isinstance(value, np.dtype) and not (value.hasobject or value.fields):
            return ["dtype", tensors.dtype_name(value)]
        if kind is jax.sharding.PartitionSpec:
            return ["partition_spec", self._items(enumerate(value), parts)]
        if kind in MAPPINGS.values():
            labels = [_label(key) for key in value]
            items = self._items(zip(labels, value.values(), strict=True), parts)
            keys = self._items(zip(labels, value, strict=True), parts)
            return [_TAGS[kind], keys, items]
        if kind in (set, frozenset):  # Their own order differs from one process to the next.
            value = sorted(value, key=repr)
        if kind in SEQUENCES.values():
            return [_TAGS[kind], self._items(enumerate(value), parts)]
        return None

    def _number(self, node: Node, parts: paths.Parts) -> int:
        """The number of a node's record, which is written later."""
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self.nodes)
            self.nodes.append(node)
            self._places.setdefault(id(node), parts)
        return self._numbers[id(node)]

    def _array(self, array: Shaped, parts: paths.Parts) -> JsonObject:
        name = paths.join(parts) or "value"
        # The keys 1 and "1" have one path, and safetensors keeps "__metadata__" for itself.
        while name in self.arrays or name == "__metadata__":
            name += "'"
        self.arrays[name] = array
        return {"tensor": name, **tensors.description(array)}

    def _code(self, value: Any, parts: paths.Parts) -> list[Json]:
        """The entry for a class, a function or an object of some class."""
        kind = type(value)
        if kind is paths.Bare:
            return ["bare", self.value(value.function, parts)]
        if isinstance(value, type) or names.builtin_name(value) or names.is_findable(value):
            return ["name", self._name(value, parts)]
        if kind is functools.partial:
            return self._partial("partial", value, parts)
        if kind is jax.tree_util.Partial:
            return self._partial("pytree_partial", value, parts)
        if isinstance(value, enum.Enum):
            return ["enum", self._name(kind, parts), value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            labelled = zip(value._fields, value, strict=True)
            return ["namedtuple", self._name(kind, parts), self._items(labelled, parts)]
        factory = _initializer_factory(value)
        if factory:
            wanted = inspect.signature(factory).parameters
            arguments = {name: item for name, item in functions.captured(value).items() if name in wanted}
            return ["initializer", self._name(factory, parts), self._fields(arguments, parts)]
        if _is_plain_object(value, self._opens_slots):
            return ["object", self._name(kind, parts), self._fields(_attributes_of(value), parts)]
        return self._opaque(value, parts)

    def _partial(self, tag: str, value: functools.partial[Any], parts: paths.Parts) -> list[Json]:
        function = self.value(value.func, parts)
        args = self._items(enumerate(value.args), parts)
        keywords = self._fields(value.keywords, parts)
        return [tag, function, args, keywords]

    def _opaque(self, value: object, parts: paths.Parts) -> list[Json]:
        """The entry for an object that cannot be rebuilt. If it is a pytree, its children are saved."""
        require_not_held([value])
        self.unloadable.append(f"'{paths.join(parts)}' ({paths.name_of(value)})")
        entry = ["opaque", _fingerprint(value), self._items(_pytree_children(value), parts)]
        self.opaque[id(entry)] = value
        return entry

    def _name(self, item: Any, parts: paths.Parts) -> str:
        name = names.builtin_name(item) or names.user_name(item)
        if "<locals>" in name and name not in self.named:
            self.unloadable.append(f"'{paths.join(parts)}' (the local class {item.__name__})")
        while name in self.named and self.named[name] is not item:  # Two classes of one name stay apart.
            name += "'"
        self.named[name] = item
        return name

    def _record(self, node: Node) -> JsonObject:
        parts = self._places[id(node)]
        record: JsonObject = {"class": self._name(type(node), parts), "path": paths.join(parts)}
        if isinstance(node, Optimizer):
            record["optimizer"] = self._optimizer(node, parts)
        elif isinstance(node, nnx.Variable):
            record["value"] = self.value(node.get_raw_value(), parts)
            record["metadata"] = self._fields(node.get_metadata(exclude_required=True), (*parts, "metadata"))
        else:
            record.update(self._module(node, parts))
        return record

    def _optimizer(self, optimizer: Optimizer, parts: paths.Parts) -> JsonObject:
        def encode(value: object, *below: paths.Label) -> Json:
            return self.value(value, parts + below)

        return optimizers.describe(optimizer, encode, self._reached)

    def _module(self, node: Node, parts: paths.Parts) -> JsonObject:
        # They keep their order, for a module may go through `vars(self)`.
        fields = {name: value for name, value in vars(node).items() if name not in BOOKKEEPING}
        record: JsonObject = {}
        if isinstance(node, paths.Container):
            layers = zip(paths.labels_of(node), fields.pop("_layers"), strict=True)
            record["layers"] = self._items(layers, parts)
        record["attributes"] = self._fields(fields, parts)
        children = [str(label) for label, _ in _pytree_children(node)]
        record["data"] = [name for name in children if name in fields]
        return record


def _require_shallow(root: Node) -> None:
    """Raises for values that are nested too deep. A walk to their end would take quadratic memory."""
    pending: list[tuple[object, paths.Parts, int]] = [(root, (), 0)]
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used twice.
    while pending:
        value, parts, depth = pending.pop()
        if depth > MOST_NESTING:
            raise _too_deep(parts)
        if id(value) in seen or isinstance(value, nnx.Variable):
            continue
        seen[id(value)] = value
        below = 0 if is_node(value) else depth + 1
        pending.extend(
            (child, (*parts[:_SHOWN_PARTS], label), below) for label, child in paths.children(value)
        )


def _too_deep(parts: paths.Parts) -> BadValueError:
    start = paths.join(parts[:_SHOWN_PARTS])
    return BadValueError(f"'{start}/...' is nested more than {MOST_NESTING} deep, or contains itself.")


def _label(key: object) -> object:
    """The part of a path for a mapping's key."""
    if isinstance(key, tuple):
        return paths.join(key)
    return key


def _pytree_children(value: object) -> list[paths.Child]:
    opened = paths.open_pytree(value)
    if opened is None:
        return []
    children, _ = opened
    return children


def _attributes_of(value: object) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in classes.slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # It was never set.
            attributes[name] = slot.__get__(value)
    attributes = dict(sorted(attributes.items()))
    # NumPyro's transforms remember their inverses through weak references, which they can make again.
    if type(attributes.get("_inv")) is weakref.ref:
        attributes["_inv"] = None
    return attributes


def _is_plain_numpy(value: Any) -> bool:
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    return is_numpy and not (value.dtype.hasobject or value.dtype.fields)


def _is_plain_object(value: Any, opens_slots: bool) -> bool:
    """Whether an object is its class and its attributes, and nothing else."""
    kind = type(value)
    if names.builtin_name(kind):
        return hasattr(value, "__dict__")
    if kind.__new__ is not object.__new__:
        return False
    if any(vars(base).get("__slots__") for base in kind.__mro__):
        return opens_slots and not functions.is_framework(kind)
    return hasattr(value, "__dict__") and not functions.is_framework(kind)


def _initializer_factory(value: Any) -> Any:
    """The function in `jax.nn.initializers` that made `value`, or None."""
    if isinstance(value, FunctionType) and value.__globals__ is jax.nn.initializers.normal.__globals__:
        return getattr(jax.nn.initializers, value.__qualname__.removesuffix(".<locals>.init"), None)
    return None


def _fingerprint(value: Any) -> str:
    """Enough to tell most lambdas apart, in terms that stay the same from one Python to the next."""
    function = value
    if isinstance(value, MethodType):
        function = value.__func__
    if not isinstance(function, FunctionType) or functions.is_framework(function):
        return paths.name_of(value)
    words: set[str] = set()
    held = [*(function.__defaults__ or ()), *functions.captured(function).values()]
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        words.update(code.co_names)
        held.extend(code.co_consts)
        # Python 3.11 gives a comprehension code of its own, and later versions do not.
        pending.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    words.update(repr(item) for item in held if type(item) in (int, float))
    return " ".join([function.__name__, *sorted(words)])


def has_inner_code(value: Any) -> bool:
    """Whether a function has a loop or a function in it, whose names an incomplete fingerprint may lack."""
    function = getattr(value, "__func__", value)
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "GET_ITER" or isinstance(instruction.argval, CodeType):
            return True
    return False
