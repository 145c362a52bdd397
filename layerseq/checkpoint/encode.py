"""Describes an object as JSON, and collects its arrays under their paths."""

import collections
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

from layerseq import functions, paths
from layerseq.arrays import Leaf, require_not_held
from layerseq.checkpoint import classes, names, optimizers, tensors
from layerseq.checkpoint.file import MOST_NESTING
from layerseq.checkpoint.tensors import JsonObject
from layerseq.errors import BadValueError
from layerseq.optim.optimizer import Optimizer
from layerseq.paths import Node, is_node
from layerseq.upstream.flax import BOOKKEEPING

SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "frozen_dict": FrozenDict,
    "state": nnx.State,
    "state_axes": nnx.StateAxes,
}
_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}


class Description:
    """The architecture of `root`, and what was met on the way."""

    def __init__(self, root: Node):
        optimizers.sync_all(root)
        self.nodes: list[Node] = []
        self.arrays: dict[str, Leaf] = {}
        self.named: dict[str, Any] = {}
        self.opaque: dict[int, Any] = {}  # id of an "opaque" entry -> the object behind it
        self.unloadable: list[str] = []
        self._numbers: dict[int, int] = {}
        self._places = {id(node): parts for parts, node in paths.walk(root)}
        self._reached = set(self._places)
        self._depth = 0
        top = self.value(root, ())
        records = [self._record(node) for node in self.nodes]  # The list grows as it is read.
        assigned = {name: classes.assigned_by(item) for name, item in self.named.items() if ":" in name}
        self.architecture = {"root": top, "nodes": records, "names": list(self.named), "assigned": assigned}

    def value(self, value: Any, parts: paths.Parts) -> Any:
        """The JSON for one value."""
        if value is None or type(value) in (bool, int, str):
            return value
        if self._depth >= MOST_NESTING:
            raise BadValueError(
                f"'{paths.join(parts[:6])}/...' is nested more than {MOST_NESTING} deep, or contains itself."
            )
        self._depth += 1
        try:
            return self._data(value, parts) or self._code(value, parts)
        finally:
            self._depth -= 1

    def _items(self, pairs: Iterable[tuple[Any, Any]], parts: paths.Parts) -> list[Any]:
        return [self.value(item, (*parts, label)) for label, item in pairs]

    def _fields(self, fields: dict[str, Any], parts: paths.Parts) -> dict[str, Any]:
        return dict(zip(fields, self._items(fields.items(), parts), strict=True))

    def _data(self, value: Any, parts: paths.Parts) -> list[Any] | None:
        kind = type(value)
        if is_node(value):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.nodes)
                self.nodes.append(value)
                self._places.setdefault(id(value), parts)
            return ["node", self._numbers[id(value)]]
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct) or _is_plain_numpy(value):
            name = paths.join(parts) or "value"
            while name in self.arrays or name == "__metadata__":
                name += "'"
            self.arrays[name] = value
            return ["array", {"tensor": name, **tensors.description(value)}]
        if kind is float:
            return ["float", value if math.isfinite(value) else repr(value)]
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
            labels = [paths.join(key) if isinstance(key, tuple) else key for key in value]
            items = self._items(zip(labels, value.values(), strict=True), parts)
            return [_TAGS[kind], self._items(zip(labels, value, strict=True), parts), items]
        if kind in SEQUENCES.values():
            ordered = value if kind in (list, tuple) else sorted(value, key=repr)
            return [_TAGS[kind], self._items(enumerate(ordered), parts)]
        return None

    def _code(self, value: Any, parts: paths.Parts) -> list[Any]:
        kind = type(value)
        if kind is paths.Bare:
            return ["bare", self.value(value.function, parts)]
        if isinstance(value, type) or names.builtin_name(value) or names.is_findable(value):
            return ["name", self._name(value, parts)]
        if kind in (functools.partial, jax.tree_util.Partial):
            tag = "partial" if kind is functools.partial else "pytree_partial"
            function = self.value(value.func, parts)
            return [
                tag,
                function,
                self._items(enumerate(value.args), parts),
                self._fields(value.keywords, parts),
            ]
        if isinstance(value, enum.Enum):
            return ["enum", self._name(kind, parts), value.name]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return [
                "namedtuple",
                self._name(kind, parts),
                self._items(zip(value._fields, value, strict=True), parts),
            ]
        if factory := _initializer_factory(value):
            wanted = inspect.signature(factory).parameters
            arguments = {name: item for name, item in functions.captured(value).items() if name in wanted}
            return ["initializer", self._name(factory, parts), self._fields(arguments, parts)]
        if _is_record(value):
            # NumPyro's transforms remember their inverses through weak references, which they can make again.
            fields = {
                k: None if k == "_inv" and type(v) is weakref.ref else v
                for k, v in sorted(vars(value).items())
            }
            return ["object", self._name(kind, parts), self._fields(fields, parts)]
        require_not_held([value])
        self.unloadable.append(f"'{paths.join(parts)}' ({paths.name_of(value)})")
        entry = ["opaque", _fingerprint(value), self._items(opaque_children(value), parts)]
        self.opaque[id(entry)] = value
        return entry

    def _name(self, item: Any, parts: paths.Parts) -> str:
        name = names.builtin_name(item) or names.user_name(item)
        if "<locals>" in name and name not in self.named:
            self.unloadable.append(f"'{paths.join(parts)}' (the local class {item.__name__})")
        while self.named.setdefault(name, item) is not item:  # Two classes of one name stay apart.
            name += "'"
        return name

    def _record(self, node: Node) -> dict[str, Any]:
        parts = self._places[id(node)]
        record: JsonObject = {"class": self._name(type(node), parts), "path": paths.join(parts)}
        if isinstance(node, Optimizer):
            record["optimizer"] = optimizers.describe(
                node, lambda value, *more: self.value(value, parts + more), self._reached
            )
        elif isinstance(node, nnx.Variable):
            record["value"] = self.value(node.get_raw_value(), parts)
            record["metadata"] = self._fields(node.get_metadata(exclude_required=True), (*parts, "metadata"))
        else:
            order = vars(node) if isinstance(node, nnx.Dict) else sorted(vars(node))
            fields = {name: vars(node)[name] for name in order if name not in BOOKKEEPING}
            if isinstance(node, paths.Container):
                record["layers"] = self._items(
                    zip(paths.labels_of(node), fields.pop("_layers"), strict=True), parts
                )
            record["attributes"] = self._fields(fields, parts)
            record["data"] = [
                str(name) for name, _ in (paths.open_pytree(node) or [[]])[0] if str(name) in fields
            ]
        return record


