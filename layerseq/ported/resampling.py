"""Layers that change the spatial sizes of an input whose channels come first."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.ported.linear import Padding, Sizes, for_all_axes
from layerseq.ported.shapes import AdaptivePool, require_floats

_CUBIC = -0.75  # PyTorch's coefficient of the cubic kernel


class Pad(nnx.Module):
    """Pads the last axes in one of `jnp.pad`'s modes. A negative amount cuts entries off."""

    def __init__(self, padding: Padding, mode: str, value: float):
        self.padding = padding
        self.mode = mode
        self.value = value

    def __call__(self, x: jax.Array) -> jax.Array:
        padding = for_all_axes(x, self.padding, (0, 0))
        if self.mode != "constant":
            return jnp.pad(x, padding, self.mode)
        x = jnp.asarray(x)
        return jax.lax.pad(x, jnp.asarray(self.value, x.dtype), [(low, high, 0) for low, high in padding])


class PixelShuffle(nnx.Module):
    """Spreads each `factor**2` channels over a square of pixels, or with `is_inverse` gathers them."""

    channels_first = True

    def __init__(self, factor: int, is_inverse: bool):
        self.factor = factor
        self.is_inverse = is_inverse

    def __call__(self, x: jax.Array) -> jax.Array:
        (*batch, _, height, width), factor = x.shape, self.factor
        if self.is_inverse:
            squares = x.reshape(*batch, -1, height // factor, factor, width // factor, factor)
            return jnp.einsum("...hawb->...abhw", squares).reshape(
                *batch, -1, height // factor, width // factor
            )
        squares = x.reshape(*batch, -1, factor, factor, height, width)
        return jnp.einsum("...abhw->...hawb", squares).reshape(*batch, -1, height * factor, width * factor)


class Upsample(nnx.Module):
    """Resizes the axes after the channels to `sizes`, or by `factors`. One number serves for all axes."""

    channels_first = True

    def __init__(
        self, sizes: Sizes, factors: tuple[float, ...], mode: str, aligns_corners: bool, rounds_factors: bool
    ):
        self.sizes = sizes
        self.factors = factors
        self.mode = mode
        self.aligns_corners = aligns_corners
        self.rounds_factors = rounds_factors  # whether the ratio of the sizes takes the place of a factor

    def __call__(self, x: jax.Array) -> jax.Array:
        old = x.shape[2:]
        if self.sizes:
            new = np.broadcast_to(self.sizes, len(old))
        else:
            new = np.floor(np.multiply(old, self.factors)).astype(int)
        if self.mode == "area":
            return AdaptivePool(tuple(new.tolist()), maximum=False)(x)
        steps = np.divide(old, new)
        if self.factors and not self.rounds_factors:
            steps = 1 / np.broadcast_to(self.factors, len(old))
        if self.mode.startswith("nearest"):
            for axis, (count, step) in enumerate(zip(new, steps, strict=True), 2):
                x = _taken(x, self._nearest(count, step), axis)
            return x
        y = require_floats(self, x).astype(jnp.promote_types(x.dtype, jnp.float32))
        for axis, (count, step) in enumerate(zip(new, steps, strict=True), 2):
            y = self._interpolated(y, axis, count, step)
        return y.astype(x.dtype)

    def _nearest(self, count: int, step: float) -> np.ndarray:
        """PyTorch finds these positions in 32 bits."""
        centres = np.arange(count) + (0.5 if self.mode == "nearest-exact" else 0)
        return np.floor(np.float32(centres) * np.float32(step)).astype(int)

    def _interpolated(self, x: jax.Array, axis: int, count: int, step: float) -> jax.Array:
        if count == x.shape[axis] and self.mode != "bicubic":
            return x
        positions = (np.arange(count) + 0.5) * step - 0.5
        if self.aligns_corners:
            positions = np.linspace(0, x.shape[axis] - 1, count)
        terms = []
        for offset in range(-1, 3) if self.mode == "bicubic" else range(2):
            neighbours = np.floor(positions).astype(int) + offset
            distances = abs(positions - neighbours)
            weights = _cubic(distances) if self.mode == "bicubic" else 1 - distances
            weights = weights.reshape(-1, *[1] * (x.ndim - axis - 1)).astype(x.dtype)
            terms.append(weights * _taken(x, neighbours, axis))
        return sum(terms[1:], terms[0])


def _taken(x: jax.Array, positions: np.ndarray, axis: int) -> jax.Array:
    return jnp.take(x, positions.clip(0, x.shape[axis] - 1), axis, mode="clip")


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)
