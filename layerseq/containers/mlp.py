"""`mlp`: a multilayer perceptron as a flat Sequential."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from layerseq import devices
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError, require_count
from layerseq.upstream import draws

# Flax's initializer compiles anew for each shape of kernel. To save that time, kernels are cut from random
# draws of these few lengths. One with more entries is left to Flax, which makes no copies of it.
_DRAW_LENGTHS = (1 << 12, 1 << 16, 1 << 18, 1 << 20, 1 << 22)
# Drawing this many numbers in vain takes less than the 0.4 s in which a draw of another length compiles.
_MOST_WASTED = 1 << 23


def mlp(
    sizes: Iterable[int],
    *,
    rngs: nnx.Rngs,
    activation: Callable[..., Any] = nnx.relu,
    dropout: float = 0.0,
    norm: Callable[..., Any] | None = None,
) -> Sequential:
    """Linear, norm, activation and dropout for each hidden size, then a bare `nnx.Linear`.

    >>> ls.mlp([4, 16, 2], rngs=nnx.Rngs(0))
    Sequential(
      0: Linear(4 -> 16)
      1: relu
      2: Linear(16 -> 2)
    )

    Args:
        sizes: The input size, any hidden sizes, and the output size.
        rngs: Where the initial weights and the dropout masks come from.
        activation: The function after each hidden layer.
        dropout: The rate of a Dropout after each activation; none is added for 0.
        norm: A class such as `nnx.LayerNorm`, for a layer before each activation.

    Returns:
        A flat Sequential.

    Raises:
        BadValueError: If there are fewer than two sizes.
    """
    widths = [require_count("each of sizes", size) for size in sizes]
    if len(widths) < 2:
        raise BadValueError(f"sizes needs an input size and an output size, got {widths}.")
    if not 0 <= dropout < 1:
        raise BadValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
    if not isinstance(rngs, nnx.Rngs):
        raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}.")
    if isinstance(norm, nnx.Module):
        raise BadTypeError(f"norm must be a class, such as nnx.{type(norm).__name__}, not an instance.")
    kernel_init = functools.partial(_kernel, _draw_lengths(widths))
    linear = functools.partial(nnx.Linear, kernel_init=kernel_init, bias_init=_bias, rngs=rngs)
    layers: list[Any] = []
    for fan_in, fan_out in itertools.pairwise(widths[:-1]):
        layers.append(linear(fan_in, fan_out))
        if norm is not None:
            layers.append(norm(fan_out, rngs=rngs))
        layers.append(activation)
        if dropout:
            layers.append(nnx.Dropout(dropout, rngs=rngs))
    return Sequential(*layers, linear(widths[-2], widths[-1]))


def _draw_lengths(widths: list[int]) -> dict[int, int]:
    """For each size of kernel, the length of the draw that it is cut from. Most models need one length."""
    counts = collections.Counter(map(math.prod, itertools.pairwise(widths)))
    sizes = sorted((size for size in counts if size <= _DRAW_LENGTHS[-1]), reverse=True)
    lengths = {}
    length = max(_DRAW_LENGTHS[1], _draw_for(max(sizes, default=0)))  # A search over widths shares one.
    for size in sizes:
        if (length - size) * counts[size] > _MOST_WASTED:
            length = _draw_for(size)
        lengths[size] = length
    return lengths


def _draw_for(size: int) -> int:
    return min(length for length in _DRAW_LENGTHS if length >= size)


def _kernel(lengths: dict[int, int], key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """Flax's default kernel, without its two compilations for each shape."""
    size = math.prod(shape)
    if size in lengths and devices.is_eager() and devices.is_unplaced(key) and draws.can_cut(key):
        return draws.lecun_normal(key, shape, lengths[size])
    return nnx.initializers.lecun_normal()(key, shape, dtype)


def _bias(key: jax.Array, shape: tuple[int], dtype: DTypeLike) -> jax.Array:
    return devices.full(shape, 0, dtype)
