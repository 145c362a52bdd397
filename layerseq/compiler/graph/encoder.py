"""Turns values into specs, and collects the arrays and the objects in them."""

import enum
import functools
import marshal
import pathlib
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, Placeholder
from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.kinds import Contents, Kind
from layerseq.compiler.graph.specs import LEAF, Branch, Const, Many, Spec, decode
from layerseq.compiler.keys import Identity
from layerseq.paths import Immutable, Node
from layerseq.upstream import flax, functions
from layerseq.upstream.packages import is_framework_module

_EXACT = frozenset({type(None), bool, str, bytes, type(...), type(functions.MISSING)})
_NUMBERS = frozenset({int, float, complex})
ATOMS = _EXACT | _NUMBERS
_MARSHALLED = ATOMS - {type(functions.MISSING)}
_MANY = 64
# The `dtype.kind` of objects, bytes, strings, dates and durations, none of which JAX takes.
_NOT_NUMERIC = "OSUMm"
# Later versions mark the items that are shared, so equal lists could give different bytes.
_MARSHAL_VERSION = 2


class Mode(enum.Enum):
    """Where a value was met. That decides whether arrays are leaves, and whether lists have an identity."""

    OUTSIDE = enum.auto()  # through code or a plain object: arrays are constants, lists are nodes
    STATIC = enum.auto()  # in a static argument: arrays are constants, lists are values
    MODULE = enum.auto()  # in a module's attribute: arrays are leaves, lists are nodes
    FIELD = enum.auto()  # in a batch that is a plain object: arrays are leaves, lists are values
    TREE = enum.auto()  # in an argument, a result or a Variable: numbers are leaves too, lists are values


class Fields(NamedTuple):
    """Values for a batch's fields. Wherever they are met, their numbers stay numbers, as in the batch."""

    by_name: dict[str, object]


class NodeRecord(NamedTuple):
    """One node, with specs in place of its contents."""

    head: Hashable
    names: Spec
    specs: tuple[Spec, ...]

    def contents(self, leaves: Iterator[Leaf], nodes: Sequence[Node]) -> Contents:
        """What the node holds, with these arrays and nodes in it."""
        names = decode(self.names, leaves, nodes)
        if self.specs and type(self.specs[0]) is Many:
            return Contents(names, list(self.specs[0].value))
        return Contents(names, [decode(spec, leaves, nodes) for spec in self.specs])


