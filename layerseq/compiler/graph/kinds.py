"""How to read, write and copy each kind of object that has an identity."""

import array
import collections
import contextlib
import contextvars
import functools
import gc
import operator
import pickle
import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Placeholder, is_writable
from layerseq.compiler.graph.watch import Watch
from layerseq.compiler.keys import Identity, digest
from layerseq.paths import Private, Unseen
from layerseq.upstream import flax, functions
from layerseq.upstream.functions import MISSING
from layerseq.upstream.packages import is_sink_module
from layerseq.upstream.traces import jitted_function

# Bits of `type.__flags__`, which Python does not export.
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
# The classes written in C whose objects `Instance` can read, write and make in full.
_TRANSPARENT = (object, types.SimpleNamespace, collections.defaultdict, *_CONTAINERS)
_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_CODE = (types.FunctionType, staticmethod, classmethod, property)


class Contents(NamedTuple):
    """What an object refers to. The first items have the `names`."""

    names: tuple[Any, ...]
    items: list[Any]

    def is_same(self, other: "Contents") -> bool:
        """Whether both hold the very same objects."""
        same_size = len(self.names) == len(other.names) and len(self.items) == len(other.items)
        return same_size and all(map(operator.is_, [*self.names, *self.items], [*other.names, *other.items]))


class Kind:
    """How to treat the objects of one class. Each subclass knows its own, so here a node is `Any`.

    This base serves a class written in C, which counts by its identity and by what it shows the collector.
    """

    can_write = False
    can_copy = False
    base: Any = None  # the builtin container that the class derives from
    # Whether `fingerprint` has state to tell that `read` cannot.
    has_fingerprint = False

    def __init__(self, cls: type):
        self.cls = cls

    def head(self, node: Any) -> Hashable:
        """What counts besides the contents."""
        return Identity(node)

    def read(self, node: Any) -> Contents:
        if isinstance(node, contextvars.ContextVar):
            return Contents((), [node.get(None)])
        return Contents((), gc.get_referents(node))

    def write(self, node: Any, contents: Contents) -> None:
        raise NotImplementedError

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        """An object to `write` a copy of `node` into. `swap` gives the copy of a closure cell."""
        return object.__new__(self.cls)

    def fingerprint(self, node: Any) -> Hashable:
        raise NotImplementedError

    def watch(self, node: Any, watch: Watch) -> None:
        watch.readers.append(lambda: self.read(node).items)


class WeakReference(Kind):
    """A weak reference or a proxy."""

    def read(self, node: Any) -> Contents:
        if self.cls not in weakref.ProxyTypes:
            return Contents((), [weakref.ref.__call__(node)])
        try:  # A proxy gives its object away only as the owner of a method.
            return Contents((), [getattr(node.__repr__, "__self__", None)])
        except ReferenceError:
            return Contents((), [None])


class Sealed(Kind):
    """An object that counts by its identity alone: a JAX array, a logger, a file."""

    def read(self, node: Any) -> Contents:
        return Contents((), [])

    def watch(self, node: Any, watch: Watch) -> None:
        pass


class Ignored(Sealed):
    """An object that counts by its class alone."""

    def head(self, node: Any) -> Hashable:
        return self.cls


class Stateful(Kind):
    """An object whose state is bytes, not references: a random generator, an iterator, a buffer."""

    has_fingerprint = True

    def fingerprint(self, node: Any) -> Hashable:
        if isinstance(node, random.SystemRandom):  # It has no state to read.
            return None
        if isinstance(node, Iterator):
            return operator.length_hint(node, -1), repr(node)
        return digest(np.frombuffer(pickle.dumps(node), np.uint8))


class SealedIterator(Sealed):
    """An iterator of a framework, such as a DataLoader's. The counts that it keeps tell when it has moved."""

    has_fingerprint = True

    def fingerprint(self, node: Any) -> Hashable:
        return tuple(value for value in getattr(node, "__dict__", {}).values() if type(value) is int)


class JitFunction(Sealed):
    """A function under `jax.jit`."""

    def read(self, node: Any) -> Contents:
        return Contents((), [jitted_function(node)])