def opaque_children(value: Any) -> list[tuple[Any, Any]]:
    """What is saved of an object that cannot be rebuilt: the children of a pytree."""
    return (paths.open_pytree(value) or [[]])[0]


def _is_plain_numpy(value: Any) -> bool:
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    return is_numpy and not (value.dtype.hasobject or value.dtype.fields)


def _is_record(value: Any) -> bool:
    """Whether an object is its class and its `__dict__`, and nothing else."""
    kind = type(value)
    if names.builtin_name(kind):
        return hasattr(value, "__dict__")
    is_plain = kind.__new__ is object.__new__ and not any(
        vars(base).get("__slots__") for base in kind.__mro__
    )
    return is_plain and hasattr(value, "__dict__") and not functions.is_framework(kind)


def _initializer_factory(value: Any) -> Any:
    """The function in `jax.nn.initializers` that made `value`, or None."""
    if isinstance(value, FunctionType) and value.__globals__ is jax.nn.initializers.normal.__globals__:
        return getattr(jax.nn.initializers, value.__qualname__.removesuffix(".<locals>.init"), None)
    return None


def _fingerprint(value: Any) -> str:
    """Enough to tell most lambdas apart, in terms that stay the same from one Python to the next."""
    function = value.__func__ if isinstance(value, MethodType) else value
    if not isinstance(function, FunctionType) or functions.is_framework(function):
        return paths.name_of(value)
    captured = functions.captured(function).values()
    codes = [function.__code__]
    for code in codes:  # Python 3.11 gives a comprehension code of its own, and later versions do not.
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    held = (*(c for code in codes for c in code.co_consts), *(function.__defaults__ or ()), *captured)
    numbers = [repr(item) for item in held if type(item) in (int, float)]
    return " ".join(
        [function.__name__, *sorted({*(name for code in codes for name in code.co_names), *numbers})]
    )


def has_inner_code(value: Any) -> bool:
    """Whether a function has a loop or a function in it, whose names an incomplete fingerprint may lack."""
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    if not isinstance(code, CodeType):
        return False
    return any(i.opname == "GET_ITER" or isinstance(i.argval, CodeType) for i in dis.get_instructions(code))
