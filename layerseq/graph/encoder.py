"""Turns values into specs, collecting the arrays, modules and Variables in them."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import paths
from layerseq.graph import code
from layerseq.graph.specs import LEAF, Branch, Const, Identity, Spec
from layerseq.graph.watch import Watch

# Captured data larger than this is compared by identity, not by content.
_MOST_ITEMS = 256
_MOST_BYTES = 1 << 16


class Mode(enum.IntEnum):
    """What counts as a leaf. Each mode has the leaves of those before it."""

    CAPTURED = 0  # nothing
    CARRY = 1  # JAX arrays
    ATTRIBUTE = 2  # NumPy arrays
    ARGUMENT = 3  # Python and NumPy numbers


def is_node(value: Any) -> bool:
    """Whether `value` has an identity that NNX tracks."""
    return issubclass(type(value), nnx.Pytree | nnx.Variable)


class Encoder:
    """Encodes values one after another. Modules and Variables are numbered, not entered.

    Functions are entered: one that captures a module is rebuilt around that module's copy, so that
    it never reads stale weights.
    """

    def __init__(self, known: Sequence[Any] = ()):
        self.leaves: list[Any] = []
        self.nodes: list[Any] = list(known)
        self.watch = Watch()
        self._numbers = {id(node): number for number, node in enumerate(known)}
        self._consts: dict[tuple[int, Mode], Const] = {}
        self._open: set[int] = set()

    def encode(self, value: Any, mode: Mode) -> Spec:
        """The spec of `value`."""
        spec = self._consts.get((id(value), mode))
        if spec is None:
            spec = getattr(self, _handler(type(value)))(value, mode)
            if type(spec) is Const:
                self._consts[id(value), mode] = spec
        return spec

    def _node(self, value: Any, mode: Mode) -> Spec:
        number = self._numbers.setdefault(id(value), len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(value)
        return number

    def _leaf(self, value: Any) -> Spec:
        self.leaves.append(value)
        return LEAF

    def _atom(self, value: Any, mode: Mode) -> Spec:
        return Const(value, (type(value), value))

    def _number(self, value: Any, mode: Mode) -> Spec:
        return self._leaf(value) if mode is Mode.ARGUMENT else Const(value, (type(value), repr(value)))

    def _identity(self, value: Any, mode: Mode) -> Spec:
        return Const(value, Identity(value))

    def _jax(self, value: Any, mode: Mode) -> Spec:
        return self._leaf(value) if mode >= Mode.CARRY else self._identity(value, mode)

    def _numpy(self, value: Any, mode: Mode) -> Spec:
        least = Mode.ATTRIBUTE if isinstance(value, np.ndarray) else Mode.ARGUMENT
        if mode >= least and value.dtype.kind not in "OSUMm":
            return self._leaf(value)
        if value.nbytes > _MOST_BYTES:
            return self._identity(value, mode)
        return Const(value, (type(value), value.dtype, value.shape, value.tobytes()))

    def _branch(
        self, value: Any, key: object, build: Callable[..., Any], parts: Iterable[Any], mode: Mode
    ) -> Spec:
        if id(value) in self._open:
            return self._identity(value, mode)
        self._open.add(id(value))
        children = tuple([self.encode(part, mode) for part in parts])
        self._open.discard(id(value))
        if all(type(child) is Const for child in children):
            return Const(value, (key, children))
        return Branch(Const(build, key), children)

    def _sequence(self, value: Any, mode: Mode) -> Spec:
        if type(value) is list:
            if mode is Mode.CAPTURED and len(value) > _MOST_ITEMS and not _holds_nodes(value):
                return self._identity(value, mode)
            self.watch.sequences.append(value)
        return self._branch(value, type(value), type(value), value, mode)

    def _set(self, value: Any, mode: Mode) -> Spec:
        self.watch.sequences.append(value)
        return self._branch(value, type(value), type(value), value, Mode.CAPTURED)

    def _dict(self, value: dict[Any, Any], mode: Mode) -> Spec:
        if mode is Mode.CAPTURED and len(value) > _MOST_ITEMS and not _holds_nodes(value):
            return self._identity(value, mode)
        self.watch.dicts.append(value)
        keys = tuple(value)
        exact = tuple((type(key), key) for key in keys)
        return self._branch(value, (dict, exact), functools.partial(_make_dict, keys), value.values(), mode)

    def _bare(self, value: paths.Bare, mode: Mode) -> Spec:
        return self._branch(value, paths.Bare, _make_bare, [value.function], Mode.CAPTURED)

    def _partial(self, value: functools.partial[Any], mode: Mode) -> Spec:
        parts = [value.func, value.args, value.keywords]
        return self._branch(value, functools.partial, _make_partial, parts, Mode.CAPTURED)

    def _method(self, value: MethodType, mode: Mode) -> Spec:
        return self._branch(value, MethodType, _make_method, [value.__func__, value.__self__], Mode.CAPTURED)

    def _transformation(self, value: optax.GradientTransformation, mode: Mode) -> Spec:
        # `init` is left out: it holds the first values of injected hyperparameters, which are state.
        update = self.encode(value.update, Mode.CAPTURED)
        return Const(value, (type(value), update if type(update) is Const else Identity(value)))

    def _function(self, value: FunctionType, mode: Mode) -> Spec:
        library = code.is_library_function(value)
        if library and not value.__closure__ and "<locals>" not in value.__qualname__:
            return self._identity(value, mode)
        uses = code.footprint(value.__code__)
        cells = code.cells(value)
        readers = {name: functools.partial(code.content, cell) for name, cell in cells.items()}
        if not library:
            for name in uses.reads:
                readers.setdefault(name, functools.partial(value.__globals__.get, name, code.EMPTY))
        # What a function writes is its log, not its input: keyed by content, it would never stop compiling.
        captured, logs = {}, []
        for name, read in readers.items():
            held = read()
            if name in uses.rebinds:
                logs.append(Identity(cells.get(name)))
            elif uses.mutates and not library and _is_mutable_data(held):
                logs.append(Identity(held))
            else:
                captured[name] = held
                self.watch.readers.append(read)
        key = (value.__code__, value.__globals__.get("__name__"), tuple(captured), tuple(logs))
        kept = {name: cell for name, cell in cells.items() if not is_node(captured.get(name))}
        build = functools.partial(_make_function, value.__code__, value.__globals__, kept, tuple(captured))
        parts = [value.__defaults__, value.__kwdefaults__, *captured.values()]
        spec = self._branch(value, key, build, parts, Mode.CAPTURED)
        return Const(value, (spec, Identity(value))) if logs and type(spec) is Const else spec

    def _other(self, value: Any, mode: Mode) -> Spec:
        kind: Any = type(value)
        attributes = getattr(value, "__dict__", None)
        if opened := paths.open_pytree(value):
            pairs, treedef = opened
            if isinstance(value, dict):
                self.watch.dicts.append(value)
            elif type(attributes) is dict:
                self.watch.dicts.append(attributes)
            key = (kind, self.encode(treedef.node_data()[1], Mode.CAPTURED))
            return self._branch(value, key, treedef.unflatten, [child for _, child in pairs], mode)
        if type(attributes) is dict and _is_record(kind):
            self.watch.dicts.append(attributes)
            by_value = dataclasses.is_dataclass(kind) or kind is SimpleNamespace
            names = tuple(attributes)
            build = functools.partial(_make_object, value, names)
            spec = self._branch(value, (kind, names), build, attributes.values(), Mode.CAPTURED)
            return Const(value, (spec, Identity(value))) if type(spec) is Const and not by_value else spec
        if type(attributes) is dict and callable(value) and not code.is_library(kind.__module__):
            # A layer that changes itself: its settings count, but not what a call writes.
            self.watch.dicts.append(attributes)
            written = code.written_by_call(kind)
            plain = {
                k: v for k, v in attributes.items() if k not in written and isinstance(v, int | float | str)
            }
            return Const(value, (Identity(value), self.encode(tuple(plain.items()), Mode.CAPTURED)))
        try:
            return Const(value, (kind, value))
        except TypeError:
            return self._identity(value, mode)


_EXACT_HANDLERS: dict[type, str] = {
    **dict.fromkeys((type(None), bool, str, bytes), "_atom"),
    **dict.fromkeys((int, float, complex), "_number"),
    **dict.fromkeys((list, tuple), "_sequence"),
    **dict.fromkeys((set, frozenset), "_set"),
    dict: "_dict",
    FunctionType: "_function",
    MethodType: "_method",
    functools.partial: "_partial",
    paths.Bare: "_bare",
}


def _find_handler(kind: type) -> str:
    for bases, name in (
        ((nnx.Pytree, nnx.Variable), "_node"),
        ((jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct), "_jax"),
        ((np.ndarray, np.generic), "_numpy"),
        ((type, ModuleType, enum.Enum), "_identity"),
        ((optax.GradientTransformation,), "_transformation"),
    ):
        if issubclass(kind, bases):
            return name
    return _EXACT_HANDLERS.get(kind, "_other")


_handler: Callable[[type], str] = functools.lru_cache(maxsize=4096)(_find_handler)


def is_array_type(kind: type) -> bool:
    """Whether a Variable that holds a value of this type holds exactly one leaf."""
    return _handler(kind) in ("_jax", "_numpy", "_number")


def _is_record(kind: type) -> bool:
    return kind is SimpleNamespace or not (code.is_library(kind.__module__) or code.mutates_itself(kind))


def _holds_nodes(value: Any) -> bool:
    return any(map(is_node, value.values() if isinstance(value, dict) else value))


def _is_mutable_data(value: Any) -> bool:
    if isinstance(value, list | dict | set):
        return not _holds_nodes(value)
    return isinstance(value, np.ndarray) or (_handler(type(value)) == "_other" and _is_record(type(value)))


def _make_dict(keys: tuple[Any, ...], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _make_bare(parts: list[Any]) -> paths.Bare:
    return paths.Bare(*parts)


def _make_partial(parts: list[Any]) -> functools.partial[Any]:
    return functools.partial(parts[0], *parts[1], **parts[2])


def _make_method(parts: list[Any]) -> MethodType:
    return MethodType(*parts)


def _make_object(original: Any, names: tuple[str, ...], values: list[Any]) -> Any:
    made = copy.copy(original)
    vars(made).update(zip(names, values, strict=True))
    return made


def _make_function(
    body: Any, scope: dict[str, Any], cells: dict[str, CellType], names: tuple[str, ...], parts: list[Any]
) -> FunctionType:
    defaults, keyword_defaults, *values = parts
    cells, replaced = dict(cells), {}
    for name, value in zip(names, values, strict=True):
        if name in body.co_freevars:
            if name not in cells or code.content(cells[name]) is not value:
                cells[name] = CellType(value)
        elif scope.get(name, code.EMPTY) is not value:
            replaced[name] = value
    closure = tuple(cells[name] for name in body.co_freevars)
    made = FunctionType(body, {**scope, **replaced} if replaced else scope, None, defaults, closure)
    made.__kwdefaults__ = keyword_defaults
    return made