class Encoder:
    """Encodes values one after another. Objects with an identity are numbered, and not entered."""

    def __init__(self, known: Mapping[int, int] | None = None, first: int = 0):
        self.leaves: list[Leaf] = []
        self.nodes: list[Node] = []
        self.modes: list[Mode] = []
        self.opened: list[Any] = []  # the mutable things that were encoded by value
        self.numbers: dict[int, int] = {}
        self.unread: set[int] = set()  # the ids of the containers that it passes over
        self._known = known or {}  # the numbers of the nodes of an earlier walk, by their ids
        self._first = first  # the number that the first new node gets
        self._specs: dict[int, Const] = {}
        self._entered: set[int] = set()  # A value that contains itself becomes a node.

    def encode(self, value: Any, mode: Mode) -> Spec:
        """The spec of `value`."""
        kind: Any = type(value)
        if kind in _EXACT:
            return kind, value
        return self._specs.get(id(value)) or _method_for(kind)(self, value, mode)

    def record(self, kind: Kind, node: Node, contents: Contents, mode: Mode) -> NodeRecord:
        """The record of a node that was met in `mode`."""
        names, items = contents
        if type(kind) is kinds.Variable:
            if flax.is_mutable_array(node):
                raise flax.mutable_array_error(node)
            specs = [self.encode(items[0], Mode.TREE), *[self.encode(i, Mode.OUTSIDE) for i in items[1:]]]
        elif type(kind) is kinds.Module and not _NUMBERS.isdisjoint(map(type, items)):
            specs = self._attributes(node, contents)
        elif len(items) > _MANY and _MARSHALLED.issuperset(map(type, items)):
            specs = [Many(items, marshal.dumps(items, _MARSHAL_VERSION))]
        else:
            inner = Mode.MODULE if type(kind) is kinds.Module else mode
            specs = [self.encode(item, inner) for item in items]
        return NodeRecord(kind.head(node), self._names(names), tuple(specs))

    def _attributes(self, module: Any, contents: Contents) -> list[Spec]:
        """The specs of what a module holds. A number that is marked with `nnx.data` is a leaf, as in Flax."""
        names, items = contents
        marked = _marked_numbers(module, names, items)
        specs = []
        for position, item in enumerate(items):
            if position in marked:
                specs.append(self.leaf(item))
            else:
                specs.append(self.encode(item, Mode.MODULE))
        return specs

    def _names(self, names: tuple[Any, ...]) -> Spec:
        if all(type(name) is str for name in names):
            return str, names
        return self.encode(names, Mode.OUTSIDE)

    def node(self, value: Any, mode: Mode) -> Spec:
        """The number of an object. Its `modes` entry is MODULE if it is state, and OUTSIDE if not."""
        number = self._known.get(id(value), self.numbers.get(id(value)))
        if number is None:
            number = self.numbers[id(value)] = self._first + len(self.nodes)
            self.nodes.append(value)
            self.modes.append(mode)
        return number

    def passes_over(self, container: Any) -> bool:
        """Whether the items of a container outside may be left unread."""
        return False

    def plain_object(self, value: object, mode: Mode, is_container: bool) -> Spec:
        """The spec of an object that is no pytree."""
        return self.node(value, mode if mode is Mode.MODULE and is_container else Mode.OUTSIDE)

    def leaf(self, value: Any) -> Spec:
        self.leaves.append(value)
        return LEAF

    def _const(self, value: Any, key: object) -> Const:
        self._specs[id(value)] = spec = Const(value, key)
        return spec

    def _state(self, value: Any, mode: Mode) -> Spec:
        return self.node(value, Mode.MODULE)

    def _outside(self, value: Any, mode: Mode) -> Spec:
        return self.node(value, Mode.OUTSIDE)

    def _number(self, value: Any, mode: Mode) -> Spec:
        if mode is Mode.TREE:
            return self.leaf(value)
        if type(value) is int:
            return int, value
        return Const(value, (type(value), repr(value)))  # `==` fails for NaN, and for the sign of zero.

    def _scalar(self, value: np.generic, mode: Mode) -> Spec:
        if mode is Mode.TREE and value.dtype.kind not in _NOT_NUMERIC:
            return self.leaf(value)
        return Const(value, (value.dtype, value.tobytes()))

    def _array(self, value: Any, mode: Mode) -> Spec:
        is_numeric = not isinstance(value, np.ndarray) or value.dtype.kind not in _NOT_NUMERIC
        if mode in (Mode.MODULE, Mode.TREE, Mode.FIELD) and is_numeric:
            return self.leaf(value)
        return self.node(value, Mode.OUTSIDE)

    def _identity(self, value: Any, mode: Mode) -> Spec:
        return self._const(value, Identity(value))

    def _equal(self, value: Any, mode: Mode) -> Spec:
        return self._const(value, (type(value), value))

    def _text(self, value: Any, mode: Mode) -> Spec:
        return Const(value, (type(value), repr(value)))

    def _flags(self, value: Any, mode: Mode) -> Spec:
        return Const(value, flax.flags_of(value))

    def _module(self, value: types.ModuleType, mode: Mode) -> Spec:
        if is_framework_module(vars(value).get("__name__"), vars(value).get("__file__")):
            return self._identity(value, mode)
        return self._outside(value, mode)

    def _member(self, value: enum.Enum, mode: Mode) -> Spec:
        if not functions.is_watched(type(value)) or id(value) in self._entered:
            return self._identity(value, mode)
        # Its methods are in its class. Its attributes are its value, and what `__init__` made of that.
        own = [item for name, item in vars(value).items() if name == "_value_" or not name.startswith("_")]
        self._entered.add(id(value))
        spec = self._branch(Const(lambda _: value, Identity(value)), (type(value), *own), Mode.OUTSIDE)
        self._entered.discard(id(value))
        return spec

    def _reference(self, value: jax.Ref, mode: Mode) -> Spec:
        return self.leaf(value) if mode is Mode.TREE else self._outside(value, mode)

    def _class(self, value: type, mode: Mode) -> Spec:
        return self._outside(value, mode) if functions.is_watched(value) else self._identity(value, mode)

    def _function(self, value: types.FunctionType, mode: Mode) -> Spec:
        if functions.is_watched(value) or value.__closure__ or "<locals>" in value.__qualname__:
            return self._outside(value, mode)
        return self._identity(value, mode)

    def _branch(self, build: Any, children: Iterable[Any], mode: Mode) -> Spec:
        return Branch(build, tuple([self.encode(child, mode) for child in children]))

    def _method(self, value: types.MethodType, mode: Mode) -> Spec:
        return self._branch(_make_method, (value.__func__, value.__self__), Mode.OUTSIDE)

    def _builtin(self, value: Any, mode: Mode) -> Spec:
        if value.__self__ is None or isinstance(value.__self__, types.ModuleType):
            return self._identity(value, mode)
        return self._branch(_get_attribute, (value.__self__, value.__name__), Mode.OUTSIDE)

    def _tuple(self, value: Any, mode: Mode) -> Spec:
        if mode is Mode.OUTSIDE and self.passes_over(value):
            return self._outside(value, mode)
        if type(value) is tuple:
            return self._branch(tuple, value, mode)
        if type(value) is frozenset:
            return self._branch(frozenset, value, Mode.OUTSIDE)
        if not hasattr(value, "_fields"):
            return self._other(value, mode)
        return self._branch(_make_namedtuple, (type(value), *value), mode)

    def _fields(self, value: Fields, mode: Mode) -> Spec:
        return self._tuple(value, Mode.FIELD)

    def _slice(self, value: slice, mode: Mode) -> Spec:
        return self._branch(_make_slice, (value.start, value.stop, value.step), Mode.STATIC)

    def _treedef(self, value: Any, mode: Mode) -> Spec:
        children = [self.encode(part, Mode.STATIC) for part in (value.node_data(), value.children())]
        return Branch(Const(lambda _: value, type(value)), tuple(children))

    def _container(self, value: Any, mode: Mode) -> Spec:
        if mode in (Mode.MODULE, Mode.OUTSIDE) or id(value) in self._known or id(value) in self._entered:
            return self.node(value, Mode.MODULE if mode is Mode.MODULE else Mode.OUTSIDE)
        self.opened.append(value)
        self._entered.add(id(value))
        spec: Spec
        if type(value) is dict:
            keys = self._names(tuple(value))
            spec = Branch(_make_dict, (keys, *[self.encode(item, mode) for item in value.values()]))
        else:
            spec = self._branch(type(value), value, mode if type(value) is list else Mode.STATIC)
        self._entered.discard(id(value))
        return spec

    def _other(self, value: Any, mode: Mode) -> Spec:
        if isinstance(value, nnx.Variable):
            raise flax.mutable_array_error(value)
        opened = None if mode is Mode.OUTSIDE or id(value) in self._entered else _open(value)
        if opened is None:
            is_container = kinds.kind_of(value).base or isinstance(value, paths.OwnPytree)
            return self.plain_object(value, mode, bool(is_container))
        children, static, build = opened
        self.opened.append(value)
        self._entered.add(id(value))
        specs = self.encode((type(value), static), Mode.STATIC), *[self.encode(c, mode) for c in children]
        self._entered.discard(id(value))
        return Branch(Const(lambda parts: build(parts[1:]), type(value)), specs)


