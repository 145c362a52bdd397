"""Flax's default kernels, bit for bit, cut from a flat draw that serves many shapes.

JAX promises neither that a longer draw begins with a shorter one, nor how `lecun_normal` rounds.
"""

import math

import jax
import numpy as np

_TRUNCATED_DEVIATION = np.float32(0.87962566103423978)  # of a standard normal that is cut at -2 and 2


def can_cut(key: jax.Array) -> bool:
    """Whether `lecun_normal` below is exact for this concrete key."""
    # Only this generator makes each number from its position alone, whatever the length of the draw.
    is_positional = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    # An accelerator may round a root or a quotient otherwise than NumPy.
    return is_positional and all(device.platform == "cpu" for device in key.devices())


def lecun_normal(key: jax.Array, shape: tuple[int, int], length: int) -> jax.Array:
    """The float32 kernel of this shape, from a draw of `length` numbers. Only a new length compiles."""
    # Neither under `jax.jit` nor at a lower optimization level: either may change the last bit.
    flat = jax.device_get(jax.random.truncated_normal(key, -2, 2, (length,), np.float32))
    deviation = np.sqrt(np.float32(1 / shape[0])) / _TRUNCATED_DEVIATION
    return jax.device_put(flat[: math.prod(shape)].reshape(shape) * deviation)
