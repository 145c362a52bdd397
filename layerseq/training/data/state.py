"""The state that a run has outside its model: random generators, and objects that have a `state_dict`."""

import collections
import contextlib
import functools
import importlib
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from layerseq import generators, paths
from layerseq.arrays import is_array_type
from layerseq.errors import BadTypeError
from layerseq.generators import Generator
from layerseq.upstream import functions
from layerseq.upstream.packages import is_a, is_sink_module, package_of

# Where some generators stand, by their names.
Positions = dict[str, bytes]

_MOST_ITEMS = 256  # A longer list or dict is data.


class Generators:
    """The global generators, and those that some loaders hold, each named by the way to it."""

    def __init__(self, loaders: Mapping[str, object]):
        self._own = dict(_generators_in(loaders))

    def _all(self) -> dict[str, Generator]:
        return generators.global_generators() | self._own

    def positions(self) -> Positions:
        """Where they stand."""
        return {name: _position_of(generator) for name, generator in self._all().items()}

    def shared_positions(self) -> Positions:
        """Where the global ones stand."""
        return {name: _position_of(generator) for name, generator in generators.global_generators().items()}

    def restore(self, positions: Positions) -> None:
        """Puts those that are named there back."""
        for name, generator in self._all().items():
            if name in positions and _counts_epochs(generator):
                generator.set_epoch(int(positions[name]))
            elif name in positions:
                generators.set_state(generator, positions[name])

    @contextlib.contextmanager
    def unmoved(self, positions: Positions | None = None) -> Iterator[None]:
        """Undoes the draws of the block, which begins at `positions` if there are any."""
        before = self.positions()
        try:
            self.restore(positions or {})
            yield
        finally:
            self.restore(moved(self.positions(), before))


def _counts_epochs(value: Any) -> bool:
    """A DistributedSampler makes its generator from the epoch that it is told, so that is its position."""
    return hasattr(type(value), "set_epoch") and type(getattr(value, "epoch", None)) is int


def _position_of(generator: Generator) -> bytes:
    return b"%d" % generator.epoch if _counts_epochs(generator) else generators.state_of(generator)


def moved(before: Positions, after: Positions) -> Positions:
    """The part of `after` that differs."""
    return {name: position for name, position in after.items() if before.get(name) != position}


def _generators_in(loaders: Mapping[str, object]) -> Iterator[tuple[str, Generator]]:
    """The compiler's `Graph` would not do: it stays out of PyTorch's datasets and samplers."""
    pending = collections.deque(loaders.items())
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used twice.
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if generators.is_generator(value) or _counts_epochs(value):
            yield path, value
        if not generators.is_generator(value):
            pending.extend((f"{path}.{label}", part) for label, part in _parts_of(value))


def _parts_of(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        if len(value) > _MOST_ITEMS:
            return ()
        if kind is dict:
            return [(key, item) for key, item in value.items() if type(key) in (str, int)]
        return enumerate(value)
    if kind is np.random.Generator:
        return [("bits", value.bit_generator)]
    if kind is functools.partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is types.MethodType:
        return [("self", value.__self__), ("func", value.__func__)]
    if kind is types.FunctionType and functions.is_watched(value):
        named = _globals_of(value.__code__, value.__globals__)
        return {"defaults": value.__defaults__, **named, **functions.captured(value)}.items()
    if kind is types.GeneratorType and value.gi_frame is not None:
        return {**_globals_of(value.gi_code, value.gi_frame.f_globals), **value.gi_frame.f_locals}.items()
    if issubclass(kind, type):
        return [*vars(value).items(), ("bases", value.__bases__)] if functions.is_watched(value) else ()
    is_output = is_sink_module(kind.__module__) and package_of(kind.__module__) != "torch"  # such as a logger
    if is_output or kind is types.ModuleType or paths.is_node(value) or not kind.__dictoffset__:
        return ()
    return [*vars(value).items(), ("class", kind)]


def _globals_of(code: types.CodeType, scope: Mapping[str, object]) -> dict[str, object]:
    return {name: scope[name] for name in functions.names_in(code).globals if name in scope}


# Loaders and callbacks that have `state_dict` and `load_state_dict`.

_TENSOR = "layerseq: PyTorch tensor"


def has_state(owner: object) -> bool:
    """Whether an object can give its state, and take it back."""
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


def saved_state(owner: Any) -> object:
    """A copy of an object's state, as plain values that a file can hold."""

    def plain(value: Any) -> object:
        if is_a(value, "torch", "Tensor"):
            return {_TENSOR: value.numpy(force=True).copy()}
        if isinstance(value, dict):
            return {plain(key): plain(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return np.array(value)
        if type(value) in (str, bytes, bool, type(None)) or is_array_type(type(value)):
            return value
        raise BadTypeError(
            f"the state_dict of {paths.name_of(owner)} has a {type(value).__name__}, which a checkpoint "
            "cannot hold. Return only numbers, strings and arrays, in lists, tuples and dicts."
        )

    return plain(owner.state_dict())


def load_state(owner: Any, state: object) -> None:
    """Gives an object a copy of what `saved_state` gave."""

    def revived(value: Any) -> object:
        if type(value) is dict and _TENSOR in value:
            return importlib.import_module("torch").tensor(value[_TENSOR])
        if type(value) is dict:
            return {key: revived(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(revived, value))
        return value.copy() if isinstance(value, np.ndarray) else value

    owner.load_state_dict(revived(state))
