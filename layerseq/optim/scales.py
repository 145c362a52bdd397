"""Each parameter's multiple of its updates, which `Optimizer.scale` sets.

They are three vectors with an entry for each parameter, in the order of its paths. So they cost a packed run
one gather, and a new value compiles nothing. An optimizer has none until the first is set.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.optim.masks import Mask
from layerseq.optim.slots import ArrayOrStruct
from layerseq.optim.store import Bucket, Groups

FACTOR = "scale/factor"
WARMUP = "scale/warmup"
STEPS = "scale/steps"  # how many of the warm-up's steps the parameter has taken
SLOTS = (FACTOR, WARMUP, STEPS)


def neutral(count: int) -> dict[str, np.ndarray]:
    """The scales that change nothing."""
    ones = np.ones(count, jax.dtypes.canonicalize_dtype(float))
    return {FACTOR: ones, WARMUP: np.zeros(count, np.int32), STEPS: np.zeros(count, np.int32)}


def rearranged(state: Mapping[str, ArrayOrStruct], sources: Sequence[int | None]) -> dict[str, jax.Array]:
    """The scales among some global state, for parameters that had these positions or are new."""
    if FACTOR not in state:
        return {}
    is_new = np.array([source is None for source in sources], bool)
    positions = np.array([source or 0 for source in sources], int)  # A new one's is never used.
    fresh = neutral(len(sources))
    if is_new.all():
        return {slot: jnp.asarray(fresh[slot]) for slot in SLOTS}
    return {slot: jnp.where(is_new, fresh[slot], jnp.asarray(state[slot])[positions]) for slot in SLOTS}


def _vector(state: Mapping[Bucket, jax.Array], slot: str) -> jax.Array:
    return state[Bucket(slot, (None,))]


def _positions(order: Sequence[str], groups: Groups) -> list[np.ndarray]:
    position = {path: number for number, path in enumerate(order)}
    return [np.array([position[path] for path in paths]) for paths in groups]


def factors(
    state: Mapping[Bucket, jax.Array], order: Sequence[str], groups: Groups
) -> list[jax.Array] | None:
    """For each group, the present multiple of each row; None if the optimizer has no scales."""
    if Bucket(FACTOR, (None,)) not in state:
        return None
    factor, warmup, steps = (_vector(state, slot) for slot in SLOTS)
    rising = factor * steps.astype(factor.dtype) / jnp.maximum(warmup, 1).astype(factor.dtype)
    present = jnp.where(steps < warmup, rising, factor)
    return [present[positions] for positions in _positions(order, groups)]


def advanced(
    state: Mapping[Bucket, jax.Array], order: Sequence[str], groups: Groups, active: Sequence[Mask]
) -> dict[Bucket, jax.Array]:
    """The scales after an update in which these rows of each group took part."""
    if Bucket(FACTOR, (None,)) not in state:
        return {}
    factor, warmup, steps = (_vector(state, slot) for slot in SLOTS)
    if groups:
        flags = [jnp.broadcast_to(mask, len(paths)) for paths, mask in zip(groups, active, strict=True)]
        in_order = np.argsort(np.concatenate(_positions(order, groups)))
        steps = jnp.minimum(steps + jnp.concatenate(flags)[in_order], warmup)
    return {Bucket(slot, (None,)): array for slot, array in zip(SLOTS, (factor, warmup, steps), strict=True)}


def scaled(step: jax.Array, factors: jax.Array, stacked: bool) -> jax.Array:
    """A group's step, with each row multiplied by its factor."""
    factors = factors.astype(step.dtype)
    if stacked:
        return step * factors.reshape(-1, *[1] * (step.ndim - 1))
    return step * factors[0]
