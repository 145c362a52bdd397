"""Two layers that Flax lacks, and the list of its norms."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import PyTree, describe
from layerseq.errors import BadTypeError, BadValueError
from layerseq.upstream.flax import InitSignature

NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)


def flatten(x: PyTree) -> jax.Array:
    """Joins all axes after the first into one.

    >>> ls.flatten(jnp.ones((5, 2, 3))).shape
    (5, 6)

    Args:
        x: An array with an axis of examples.

    Raises:
        BadValueError: For a scalar.
    """
    if not jnp.ndim(x):
        raise BadValueError(f"flatten keeps the first axis, but got {describe(x)}.")
    examples, *rest = jnp.shape(x)  # `len` refuses the symbolic size of an exported batch.
    return jnp.reshape(x, (examples, math.prod(rest)))


class DropPath(nnx.Dropout):
    """Stochastic depth: in training, zeroes whole examples, and scales up the others to keep the mean.

    >>> rngs = nnx.Rngs(0)
    >>> block = ls.Residual(nnx.Linear(2, 2, rngs=rngs), ls.DropPath(0.1, rngs=rngs))

    Put it last in a residual branch. In eval mode it is the identity.

    Args:
        rate: The chance that an example is dropped, from 0 up to but not including 1.
        rngs: Where its random stream comes from.

    Raises:
        BadValueError: If the rate is out of range.
    """

    __signature__ = InitSignature()

    def __init__(self, rate: float, *, rngs: nnx.Rngs):
        if not 0 <= rate < 1:
            raise BadValueError(f"the rate of DropPath must be at least 0 and below 1, got {rate}.")
        if not isinstance(rngs, nnx.Rngs | nnx.RngStream):
            raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}.")
        super().__init__(float(rate), rngs=rngs)

    def __call__(self, x: PyTree, *, deterministic: bool | None = None) -> jax.Array:  # type: ignore[override]
        if deterministic is None:
            deterministic = self.deterministic
        if deterministic:
            return x
        assert self.rngs is not None
        one_per_example = jnp.shape(x)[:1] + (1,) * (jnp.ndim(x) - 1)
        # A rate of 0 draws a mask too, so that a schedule which starts there is one scan.
        kept = jax.random.bernoulli(self.rngs(), 1 - self.rate, one_per_example)
        return jnp.where(kept, x / (1 - self.rate), 0)
