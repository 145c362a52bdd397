"""Keeps the steps of units that were added in mid-training as small as those of the old ones.

Zero second moments beside an old count make steps 3 to 6 times too large. The old units' moments are no cure
either: a new unit's gradients are far smaller, so its steps would be a tenth of theirs for a thousand steps.
So its moments start at zero, and while it is young, its steps are held to the size of the old weights'.
"""

import jax
import jax.numpy as jnp
import numpy as np

SLOT = "young"  # for each weight, how many more steps it is held
# By then, Adam's second moment at its usual decay has come within 15% of its true value.
STEPS = np.int16(2000)


def held(step: jax.Array, steps_left: jax.Array, stacked: bool) -> jax.Array:
    """The step, in which the young weights have no larger a root mean square and maximum than the old."""
    first_axis = 1 if stacked else 0
    axes = tuple(range(first_axis, step.ndim))
    is_young = steps_left > 0
    size = jnp.abs(step).astype(jnp.promote_types(jnp.real(step).dtype, jnp.float32))

    def root_mean_square(among: jax.Array) -> jax.Array:
        count = jnp.maximum(among.sum(axes, keepdims=True), 1)
        return jnp.sqrt(jnp.where(among, size**2, 0).sum(axes, keepdims=True) / count.astype(size.dtype))

    largest_old = jnp.where(is_young, 0, size).max(axes, keepdims=True)
    by_mean = _at_most_one(root_mean_square(~is_young), root_mean_square(is_young))
    by_maximum = _at_most_one(largest_old, size)
    factor = jnp.minimum(by_mean, by_maximum)
    # Old weights that stand still are no measure.
    return jnp.where(is_young & (largest_old > 0), step * factor.astype(step.dtype), step)


def _at_most_one(limit: jax.Array, size: jax.Array) -> jax.Array:
    """The factor that brings `size` down to `limit`, or 1 if it is not above that."""
    is_above = size > limit
    return jnp.where(is_above, limit / jnp.where(is_above, size, 1), 1)


def older(steps_left: jax.Array) -> jax.Array:
    """The steps that are left after one more."""
    return jnp.maximum(steps_left - 1, 0)
