"""Keys for equations and jaxprs, equal only if they compute the same and have the same derivatives."""

import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from layerseq.arrays import is_key
from layerseq.compiler.keys import Identity, digest
from layerseq.upstream import functions, jaxprs
from layerseq.upstream.custom_rules import CustomRule, rule_of, users_parts
from layerseq.upstream.jaxprs import Atom, Body, Equation, Jaxpr
from layerseq.upstream.packages import is_framework_module, package_of
from layerseq.upstream.primitives import MakeError, alarm_p
from layerseq.upstream.traces import eagerly, is_tracer

_PLAIN = frozenset({type(None), bool, int, str, bytes, range, types.EllipsisType})


def constant_key(value: Any) -> Hashable:
    """A key for the contents of a literal or a captured array."""
    if is_tracer(value) or jaxprs.is_concrete_reference(value):
        return Identity(value)
    if not getattr(value, "is_fully_addressable", True):
        return Identity(value)
    if isinstance(value, jax.Array) and is_key(value):
        with eagerly():
            return value.dtype, constant_key(jax.random.key_data(value))
    return digest(np.asarray(value))


class TracedRule(NamedTuple):
    """A rule's jaxpr, of the operands, of a direction for each in `free`, and of the outputs' cotangents."""

    equation: Equation
    jaxpr: Jaxpr
    free: list[int]


