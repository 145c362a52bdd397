"""Lets a step check its new state before it overwrites the old, without holding both."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Literal

from layerseq.upstream.jaxprs import ELEMENTWISE, Atom, Body, Equation, Jaxpr, bind

# For the id of an array: the array, and the cheap equation and the inputs that made it.
Recipes = dict[int, tuple[Any, Equation, list[Any]]]


def with_tail(jaxpr: Jaxpr, inputs: list[Any], count: int) -> tuple[list[Any], Callable[[], list[Any]]]:
    """The outputs of a jaxpr, and a function that repeats the elementwise end which gave the first `count`.

    A check of those outputs then needs no array of new values, and the second pass can overwrite the old
    ones.
    """
    recipes: Recipes = {}
    outputs = _record(jaxpr, inputs, recipes)

    def recompute() -> list[Any]:
        again: dict[int, Any] = {}
        needed, pending = set(), [id(output) for output in outputs[:count]]
        while pending:
            if (key := pending.pop()) in recipes and key not in needed:
                needed.add(key)
                pending.extend(map(id, recipes[key][2]))
        for key, (_, equation, operands) in recipes.items():
            if key in needed:
                (again[key],) = bind(equation, [again.get(id(value), value) for value in operands])
        return [again.get(id(output), output) for output in outputs[:count]]

    return outputs, recompute


def _record(jaxpr: Jaxpr, arguments: Sequence[Any], recipes: Recipes) -> list[Any]:
    """Evaluates a jaxpr, and notes how each result of a cheap operation was made."""
    body = Body.of(jaxpr)
    known = body.constants | dict(zip(body.invars, arguments, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [atom.val if type(atom) is Literal else known[atom] for atom in atoms]

    for equation in body.eqns:
        inputs = read(equation.invars)
        outputs = bind(equation, inputs)
        if _is_cheap(equation) and len(outputs) == 1 and all(outputs[0] is not value for value in inputs):
            recipes[id(outputs[0])] = outputs[0], equation, inputs
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(body.outvars)


def _is_cheap(equation: Equation) -> bool:
    if equation.primitive.name == "jit":
        return all(map(_is_cheap, equation.params["jaxpr"].eqns))
    return equation.primitive.name in ELEMENTWISE
