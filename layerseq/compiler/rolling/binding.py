"""Tells whether a derivative rule may give another result if it runs late.

Eager differentiation runs a JVP rule, or the `fwd` of a VJP, as its function is called. In a trace it runs
after the whole loop, and so sees the last value of each variable.
"""

import enum
import sys
import types
from typing import Any

import jax
import numpy as np

from layerseq.upstream import functions
from layerseq.upstream.custom_rules import users_parts
from layerseq.upstream.packages import is_framework_module

_IMMUTABLE = (type(None), int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, jax.Array)


def reads_variables(parts: list[object]) -> bool:
    """Whether a rule, given as its `users_parts`, can read something that a loop may have changed."""
    return any(map(_Search().may_change, parts))


class _Search:
    """Follows the names in a rule. Code that a global name holds is taken to stay where it is."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, frozenset[str]]] = set()

    def may_change(self, value: object, words: frozenset[str] = frozenset()) -> bool:
        """Whether `value` can change while it stays the same object, for code that mentions `words`."""
        if isinstance(value, _IMMUTABLE) or (id(value), words) in self._seen:
            return False
        self._seen.add((id(value), words))
        if isinstance(value, tuple | frozenset):
            return any(self.may_change(item, words) for item in value)
        if isinstance(value, types.ModuleType):
            is_users = not is_framework_module(value.__name__)
            return is_users and self._has_variable(value, words)
        if isinstance(value, type):
            return any(self._class_may_change(kind, words) for kind in value.__mro__)
        if isinstance(value, types.FunctionType) and not functions.is_framework(value):
            return self._has_variable(value, words) or self._function_reads_variables(value)
        parts = users_parts(value)
        return any(part is value or self.may_change(part, words) for part in parts)

    def _class_may_change(self, kind: type, words: frozenset[str]) -> bool:
        if functions.is_framework(kind):
            return False
        return self._has_variable(kind, words | {"__init__", "__call__"})

    def _function_reads_variables(self, function: types.FunctionType) -> bool:
        names = functions.names_in(function.__code__)
        bound = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        bound += [sys.modules[word] for word in names.imports & sys.modules.keys()]
        for value in functions.captured(function).values():
            # A loop may run over functions too. But a cell that leads back to the rule was not rebound.
            is_own = callable(value) and any(part is function for part in users_parts(value))
            if not (is_own or isinstance(value, types.ModuleType)):
                return True
            bound.append(value)
        if any(self.may_change(value, names.read) for value in bound):
            return True
        named = [function.__globals__[name] for name in names.globals if name in function.__globals__]
        return any(self._is_variable(value, names.read) for value in named)

    def _has_variable(self, holder: object, words: frozenset[str]) -> bool:
        return any(self._is_variable(value, words) for name, value in vars(holder).items() if name in words)

    def _is_variable(self, value: Any, words: frozenset[str]) -> bool:
        """Whether a global or an attribute holds data, or code that reads some."""
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        is_code = callable(value) or isinstance(value, types.ModuleType)
        return not is_code or self.may_change(value, words)
