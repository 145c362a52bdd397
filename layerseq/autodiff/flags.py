"""Flags on the values of a backward pass, and how operations on rows carry them.

A flag is one level for a whole array, or an array of levels over its leading axes: one per row of a
pack. Levels are ints or NumPy arrays when known while tracing, and JAX arrays otherwise.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.upstream.jaxprs import Equation, types_of

ZERO = 0  # certainly zero
OTHER = 1  # independent of the cotangent, but perhaps not zero
LIVE = 2  # depends on the cotangent

Flag = int | Array


def _library(*flags: Flag) -> Any:
    """NumPy wherever it can serve, so that levels which are known while tracing stay known."""
    return jnp if any(isinstance(flag, jax.Array) for flag in flags) else np


def collapse(flag: Flag, rank: int = 0) -> Flag:
    """The highest level over all but the first `rank` axes."""
    if np.ndim(flag) > rank:
        flag = _library(flag).max(flag, axis=tuple(range(rank, np.ndim(flag))), initial=ZERO)
    return int(flag) if isinstance(flag, np.generic) else flag


def _by_row(flag: Array) -> Array:
    """`collapse(flag, 1)` of a flag that has rows."""
    if flag.ndim > 1:
        return _library(flag).max(flag, axis=tuple(range(1, flag.ndim)), initial=ZERO)
    return flag


def per_row(flag: Flag, count: int) -> Array:
    """One level for each of `count` rows."""
    return _library(flag).broadcast_to(collapse(flag, 1), (count,))


def row(flag: Flag, position: int) -> Flag:
    """The flag of one row."""
    if isinstance(flag, int) or flag.ndim == 0:
        return flag
    return collapse(flag[position], flag.ndim - 1)


def highest(flags: Sequence[Flag]) -> Flag:
    """The rowwise maximum of flags on arrays of one shape."""
    known = max((flag for flag in flags if type(flag) is int), default=ZERO)
    others = list({id(flag): flag for flag in flags if not isinstance(flag, int)}.values())
    if known == LIVE or not others:
        return known
    if known == ZERO and len(others) == 1:
        return others[0]
    rank = max(flag.ndim for flag in others)
    padded = [flag.reshape(flag.shape + (1,) * (rank - flag.ndim)) for flag in others]
    return functools.reduce(_library(*others).maximum, padded, known)


def stacked(flags: Sequence[Flag]) -> Flag:
    """The flag of a stack of arrays."""
    if all(type(flag) is int for flag in flags) and len(set(flags)) <= 1:
        return flags[0] if flags else ZERO
    xp = _library(*flags)
    shape = max((np.shape(flag) for flag in flags), key=len)
    zeros = xp.zeros(shape, np.int32)
    # `highest` aligns a flag with the leading axes, but may leave it an int. The sum gives it the full shape.
    return xp.stack([highest([flag, zeros]) + zeros for flag in flags])


def through_rows(equation: Equation, flags: list[Flag]) -> list[Flag] | None:
    """The output flags of an operation that keeps rows apart; None for any other operation."""
    name, params = equation.primitive.name, equation.params
    if all(type(flag) is int and flag == flags[0] for flag in flags):
        return None
    xp = _library(*flags)
    shapes = [kind.shape for kind in types_of(equation.invars)]
    if name in ("add_any", "convert_element_type", "copy", "reshard", "sharding_constraint"):
        return [highest(flags)]
    if name == "stack" and params["axis"] == 0:
        return [stacked(flags)]
    if name == "concatenate" and params["dimension"] == 0:
        return [xp.concatenate([per_row(flag, shape[0]) for flag, shape in zip(flags, shapes, strict=True)])]
    if name == "pad" and shapes[0] and type(flags[1]) is int and flags[1] == ZERO:
        low, high, interior = params["padding_config"][0]
        if low >= 0 and high >= 0:
            spread = xp.pad(per_row(flags[0], shapes[0][0])[:, None], ((0, 0), (0, interior))).reshape(-1)
            return [xp.pad(spread[: len(spread) - interior], (low, high))]
    first = flags[0]
    if isinstance(first, int) or first.ndim == 0:
        return None
    if name == "unstack" and params["axis"] == 0:
        return [row(first, position) for position in range(shapes[0][0])]
    if name == "rev":
        step = -1 if 0 in params["dimensions"] else 1
        return [_by_row(first)[::step]]
    if name == "split" and params["axis"] == 0:
        return list(xp.split(first, np.cumsum(params["sizes"])[:-1]))
    if name == "slice":
        stride = params["strides"][0] if params["strides"] else None
        return [_by_row(first)[params["start_indices"][0] : params["limit_indices"][0] : stride]]
    if name == "reshape" and params["dimensions"] is None:
        shape = types_of(equation.outvars)[0].shape
        for rank in range(1, len(shape) + 1):
            if math.prod(shape[:rank]) == first.size:
                return [first.reshape(shape[:rank])]
    return None
