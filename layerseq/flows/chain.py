"""Runs an invertible layer, or a Sequential of them, in either direction."""

import functools
import inspect
from typing import Any, Protocol, TypeGuard

import jax
import jax.numpy as jnp

from layerseq import paths
from layerseq.arrays import describe
from layerseq.containers.keywords import Accepted, Router, accepted, require_among, union
from layerseq.containers.layer_list import stored
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError
from layerseq.paths import Keywords, unwrapped

ValueAndLogDet = tuple[jax.Array, jax.Array]


class TwoWay(Protocol):
    """A layer that runs in either direction. Its methods may take keywords too."""

    def forward_and_log_det(self, x: jax.Array, /) -> ValueAndLogDet: ...

    def inverse_and_log_det(self, y: jax.Array, /) -> ValueAndLogDet: ...


# The layers in a Sequential must be bijections too, which only `require_invertible` can check.
Bijection = TwoWay | Sequential

_FORWARD = "forward_and_log_det"
_INVERSE = "inverse_and_log_det"
_METHODS = (_FORWARD, _INVERSE)


def forward(layer: Bijection, x: jax.Array, **kwargs: Any) -> ValueAndLogDet:
    """`layer(x)`, and the log of the absolute determinant of its Jacobian over the last axis.

    >>> y, log_det = flows.forward(ls.Sequential(flows.Cumsum(), flows.Permute([2, 1, 0])), jnp.ones(3))
    >>> y.tolist(), float(log_det)
    ([3.0, 2.0, 1.0], 0.0)

    Args:
        layer: An invertible layer, or a Sequential of them.
        x: Vectors along the last axis.
        **kwargs: Each goes to the layers and coupling nets that take it, by name or as `**kwargs`.

    Raises:
        BadTypeError: If a layer is not invertible, or none takes a keyword.
    """
    return _start(layer, x, kwargs, backwards=False)


def inverse(layer: Bijection, y: jax.Array, **kwargs: Any) -> ValueAndLogDet:
    """The `x` that `layer` maps to `y`, and the log-determinant of that inverse map.

    >>> flows.inverse(flows.Cumsum(), jnp.array([1.0, 3.0, 6.0]))[0].tolist()
    [1.0, 2.0, 3.0]

    Args:
        layer: An invertible layer, or a Sequential of them.
        y: Vectors along the last axis.
        **kwargs: As for `forward`.

    Raises:
        BadTypeError: If a layer is not invertible, or none takes a keyword.
    """
    return _start(layer, y, kwargs, backwards=True)


def require_invertible(layer: object, parts: paths.Parts = ()) -> None:
    """Raises, with its path, if `layer` or a layer in it has no inverse."""
    if _is_chain(layer):
        for label, inner in zip(paths.labels_of(layer), layer, strict=True):
            require_invertible(inner, (*parts, label))
        return
    missing = [method for method in _METHODS if not hasattr(layer, method)]
    if not missing:
        return
    name = paths.name_of(layer)
    if parts:
        name = f"layer '{paths.join(parts)}' ({name})"
    raise BadTypeError(f"{name} is not invertible: it has no {' and no '.join(missing)}.")


def _is_chain(layer: object) -> TypeGuard[Sequential]:
    """A subclass of Sequential with a call of its own is no plain chain."""
    return isinstance(layer, Sequential) and inspect.unwrap(type(layer).__call__) is Sequential.__call__


def _start(layer: Bijection, value: jax.Array, kwargs: Keywords, *, backwards: bool) -> ValueAndLogDet:
    require_invertible(layer)
    require_among(_keywords(layer), kwargs, layer)
    value = jnp.asarray(value)
    if not value.ndim:
        raise BadValueError(
            "a flow works on the last axis, but got a scalar. Pass an array of shape (..., 1)."
        )
    dtype = value.dtype if jnp.issubdtype(value.dtype, jnp.inexact) else float
    value = value.astype(dtype)  # It also drops a weak type, so that the carry has one type throughout.
    log_det = jnp.zeros(value.shape[:-1], value.dtype)
    return _step(backwards, kwargs, (value, log_det), layer)


def _keywords(layer: Bijection, methods: tuple[str, ...] = _METHODS) -> Accepted:
    """The keywords that these methods of a layer take, or those of any layer in it."""
    if _is_chain(layer):
        return union(_keywords(inner, methods) for inner in layer)
    own = union(accepted(getattr(layer, method)) for method in methods)
    if isinstance(layer, Invertible):  # Its `**kwargs` only hands keywords on.
        return union([own.named(), layer._keywords()])
    return own


def _step(backwards: bool, kwargs: Keywords, carry: ValueAndLogDet, layer: Bijection) -> ValueAndLogDet:
    if _is_chain(layer):
        chain = layer[::-1] if backwards else layer
        return chain.differentiable_reduce(carry, functools.partial(_step, backwards, kwargs))
    method = _INVERSE if backwards else _FORWARD
    if kwargs:
        kwargs = _keywords(layer, (method,)).share_of(kwargs)
    value, total = carry
    value, log_det = getattr(layer, method)(value, **kwargs)
    if jnp.shape(log_det) not in ((), total.shape):
        raise BadValueError(
            f"a log-determinant has one number per event, of shape {total.shape}; got {describe(log_det)}. "
            "Sum it over the last axis."
        )
    return value, total + log_det


class Invertible(Router):
    """The base of the built-in invertible layers: a call goes forward."""

    def __call__(self: TwoWay, x: jax.Array, **kwargs: Any) -> jax.Array:
        return forward(self, x, **kwargs)[0]

    def _receivers(self) -> list[Any]:
        return []


class Inverse(Invertible):
    """An invertible layer or chain, with its two directions exchanged.

    >>> flows.Inverse(flows.Cumsum())(jnp.array([1.0, 3.0, 6.0])).tolist()
    [1.0, 2.0, 3.0]

    Args:
        layer: An invertible layer, or a Sequential of them.
    """

    def __init__(self, layer: Bijection):
        require_invertible(layer)
        self.layer = unwrapped(stored(layer, "the layer of Inverse"))

    def _keywords(self) -> Accepted:
        return _keywords(self.layer)

    def forward_and_log_det(self, x: jax.Array, **kwargs: Any) -> ValueAndLogDet:
        return inverse(self.layer, x, **kwargs)

    def inverse_and_log_det(self, y: jax.Array, **kwargs: Any) -> ValueAndLogDet:
        return forward(self.layer, y, **kwargs)
