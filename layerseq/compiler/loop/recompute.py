"""Lets a step check its new state before it overwrites the old, without holding both."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from layerseq.upstream.jaxprs import ELEMENTWISE, Body, Equation, Jaxpr, bind


class _Recipe(NamedTuple):
    """How a cheap equation made an array."""

    result: jax.Array  # Kept alive, so that its id stays its own.
    equation: Equation
    operands: list[jax.Array]


def with_tail(
    jaxpr: Jaxpr, inputs: list[jax.Array], count: int
) -> tuple[list[jax.Array], Callable[[], list[jax.Array]]]:
    """The outputs of a jaxpr, and a function that repeats the elementwise end which gave the first `count`.

    A check of those outputs then needs no array of new values, and the second pass can work in place.
    """
    recipes: dict[int, _Recipe] = {}  # by the id of the result

    def record(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        results = bind(equation, operands)
        if _is_cheap(equation) and len(results) == 1 and all(results[0] is not value for value in operands):
            recipes[id(results[0])] = _Recipe(results[0], equation, operands)
        return results

    outputs = Body.of(jaxpr).interpret(inputs, record)

    def recompute() -> list[jax.Array]:
        again: dict[int, jax.Array] = {}
        needed = set()
        pending = [id(output) for output in outputs[:count]]
        while pending:
            key = pending.pop()
            if key in recipes and key not in needed:
                needed.add(key)
                pending.extend(map(id, recipes[key].operands))
        for key, (_, equation, operands) in recipes.items():
            if key in needed:
                (again[key],) = bind(equation, [again.get(id(value), value) for value in operands])
        return [again.get(id(output), output) for output in outputs[:count]]

    return outputs, recompute


def _is_cheap(equation: Equation) -> bool:
    if equation.primitive.name == "jit":
        return all(map(_is_cheap, equation.params["jaxpr"].eqns))
    return equation.primitive.name in ELEMENTWISE
