"""The built-in invertible layers. The last axis is the event."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import Array, describe
from layerseq.containers.keywords import route
from layerseq.containers.layer_list import stored
from layerseq.errors import BadValueError, require_count
from layerseq.flows.chain import Invertible, ValueAndLogDet
from layerseq.paths import Keywords, unwrapped


def _require_features(layer: Invertible, x: jax.Array, features: int) -> None:
    if jnp.shape(x)[-1:] != (features,):
        raise BadValueError(
            f"{type(layer).__name__} expected {features} features on the last axis, got {describe(x)}."
        )


def _along(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector, x.shape)


def _keeping_volume(x: jax.Array) -> ValueAndLogDet:
    return x, jnp.zeros(x.shape[:-1], x.dtype)


class Cumsum(Invertible):
    """The cumulative sum: it turns a start and its steps into a walk."""

    def forward_and_log_det(self, x: jax.Array) -> ValueAndLogDet:
        return _keeping_volume(jnp.cumsum(x, axis=-1))

    def inverse_and_log_det(self, y: jax.Array) -> ValueAndLogDet:
        return _keeping_volume(jnp.concatenate([y[..., :1], jnp.diff(y, axis=-1)], axis=-1))


class Affine(Invertible):
    """`x * exp(log_scale) + shift`, with both parameters zero at first.

    Args:
        features: The length of the last axis.
    """

    def __init__(self, features: int):
        self.shift = nnx.Param(jnp.zeros(require_count("features", features)))
        self.log_scale = nnx.Param(jnp.zeros(features))

    def _terms(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The shift and the log-scale, in the shape of `x`."""
        _require_features(self, x, self.shift.shape[0])
        return _along(self.shift[...], x), _along(self.log_scale[...], x)

    def forward_and_log_det(self, x: jax.Array) -> ValueAndLogDet:
        return _affine(x, *self._terms(x))

    def inverse_and_log_det(self, y: jax.Array) -> ValueAndLogDet:
        return _affine_inverse(y, *self._terms(y))


class Coupling(Invertible):
    """Keeps `x` where `mask` is true, and shifts and scales the rest by a function of what it keeps.

    Args:
        mask: One Boolean for each feature.
        net: Maps the masked input to twice the features: the shift, then the log-scale. It gets those of the
            flow's keywords that it takes, such as `context`.
    """

    def __init__(self, mask: Array | Sequence[int], net: Callable[..., Any]):
        flags = jnp.asarray(mask)
        if flags.ndim != 1:
            raise BadValueError(f"mask must have one Boolean per feature, got {describe(flags)}.")
        # An array, not a static tuple, so that layers with different masks are alike and pack.
        self.mask = flags.astype(bool)
        self.net = unwrapped(stored(net, "the net of Coupling"))

    def _receivers(self) -> list[Any]:
        return [self.net]

    def _terms(self, x: jax.Array, kwargs: Keywords) -> tuple[jax.Array, jax.Array]:
        """The shift and the log-scale, which are zero for the features that it keeps."""
        features = self.mask.shape[0]
        _require_features(self, x, features)
        kept = _along(self.mask, x)
        terms = self.net(jnp.where(kept, x, 0), **route(self.net, kwargs))
        if jnp.shape(terms) != (*x.shape[:-1], 2 * features):
            raise BadValueError(
                f"the net of Coupling must give {2 * features} features, got {describe(terms)}."
            )
        return jnp.where(kept, 0, terms[..., :features]), jnp.where(kept, 0, terms[..., features:])

    def forward_and_log_det(self, x: jax.Array, **kwargs: Any) -> ValueAndLogDet:
        return _affine(x, *self._terms(x, kwargs))

    def inverse_and_log_det(self, y: jax.Array, **kwargs: Any) -> ValueAndLogDet:
        return _affine_inverse(y, *self._terms(y, kwargs))


def _affine(x: jax.Array, shift: jax.Array, log_scale: jax.Array) -> ValueAndLogDet:
    return x * jnp.exp(log_scale) + shift, log_scale.sum(-1)


def _affine_inverse(y: jax.Array, shift: jax.Array, log_scale: jax.Array) -> ValueAndLogDet:
    return (y - shift) * jnp.exp(-log_scale), -log_scale.sum(-1)


class Permute(Invertible):
    """`x[..., order]`.

    Args:
        order: Each of 0 to n - 1, once.
    """

    def __init__(self, order: Array | Sequence[int]):
        indices = np.asarray(order)
        is_integer_vector = indices.dtype.kind in "iu" and indices.ndim == 1
        if not is_integer_vector or sorted(indices) != list(range(len(indices))):
            raise BadValueError(f"order must hold each of 0 to n - 1 once, got {indices.tolist()}.")
        self.order = jnp.asarray(indices, jnp.int32)

    def forward_and_log_det(self, x: jax.Array) -> ValueAndLogDet:
        _require_features(self, x, self.order.shape[0])
        return _keeping_volume(jnp.take(x, self.order, axis=-1))

    def inverse_and_log_det(self, y: jax.Array) -> ValueAndLogDet:
        _require_features(self, y, self.order.shape[0])
        return _keeping_volume(jnp.take(y, jnp.argsort(self.order), axis=-1))
