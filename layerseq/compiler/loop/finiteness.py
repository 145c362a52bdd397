"""Finds the state in which an infinity or a NaN is sure to outlast the next step.

That holds for `p + update` and `0.9 * moment + ...`, so one check after many steps serves for those. Each
value gets a mask, with a bit for each input of the step that makes it not finite by being not finite.
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp

from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr

# Operations whose result is not finite if an element of any operand is not.
_PASS_ON = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type copy layerseq_gate mul neg reshape "  # noqa: SIM905
    "reshard sharding_constraint squeeze stack sub transpose".split()
)


def overwritten(jaxpr: Jaxpr, changed: Sequence[int]) -> list[int]:
    """Which of a step's first outputs, the new values of the inputs `changed`, may hide an old infinity."""
    masks = _masks(jaxpr, [1 << number for number in range(len(jaxpr.in_avals))])
    types = jaxprs.types_of(Body.of(jaxpr).outvars)
    return [
        output
        for output, group in enumerate(changed)
        if jnp.issubdtype(types[output].dtype, jnp.inexact) and not masks[output] & (1 << group)
    ]


def _masks(jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
    return Body.of(jaxpr).interpret(inputs, _apply, constant=lambda _: 0)


def _apply(equation: Equation, masks: list[int]) -> list[int]:
    name = equation.primitive.name
    called = jaxprs.called_by(equation)
    if called is not None:
        return _masks(called, masks)
    if name == "cond":
        branches = [_masks(branch, masks[1:]) for branch in equation.params["branches"]]
        return [functools.reduce(operator.and_, cases) for cases in zip(*branches, strict=True)]
    if name == "select_n":
        return [functools.reduce(operator.and_, masks[1:])]
    if name == "div":  # An infinite divisor gives zero.
        return masks[:1]
    if name in _PASS_ON and len(equation.outvars) == 1:
        (result,) = jaxprs.types_of(equation.outvars)
        if jnp.issubdtype(result.dtype, jnp.inexact):
            return [functools.reduce(operator.or_, masks)]
    return [0] * len(equation.outvars)
