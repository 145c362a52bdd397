"""Which attributes of plain objects, classes and Python modules the code in a graph can read.

An attribute that no code mentions cannot change a result, so it is neither walked nor watched. Where code
reads attributes without naming them, as `getattr` and `vars` do, all of them count.
"""

import abc
import argparse
import collections
import dataclasses
import enum
import functools
import inspect
import operator
import sys
import types
import typing
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.kinds import Contents, Kind
from layerseq.compiler.graph.watch import Watch
from layerseq.compiler.keys import Identity
from layerseq.upstream import functions
from layerseq.upstream.functions import MISSING

_READ_ANY_ATTRIBUTE = frozenset(
    "__dict__ __getattribute__ __getstate__ asdict astuple attrgetter dumps eval format format_map "  # noqa: SIM905
    "getattr getmembers methodcaller vars".split()
)
# The same under any name, as after `import ... as`.
_READERS = (vars, getattr, dataclasses.asdict, dataclasses.astuple, inspect.getmembers, operator.attrgetter)
_READER_IDS = frozenset(map(id, _READERS))
_IMPORT_ANY_MODULE = frozenset({"__import__", "import_module", "modules"})
_MAKE_GENERATORS = frozenset({"Generator", "Random", "RandomState", "SystemRandom", "default_rng", "urandom"})
_CONSTRUCTORS = ("__init__", "__post_init__")
# Special methods are called without being named. These read every attribute, and seldom decide a result.
_DESCRIBING = frozenset({"__repr__", "__str__"})
_COMPARING = frozenset({"__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__"})
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# Bases whose code reads no attribute of a subclass.
_SILENT_BASES = (object, abc.ABC, typing.Generic, typing.Protocol, enum.Enum)


class Words:
    """The names that the user's code in a graph mentions. They grow as the graph is walked."""

    def __init__(self) -> None:
        self.makes_generators = False  # whether it may make a random generator, which could be unseeded
        self._names = {"keys"}  # Python calls it for `**` and `dict`.
        self._imports: set[str] = set()
        self._has_all = False

    def __contains__(self, name: object) -> bool:
        return self._has_all or name in self._names

    def meet(self, node: object) -> None:
        """Takes the words of a node that is code."""
        if type(node) is types.FunctionType and functions.is_watched(node):
            self._meet_function(node)
        elif type(node) in (operator.attrgetter, operator.methodcaller):
            self._has_all = True
        elif isinstance(node, type) and not _is_plain(node):
            # A framework may call any of its methods, also one that it has from a plain base.
            for base in filter(_is_plain, node.__mro__):
                self._names.update(vars(base))

    def meet_values(self, values: Iterable[object]) -> None:
        """Notes what a node of the user's refers to."""
        self._has_all |= not _READER_IDS.isdisjoint(map(id, values))

    def _meet_function(self, function: types.FunctionType) -> None:
        names = functions.names_in(function.__code__)
        self._names |= names.read
        self._has_all |= not _READ_ANY_ATTRIBUTE.isdisjoint(names.read)
        if not names.read.isdisjoint(("repr", "str")):
            self._names |= _DESCRIBING
        # A constructor sets all attributes of a new object, so what it writes tells nothing.
        if function.__code__.co_name not in _CONSTRUCTORS:
            self._names |= names.written
            self.makes_generators |= not _MAKE_GENERATORS.isdisjoint(names.read)
        if not _IMPORT_ANY_MODULE.isdisjoint(names.read):
            self._imports |= functions.strings_in(function.__code__)
        package = str(function.__globals__.get("__package__") or "").split(".")
        for name in names.imports:
            # An import may be absolute, or relative to any package above the function.
            for depth in range(len(package) + 1):
                self._imports.add(".".join(filter(None, [*package[:depth], name])))
            self._imports.add(name.partition(".")[0])

    def meet_objects(self, objects: Sequence[object]) -> None:
        """The `==` of dataclasses and namespaces reads all fields. That matters if there is a like one."""
        counts = collections.Counter(map(type, objects))
        for cls, count in counts.items():
            if dataclasses.is_dataclass(cls) and (count > 1 or cls.__name__ in self._names):
                self._names |= _COMPARING
        namespaces = [frozenset(vars(item)) for item in objects if type(item) in _NAMESPACES]
        for names, count in collections.Counter(namespaces).items():
            if count > 1:
                self._names |= names

    def mention_all_of(self, node: object) -> None:
        """Makes every attribute and method of an object count."""
        self._names.update(vars(node))
        for base in filter(functions.is_watched, type(node).__mro__):
            self._names.update(vars(base))

    def imported_modules(self) -> list[types.ModuleType]:
        """The loaded modules that functions import in their bodies."""
        modules = [sys.modules.get(name) for name in sorted(self._imports)]
        return [module for module in modules if isinstance(module, types.ModuleType)]

    def watch_imports(self, watch: Watch) -> None:
        """A module that is first imported while a function is traced must be watched from then on."""
        names = sorted(self._imports)
        if names:
            watch.readers.append(lambda: list(map(sys.modules.get, names)))

    def reads_environment(self) -> bool:
        """Whether the code may read `os.environ`."""
        return not self._names.isdisjoint(("environ", "getenv"))


