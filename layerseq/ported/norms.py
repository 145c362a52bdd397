"""Norms and dropout over channels that come before the spatial axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.upstream.statistics import has_frozen_statistics


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` over axis 1, whose running variance gathers the unbiased estimate."""

    def __init__(self, num_features: int, **options: Any):
        super().__init__(num_features, axis=1, **options)

    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:  # type: ignore[override]
        if use_running_average is None:
            use_running_average = self.use_running_average
        before = self.var[...]
        y = super().__call__(x, use_running_average)
        if not use_running_average and not has_frozen_statistics(self):
            count = x.shape[0] * math.prod(x.shape[2:])
            gathered = self.var[...] - self.momentum * before
            self.var[...] += gathered / max(count - 1, 1)  # A single value has no variance to correct.
        return y.astype(x.dtype)  # The statistics are float32 also where the rest has 16 bits.


class GroupNorm(nnx.GroupNorm):
    """`nnx.GroupNorm` over axis 1."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return jnp.moveaxis(super().__call__(jnp.moveaxis(x, 1, -1)), -1, 1)


class ChannelDropout(nnx.Dropout):
    """Drops whole channels of axis 1, however many axes follow."""

    def __call__(self, x: jax.Array, *, deterministic: bool | None = None) -> jax.Array:  # type: ignore[override]
        ones = jnp.ones(x.shape[:2] + (1,) * (x.ndim - 2), x.dtype)
        return x * super().__call__(ones, deterministic=deterministic)
