"""Keeps the difference between unused and zero in the values, where it survives JAX's rebuilding a tangent.

An unused entry is all -0.0, the exact identity of addition. A used entry of zeros has both signs. So an entry
is unused if it is all zeros of one sign, which negating or scaling keeps.
"""

import jax
import jax.numpy as jnp


@jax.custom_jvp
def _with_signs(array: jax.Array, used: jax.Array) -> jax.Array:
    position = jax.lax.iota(jnp.int32, array.size).reshape(array.shape)
    # Under Explicit axes, the operands of `where` must be sharded alike, so each is made like the array.
    nowhere = jnp.zeros_like(array, bool)
    is_positive = nowhere | (used & (position == 0))
    zeros = jnp.where(is_positive, jnp.zeros_like(array), jnp.full_like(array, -0.0))
    return jnp.where(nowhere | (used & jnp.any(array != 0)), array, zeros)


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