class _Filtered(Kind):
    """An object of which only the mentioned attributes count. Writing leaves the others as they are."""

    def __init__(self, whole: Kind, words: Words):
        super().__init__(whole.cls)
        self._words = words

    def _shows(self, name: str) -> bool:
        return name in self._words

    def _pick(self, attributes: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in list(attributes.items()) if self._shows(name)}

    def _merge(self, attributes: dict[str, object], contents: Contents) -> None:
        for name in self._pick(attributes).keys() - contents.names:
            del attributes[name]
        attributes.update(zip(contents.names, contents.items, strict=False))

    def _watch(self, attributes: Mapping[str, object], names: Iterable[str], watch: Watch) -> None:
        shown = tuple(names)
        watch.sequences.append(attributes)  # Its keys, for a new attribute may be one that is mentioned.
        watch.readers.append(lambda: [attributes.get(name, MISSING) for name in shown])


class PlainObject(_Filtered):
    """An object that is nothing but its attributes and the user's own class."""

    can_write = can_copy = True

    def __init__(self, whole: kinds.Instance, words: Words):
        super().__init__(whole, words)
        self._whole = whole

    def head(self, node: Any) -> Hashable:
        return self.cls, _public_names(node)

    def read(self, node: Any) -> Contents:
        shown = self._pick(self._whole.attributes(node))
        return Contents(tuple(shown), [*shown.values(), *self._whole.code])

    def write(self, node: Any, contents: Contents) -> None:
        self._merge(self._whole.attributes(node), contents)

    def blank(self, node: Any, swap: Callable[[types.CellType], Any]) -> object:
        made = self._whole.blank(node, swap)
        self._whole.attributes(made).update(self._whole.attributes(node))
        return made

    def watch(self, node: Any, watch: Watch) -> None:
        attributes = self._whole.attributes(node)
        self._watch(attributes, self._pick(attributes), watch)


class _PlainClass(_Filtered):
    """The class of such objects."""

    def __init__(self, whole: Kind, words: Words, cls: type):
        super().__init__(whole, words)
        self._whole = whole
        self._unless_named = _DESCRIBING | _COMPARING if dataclasses.is_dataclass(cls) else _DESCRIBING

    def head(self, node: Any) -> Hashable:
        return Identity(node), _public_names(node)

    def _shows(self, name: str) -> bool:
        return name in self._words or (name.startswith("__") and name not in self._unless_named)

    def read(self, node: Any) -> Contents:
        names, items = self._whole.read(node)
        shown = self._pick(dict(zip(names, items, strict=False)))
        return Contents(tuple(shown), [*shown.values(), *node.__bases__])

    def watch(self, node: Any, watch: Watch) -> None:
        self._watch(vars(node), self.read(node).names, watch)


class _PythonModule(_Filtered):
    """A Python module. It is never copied: what code reaches through it is the real object."""

    can_write = True

    def head(self, node: Any) -> Hashable:
        return Identity(node), _public_names(node)

    def _shows(self, name: str) -> bool:
        return name == "__getattr__" or (name in self._words and not name.startswith("__"))

    def read(self, node: Any) -> Contents:
        shown = self._pick(vars(node))
        return Contents(tuple(shown), list(shown.values()))

    def write(self, node: Any, contents: Contents) -> None:
        self._merge(vars(node), contents)

    def watch(self, node: Any, watch: Watch) -> None:
        self._watch(vars(node), self._pick(vars(node)), watch)


def _public_names(node: object) -> frozenset[str]:
    """Which attributes there are counts always: `hasattr`, `dir` and `in` can ask without a mention."""
    return frozenset(name for name in vars(node) if not name.startswith("__"))


def filtered(kind: Kind, node: object, words: Words) -> Kind | None:
    """The kind that reads only the mentioned attributes of `node`, or None if all of it must be read."""
    if type(kind) is kinds.PythonModule:
        return _PythonModule(kind, words)
    if isinstance(node, type):
        return _PlainClass(kind, words, node) if _is_plain(node) else None
    if type(kind) is kinds.Instance and not kind.base and not kind.slots and _is_plain(kind.cls):
        return PlainObject(kind, words)
    return None


def _is_plain(cls: type) -> bool:
    """Whether only the user's own code can read the attributes of this class's objects."""
    if cls in _NAMESPACES:
        return True
    if cls in _SILENT_BASES or jax.tree_util.is_tree_node(cls):
        return False
    # A frozen dataclass is a value, which is hashed and compared whole.
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return False
    return all(base in _SILENT_BASES or functions.is_watched(base) for base in cls.__mro__)


def only_passes_on(node: object) -> bool:
    """Whether a node holds things for another, and reads nothing of them itself."""
    return type(node) in (list, dict, set, types.CellType, functools.partial, weakref.ref)


def is_of_framework(node: object) -> bool:
    """Whether a node is an object or a closure whose code is not watched, and may read what it holds."""
    if type(node) is types.FunctionType:
        return not functions.is_watched(node)
    cls: Any = type(node)
    return _is_class_of_framework(cls)


@functools.lru_cache(maxsize=4096)
def _is_class_of_framework(cls: Any) -> bool:
    is_python = cls.__module__ not in ("builtins", "collections", "functools") and cls not in _NAMESPACES
    return is_python and not issubclass(cls, type) and not functions.is_watched(cls)
