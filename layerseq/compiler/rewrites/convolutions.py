"""Convolutions as the one kind for which XLA has quick code: two dimensions, one group, channels last.

XLA changes the layout by itself only outside loops (jax-ml/jax issue 12868). `fit` and each pack are loops.
The gradients of a convolution are convolutions too. In that of the kernel, the "kernel" is the large
cotangent and the result is small, and the batch and the channels have changed places.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerseq.compiler.rewrites.windows import Padding, Window, padded
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Equation

# Each entry of a depthwise kernel adds to the compilation. At 11x11, a call takes 0.5 ms in place of 30.
_MOST_SHIFTS = 256


class _Geometry(NamedTuple):
    """How a kernel slides over an image, along the spatial axes."""

    window: Window
    padding: Padding
    dilations: Sequence[int]  # of the image
    options: dict[str, Any]  # the precision and the dtype of the sums

    def extended(self, image: jax.Array) -> jax.Array:
        """The image with its zeros."""
        return padded(image, 0, [(0, 0), *self.padding, (0, 0)], [1, *self.dilations, 1])


def convolution(equation: Equation, operands: Sequence[jax.Array]) -> jax.Array:
    """The same result, computed with the channels last."""
    params, (result,) = equation.params, jaxprs.types_of(equation.outvars)
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    image = lax.transpose(operands[0], _channels_last(image_axes))
    kernel = lax.transpose(operands[1], (*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    positions = tuple(result.shape[axis] for axis in result_axes[2:])
    window = Window(kernel.shape[:-2], params["rhs_dilation"], positions, params["window_strides"])
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    geometry = _Geometry(window, params["padding"], params["lhs_dilation"], options)

    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    wide = jnp.promote_types(result.dtype, np.float32)  # A convolution adds in at least 32 bits.
    if groups > 1 and kernel.shape[-2] == 1 and math.prod(window.shape) <= _MOST_SHIFTS:
        output = _depthwise(image.astype(wide), kernel.astype(wide), geometry)
    elif batch_groups > 1 and len(image) == batch_groups and math.prod(positions) <= _MOST_SHIFTS:
        output = _depthwise_gradient(image.astype(wide), kernel.astype(wide), geometry)
    elif batch_groups > 1:
        output = _group_by_group(_split(image, 0, batch_groups), kernel, geometry)
    elif groups > 1:
        output = _group_by_group(_split(image, image.ndim - 1, groups), kernel, geometry)
    else:
        output = _one_group(image, kernel, geometry)
    return lax.transpose(output.astype(result.dtype), np.argsort(_channels_last(result_axes)).tolist())


def _channels_last(axes: Sequence[int]) -> tuple[int, ...]:
    batch, channels, *spatial = axes
    return batch, *spatial, channels


def _split(array: jax.Array, axis: int, groups: int) -> jax.Array:
    """The groups that lie along an axis, along a new first one."""
    return jnp.moveaxis(array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :]), axis, 0)


def _group_by_group(images: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    kernels = _split(kernel, kernel.ndim - 1, len(images))
    outputs = lax.map(lambda pair: _one_group(pair[0], pair[1], geometry), (images, kernels))
    return jnp.moveaxis(outputs, 0, -2).reshape(*outputs.shape[1:-1], -1)


def _one_group(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    window = geometry.window
    is_dilated = max(geometry.dilations, default=1) > max(window.dilations, default=1) == 1
    if is_dilated and math.prod(window.shape) > math.prod(window.positions):
        return _exchanged(image, kernel, geometry)
    if math.prod(window.positions) == 1:
        return _one_product(image, kernel, geometry)
    if len(window.shape) > 2:
        return _without_first_axis(image, kernel, geometry)
    if np.min(geometry.padding) < 0:  # Under JAX 0.10, XLA's quick code then gives wrong sums.
        image, rank = geometry.extended(image), len(window.shape)
        geometry = geometry._replace(padding=[(0, 0)] * rank, dilations=[1] * rank)
    last = image.ndim - 1
    axes = 0, last, *range(1, last)
    layout = lax.ConvDimensionNumbers(axes, (last, last - 1, *range(last - 1)), axes)
    sliding = window.strides, geometry.padding, geometry.dilations, window.dilations
    return lax.conv_general_dilated(image, kernel, *sliding, layout, **geometry.options)


def _one_product(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """With one position, as for the gradient of a 1x1 kernel, the result is a product of two matrices."""
    (part,) = _slices(geometry.extended(jnp.swapaxes(image, 0, -1)), geometry.window.swapped(), len(image))
    left, right = (array.reshape(-1, array.shape[-1]) for array in (part, jnp.moveaxis(kernel, -2, 0)))
    product = lax.dot_general(left, right, (((0,), (0,)), ((), ())), **geometry.options)
    return product.reshape(len(image), *geometry.window.positions, -1)


def _exchanged(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """Slides the image over the kernel, backwards. That skips the zeros between the image's entries."""
    window, lengths = geometry.window, image.shape[1:-1]
    padding = []
    for axis, (low, _) in enumerate(geometry.padding):
        travel = (window.positions[axis] - 1) * window.strides[axis]
        overhang = (lengths[axis] - 1) * geometry.dilations[axis] - (window.shape[axis] - 1)
        padding.append((travel - low, low + overhang))
    exchanged = geometry._replace(
        window=window._replace(shape=lengths, dilations=geometry.dilations),
        padding=padding,
        dilations=window.dilations,
    )
    output = _one_group(jnp.moveaxis(kernel, -1, 0), jnp.moveaxis(image, 0, -1), exchanged)
    return jnp.flip(jnp.swapaxes(output, 0, -1), range(1, image.ndim - 1))


