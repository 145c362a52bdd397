"""Runs traced code in float64, whatever dtypes it was written for.

Finite differences need that precision, and float64 inputs are not enough: a layer may cast them to float32.
So its jaxpr is evaluated with every floating dtype replaced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from layerseq.arrays import PyTree, is_inexact
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr
from layerseq.upstream.traces import fresh_caches


def with_floats(value: Any, real: DTypeLike) -> Any:
    """A floating array in the dtype `real`, a complex one in a matching dtype, and all else as it is."""
    if not is_inexact(value):
        return value
    return jnp.asarray(value, like(jnp.result_type(value), real))


def like(dtype: DTypeLike, real: DTypeLike) -> np.dtype:
    """`real`, or the complex dtype that holds it if `dtype` is complex."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jnp.promote_types(real, jnp.complex64)
    return np.dtype(real)


def traced(
    function: Callable[..., PyTree], arguments: Sequence[PyTree], widens: bool
) -> Callable[..., PyTree]:
    """`function`, traced once on `arguments`. If it `widens`, it takes and computes all floats as float64."""
    with fresh_caches():
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    leaves = jax.tree.leaves(arguments)
    if widens:
        leaves = list(map(_wide, leaves))
    # With its calls inlined, it runs primitive by primitive, and reuses what JAX compiled for other layers.
    flat = jax.make_jaxpr(functools.partial(_evaluate, jaxpr, widens))(leaves)
    structure = jax.tree.structure(shapes)
    return lambda *arguments: jax.tree.unflatten(structure, jaxprs.evaluate(flat, jax.tree.leaves(arguments)))


def _wide(value: Any) -> Any:
    return with_floats(value, np.float64)


def _evaluate(jaxpr: Jaxpr, widens: bool, inputs: list[jax.Array]) -> list[jax.Array]:
    def apply(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        called = jaxprs.called_by(equation)
        if called is not None:  # The derivatives are taken already, so a custom rule has done its work.
            return _evaluate(called, widens, operands)
        if not widens:
            return jaxprs.bind(equation, operands)
        bodies = [functools.partial(_evaluate, body, widens) for body in control_flow.bodies_of(equation)]
        if bodies:
            return control_flow.with_bodies(equation, bodies, operands)
        return list(map(_wide, _in_float64(equation, operands)))

    return Body.of(jaxpr).interpret(inputs, apply, _wide if widens else lambda array: array)


def _in_float64(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
    reads_bits = equation.primitive.name in ("bitcast_convert_type", "ffi_call")
    if reads_bits or jaxprs.jaxprs_in(equation) or jaxprs.is_callback(equation):
        # It was made for its dtypes, and so rounds. The larger steps of the differences allow for that.
        pairs = zip(operands, jaxprs.types_of(equation.invars), strict=True)
        narrowed = [with_floats(operand, _real_part(kind.dtype)) for operand, kind in pairs]
        return jaxprs.bind(equation, narrowed)
    params = {key: _wide_dtype(value) for key, value in equation.params.items()}
    return jaxprs.bind(equation.replace(params=params), operands)


def _real_part(dtype: DTypeLike) -> DTypeLike:
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.inexact) else dtype


def _wide_dtype(value: object) -> object:
    if isinstance(value, np.dtype) and jnp.issubdtype(value, jnp.inexact):
        return like(value, np.float64)
    return value
