"""Keys for equations and jaxprs, equal only if they compute the same and have the same derivatives."""

import functools
import types
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from layerseq import functions
from layerseq.arrays import is_key
from layerseq.keys import Identity, digest
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Atom, Body, Equation, Jaxpr
from layerseq.upstream.traces import is_tracer

_PLAIN = frozenset({type(None), bool, int, str})


def constant_key(value: Any) -> Hashable:
    """A key for the contents of a literal or a captured array."""
    if is_tracer(value) or not getattr(value, "is_fully_addressable", True):
        return Identity(value)
    if isinstance(value, jax.Array) and is_key(value):
        with jax.core.eval_context():
            return value.dtype, constant_key(jax.random.key_data(value))
    return digest(np.asarray(value))


class Tokens:
    """Makes keys, and notes two things on the way."""

    def __init__(self) -> None:
        self.is_personal = False  # whether a key holds a user's function by its identity
        self.has_open_rule = False  # whether a derivative rule refers to a value of some trace
        self._known: dict[tuple[int, int], tuple[Jaxpr, Hashable]] = {}

    def equation(self, equation: Equation, order: int) -> Hashable:
        """What an equation does with its operands, and its derivatives up to `order`."""
        rules = jaxprs.CUSTOM_RULES.get(equation.primitive.name, ())
        params = [(name, self._key(v, order)) for name, v in equation.params.items() if name not in rules]
        if rules and order:
            params.append(("rule", self._rule(equation, order)))
        return equation.primitive, tuple(params), equation.ctx

    def jaxpr(self, jaxpr: Jaxpr, order: int) -> Hashable:
        """What a jaxpr computes, constants included."""
        if (id(jaxpr), order) not in self._known:
            body = Body.of(jaxpr)
            numbers = {variable: number for number, variable in enumerate(body.invars)}

            def name(atom: Atom) -> Hashable:
                if type(atom) is Literal or atom in body.constants:
                    return atom.aval, constant_key(
                        atom.val if type(atom) is Literal else body.constants[atom]
                    )
                return numbers.setdefault(atom, len(numbers))

            steps = [
                (self.equation(e, order), *map(name, e.invars), *map(name, e.outvars))
                for e in body.pruned().eqns
            ]
            key = tuple(v.aval for v in body.invars), tuple(steps), tuple(map(name, body.outvars))
            self._known[id(jaxpr), order] = jaxpr, key
        return self._known[id(jaxpr), order][1]

    def _rule(self, equation: Equation, order: int) -> Hashable:
        """Equal forward programs may carry different rules, so the rule is traced."""
        kinds = jaxprs.types_of(equation.invars)
        first = equation.params["num_consts"]
        free = [i for i in range(first, len(kinds)) if jnp.issubdtype(kinds[i].dtype, jnp.inexact)]

        def derivative(
            inputs: list[jax.Array], directions: list[jax.Array], cotangents: list[jax.Array]
        ) -> Any:
            def apply(*values: Any) -> list[jax.Array]:
                replaced = dict(zip(free, values, strict=True))
                outputs = jaxprs.bind(equation, [replaced.get(i, value) for i, value in enumerate(inputs)])
                return [output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)]

            if equation.primitive.name == "custom_jvp_call":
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
        return self.jaxpr(traced, order - 1)

    def _key(self, value: Any, order: int) -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, value
        if jaxprs.is_jaxpr(value):
            return self.jaxpr(value, order)
        if isinstance(value, tuple | list):
            return kind, *[self._key(item, order) for item in value]
        if isinstance(value, dict):
            return self._key(list(value.items()), order)
        if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
            return kind, constant_key(value)
        if isinstance(value, functools.partial):
            return self._key((value.func, value.args, value.keywords), order)
        if isinstance(value, types.MethodType):
            return self._key((value.__func__, value.__self__), order)
        if isinstance(value, types.FunctionType):
            return self._function(value, order)
        if isinstance(value, type | jax.sharding.Mesh):
            return kind, value
        if functions.package_of(kind.__module__) in ("jax", "jaxlib", "numpy"):
            if callable(value) and hasattr(value, "__dict__"):
                return kind, self._key(vars(value), order)
            if isinstance(value, Hashable):
                return kind, value
        self.is_personal = True
        return Identity(value)

    def _function(self, function: types.FunctionType, order: int) -> Hashable:
        """A framework's wrapper counts by what it wraps. A user's function may write to its own closure."""
        defaults = self._key((function.__defaults__, function.__kwdefaults__), order)
        if functions.is_framework(function):
            inner = [v for v in functions.captured(function).values() if v is not function]
            return function.__code__, defaults, self._key(inner, order)
        self.is_personal = True
        return (
            function.__code__,
            defaults,
            *map(Identity, (function.__globals__, *(function.__closure__ or ()))),
        )
