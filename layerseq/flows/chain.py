"""Runs an invertible layer, or a Sequential of them, in either direction."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import describe
from layerseq.containers.layer_list import stored, unwrapped
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError

_METHODS = ("forward_and_log_det", "inverse_and_log_det")


def forward(layer: Any, x: Any) -> tuple[jax.Array, jax.Array]:
    """`layer(x)`, and the log of the absolute determinant of its Jacobian over the last axis.

    >>> y, log_det = flows.forward(ls.Sequential(flows.Cumsum(), flows.Permute([2, 1, 0])), jnp.ones(3))
    >>> y.tolist(), float(log_det)
    ([3.0, 2.0, 1.0], 0.0)
    """
    return _start(layer, x, _forward_step)


def inverse(layer: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """The `x` that `layer` maps to `y`, and the log-determinant of that inverse map.

    >>> flows.inverse(flows.Cumsum(), jnp.array([1.0, 3.0, 6.0]))[0].tolist()
    [1.0, 2.0, 3.0]
    """
    return _start(layer, y, _inverse_step)


def require_invertible(layer: Any, parts: paths.Parts = ()) -> None:
    """Raises, with its path, if `layer` or a layer in it has no inverse."""
    if _is_chain(layer):
        for label, inner in zip(paths.labels_of(layer), layer, strict=True):
            require_invertible(inner, (*parts, label))
    elif missing := [method for method in _METHODS if not hasattr(layer, method)]:
        place = f"layer '{paths.join(parts)}' ({paths.name_of(layer)})" if parts else paths.name_of(layer)
        raise BadTypeError(f"{place} is not invertible: it has no {' and no '.join(missing)}.")


def _is_chain(layer: Any) -> bool:
    """A subclass of Sequential with a call of its own is no plain chain."""
    return isinstance(layer, Sequential) and inspect.unwrap(type(layer).__call__) is Sequential.__call__


def _start(layer: Any, value: Any, step: Any) -> tuple[jax.Array, jax.Array]:
    require_invertible(layer)
    value = jnp.asarray(value)
    if not value.ndim:
        raise BadValueError(
            "a flow works on the last axis, but got a scalar. Pass an array of shape (..., 1)."
        )
    value = value.astype(value.dtype if jnp.issubdtype(value.dtype, jnp.inexact) else float)
    return step((value, jnp.zeros(value.shape[:-1], value.dtype)), layer)


def _forward_step(carry: tuple[Any, Any], layer: Any) -> tuple[Any, Any]:
    if _is_chain(layer):
        return layer.differentiable_reduce(carry, _forward_step)
    return _add(carry[1], *layer.forward_and_log_det(carry[0]))


def _inverse_step(carry: tuple[Any, Any], layer: Any) -> tuple[Any, Any]:
    if _is_chain(layer):
        return layer[::-1].differentiable_reduce(carry, _inverse_step)
    return _add(carry[1], *layer.inverse_and_log_det(carry[0]))


def _add(total: jax.Array, value: jax.Array, log_det: Any) -> tuple[jax.Array, jax.Array]:
    if jnp.shape(log_det) not in ((), total.shape):
        raise BadValueError(
            f"a log-determinant has one number per event, of shape {total.shape}; got {describe(log_det)}. "
            "Sum it over the last axis."
        )
    return value, total + log_det


class Invertible(nnx.Module):
    """The base of the built-in invertible layers: a call goes forward."""

    def __call__(self, x: Any) -> jax.Array:
        return forward(self, x)[0]


class Inverse(Invertible):
    """An invertible layer or chain, with its two directions exchanged.

    >>> flows.Inverse(flows.Cumsum())(jnp.array([1.0, 3.0, 6.0])).tolist()
    [1.0, 2.0, 3.0]
    """

    def __init__(self, layer: Any):
        require_invertible(layer)
        self.layer = unwrapped(stored(layer, "the layer of Inverse"))

    def forward_and_log_det(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return inverse(self.layer, x)

    def inverse_and_log_det(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return forward(self.layer, y)