def _marked_numbers(module: Any, names: tuple[Any, ...], items: list[Any]) -> set[int]:
    """The positions of the attributes that are numbers, and that the user has marked as data."""
    if isinstance(module, nnx.List | nnx.Dict):  # These mark all of their items, such as a list of sizes.
        return set()
    flags = next((item for item in items if type(item) is flax.DataFlags), None)
    if flags is None:
        return set()
    is_data = dict(flax.flags_of(flags))
    pairs = enumerate(zip(names, items, strict=False))
    return {position for position, (name, item) in pairs if type(item) in _NUMBERS and is_data.get(name)}


def _open(value: Any) -> paths.Opened | None:
    """The top level of a pytree; None for other objects."""
    if isinstance(value, paths.OwnPytree):
        return value._open()
    top_level = paths.open_pytree(value)
    if top_level is None:
        return None
    pairs, treedef = top_level
    static = treedef.node_data()[1]
    if static is value:  # It was made with `register_static`.
        return None
    return paths.Opened([child for _, child in pairs], static, treedef.unflatten)


_SHARDINGS = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.PartitionSpec)
_METHODS: tuple[tuple[Any, Callable[[Encoder, Any, Mode], Spec]], ...] = (
    ((nnx.Pytree, nnx.Variable), Encoder._state),
    ((jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray, Placeholder), Encoder._array),
    (np.generic, Encoder._scalar),
    (jax.Ref, Encoder._reference),
    (weakref.ProxyTypes, Encoder._outside),
    (enum.Enum, Encoder._member),
    ((np.ufunc, jax.numpy.ufunc, jax.Device), Encoder._identity),
    ((Immutable, np.dtype, jax.core.ShapedArray, *_SHARDINGS), Encoder._equal),
    ((range, pathlib.PurePath), Encoder._text),
    (flax.DataFlags, Encoder._flags),
    (type, Encoder._class),
    (types.ModuleType, Encoder._module),
    (types.FunctionType, Encoder._function),
    (types.MethodType, Encoder._method),
    ((types.BuiltinFunctionType, types.MethodWrapperType), Encoder._builtin),
    (Fields, Encoder._fields),
    ((tuple, frozenset), Encoder._tuple),
    (slice, Encoder._slice),
    (jax.tree_util.PyTreeDef, Encoder._treedef),
)


@functools.lru_cache(maxsize=4096)
def _method_for(kind: type) -> Callable[[Encoder, Any, Mode], Spec]:
    if kind in (int, float, complex):
        return Encoder._number
    if kind in (list, dict, set):
        return Encoder._container
    return next((method for bases, method in _METHODS if issubclass(kind, bases)), Encoder._other)


def _make_method(parts: list[Any]) -> types.MethodType:
    return types.MethodType(*parts)


def _get_attribute(parts: list[Any]) -> Any:
    return getattr(*parts)


def _make_namedtuple(parts: list[Any]) -> tuple[Any, ...]:
    return tuple.__new__(parts[0], parts[1:])


def _make_slice(parts: list[Any]) -> slice:
    return slice(*parts)


def _make_dict(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[0], parts[1:], strict=True))
