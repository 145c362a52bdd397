"""The initial weights of new units: random where they feed a unit, and zero where they read it.

So the model's output stays the same, and the units still get a gradient. The draws are NumPy's, seeded by a
JAX key, so that a new shape compiles nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Shape, is_inexact
from layerseq.containers.layers import NORMS
from layerseq.optim.moves import FRESH, Move
from layerseq.ported import linear
from layerseq.resizing.group import UnitGroup
from layerseq.resizing.places import ArrayPlace

_LINEAR = (nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose, nnx.Einsum)
_INITIAL_VALUES = {"bias": 0, "mean": 0, "scale": 1, "var": 1}
# The deviation of a standard normal that is cut off at 2, as in JAX's `variance_scaling`.
_TRUNCATED_DEVIATION = 0.87962566103423978


def is_drawn(group: UnitGroup, leaf: int) -> bool:
    """Whether new entries of an array are random: it is a kernel or a table, and no bias or statistic."""
    place = group.places[leaf]
    if isinstance(place.module, _LINEAR + NORMS) and place.name in _INITIAL_VALUES:
        return False
    if isinstance(place.module, _LINEAR) and place.name == "kernel":
        return True
    if leaf in group.roles.kernels:
        return True
    is_matrix = sum(size > 1 for size in group.traced.steps.shapes[leaf]) > 1
    return is_matrix and isinstance(place.variable, nnx.Param) and leaf not in group.roles.added


def has_incoming(group: UnitGroup) -> bool:
    """Whether some random weights feed the units. With tied weights, all may be outgoing too, and so zero."""
    axes = [(leaf, axis) for leaf in group.members if is_drawn(group, leaf) for axis in group.members[leaf]]
    if not axes:  # Nothing is drawn, so no tie can put it at zero.
        return True
    return not group.roles.outgoing.issuperset(axes)


class Fresh:
    """The new entries of one edit."""

    def __init__(self, group: UnitGroup, key: jax.Array):
        self._group = group
        self._random = np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel().tolist())
        self._outgoing = group.roles.outgoing
        if not has_incoming(group):  # With zeros on both sides, the units would never get a gradient.
            self._outgoing = set()

    def entries(self, leaf: int, old: np.ndarray, moves: Sequence[Move], shape: Shape) -> np.ndarray:
        """An array that broadcasts to the new `shape`. Only the positions of new units matter."""
        zeroed = [move for move in moves if (leaf, move.axis) in self._outgoing]
        if len(zeroed) == len(moves):
            return np.zeros(())
        values = np.array(np.broadcast_to(self._initial_values(leaf, old, moves, shape), shape))
        for axis, sources in zeroed:
            np.moveaxis(values, axis, 0)[sources == FRESH] = 0
        layer = self._group.places[leaf].module
        if isinstance(layer, linear.Embed) and layer.padding_idx is not None:
            values[layer.padding_idx] = 0  # That row never trains.
        return values

    def _initial_values(self, leaf: int, old: np.ndarray, moves: Sequence[Move], shape: Shape) -> np.ndarray:
        place, axes = self._group.places[leaf], tuple(move.axis for move in moves)
        if not is_inexact(old):  # a mask or a count
            return old.max(axes, keepdims=True)
        own = self._from_initializer(place, shape, old.dtype)
        if is_drawn(self._group, leaf):
            if own is not None and own.any():  # A kernel of zeros would leave the units dead.
                return own
            return self._draw(shape) * _deviation(place, old, shape, axes[-1])
        if own is not None:
            return own
        if isinstance(place.module, _LINEAR + NORMS) and place.name in _INITIAL_VALUES:
            return np.asarray(_INITIAL_VALUES[str(place.name)])
        if leaf in self._group.roles.added and isinstance(place.variable, nnx.Param):
            return np.zeros(())
        # Nothing tells how a user's scale or statistic began. Its mean is at least a value that it can have.
        return _wide(old).mean(axes, keepdims=True)

    def _from_initializer(self, place: ArrayPlace, shape: Shape, dtype: np.dtype) -> np.ndarray | None:
        """What the layer's `kernel_init` or the like gives, if it kept one."""
        initializer = getattr(place.module, f"{place.name}_init", None)
        if not callable(initializer):
            return None
        asked = shape
        if isinstance(place.module, nnx.LinearGeneral) and place.name == "kernel":
            fan_in = _fan_in(place.module, shape)  # Flax draws this kernel as a matrix, and reshapes it.
            asked = (fan_in, math.prod(shape) // fan_in)
        key = jax.random.key(int(self._random.integers(2**31)))
        return np.asarray(initializer(key, asked, dtype)).reshape(shape)

    def _draw(self, shape: Shape) -> np.ndarray:
        """A truncated normal with deviation 1."""
        values = self._random.standard_normal(math.prod(shape), np.float32)
        outside = np.flatnonzero(abs(values) > 2)
        while len(outside):
            values[outside] = self._random.standard_normal(len(outside), np.float32)
            outside = outside[abs(values[outside]) > 2]
        return values.reshape(shape) / _TRUNCATED_DEVIATION


def _deviation(place: ArrayPlace, old: np.ndarray, shape: Shape, axis: int) -> float:
    """The standard deviation of new entries: Flax's default in its layers, else that of the old entries."""
    if isinstance(place.module, _LINEAR):
        return _fan_in(place.module, shape) ** -0.5
    if isinstance(place.module, nnx.Embed):
        return shape[-1] ** -0.5
    present = float(np.sqrt(np.mean(abs(_wide(old)) ** 2)))
    return present or (math.prod(shape) / shape[axis]) ** -0.5


def _fan_in(layer: Any, shape: Shape) -> int:
    if isinstance(layer, nnx.LinearGeneral):
        return math.prod(shape[: -len(layer.out_features)][-len(layer.in_features) :])
    if isinstance(layer, nnx.Linear):
        return shape[-2]
    return math.prod(shape[-len(layer.kernel_shape) : -1])


def _wide(array: np.ndarray) -> np.ndarray:
    """NumPy would sum bfloat16 in bfloat16."""
    if np.iscomplexobj(array):
        return array
    return array.astype(np.float64)
