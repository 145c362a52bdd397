"""`Mean`: a weighted mean that stays right across batches."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerseq.arrays import describe, is_array_type
from layerseq.errors import BadTypeError, BadValueError


@jax.tree_util.register_pytree_node_class
class Mean:
    """`sum(values * weights) / sum(weights)`, as the loss or a metric of `fit` and `evaluate`.

    >>> x, mask = jnp.array([1.0, 2.0, 6.0]), jnp.array([1, 0, 1])
    >>> loss_fn = lambda model, x, mask: ls.Mean(model(x), mask)
    >>> ls.evaluate(ls.Sequential(), loss_fn, (x, mask), batch_size=2)
    {'loss': 3.5}

    In validation and with `accumulate`, each batch counts by its sum of weights, so that they equal one
    large batch. It may be multiplied by a number, and a number such as a penalty may be added.

    Args:
        values: An array. Where its weight is zero, a NaN does not spoil the mean, but it spoils the gradient
            of whatever computed it. So fill in missing targets first, as with `jnp.nan_to_num`.
        weights: A mask or weights that broadcast to the values, with as many axes. By default all are 1.

    Attributes:
        value: The mean in this batch. It is 0 if all weights are, and NaN if one is negative.
        weight: The sum of the weights.

    Raises:
        BadValueError: If the weights do not fit the values.
    """

    __array_ufunc__ = None  # Makes `np.float32(2) * mean` reach __rmul__.

    def __init__(self, values: ArrayLike, weights: ArrayLike = 1):
        values, weights = jnp.asarray(values), jnp.asarray(weights)
        pairs = zip(weights.shape, values.shape, strict=False)
        if weights.ndim not in (0, values.ndim) or any(size not in (1, wanted) for size, wanted in pairs):
            raise BadValueError(
                f"Mean has values {describe(values)} and weights {describe(weights)}. Give the weights as "
                "many axes, each of that size or of 1, as in mask[..., None]."
            )
        dtype = jnp.promote_types(jnp.result_type(values, weights), jnp.float32)  # 16 bits lose small terms.
        weights = jnp.broadcast_to(weights, values.shape).astype(dtype)
        total = jnp.sum(jnp.where(weights != 0, values.astype(dtype), 0) * weights)
        self.weight: jax.Array = jnp.sum(weights)
        mean = total / jnp.where(self.weight == 0, 1, self.weight)
        # Weights that cancel in one batch could not be weighed against the others.
        self.value: jax.Array = jnp.where(jnp.any(weights < 0), jnp.nan, mean)

    def _with_value(self, value: jax.Array) -> "Mean":
        mean = copy.copy(self)
        mean.value = value
        return mean

    def __add__(self, number: ArrayLike) -> "Mean":
        return self._with_value(self.value + _scalar(number))

    def __sub__(self, number: ArrayLike) -> "Mean":
        return self._with_value(self.value - _scalar(number))

    def __mul__(self, number: ArrayLike) -> "Mean":
        return self._with_value(self.value * _scalar(number))

    def __rsub__(self, number: ArrayLike) -> "Mean":
        return -self + number

    def __truediv__(self, number: ArrayLike) -> "Mean":
        return self._with_value(self.value / _scalar(number))

    def __neg__(self) -> "Mean":
        return self._with_value(-self.value)

    __radd__ = __add__
    __rmul__ = __mul__

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return f"Mean(value={self.value}, weight={self.weight})"

    def tree_flatten(self) -> tuple[tuple[jax.Array, jax.Array], None]:
        """@private"""
        return (self.value, self.weight), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[jax.Array, jax.Array]) -> "Mean":
        """@private"""
        mean = object.__new__(cls)
        mean.value, mean.weight = children
        return mean


def _scalar(number: ArrayLike) -> ArrayLike:
    if not is_array_type(type(number)) or np.ndim(number):
        raise BadTypeError(
            f"a Mean combines with one number, got {describe(number)}. Two Means have weights of their own: "
            "add the values in one Mean, or take the `.value` of the second."
        )
    return number
