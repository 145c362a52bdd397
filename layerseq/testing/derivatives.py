"""`Traced`: a function and JAX's derivatives of it, ready to run in NumPy."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import PyTree
from layerseq.compiler import Tokens
from layerseq.testing.interpreter import Interpreter
from layerseq.upstream import custom_rules, jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr
from layerseq.upstream.traces import configuration, fresh_caches

# A function of a point, and of weights or a direction.
Derivative = Callable[[Any, Any], PyTree]


@functools.lru_cache(maxsize=128)
def _known_derivatives(key: Hashable) -> dict[Hashable, Derivative]:
    """Those of one computation. Generated models have the same few layers again and again."""
    return {}


class Traced:
    """A function of a list of arrays, traced once. With `widens`, it takes and computes floats as float64."""

    def __init__(self, function: Callable[[Any], jax.Array], point: Sequence[Any], widens: bool):
        self._function, self._point, self._widens = function, list(point), widens
        with fresh_caches():
            self._jaxpr = jax.make_jaxpr(function)(self._point)
        self._interpreter = Interpreter(self._jaxpr, widens)
        tokens = Tokens()
        key = tokens.jaxpr(self._jaxpr, order=1), widens, configuration()
        keeps_something_alive = tokens.is_personal or tokens.constant_bytes or tokens.has_open_rule
        self._derivatives = {} if keeps_something_alive else _known_derivatives(key)

    def __call__(self, point: Sequence[Any]) -> np.ndarray:
        return self._interpreter(*point)[0]

    def derived(self, transform: Callable[..., PyTree], argument: PyTree) -> Derivative:
        """`transform(function, point, argument)`, as a function of the last two."""
        if transform not in self._derivatives:
            self._derivatives[transform] = self._derive(transform, argument)
        return self._derivatives[transform]

    def _derive(self, transform: Callable[..., PyTree], argument: PyTree) -> Derivative:
        """Replays the trace where it can, which is several times quicker than running the function again.

        The user's own derivative rules run only now, and may need what their function had around it.
        """
        has_own_rule = jaxprs.contains(self._jaxpr, _has_users_rule)
        function = self._function if has_own_rule else lambda point: _replayed(self._jaxpr, point)[0]
        with fresh_caches() if has_own_rule else contextlib.nullcontext():
            trace = jax.make_jaxpr(functools.partial(transform, function), return_shape=True)
            jaxpr, shapes = trace(self._point, argument)
        interpreter, structure = Interpreter(jaxpr, self._widens), jax.tree.structure(shapes)
        return lambda *arguments: jax.tree.unflatten(structure, interpreter(*jax.tree.leaves(arguments)))


def _has_users_rule(equation: Equation) -> bool:
    rule = custom_rules.rule_of(equation)
    return rule is not None and not jaxprs.is_jaxs_own(rule.primal)


def _replayed(jaxpr: Jaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    def apply(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        if equation.primitive.name == "jit":
            return _replayed(equation.params["jaxpr"], operands)
        return jaxprs.bind(equation, operands)

    return Body.of(jaxpr).interpret(inputs, apply)
