"""Notices Python side effects of a layer, which a scan would perform once instead of once per layer."""

import collections
import functools
import random
import zlib
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.graph import code
from layerseq.graph.watch import Watch

_INERT = (type(None), int, float, complex, str, bytes, np.generic, jax.Array, nnx.Variable)
_UNWATCHABLE = (Iterator, np.random.Generator, np.random.RandomState, random.Random)
_MOST_ITEMS = 10_000
_MOST_BYTES = 1 << 24


class Effects:
    """Watches the Python state that the code under `root` can reach, other than Variables."""

    def __init__(self, root: Any):
        self._watch = Watch()
        self._arrays: list[np.ndarray] = []
        self.unwatchable: str | None = None
        seen, pending = {}, [root]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, _INERT):
                seen[id(value)] = value
                pending.extend(self._enter(value))
        self._watch.arm()
        self._digest = self._read()

    def happened(self) -> bool:
        """Whether any of that state has changed."""
        return self._watch.changed() or self._read() != self._digest

    def _read(self) -> Any:
        _, key, *position = np.random.get_state()
        arrays = [zlib.crc32(array.tobytes()) for array in self._arrays]
        return np.asarray(key).tobytes(), position, random.getstate(), arrays

    def _enter(self, value: Any) -> list[Any]:
        """Watches one object, and returns what it refers to."""
        if isinstance(value, dict):
            self._watch.dicts.append(value)
            return list(value.values())[:_MOST_ITEMS]
        if isinstance(value, list | set | collections.deque | tuple):
            self._watch.sequences.append(value)
            return list(value)[:_MOST_ITEMS]
        if isinstance(value, np.ndarray):
            self._arrays.extend([value] * (value.flags.writeable and value.nbytes <= _MOST_BYTES))
            return []
        if isinstance(value, FunctionType):
            return self._enter_function(value)
        if isinstance(value, type):
            bases = [base for base in value.__mro__ if not code.is_library(base.__module__)]
            self._watch.dict_readers.extend(functools.partial(dict, vars(base)) for base in bases)
            members = [v for base in bases for k, v in vars(base).items() if not k.startswith("__")]
            return members + [function for name, function in code.methods(value) if name != "__init__"]
        if isinstance(value, _UNWATCHABLE):
            self.unwatchable = type(value).__name__
            return []
        if isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            return [value.__self__, getattr(value, "__func__", None)]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, paths.Bare):
            return [value.function]
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, ModuleType) or attributes is None:
            return []
        if isinstance(value, nnx.Pytree):  # Its own attributes are compared as part of the graph.
            return [type(value), *attributes.values()]
        if code.is_library(type(value).__module__) and type(value).__module__ != "types":
            return [attributes.get("__wrapped__")]
        return [type(value), attributes]

    def _enter_function(self, function: FunctionType) -> list[Any]:
        readers = [functools.partial(code.content, cell) for cell in code.cells(function).values()]
        if code.is_library_function(function):
            return [held for read in readers if callable(held := read())]
        uses = code.footprint(function.__code__)
        readers += [functools.partial(function.__globals__.get, n) for n in (*uses.reads, *uses.rebinds)]
        for module in [read() for read in readers]:
            if isinstance(module, ModuleType) and not code.is_library(module.__name__):
                readers += [functools.partial(vars(module).get, name) for name in uses.attributes]
        self._watch.readers.extend(readers)
        return [function.__defaults__, function.__kwdefaults__, vars(function), *(read() for read in readers)]
