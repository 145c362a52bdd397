"""Activations with PyTorch's settings, and with its derivative at a kink.

A layer that starts at zero puts every value on the kink, so that derivative decides its first step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx


class LeakyReLU(nnx.Module):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float):
        self.negative_slope = negative_slope

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(x > 0, x, self.negative_slope * x)


class PReLU(nnx.Module):
    """A leaky ReLU that learns one slope, or one for each channel of axis 1."""

    def __init__(self, weight: jax.Array):
        self.weight = nnx.Param(weight)

    def __call__(self, x: jax.Array) -> jax.Array:
        slope = self.weight[...].reshape(-1, *(1,) * (x.ndim - 2))
        return jnp.where(x > 0, x, slope * x)


class Hardtanh(nnx.Module):
    """Clips to a range."""

    def __init__(self, least: float, most: float):
        self.least = least
        self.most = most

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.where(x <= self.least, self.least, jnp.where(x >= self.most, self.most, x))


class Softplus(nnx.Module):
    """`softplus(beta * x) / beta`, and `x` itself where `beta * x` is above the threshold."""

    def __init__(self, beta: float, threshold: float):
        self.beta = beta
        self.threshold = threshold

    def __call__(self, x: jax.Array) -> jax.Array:
        scaled = self.beta * x
        return jnp.where(scaled > self.threshold, x, jax.nn.softplus(scaled) / self.beta)


class Softmax(nnx.Module):
    """The softmax along an axis, or its logarithm. With None, PyTorch picks the axis by the input's rank."""

    def __init__(self, axis: int | None, log: bool):
        self.axis = axis
        self.log = log

    def __call__(self, x: jax.Array) -> jax.Array:
        axis = self.axis
        if axis is None:
            axis = 0 if x.ndim in (1, 3) else 1
        if self.log:
            return jax.nn.log_softmax(x, axis)
        return jax.nn.softmax(x, axis)


class Clamp(nnx.Module):
    """Clips to a range. Unlike `Hardtanh`, it passes the gradient on at the ends."""

    def __init__(self, least: float, most: float):
        self.least = least
        self.most = most

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.where(x < self.least, self.least, x)
        return jnp.where(x > self.most, self.most, x)


def absolute(x: jax.Array) -> jax.Array:
    """`abs`, with the derivative 0 at zero."""
    return x * jnp.sign(x)


class Normalize(nnx.Module):
    """Divides by the Euclidean norm along an axis, or by `epsilon` if that is larger."""

    def __init__(self, axis: int, epsilon: float):
        self.axis = axis
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        squares = jnp.square(x.astype(jnp.promote_types(x.dtype, jnp.float32))).sum(self.axis, keepdims=True)
        return (x / jnp.sqrt(jnp.maximum(squares, self.epsilon**2))).astype(x.dtype)


class In32Bits(nnx.Module):
    """An activation that rounds a 16-bit result once, as PyTorch's do."""

    def __init__(self, activation: Callable[[jax.Array], jax.Array]):
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activation(x.astype(jnp.promote_types(x.dtype, jnp.float32))).astype(x.dtype)