def _without_first_axis(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """Along the first axis, the window's positions become examples and its entries become channels."""
    size, dilation, positions, stride = (values[0] for values in geometry.window)
    others = len(geometry.padding) - 1
    first = geometry._replace(
        padding=[geometry.padding[0], *[(0, 0)] * others], dilations=[geometry.dilations[0], *[1] * others]
    )
    planes = stride * np.arange(positions)[:, None] + dilation * np.arange(size)
    image = jnp.moveaxis(first.extended(image).at[:, planes].get(mode="promise_in_bounds"), 2, -2)
    kernel = jnp.moveaxis(kernel, 0, -3)
    window = Window._make(values[1:] for values in geometry.window)
    output = _one_group(
        image.reshape(-1, *image.shape[2:-2], size * image.shape[-1]),
        kernel.reshape(*window.shape, -1, kernel.shape[-1]),
        _Geometry(window, geometry.padding[1:], geometry.dilations[1:], geometry.options),
    )
    return output.reshape(-1, positions, *output.shape[1:])


def _slices(image: jax.Array, window: Window, channels: int) -> list[jax.Array]:
    """What each entry of the window passes over, with each channel repeated to make so many."""
    if channels != image.shape[-1]:
        image = jnp.repeat(image, channels // image.shape[-1], -1)
    shape, dilations, positions, strides = window
    whole = Window((1, *shape, 1), (1, *dilations, 1), (len(image), *positions, channels), (1, *strides, 1))
    return whole.slices(image)


def _depthwise(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """A sum of shifted products."""
    channels = kernel.shape[-1]
    weights = kernel.reshape(-1, *[1] * (image.ndim - 1), channels)
    parts = _slices(geometry.extended(image), geometry.window, channels)
    return functools.reduce(lax.add, map(lax.mul, parts, weights))


def _depthwise_gradient(image: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """Each of the result's few entries is one sum of products."""
    channels, cotangent = kernel.shape[-1], jnp.moveaxis(kernel, -2, 0)
    parts = _slices(geometry.extended(jnp.swapaxes(image, 0, -1)), geometry.window.swapped(), channels)
    sums = [lax.mul(part, cotangent).reshape(-1, channels).sum(0) for part in parts]
    return jnp.stack(sums).reshape(1, *geometry.window.positions, channels)
