"""Convolutions and embeddings with PyTorch's behaviour. Their weights lie as Flax's do."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Sizes = tuple[int, ...]  # one for each spatial axis
Padding = tuple[tuple[int, int], ...]  # before and after, for each spatial axis


class Conv(nnx.Conv):
    """`nnx.Conv` with the channels before the spatial axes, and any of `jnp.pad`'s modes."""

    channels_first = True

    def __init__(self, *sizes: Any, padding: Padding, padding_mode: str, **options: Any):
        super().__init__(*sizes, padding=padding if padding_mode == "constant" else "VALID", **options)
        self.padding_mode = padding_mode
        self.border = padding

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        channels = -1 - len(self.border)
        if self.padding_mode != "constant":
            x = jnp.pad(x, for_all_axes(x, self.border, (0, 0)), mode=self.padding_mode)
        y = super().__call__(jnp.moveaxis(x, channels, -1))
        return jnp.moveaxis(y, -1, channels)


class ConvTranspose(nnx.ConvTranspose):
    """`nnx.ConvTranspose` with the channels before the spatial axes, and with groups."""

    channels_first = True

    def __init__(
        self, in_features: int, out_features: int, kernel_size: Sizes, *, groups: int, **options: Any
    ):
        super().__init__(in_features, out_features // groups, kernel_size, transpose_kernel=True, **options)
        self.out_features = out_features
        self.groups = groups
        if self.bias is not None:
            self.bias.set_raw_value(jnp.tile(self.bias[...], groups))

    def __call__(self, x: jax.Array) -> jax.Array:
        channels = 1 - len(self.kernel_shape)
        x = jnp.moveaxis(x, channels, -1)
        y = super().__call__(x) if self.groups == 1 else self._in_groups(x)
        return jnp.moveaxis(y, -1, channels)

    def _in_groups(self, x: jax.Array) -> jax.Array:
        x, kernel = self.promote_dtype((x, self.kernel[...]), dtype=self.dtype)
        leading = x.shape[: 1 - kernel.ndim]
        x = x.reshape(-1, *x.shape[len(leading) :])
        settings: dict[str, Any] = {
            "strides": self.strides,
            "padding": self.padding,
            "rhs_dilation": self.kernel_dilation,
        }

        def one_group(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return jax.lax.conv_transpose(x, kernel, transpose_kernel=True, **settings)

        # JAX makes one grouped convolution of the mapped ones.
        grouped = [array.reshape(*array.shape[:-1], self.groups, -1) for array in (x, kernel)]
        y = jax.vmap(one_group, in_axes=-2, out_axes=-2)(*grouped)
        y = y.reshape(*leading, *y.shape[1:-2], -1)
        if self.bias is None:
            return y
        return y + self.bias[...]


class Embed(nnx.Embed):
    """`nnx.Embed` whose row `padding_idx` gets no gradient. Any id outside the table gives NaN."""

    def __init__(self, num_embeddings: int, features: int, *, padding_idx: int | None, **options: Any):
        super().__init__(num_embeddings, features, **options)
        self.padding_idx = padding_idx

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        y = jnp.where((x < 0)[..., None], jnp.nan, super().__call__(x))  # Flax would count from the end.
        if self.padding_idx is None:
            return y
        return jnp.where((x == self.padding_idx)[..., None], jax.lax.stop_gradient(y), y)


class Unembed(nnx.Module):
    """A linear layer whose `weight` has the outputs first, so that it can be an embedding's table too."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None):
        self.weight = nnx.Param(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(bias))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ self.weight[...].T
        if self.bias is None:
            return y
        return y + self.bias[...]


def for_all_axes(x: jax.Array, spatial: Sequence[Any], other: Any) -> tuple[Any, ...]:
    """A setting for each axis of `x`: those of the last axes are given, and the rest get `other`."""
    return (other,) * (x.ndim - len(spatial)) + tuple(spatial)