class Tensor(Sealed):
    """A PyTorch tensor, which counts its own writes."""

    has_fingerprint = True

    def fingerprint(self, node: Any) -> Hashable:
        return -1 if node.is_inference() else node._version


class TorchGenerator(Sealed):
    """A `torch.Generator`."""

    has_fingerprint = True

    def fingerprint(self, node: Any) -> Hashable:
        return digest(node.get_state().numpy())


class NumPyArray(Sealed):
    """A NumPy array counts by its bytes, unless nothing can write to it."""

    has_fingerprint = True

    def head(self, node: Any) -> Hashable:
        return self.cls

    def read(self, node: Any) -> Contents:
        attributes = getattr(node, "__dict__", {})  # of a subclass, such as a masked array's mask
        items = list(np.asarray(node).flat) if node.dtype.kind == "O" else []
        if isinstance(node, np.memmap):
            attributes = {}
        return Contents(tuple(attributes), [*attributes.values(), *items])

    def fingerprint(self, node: Any) -> Hashable:
        if is_writable(node) and not node.dtype.hasobject:
            return digest(np.asarray(node))
        return Identity(node)

    def watch(self, node: Any, watch: Watch) -> None:
        if node.dtype.kind == "O" or self.cls is not np.ndarray:
            Kind.watch(self, node, watch)


class Instance(Kind):
    """An object that is its attributes and slots, and its items if it is a builtin container."""

    can_write = can_copy = True

    def __init__(self, cls: type):
        super().__init__(cls)
        self.base = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        self.has_dict = bool(cls.__dictoffset__)
        self.slots = [
            member
            for base in cls.__mro__
            if _is_python(base) or base is collections.defaultdict
            for member in vars(base).values()
            if isinstance(member, types.MemberDescriptorType)
        ]
        self.code = [cls] if functions.is_watched(cls) else []

    def head(self, node: Any) -> Hashable:
        return (self.cls, node.maxlen) if self.base is collections.deque else self.cls

    def attributes(self, node: Any) -> dict[str, Any]:
        """The object's own `__dict__`."""
        return object.__getattribute__(node, "__dict__") if self.has_dict else {}

    def _extras(self, node: Any) -> list[Any]:
        extras = []
        for slot in self.slots:
            try:
                extras.append(slot.__get__(node))
            except AttributeError:
                extras.append(MISSING)
        if self.base and self.has_dict:
            extras.append(self.attributes(node))
        return extras + self.code

    def read(self, node: Any) -> Contents:
        if self.base in (list, set, collections.deque):
            return Contents((), [*self.base.__iter__(node), *self._extras(node)])
        pairs = dict(self.base.items(node)) if self.base else self.attributes(node)
        return Contents(tuple(pairs), [*pairs.values(), *self._extras(node)])

    def write(self, node: Any, contents: Contents) -> None:
        names, items = contents
        count = len(items) - len(self._extras(node))
        self._write_items(node, names, items[:count])
        for slot, item in zip(self.slots, items[count:], strict=False):
            if item is not MISSING:
                slot.__set__(node, item)
            else:
                with contextlib.suppress(AttributeError):
                    slot.__delete__(node)
        if self.base and self.has_dict:
            object.__setattr__(node, "__dict__", items[count + len(self.slots)])

    def _write_items(self, node: Any, names: tuple[Any, ...], items: list[Any]) -> None:
        base: Any = self.base or dict
        target: Any = node if self.base else self.attributes(node)
        base.clear(target)
        if issubclass(base, dict):
            for name, item in zip(names, items, strict=True):
                base.__setitem__(target, name, item)
        elif base is set:
            set.update(target, items)
        else:
            base.extend(target, items)

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        made = _builtin_base(self.cls).__new__(self.cls)
        if self.base is collections.deque:
            self.base.__init__(made, (), node.maxlen)
        return made

    def watch(self, node: Any, watch: Watch) -> None:
        if self.cls is self.base and issubclass(self.base, dict):
            watch.dicts.append(node)
        elif self.cls is self.base:
            watch.sequences.append(node)
        elif self.base:
            watch.readers.append(lambda: [item for part in self.read(node) for item in part])
        else:
            watch.dicts.append(self.attributes(node))
            if self.slots:  # A weak reference, where there can be one, lets a cache outlive a model.
                weak = weakref.ref(node) if self.cls.__weakrefoffset__ else lambda: node
                watch.readers.append(lambda: self._extras(weak()))


