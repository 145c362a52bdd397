"""`Flow` and `Join`, over anything with NumPyro's distribution interface."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq.arrays import Shape, describe
from layerseq.errors import BadTypeError, BadValueError
from layerseq.flows.chain import Bijection, forward, inverse, require_invertible


class Distribution(Protocol):
    """As much of NumPyro's interface as a flow needs."""

    @property
    def batch_shape(self) -> Shape: ...

    @property
    def event_shape(self) -> Shape: ...

    def sample(self, key: jax.Array, shape: Shape, /) -> jax.typing.ArrayLike: ...

    def log_prob(self, x: jax.Array, /) -> jax.typing.ArrayLike: ...


def _size(distribution: Distribution, place: str) -> int:
    """The length of one draw, from static shapes alone."""
    if not all(hasattr(distribution, name) for name in ("sample", "log_prob", "batch_shape", "event_shape")):
        raise BadTypeError(f"{place} must be a distribution, as NumPyro's are; got {describe(distribution)}.")
    shape = (*distribution.batch_shape, *distribution.event_shape)
    if len(shape) > 1:
        raise BadValueError(
            f"{place} must be a scalar or a vector distribution, but its draws have shape {shape}."
        )
    return math.prod(shape)


def _log_prob(distribution: Distribution, x: jax.Array) -> jax.Array:
    """The log-density of the vectors along the last axis."""
    if not (distribution.event_shape or distribution.batch_shape):  # Its draws are scalars.
        x = x[..., 0]
    # NumPyro looks at the support only while its arguments are checked, which a trace turns off.
    support: Any = getattr(distribution, "support", None)
    is_inside = True
    density_outside = jnp.asarray(-jnp.inf)
    if hasattr(support, "feasible_like") and not getattr(support, "is_dependent", False):
        event_axes = tuple(range(-support.event_dim, 0))
        is_inside = support(x)
        density_outside = jnp.where(jnp.isnan(x).any(event_axes), jnp.nan, -jnp.inf)
        # A point outside gives way to one inside, or its NaN would reach the gradient through `where`.
        x = jnp.where(jnp.expand_dims(is_inside, event_axes), x, support.feasible_like(x))
    density = jnp.where(is_inside, distribution.log_prob(x), density_outside)
    if distribution.batch_shape:
        return density.sum(-1)
    return density


def _sample(distribution: Distribution, key: jax.Array, shape: Shape) -> jax.Array:
    return jnp.reshape(distribution.sample(key, shape), (*shape, _size(distribution, "the distribution")))


def _held(distribution: Distribution) -> Any:
    """A pytree is data, so that its arrays may be traced; any other object is static."""
    if isinstance(distribution, nnx.Pytree) or not nnx.has_data(distribution):
        return distribution
    return nnx.data(distribution)


class _Vector(nnx.Module):
    """A distribution of vectors."""

    event_shape: Shape
    batch_shape: Shape = ()

    def _event(self, y: jax.Array) -> jax.Array:
        y = jnp.asarray(y)
        if y.shape[-1:] != self.event_shape:
            raise BadValueError(f"expected {self.event_shape[0]} values on the last axis, got {describe(y)}.")
        return y


def _shape(shape: int | Shape) -> Shape:
    if isinstance(shape, Iterable):
        return tuple(shape)
    return (operator.index(shape),)


class Join(_Vector):
    """Independent scalar or vector distributions, concatenated along the last axis.

    >>> from numpyro.distributions import Normal
    >>> flows.Join(Normal(0.0, 1.0), Normal(jnp.zeros(3), 1.0)).sample(jax.random.key(0), (5,)).shape
    (5, 4)

    Args:
        *parts: Distributions with NumPyro's interface.
    """

    def __init__(self, *parts: Distribution):
        if not parts:
            raise BadValueError("Join needs at least one distribution.")
        self.sizes = tuple(_size(part, f"part {number} of Join") for number, part in enumerate(parts))
        self.event_shape = (sum(self.sizes),)
        self.parts = nnx.List([_held(part) for part in parts])

    def log_prob(self, y: jax.Array) -> jax.Array:
        """The log-density of each vector along the last axis.

        Args:
            y: The vectors.
        """
        y = self._event(y)
        start = 0
        terms = []
        for part, size in zip(self.parts, self.sizes, strict=True):
            terms.append(_log_prob(part, y[..., start : start + size]))
            start += size
        return sum(terms[1:], terms[0])

    def sample(self, key: jax.Array, shape: int | Shape = ()) -> jax.Array:
        """Draws of shape `shape + event_shape`.

        Args:
            key: A random key.
            shape: How many to draw.
        """
        keys = jax.random.split(key, len(self.sizes))
        draws = [_sample(part, own, _shape(shape)) for part, own in zip(self.parts, keys, strict=True)]
        return jnp.concatenate(draws, axis=-1)


class Flow(_Vector):
    """The distribution of `transform(x)` for `x` drawn from `base`.

    >>> from numpyro.distributions import Normal
    >>> walk = flows.Flow(Normal(jnp.zeros(3), 1.0), ls.Sequential(flows.Cumsum()))
    >>> round(float(walk.log_prob(jnp.zeros(3))), 3)
    -2.757

    Args:
        base: A scalar or vector distribution with NumPyro's interface. Its numbers are constants.
        transform: An invertible layer, or a Sequential of them. Its parameters train.
    """

    def __init__(self, base: Distribution, transform: Bijection):
        self.event_shape = (_size(base, "the base of Flow"),)
        require_invertible(transform)
        self.base = _held(base)
        self.transform = transform

    def log_prob(self, y: jax.Array, **kwargs: Any) -> jax.Array:
        """The exact log-density of each vector along the last axis, and -inf where there can be none.

        Args:
            y: The vectors.
            **kwargs: Each goes to the layers and coupling nets that take it, by name or as `**kwargs`.
        """
        y = self._event(y)
        x, log_det = inverse(self.transform, y, **kwargs)
        density = _log_prob(self.base, x) + log_det
        # An inverse gives NaN outside the range of its layer.
        return jnp.where(jnp.isnan(density) & ~jnp.isnan(y).any(-1), -jnp.inf, density)

    def sample(self, key: jax.Array, shape: int | Shape = (), **kwargs: Any) -> jax.Array:
        """Draws of shape `shape + event_shape`.

        Args:
            key: A random key.
            shape: How many to draw.
            **kwargs: As for `log_prob`.
        """
        return forward(self.transform, _sample(self.base, key, _shape(shape)), **kwargs)[0]
