"""Arithmetic on the arrays of tangents, with the flag that says of each whether the loss used it.

An unused array is an exact zero. It stays one in a product with anything, and over any divisor.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, describe, on_device
from layerseq.compiler import Fold, Layout, stack
from layerseq.errors import BadTypeError, BadValueError
from layerseq.upstream.traces import is_tracer

# Whether the loss used a parameter: a bool, or a Boolean array where a Switch decides at run time.
KnownUse = bool | Array
Scalar = int | float | complex | np.generic | np.ndarray | jax.Array
Operation = Callable[..., Any]


class Entries(NamedTuple):
    """An array and a flag for each parameter."""

    arrays: list[jax.Array]
    used: list[KnownUse]


Operand = Entries | Scalar


def summed(operation: Operation, left: Operand, right: Operand) -> Entries:
    """A sum or a difference, which is unused where both terms are."""
    used = list(map(_either, *_flags_of(left, right)))
    return Entries(_applied(operation, [left, right]), used)


def product(left: Operand, right: Operand) -> Entries:
    """It is unused where either factor is."""
    used = list(map(_both, *_flags_of(left, right)))
    return Entries(_applied(operator.mul, [left, right], used), used)


def quotient(numerator: Operand, denominator: Operand) -> Entries:
    """It is unused where the numerator is."""
    used, _ = _flags_of(numerator, denominator)
    return Entries(_applied(operator.truediv, [numerator, denominator], used), used)


def power(base: Entries, exponent: Scalar) -> Entries:
    """It is unused where the base is, if the exponent is positive."""
    if is_tracer(exponent):
        fills_zeros: KnownUse = jnp.asarray(exponent).real <= 0
    else:
        fills_zeros = bool(np.real(exponent) <= 0)
    used = [_either(flag, fills_zeros) for flag in base.used]
    return Entries(_applied(operator.pow, [base, exponent]), used)


def keeping_zeros(operation: Operation, entries: Entries) -> Entries:
    """The result of an operation that takes zero to zero."""
    return Entries(_applied(operation, [entries]), entries.used)


def mapped(
    function: Operation, names: Sequence[str], operands: Sequence[Entries], tangents: Sequence[Entries]
) -> Entries:
    """`function` of each parameter's operands. It is unused where all `tangents` are, if it gives zeros.

    It is called for each row of a pack too, since it may take a norm or the next key. That is scanned.
    """
    layout = Layout.for_all([operand.arrays for operand in operands])
    fold = Fold(len(names), pack=bool(layout.packs))
    arrays, flags = [], []
    for number, name in enumerate(names):
        first = operands[0].arrays[number]
        used = functools.reduce(_either, [tangent.used[number] for tangent in tangents])
        # Known zeros are mapped at once, also in a trace, so that it is known there what stays unused.
        with jax.ensure_compile_time_eval() if used is False else fold.named(name):
            result = _like(
                function(*(_concrete_if_unused(each, number, used) for each in operands)), first, name
            )
            if used is not True:
                is_filled = jnp.any(result != 0)
                used = _either(used, is_filled if is_tracer(is_filled) else bool(is_filled))
        arrays.append(first if used is False else result)
        flags.append(used)
    return Entries(layout.unpack(layout.pack(arrays)), flags)


def _concrete_if_unused(operand: Entries, number: int, used: KnownUse) -> jax.Array:
    array = operand.arrays[number]
    if used is False and operand.used[number] is False and is_tracer(array):
        return jnp.zeros(array.shape, array.dtype)
    return array


def _like(result: Any, array: jax.Array, name: str) -> jax.Array:
    if not isinstance(result, Scalar):
        raise BadTypeError(
            f"the function of map must give an array, but gave {describe(result)} for '{name}'."
        )
    if np.shape(result) != array.shape:
        raise BadValueError(
            f"the function of map gave the shape {np.shape(result)} for '{name}', which has {array.shape}. "
            "For other shapes, write a dict comprehension over tangent.items()."
        )
    values = jnp.asarray(result)
    sets_dtype = jnp.issubdtype(values.dtype, jnp.floating) and not jax.typeof(values).weak_type
    return _cast(values, jnp.promote_types(array.dtype, values.dtype) if sets_dtype else array.dtype)


def _cast(result: jax.Array, dtype: np.dtype) -> jax.Array:
    if jnp.iscomplexobj(result) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise BadTypeError("a complex number cannot enter the tangent of real parameters.")
    return result.astype(dtype)


def _flags_of(*operands: Operand) -> list[list[KnownUse]]:
    """A scalar is used for every parameter."""
    count = next(len(operand.used) for operand in operands if isinstance(operand, Entries))
    return [operand.used if isinstance(operand, Entries) else [True] * count for operand in operands]


def _applied(
    operation: Operation, operands: Sequence[Operand], used: Sequence[KnownUse] | None = None
) -> list[jax.Array]:
    """An elementwise operation, a whole pack at a time. It gives zeros wherever `used` is False."""
    lists = [operand.arrays for operand in operands if isinstance(operand, Entries)]
    layout = Layout.for_all(lists)
    packed = [layout.pack(each.arrays) if isinstance(each, Entries) else None for each in operands]
    results = []
    for number, group in enumerate(layout.groups):
        values = [
            operand if packs is None else widened(on_device(packs[number]))
            for operand, packs in zip(operands, packed, strict=True)
        ]
        result = _cast(operation(*values), jnp.result_type(*(arrays[group[0]].dtype for arrays in lists)))
        flags = [True if used is None else used[index] for index in group]
        if not all(flag is True for flag in flags):
            result = _where_used(flags, result)
        results.append(result)
    return layout.unpack(results)


def _where_used(flags: list[KnownUse], result: jax.Array) -> jax.Array:
    zeros = jnp.zeros_like(result)
    if all(flag is False for flag in flags):
        return zeros
    if len(flags) == 1:
        return jnp.where(flags[0], result, zeros)
    return jnp.where(stacked(flags).reshape(-1, *[1] * (result.ndim - 1)), result, zeros)


def stacked(flags: list[Any]) -> Array:
    """The flags of a pack's rows as one vector."""
    if all(isinstance(flag, bool) for flag in flags):
        return np.array(flags)
    return stack(flags)


def _either(a: KnownUse, b: KnownUse) -> KnownUse:
    """`a or b`, which stays a bool wherever it is known while tracing."""
    if isinstance(a, bool):
        return a or b
    if isinstance(b, bool):
        return b or a
    return jnp.logical_or(a, b)


def _both(a: KnownUse, b: KnownUse) -> KnownUse:
    """The same for `a and b`."""
    if isinstance(a, bool):
        return a and b
    if isinstance(b, bool):
        return b and a
    return jnp.logical_and(a, b)


def widened(array: jax.Array) -> jax.Array:
    """Sums and products overflow too soon in half precision."""
    if array.dtype.itemsize < 4:
        return array.astype(jnp.float32)
    return array
