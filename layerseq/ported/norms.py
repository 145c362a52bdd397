"""Norms, whose output has the dtype of their input, and dropout over channels that come first."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.ported.shapes import require_floats
from layerseq.upstream.statistics import has_frozen_statistics


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` over axis 1, whose running variance gathers the unbiased estimate."""

    channels_first = True

    def __init__(self, num_features: int, **options: Any):
        super().__init__(num_features, axis=1, **options)

    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:  # type: ignore[override]
        if use_running_average is None:
            use_running_average = self.use_running_average
        before = self.var[...]
        y = super().__call__(require_floats(self, x), use_running_average)
        if not use_running_average and not has_frozen_statistics(self):
            count = x.shape[0] * math.prod(x.shape[2:])
            gathered = self.var[...] - self.momentum * before
            self.var[...] += gathered / max(count - 1, 1)  # A single value has no variance to correct.
        return y.astype(x.dtype)  # The statistics are float32 also where the rest has 16 bits.


class GroupNorm(nnx.GroupNorm):
    """`nnx.GroupNorm` over axis 1."""

    channels_first = True

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        y = super().__call__(jnp.moveaxis(require_floats(self, x), 1, -1))
        return jnp.moveaxis(y, -1, 1).astype(x.dtype)


class InstanceNorm(nnx.InstanceNorm):
    """`nnx.InstanceNorm` that also takes one example by itself."""

    channels_first = True

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        examples = require_floats(self, x).reshape(-1, *x.shape[cast(int, self.feature_axes) :])
        return super().__call__(examples).reshape(x.shape).astype(x.dtype)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm`, whose weights may be wider than its output."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return super().__call__(require_floats(self, x)).astype(x.dtype)


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm`, whose weights may be wider than its output."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return super().__call__(require_floats(self, x)).astype(x.dtype)


class ChannelDropout(nnx.Dropout):
    """Drops whole channels of axis 1, however many axes follow."""

    def __call__(self, x: jax.Array, *, deterministic: bool | None = None) -> jax.Array:  # type: ignore[override]
        ones = jnp.ones(x.shape[:2] + (1,) * (x.ndim - 2), x.dtype)
        return x * super().__call__(ones, deterministic=deterministic)
