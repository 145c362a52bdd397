"""Keeps the difference between unused and zero in the values, where it survives JAX's rebuilding a tangent.

An unused entry is all -0.0, the exact identity of addition. A used entry of zeros has both signs. So an entry
is unused if it is all zeros of one sign, which negating or scaling keeps.
"""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def _with_signs(array: jax.Array, used: jax.Array) -> jax.Array:
    position = jax.lax.iota(jnp.int32, array.size).reshape(array.shape)
    zeros = jnp.where(used & (position == 0), 0.0, -0.0).astype(array.dtype)
    return jnp.where(used & jnp.any(array != 0), array, zeros)


_with_signs.defjvps(lambda direction, *_: direction, None)  # Only signs of zeros change.
marked = jax.jit(_with_signs)
marked_rows = jax.jit(jax.vmap(_with_signs))


def _is_used(array: jax.Array) -> jax.Array:
    signs = jnp.signbit(jnp.real(array))
    return jnp.any(array != 0) | (jnp.any(signs) & ~jnp.all(signs))


is_used = jax.jit(_is_used)
rows_are_used = jax.jit(jax.vmap(_is_used))


def can_mark(array: jax.Array) -> bool:
    """Whether a used entry of zeros can be told from an unused one. One number has only one sign."""
    return array.size > 1
