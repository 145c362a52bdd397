"""JAX's default random generator, Threefry, with its rounds written out. The bits are the same.

On a CPU, JAX emits a loop for each draw, which XLA compiles as several kernels and cannot fuse with anything.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerseq.arrays import Shape
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation

# From Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_IMPLEMENTATION = "threefry2x32"


def is_threefry(equation: Equation) -> bool:
    """Whether an equation draws from such keys, and numbers its outputs by their positions in 32 bits."""
    keys = jaxprs.types_of(equation.invars)[0]
    with equation.ctx.manager:
        is_positional = (
            jax.threefry_partitionable.value and math.prod(equation.params.get("shape", ())) < 2**32
        )
    return keys.dtype == jax.random.key_dtype(_IMPLEMENTATION) and is_positional


def random_bits(equation: Equation, operands: Sequence[jax.Array]) -> jax.Array:
    """For each key, an array of unsigned integers."""
    high, low = _at_positions(operands[0], equation.params["shape"])
    bit_width = equation.params["bit_width"]
    dtype = np.dtype(f"uint{bit_width}")
    if bit_width == 64:
        return (high.astype(dtype) << dtype.type(32)) | low.astype(dtype)
    return (high ^ low).astype(dtype)


def random_split(equation: Equation, operands: Sequence[jax.Array]) -> jax.Array:
    """For each key, an array of keys."""
    return _as_keys(*_at_positions(operands[0], equation.params["shape"]))


def random_fold_in(equation: Equation, operands: Sequence[jax.Array]) -> jax.Array:
    """For each key and number, a key."""
    keys, numbers = operands
    return _as_keys(*_hashed(jax.random.key_data(keys), numbers.astype(np.uint32)))


def _as_keys(high: jax.Array, low: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl=_IMPLEMENTATION)


def _at_positions(keys: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    words = lax.reshape(jax.random.key_data(keys), (*keys.shape, 1, 2))
    high, low = _hashed(words, lax.iota(np.uint32, math.prod(shape)))
    return high.reshape(*keys.shape, *shape), low.reshape(*keys.shape, *shape)


@jax.jit  # So that its 120 operations are traced and lowered once for each shape.
def _hashed(words: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The two words that keys, with their words on the last axis, make of the 64-bit numbers `counts`."""
    first, second, low = jnp.broadcast_arrays(words[..., 0], words[..., 1], counts)
    schedule = first, second, first ^ second ^ _PARITY
    high, low = first, low + second
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            high = lax.add(high, low)
            low = lax.bitwise_xor(high, _rotated(low, distance))
        high = lax.add(high, schedule[block % 3])
        low = lax.add(lax.add(low, schedule[(block + 1) % 3]), np.uint32(block))
    return high, low


def _rotated(word: jax.Array, distance: int) -> jax.Array:
    left, right = (
        lax.shift_left(word, np.uint32(distance)),
        lax.shift_right_logical(word, np.uint32(32 - distance)),
    )
    return lax.bitwise_or(left, right)
