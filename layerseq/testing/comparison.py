"""Compares results up to rounding, since a compiled call and a plain one seldom give the same bits."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import PyTree, describe, is_inexact, is_key

# Compiled code fuses and reorders sums, which moves a float32 result by some hundred roundings at most.
_ROUNDINGS = 1000
_MOST_TOLERANCE = 0.05  # for 16 bits
_LEAST_SCALE = 0.01


def _in_numpy(leaf: jax.Array) -> np.ndarray:
    if isinstance(leaf, jax.Array) and is_key(leaf):
        return np.asarray(jax.random.key_data(leaf))
    return np.asarray(leaf)


def difference(actual: PyTree, expected: PyTree, rtol: float | None = None) -> str | None:
    """How two trees differ, or None. Floats are measured against the largest in the tree.

    Without `rtol`, it allows for rounding.
    """
    ours = [_in_numpy(leaf) for leaf in jax.tree.leaves(actual)]
    theirs = [_in_numpy(leaf) for leaf in jax.tree.leaves(expected)]
    if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
        return f"is {describe(actual)} in place of {describe(expected)}"
    floats = [np.abs(leaf.astype(complex)) for leaf in theirs if is_inexact(leaf)]
    largest = max((float(sizes[np.isfinite(sizes)].max(initial=0)) for sizes in floats), default=0.0)
    for one, other in zip(ours, theirs, strict=True):
        if not is_inexact(other):
            if not np.array_equal(one, other):
                return "has other values"
            continue
        roundoff = max(float(jnp.finfo(other.dtype).eps), float(np.finfo(np.float32).eps))
        tolerance = min(_ROUNDINGS * roundoff, _MOST_TOLERANCE) if rtol is None else rtol
        one, other = one.astype(complex), other.astype(complex)
        # Where all terms cancel, the rounding errors are all that is left.
        allowed = tolerance * max(largest, _LEAST_SCALE)
        if not np.allclose(one, other, rtol=0, atol=allowed, equal_nan=True):
            with np.errstate(invalid="ignore"):
                return f"differs by {np.abs(one - other).max():.3g}"
    return None


def first_difference(
    actual: Mapping[str, PyTree], expected: Mapping[str, PyTree], rtol: float | None = None
) -> str | None:
    """The name of the first entry that differs, and how; or None."""
    for name in {**expected, **actual}:
        found = difference(actual.get(name), expected.get(name), rtol)
        if found:
            return f"{name} {found}"
    return None
