"""Lets a step check its new state before it overwrites the old, without holding both."""

from collections.abc import Callable

from layerseq.arrays import Leaf
from layerseq.upstream.jaxprs import ELEMENTWISE, Body, Equation, Jaxpr, bind

# For the id of an array: the array, and the cheap equation and the inputs that made it.
Recipes = dict[int, tuple[Leaf, Equation, list[Leaf]]]


def with_tail(jaxpr: Jaxpr, inputs: list[Leaf], count: int) -> tuple[list[Leaf], Callable[[], list[Leaf]]]:
    """The outputs of a jaxpr, and a function that repeats the elementwise end which gave the first `count`.

    A check of those outputs then needs no array of new values, and the second pass can work in place.
    """
    recipes: Recipes = {}

    def record(equation: Equation, operands: list[Leaf]) -> list[Leaf]:
        results = bind(equation, operands)
        if _is_cheap(equation) and len(results) == 1 and all(results[0] is not value for value in operands):
            recipes[id(results[0])] = results[0], equation, operands
        return results

    outputs = Body.of(jaxpr).interpret(inputs, record)

    def recompute() -> list[Leaf]:
        again: dict[int, Leaf] = {}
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


def _is_cheap(equation: Equation) -> bool:
    if equation.primitive.name == "jit":
        return all(map(_is_cheap, equation.params["jaxpr"].eqns))
    return equation.primitive.name in ELEMENTWISE