class Tokens:
    """Makes keys, and notes what it meets on the way.

    With `by_code`, a user's function counts by its code and any other object of theirs by its class. Such
    keys tell whether two traces agree, and not whether one can serve for the other.
    """

    def __init__(self, by_code: bool = False):
        self._by_code = by_code
        self.size = 0  # how many equations it has read
        self.is_personal = False  # whether a key holds a user's function or a reference by its identity
        self.has_callback = False
        self.alarms: list[MakeError] = []  # of the checks that fail at run time, as a Switch's of its index
        # Whether a primitive holds an object that we cannot read, but that it may read as it is compiled.
        self.has_opaque_setting = False
        self._is_in_callback = False
        # Whether a derivative rule must run as its function is called: it refers to a value of some trace,
        # or reads a variable.
        self.has_open_rule = False
        self._arrays: dict[int, Any] = {}
        self._objects: dict[int, object] = {}
        self._known: dict[tuple[int, int], tuple[Jaxpr, Hashable]] = {}
        self._rules: dict[int, TracedRule] = {}
        self._entered: set[int] = set()

    @property
    def constant_bytes(self) -> int:
        """The size of the captured arrays, at any depth."""
        return sum(getattr(array, "nbytes", 0) for array in self._arrays.values())

    @property
    def user_objects(self) -> list[object]:
        """The user's functions and other objects that the jaxprs keep alive."""
        return list(self._objects.values())

    def traced_rule(self, equation: Equation) -> TracedRule | None:
        """The custom derivative of an equation, if it was traced for a key."""
        return self._rules.get(id(equation))

    def equation(self, equation: Equation, order: int) -> Hashable:
        """What an equation does with its operands, and its derivatives up to `order`."""
        rule = rule_of(equation)
        params = self._settings(equation, rule.settings if rule else equation.params, order)
        if rule:
            forward = users_parts(rule.forward)
            for part in (*forward, *users_parts(rule.backward)):
                if type(part) not in _PLAIN and type(part) is not float:
                    self._objects[id(part)] = part
            if order:
                self.has_open_rule = self.has_open_rule or _reads_variables(forward)
                params.append(("rule", self._rule(equation, rule, order)))
        return equation.primitive, tuple(params), equation.ctx

    def _settings(self, equation: Equation, settings: Mapping[str, object], order: int) -> list[Hashable]:
        self.size += 1
        if equation.primitive.name == "remat2" and not order:  # Only a derivative asks the policy.
            self._objects[id(settings["policy"])] = settings["policy"]
            settings = {**settings, "policy": None}
        if equation.primitive is alarm_p:
            self.alarms.append(equation.params["error"])
        was_in_callback = self._is_in_callback
        self._is_in_callback = jaxprs.is_callback(equation)
        self.has_callback |= self._is_in_callback
        try:
            return [(name, self._key(value, order)) for name, value in settings.items()]
        finally:
            self._is_in_callback = was_in_callback

    def jaxpr(self, jaxpr: Jaxpr, order: int) -> Hashable:
        """What a jaxpr computes, constants included."""
        if (id(jaxpr), order) not in self._known:
            body = Body.of(jaxpr)
            numbers = {variable: number for number, variable in enumerate(body.invars)}

            def name(atom: Atom) -> Hashable:
                if type(atom) is Literal:
                    return atom.aval, self.constant(atom.val)
                if atom in body.constants:
                    return atom.aval, self.constant(body.constants[atom])
                return numbers.setdefault(atom, len(numbers))

            live = body.pruned().eqns
            steps = [(self.equation(e, order), *map(name, (*e.invars, *e.outvars))) for e in live]
            self._note_unused(body, live)
            key = tuple(v.aval for v in body.invars), tuple(steps), tuple(map(name, body.outvars))
            self._known[id(jaxpr), order] = jaxpr, key
        return self._known[id(jaxpr), order][1]

    def _note_unused(self, body: Body, live: list[Equation]) -> None:
        """Dead code is no part of a key, but it keeps its arrays and functions alive."""
        for constant in body.constants.values():
            self._note(constant)
        if len(live) == len(body.eqns):
            return
        kept = set(map(id, live))
        dead = Tokens()
        for equation in body.eqns:
            if id(equation) not in kept:
                dead.equation(equation, 0)
        self._arrays.update(dead._arrays)
        self._objects.update(dead._objects)

    def _note(self, constant: Any) -> None:
        if jaxprs.is_concrete_reference(constant):
            self._by_identity(constant)
        elif not is_tracer(constant):
            self._arrays[id(constant)] = constant

    def constant(self, value: Any) -> Hashable:
        """A key for the contents of a literal or a captured array."""
        if getattr(value, "shape", ()):
            self._note(value)
        return constant_key(value)

    def _by_identity(self, value: object) -> Hashable:
        self.is_personal = True
        # A callback's function and a reference are read as the program runs, so no copy of them goes stale.
        self.has_opaque_setting |= not (self._is_in_callback or jaxprs.is_concrete_reference(value))
        self._objects[id(value)] = value
        return Identity(type(value) if self._by_code else value)

    def _rule(self, equation: Equation, rule: CustomRule, order: int) -> Hashable:
        """Equal forward programs may carry different rules, so the rule is traced."""
        kinds = jaxprs.types_of(equation.invars)
        first = rule.constants
        free = [i for i in range(first, len(kinds)) if jnp.issubdtype(kinds[i].dtype, jnp.inexact)]

        def derivative(
            inputs: list[jax.Array], directions: list[jax.Array], cotangents: list[jax.Array]
        ) -> Any:
            def apply(*values: Any) -> list[jax.Array]:
                replaced = dict(zip(free, values, strict=True))
                outputs = jaxprs.bind(equation, [replaced.get(i, value) for i, value in enumerate(inputs)])
                return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

            if rule.is_jvp:
                return jax.jvp(apply, [inputs[i] for i in free], directions)
            outputs, pullback = jax.vjp(apply, *[inputs[i] for i in free])
            return outputs, pullback(cotangents)

        outputs = [t for t in jaxprs.types_of(equation.outvars) if jnp.issubdtype(t.dtype, jnp.inexact)]
        try:
            traced = jax.make_jaxpr(derivative)(kinds, [kinds[i] for i in free], outputs)
        except Exception as error:  # A rule that cannot be read is like no other, and fails if it is needed.
            self.has_open_rule |= isinstance(error, jax.errors.UnexpectedTracerError)
            return object()
        self.has_open_rule |= any(map(is_tracer, traced.consts))
        self._rules[id(equation)] = TracedRule(equation, traced, free)
        return self.jaxpr(traced, order - 1)

    def _key(self, value: Any, order: int) -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, value
        if jaxprs.is_jaxpr(value):
            return self.jaxpr(value, order)
        if isinstance(value, tuple | list):
            return kind, *[self._key(item, order) for item in value]
        if isinstance(value, set | frozenset):
            return kind, frozenset(self._key(item, order) for item in value)
        if isinstance(value, dict):
            return self._key(list(value.items()), order)
        if isinstance(value, jax.tree_util.PyTreeDef):  # Its own `==` would ask that of the user's objects.
            return kind, self._key((value.node_data(), value.children()), order)
        if isinstance(value, slice):
            return kind, self._key((value.start, value.stop, value.step), order)
        if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            return kind, self.constant(value)
        if isinstance(value, type | np.dtype | jax.sharding.Mesh):
            return kind, value
        if id(value) in self._entered:  # It refers to itself.
            return self._by_identity(value)
        self._entered.add(id(value))
        try:
            return self._object(value, order)
        finally:
            self._entered.remove(id(value))

    def _object(self, value: Any, order: int) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, functools.partial):
            return self._key((value.func, value.args, value.keywords), order)
        if isinstance(value, types.MethodType):
            return self._key((value.__func__, value.__self__), order)
        if isinstance(value, types.FunctionType):
            return self._function(value, order)
        is_known = package_of(kind.__module__) in ("jax", "jaxlib", "numpy")
        if not is_known or isinstance(value, jax.stages.Traced) or jaxprs.is_concrete_reference(value):
            return self._by_identity(value)
        if callable(value) and hasattr(value, "__dict__"):
            return kind, self._key(vars(value), order)
        if isinstance(value, Mapping):
            return kind, self._key(dict(value), order)
        if dataclasses.is_dataclass(value) and jaxprs.describes_kernel(value):
            return kind, self._key([getattr(value, f.name) for f in dataclasses.fields(value)], order)
        if isinstance(value, Hashable):
            return kind, value
        return self._by_identity(value)

    def _function(self, function: types.FunctionType, order: int) -> Hashable:
        """A framework's wrapper counts by what it wraps. A user's function may write to its own closure."""
        defaults = self._key((function.__defaults__, function.__kwdefaults__), order)
        if functions.is_framework(function):
            inner = [v for v in functions.captured(function).values() if v is not function]
            return function.__code__, defaults, self._key(inner, order)
        self._by_identity(function)
        if self._by_code:
            return function.__code__, defaults
        scopes = (function.__globals__, *(function.__closure__ or ()))
        return function.__code__, defaults, *map(Identity, scopes)


_IMMUTABLE = (type(None), int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype, jax.Array)


def _reads_variables(parts: list[object]) -> bool:
    """Whether a rule, given as its `users_parts`, can read something that a loop may have changed.

    Eager differentiation runs a JVP rule, or the `fwd` of a VJP, as its function is called. In a trace it
    runs after the whole loop, and so sees the last value of each variable.
    """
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