class Module(Instance):
    """An NNX module. Its attributes are sorted, as Flax's transforms leave them, unless order is meaning."""

    def read(self, node: Any) -> Contents:
        names, attributes = flax.attributes_of(node), vars(node)
        if not isinstance(node, nnx.Dict):
            names.sort()
        return Contents(tuple(names), [*map(attributes.__getitem__, names), *self._extras(node)])

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        made = super().blank(node, swap)
        vars(made).update(dict.fromkeys(vars(node)))  # A module may go through `vars(self)` in order.
        return made

    def _write_items(self, node: Any, names: tuple[Any, ...], items: list[Any]) -> None:
        gone = set(flax.attributes_of(node))
        if not isinstance(node, nnx.Dict):  # A Dict loses all of its items, so that they come back in order.
            gone.difference_update(names)
        for name in gone:
            del node.__dict__[name]
        node.__dict__.update(zip(names, items, strict=True))


class Variable(Kind):
    """An NNX Variable: its value, then its metadata."""

    can_write = can_copy = True

    def __init__(self, cls: type):
        super().__init__(cls)
        self.code = [cls] if functions.is_watched(cls) else []

    def head(self, node: Any) -> Hashable:
        return self.cls

    def read(self, node: Any) -> Contents:
        metadata = flax.metadata_of(node)
        names = sorted(metadata)
        return Contents(
            ("value", *names), [flax.value_of(node), *map(metadata.__getitem__, names), *self.code]
        )

    def write(self, node: Any, contents: Contents) -> None:
        flax.set_value(node, contents.items[0])
        if not self.read(node).is_same(contents):
            flax.set_metadata(node, dict(zip(contents.names[1:], contents.items[1:], strict=False)))

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        made: nnx.Variable[Any] = object.__new__(self.cls)
        flax.set_metadata(made, {})
        return made

    def watch(self, node: Any, watch: Watch) -> None:
        watch.variables.append(node)


class Partial(Instance):
    """A `functools.partial`."""

    def _extras(self, node: Any) -> list[Any]:
        return [node.func, node.args, node.keywords, *self.code]

    def write(self, node: Any, contents: Contents) -> None:
        names, items = contents
        state = (*items[len(names) : len(names) + 3], dict(zip(names, items, strict=False)))
        functools.partial.__setstate__(node, state)  # type: ignore[attr-defined]

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        return functools.partial.__new__(self.cls, print)  # It needs some function, until `write`.


class Cell(Kind):
    """A variable of a closure."""

    can_write = can_copy = True

    def head(self, node: Any) -> Hashable:
        return self.cls

    def read(self, node: Any) -> Contents:
        return Contents((), [functions.content(node)])

    def write(self, node: Any, contents: Contents) -> None:
        node.cell_contents = contents.items[0]
        if contents.items[0] is MISSING:
            del node.cell_contents

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        return types.CellType()


