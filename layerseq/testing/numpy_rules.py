"""JAX's commonest primitives in NumPy.

A check runs each a few times on tiny arrays, which would never pay for compiling it.
A rule takes the operands and the equation's parameters. Its result is cast to the equation's dtype.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Shape
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation

Rule = Callable[..., Any]
Axes = Sequence[int]
_FLOATS = frozenset({jnp.dtype(jnp.bfloat16).type, np.float16, np.float32, np.float64})
_OTHERS = frozenset(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"])


def rule_for(equation: Equation) -> Rule | None:
    """The function of the operands, or None if only JAX can compute this equation."""
    name, params = equation.primitive.name, equation.params
    kinds = jaxprs.types_of([*equation.invars, *equation.outvars])
    if name not in NAMES or not all(map(_is_real, kinds)) or params.get("out_dtype") is not None:
        return None
    has_floats = [kind.dtype.type in _FLOATS for kind in kinds]
    # JAX divides integers in another way, and defines what becomes of a float that no integer holds.
    if name in ("div", "pow", "integer_pow") and not has_floats[-1]:
        return None
    if name == "convert_element_type" and has_floats[0] and jnp.issubdtype(kinds[1].dtype, jnp.integer):
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    return functools.partial(_WITH_PARAMETERS[name], **params)


def _is_real(kind: jaxprs.ArrayType) -> bool:
    """Keys, complex numbers, references and the narrowest dtypes are left to JAX."""
    return type(kind) is jaxprs.ArrayType and (kind.dtype.type in _FLOATS or kind.dtype.type in _OTHERS)


def _same(array: np.ndarray, *flags: np.ndarray) -> np.ndarray:
    return array


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if which.dtype == bool and len(cases) == 2:
        return np.where(which, cases[1], cases[0])
    return np.choose(which, cases, mode="clip")


_ELEMENTWISE: dict[str, Rule] = {
    **dict.fromkeys(["convert_element_type", "copy", "layerseq_gate", "name", "stop_gradient"], _same),
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "cos": np.cos,
    "div": np.divide,
    "eq": np.equal,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": np.bitwise_or,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _select,
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def _broadcast(array: np.ndarray, *, shape: Shape, broadcast_dimensions: Axes, **_: Any) -> np.ndarray:
    lengths = [1] * len(shape)
    for axis, length in zip(broadcast_dimensions, array.shape, strict=True):
        lengths[axis] = length
    result = np.empty(shape, array.dtype)
    result[...] = array.reshape(lengths)
    return result


def _dot(left: np.ndarray, right: np.ndarray, *, dimension_numbers: Any, **params: Any) -> np.ndarray:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    if left.dtype.kind != "f" and params["preferred_element_type"] is not None:
        left = left.astype(params["preferred_element_type"])

    def as_matrices(array: np.ndarray, batch: Axes, summed: Axes) -> tuple[np.ndarray, list[int]]:
        free = [axis for axis in range(array.ndim) if axis not in batch and axis not in summed]
        lengths = [[array.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        return array.transpose([*batch, *free, *summed]).reshape(list(map(math.prod, lengths))), lengths[1]

    rows, row_shape = as_matrices(left, left_batch, left_summed)
    columns, column_shape = as_matrices(right, right_batch, right_summed)
    product = rows @ columns.swapaxes(1, 2)
    return product.reshape([*(left.shape[axis] for axis in left_batch), *row_shape, *column_shape])


def _iota(*, shape: Shape, dimension: int, **_: Any) -> np.ndarray:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _pad(array: np.ndarray, value: np.ndarray, *, padding_config: Sequence[Axes]) -> np.ndarray:
    """Negative amounts cut entries off, once the others are added."""
    shape, inside, kept = [], [], []
    for length, (low, high, between) in zip(array.shape, padding_config, strict=True):
        start, span = max(low, 0), max(0, length + (length - 1) * between)
        shape.append(start + span + max(high, 0))
        inside.append(slice(start, start + span, between + 1))
        kept.append(slice(max(-low, 0), shape[-1] - max(-high, 0)))
    result = np.full(shape, value, array.dtype)
    result[tuple(inside)] = array
    return result[tuple(kept)]


def _slice(
    array: np.ndarray, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None
) -> np.ndarray:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def _reshape(array: np.ndarray, *, new_sizes: Shape, dimensions: Axes | None, **_: Any) -> np.ndarray:
    return (array if dimensions is None else array.transpose(dimensions)).reshape(new_sizes)


def _reduction(operation: np.ufunc) -> Rule:
    return lambda array, *, axes, **_: operation.reduce(array, tuple(axes))


_WITH_PARAMETERS: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "dot_general": _dot,
    "integer_pow": lambda array, *, y: array**y if y >= 0 else 1 / array**-y,
    "iota": _iota,
    "pad": _pad,
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_sum": _reduction(np.add),
    "reshape": _reshape,
    "rev": lambda array, *, dimensions: np.flip(array, tuple(dimensions)),
    "slice": _slice,
    "split": lambda array, *, sizes, axis: np.split(array, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda array, *, dimensions: array.squeeze(tuple(dimensions)),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda array, *, permutation: array.transpose(permutation),
    "unstack": lambda array, *, axis: list(np.moveaxis(array, axis, 0)),
}
NAMES = frozenset(_ELEMENTWISE.keys() | _WITH_PARAMETERS.keys())
