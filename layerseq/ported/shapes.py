"""Pooling over the last axes, and reshaping."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from layerseq.errors import BadTypeError
from layerseq.ported.linear import Padding, Sizes, for_all_axes


class MaxPool(nnx.Module):
    """The maximum of each window. Of equal values, the first gets the gradient."""

    channels_first = True

    def __init__(self, window: Sizes, strides: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool):
        self.window = window
        self.strides = strides
        self.padding = padding
        self.dilation = dilation
        self.ceil_mode = ceil_mode

    def __call__(self, x: jax.Array) -> jax.Array:
        spans = tuple((size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True))
        padding = _padding(x, spans, self.strides, self.padding, self.ceil_mode)
        if spans == self.window:
            return _reduce(x, True, self.window, self.strides, padding)
        # JAX cannot differentiate the maximum of a dilated window, so each of its places is a slice.
        x = jnp.pad(x, for_all_axes(x, padding, (0, 0)), constant_values=_least(x))
        places = []
        for span, gap, stride, size in zip(
            spans, self.dilation, self.strides, x.shape[-len(spans) :], strict=True
        ):
            places.append([slice(start, start + size - span + 1, stride) for start in range(0, span, gap)])
        best, *others = [x[(..., *place)] for place in itertools.product(*places)]
        for other in others:
            best = jnp.where((other > best) | jnp.isnan(other), other, best)
        return best


class AvgPool(nnx.Module):
    """The mean of each window, or its sum over `divisor`."""

    channels_first = True

    def __init__(
        self,
        window: Sizes,
        strides: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None,
    ):
        self.window = window
        self.strides = strides
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor = divisor

    def __call__(self, x: jax.Array) -> jax.Array:
        padding = _padding(x, self.window, self.strides, self.padding, self.ceil_mode)
        sums = _reduce(_wide(require_floats(self, x)), False, self.window, self.strides, padding)
        divisor = self.divisor or self._counts(x.shape, sums.shape).astype(sums.dtype)
        return (sums / divisor).astype(x.dtype)

    def _counts(self, before: Sizes, after: Sizes) -> np.ndarray:
        """How many values each window has. What `ceil_mode` adds beyond the padding never counts."""
        counts = np.ones((), int)
        for axis in range(-len(self.window), 0):
            starts = np.arange(after[axis]) * self.strides[axis] - self.padding[axis]
            margin = self.padding[axis] if self.count_include_pad else 0
            stops = np.minimum(starts + self.window[axis], before[axis] + margin)
            counts = np.multiply.outer(counts, stops - np.maximum(starts, -margin))
        return counts


class AdaptivePool(nnx.Module):
    """The maximum or the mean of as many windows as `sizes` says. None keeps an axis as it is."""

    channels_first = True

    def __init__(self, sizes: tuple[int | None, ...], maximum: bool):
        self.sizes = sizes
        self.maximum = maximum

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x if self.maximum else _wide(require_floats(self, x))
        # From the last axis to the first, so that of equal maxima the first in memory gets the gradient.
        for back, count in enumerate(reversed(self.sizes), 1):
            y = self._along(y, -back, count or y.shape[-back])
        return y.astype(x.dtype)

    def _along(self, x: jax.Array, axis: int, count: int) -> jax.Array:
        size = x.shape[axis]
        if size % count == 0:
            return self._evenly(x, axis, size // count)
        pieces = []
        for number in range(count):
            start, stop = number * size // count, math.ceil((number + 1) * size / count)
            pieces.append(self._evenly(lax.slice_in_dim(x, start, stop, axis=axis), axis, stop - start))
        return jnp.concatenate(pieces, axis)

    def _evenly(self, x: jax.Array, axis: int, width: int) -> jax.Array:
        window = (width,) + (1,) * (-axis - 1)
        y = _reduce(x, self.maximum, window, window, ((0, 0),) * len(window))
        return y if self.maximum else y / width


class Flatten(nnx.Module):
    """Joins the axes from `first` to `last` into one."""

    def __init__(self, first: int, last: int):
        self.first = first
        self.last = last

    def __call__(self, x: jax.Array) -> jax.Array:
        return lax.collapse(x, self.first % x.ndim, self.last % x.ndim + 1)


class Unflatten(nnx.Module):
    """Splits one axis into several, of which one may have the size -1."""

    def __init__(self, axis: int, sizes: Sizes):
        self.axis = axis
        self.sizes = sizes

    def __call__(self, x: jax.Array) -> jax.Array:
        axis = self.axis % x.ndim
        return x.reshape(*x.shape[:axis], *self.sizes, *x.shape[axis + 1 :])


class Reshape(nnx.Module):
    """Gives `sizes`, of which one is -1, to the axes between the first `leading` and the last `trailing`."""

    def __init__(self, leading: int, sizes: Sizes, trailing: int):
        self.leading = leading
        self.sizes = sizes
        self.trailing = trailing

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[: self.leading], *self.sizes, *x.shape[x.ndim - self.trailing :])


def require_floats(layer: nnx.Module, x: jax.Array) -> jax.Array:
    """`x`, or an error if a result in its dtype would be cut to whole numbers."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise BadTypeError(
            f"a ported {type(layer).__name__} takes floats, as PyTorch's does, but got {x.dtype}. Cast the "
            'data, as with .astype("float32").'
        )
    return x


def _least(x: jax.Array) -> Any:
    dtype = jnp.result_type(x)
    return dtype.type(np.iinfo(dtype).min) if jnp.issubdtype(dtype, jnp.integer) else -np.inf


def _padding(x: jax.Array, spans: Sizes, strides: Sizes, margins: Sizes, ceil_mode: bool) -> Padding:
    """With `ceil_mode`, a last window may reach past the padding, unless it would begin there."""
    padding = []
    for size, span, stride, margin in zip(x.shape[-len(spans) :], spans, strides, margins, strict=True):
        room = size + 2 * margin - span
        extra = -room % stride
        if not ceil_mode or room + extra >= size + margin:
            extra = 0
        padding.append((margin, margin + extra))
    return tuple(padding)


def _reduce(x: jax.Array, maximum: bool, window: Sizes, strides: Sizes, padding: Padding) -> jax.Array:
    """The maximum or the sum of each window over the last axes."""
    settings = for_all_axes(x, window, 1), for_all_axes(x, strides, 1), for_all_axes(x, padding, (0, 0))
    if maximum:
        return lax.reduce_window(x, _least(x), lax.max, *settings)
    return lax.reduce_window(x, 0.0, lax.add, *settings)


def _wide(x: jax.Array) -> jax.Array:
    """A sum of 16-bit numbers would round or overflow."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