class Function(Kind):
    """A function: its closure cells, the globals that it names, its defaults and its attributes."""

    can_write = can_copy = True
    _FIELDS = ("__defaults__", "__kwdefaults__", "__dict__")
    _COPIED = ("__name__", "__qualname__", "__module__")

    def head(self, node: Any) -> Hashable:
        return node.__code__, node.__globals__.get("__name__")

    def _globals(self, node: Any) -> tuple[str, ...]:
        if not functions.is_watched(node):
            return ()
        named = functions.names_in(node.__code__).globals
        if "globals" in named or "eval" in named:  # It can read any of them.
            return tuple(sorted({*named, *(name for name in node.__globals__ if not name.startswith("_"))}))
        return named

    def read(self, node: Any) -> Contents:
        named = self._globals(node)
        items = [node.__globals__.get(name, MISSING) for name in named]
        items += [node.__defaults__, node.__kwdefaults__, node.__dict__, *(node.__closure__ or ())]
        return Contents((*named, *self._FIELDS, *node.__code__.co_freevars), items)

    def write(self, node: Any, contents: Contents) -> None:
        named = contents.names[: contents.names.index(self._FIELDS[0])]
        for name, item in zip(named, contents.items, strict=False):
            if item is MISSING:
                node.__globals__.pop(name, None)
            else:
                node.__globals__[name] = item
        for field, item in zip(self._FIELDS, contents.items[len(named) :], strict=False):
            setattr(node, field, item)

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        cells = tuple(map(swap, node.__closure__ or ()))
        made = types.FunctionType(node.__code__, dict(node.__globals__), closure=cells)
        for field in self._COPIED:
            setattr(made, field, getattr(node, field))
        return made

    def watch(self, node: Any, watch: Watch) -> None:
        named, scope = self._globals(node), node.__globals__
        watch.readers.append(
            lambda: [node.__code__, node.__defaults__, node.__kwdefaults__, *map(scope.get, named)]
        )


class Class(Kind):
    """A class of the user's: its methods, its settings and its bases."""

    def read(self, node: Any) -> Contents:
        members = {
            name: member
            for name, member in vars(node).items()
            if not name.startswith(("__", "_abc_", "_pytree__"))
            or isinstance(member, _CODE)
            or callable(member)
        }
        # From Python 3.14, this function computes the annotations. It closes over all of the class.
        members.pop("__annotate_func__", None)
        return Contents(tuple(members), [*members.values(), *node.__bases__])

    def watch(self, node: Any, watch: Watch) -> None:
        watch.readers.append(lambda: [*vars(node), *vars(node).values()])


class PythonModule(Kind):
    """A Python module that is no framework's. `graph.mentions` reads those attributes that code names."""


def _is_python(cls: type) -> bool:
    """Whether a class was made by a class statement, so that it has no state which Python cannot see."""
    is_builtin = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_builtin


def _builtin_base(cls: type) -> Any:
    """The nearest class written in C that `cls` is or derives from."""
    return next(base for base in cls.__mro__ if not _is_python(base))


_SEALED = (
    Private,
    Placeholder,
    jax.Array,
    jax.Ref,
    jax.core.Tracer,
    types.FrameType,
    types.TracebackType,
    types.CodeType,
)
# The first entry that a class derives from gives its kind.
_KINDS: tuple[tuple[Any, type[Kind]], ...] = (
    (nnx.Pytree, Module),
    (nnx.Variable, Variable),
    (type, Class),
    (types.FunctionType, Function),
    (types.CellType, Cell),
    (functools.partial, Partial),
    (types.ModuleType, PythonModule),
    ((weakref.ref, *weakref.ProxyTypes), WeakReference),
    (np.ndarray, NumPyArray),
    (type(jax.jit(abs)), JitFunction),
    (Unseen, Ignored),
    (_SEALED, Sealed),
    (_GENERATORS, Stateful),
    ((bytearray, array.array), Stateful),
)


def kind_of(node: object) -> Kind:
    """How to read and write `node`."""
    return _kind_of_class(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _kind_of_class(cls: type) -> Kind:
    for bases, kind in _KINDS:
        if issubclass(cls, bases):
            return kind(cls)
    names = {(base.__module__, base.__name__) for base in cls.__mro__}  # PyTorch may not be installed.
    if ("torch", "Tensor") in names:
        return Tensor(cls)
    if ("torch._C", "Generator") in names:
        return TorchGenerator(cls)
    is_sink = is_sink_module(cls.__module__) and functions.is_framework(cls)
    if is_sink and cls.__name__ != "_local":  # A `threading.local` holds the user's own values.
        return SealedIterator(cls) if issubclass(cls, Iterator) else Sealed(cls)
    if cls is not object and _builtin_base(cls) in _TRANSPARENT:  # A bare `object()` is a sentinel.
        return Instance(cls)
    if issubclass(cls, Iterator):
        return Stateful(cls)
    return Kind(cls)
