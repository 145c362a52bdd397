"""The gradient of a max pool, from slices. XLA's own code takes one number at a time."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerseq.compiler.rewrites.windows import Window, padded
from layerseq.upstream.jaxprs import Equation

# Each entry of a window becomes a few operations, and XLA must compile them all.
_MOST_ENTRIES = 64


def has_small_window(equation: Equation) -> bool:
    """Whether the window has few enough entries to write them all out."""
    return math.prod(equation.params["window_dimensions"]) <= _MOST_ENTRIES


def pool_gradient(equation: Equation, operands: Sequence[jax.Array]) -> jax.Array:
    """Gives each window's cotangent to its first maximum, or its first minimum."""
    params, (cotangent, image) = equation.params, operands
    ones, keeps = [1] * image.ndim, params["select_prim"]
    window = Window(params["window_dimensions"], ones, cotangent.shape, params["window_strides"])
    extended = padded(image, -np.inf if keeps is lax.ge_p else np.inf, params["padding"], ones)

    best, *others = window.slices(extended)
    winners = jnp.zeros(cotangent.shape, np.int32)
    for number, other in enumerate(others, 1):
        is_kept = keeps.bind(best, other)
        best, winners = lax.select(is_kept, best, other), jnp.where(is_kept, winners, np.int32(number))

    shares = []
    for number, (starts, ends) in enumerate(window.spans()):
        edges = zip(starts, ends, params["padding"], image.shape, strict=True)
        margins = [(start - low, size + low - end) for start, end, (low, _), size in edges]
        shares.append(padded(jnp.where(winners == number, cotangent, 0), 0, margins, window.strides))
    return functools.reduce(lax.add, shares)
