"""Tests that a step has left the state finite, without paying for that at each step.

An infinity or a NaN in `p + update` or `0.9 * moment + ...` is sure to outlast the next step, so one test
after many steps serves for those. A large state is overwritten, and must be tested before that, without a
second copy.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Leaf, on_device
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import ELEMENTWISE, ArrayType, Body, Equation, Jaxpr, bind

_ARRAYS_PER_CHECK = 6
_MOST_JOINED = 1 << 15  # numbers in one array
# Operations whose result is not finite if an element of any operand is not.
_PASS_ON = frozenset(
    "add add_any broadcast_in_dim concatenate convert_element_type copy layerseq_gate mul neg reshape "  # noqa: SIM905
    "reshard sharding_constraint squeeze stack sub transpose".split()
)


def is_finite(
    new: Sequence[jax.Array], old: Sequence[Leaf], loss: jax.Array, joins: bool = False
) -> jax.Array:
    """Whether the loss and the new state are finite. An infinity that was there before may stay.

    If it `joins`, small arrays are tested as one. That copies them, and has fewer kernels to compile.
    """
    pairs = [
        (on_device(after), on_device(before))
        for after, before in zip(new, old, strict=True)
        if jnp.issubdtype(after.dtype, jnp.inexact)
    ]
    alike: dict[ArrayType, list[jax.Array]] = {}
    for after, before in _joined(pairs) if joins else pairs:
        flags = jnp.isfinite(after) | (after == before)
        alike.setdefault(jax.typeof(flags), []).append(flags)
    # XLA stores the flags that it reduces, so a parameter and its moments share theirs.
    checks = [
        functools.reduce(jnp.logical_and, group[start : start + _ARRAYS_PER_CHECK]).all()
        for group in alike.values()
        for start in range(0, len(group), _ARRAYS_PER_CHECK)
    ]
    return functools.reduce(jnp.logical_and, checks, jnp.isfinite(loss).all())


def _joined(pairs: list[tuple[jax.Array, Any]]) -> list[tuple[jax.Array, Any]]:
    small: dict[np.dtype, list[tuple[jax.Array, Any]]] = {}
    others: list[tuple[jax.Array, Any]] = []
    for pair in pairs:
        is_small = pair[0].size <= _MOST_JOINED and jaxprs.is_plain(jax.typeof(pair[0]))
        (small.setdefault(pair[0].dtype, []) if is_small else others).append(pair)
    for group in small.values():
        new, old = (jnp.concatenate(list(map(jnp.ravel, side))) for side in zip(*group, strict=True))
        others.append((new, old))
    return others


def overwritten(jaxpr: Jaxpr, changed: Sequence[int]) -> list[int]:
    """Which of a step's first outputs, the new values of the inputs `changed`, may hide an old infinity.

    Each value gets a mask, with a bit for each input that makes it not finite by being not finite.
    """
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
    # A scan may be empty, and the outputs of a shard_map may leave out shards.
    if name not in ("scan", "shard_map"):
        inside = control_flow.propagate(equation, masks, _masks, operator.and_)
        if inside is not None:
            return inside.outputs
    if name == "select_n":
        return [functools.reduce(operator.and_, masks[1:])]
    if name == "div":  # An infinite divisor gives zero.
        return masks[:1]
    if name in _PASS_ON and len(equation.outvars) == 1:
        (result,) = jaxprs.types_of(equation.outvars)
        if jnp.issubdtype(result.dtype, jnp.inexact):
            return [functools.reduce(operator.or_, masks)]
    return [0] * len(equation.outvars)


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
