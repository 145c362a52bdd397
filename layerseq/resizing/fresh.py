"""The initial weights of new units: random where they feed a unit, and zero where they read it.

So the model's output stays the same, and the units still get a gradient. The draws are NumPy's, seeded by a
JAX key, so that a new shape compiles nothing.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Leaf, Shape
from layerseq.containers.layers import NORMS
from layerseq.errors import BadValueError
from layerseq.optim.moves import FRESH, Move
from layerseq.ported import linear
from layerseq.resizing.group import UnitGroup
from layerseq.resizing.layouts import NO_UNIT, labels_of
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


def with_donors(group: UnitGroup, leaves: Sequence[Leaf], count: int, sources: np.ndarray) -> np.ndarray:
    """`sources` for the fixed arrays. A unit that is reset keeps its entries; a new one copies another's.

    The old ones take turns, but for any that such an array turns off altogether.
    """
    is_on = np.ones(count, bool)
    for leaf in filter(group.is_fixed, group.members):
        for axis, layout in group.members[leaf].items():
            is_on &= squares_by_unit(leaves[leaf], axis, labels_of(layout, count)) > 0
    positions = np.arange(len(sources))
    donors = np.flatnonzero(is_on) if is_on.any() else np.arange(count)
    own = np.where(positions < count, positions, donors[(positions - count) % len(donors)])
    return np.where(sources == FRESH, own, sources)


def squares_by_unit(array: Leaf, axis: int, labels: np.ndarray) -> np.ndarray:
    """For each unit, the sum of the squares of its entries."""
    sizes = np.moveaxis(abs(_wide(np.asarray(array))), axis, 0).reshape(len(labels), -1)
    has_unit = labels != NO_UNIT
    return np.bincount(labels[has_unit], (sizes**2).sum(1)[has_unit])


class Fresh:
    """The new entries of one edit's parameters and statistics."""

    def __init__(self, group: UnitGroup, key: jax.Array, init: nnx.Initializer | None):
        self._group = group
        self._init = init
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
        if is_drawn(self._group, leaf):
            if self._init is not None:
                return self._from_init(self._init, place, shape, old.dtype)
            return self._draw(shape) * _deviation(old, shape, axes[-1])
        if isinstance(place.module, _LINEAR + NORMS) and place.name in _INITIAL_VALUES:
            return np.asarray(_INITIAL_VALUES[str(place.name)])
        if leaf in self._group.roles.added and self._group.is_parameter(leaf):
            return np.zeros(())
        # Nothing tells how a user's scale or statistic began. Its mean is at least a value that it can have.
        return _wide(old).mean(axes, keepdims=True)

    def _from_init(
        self, init: nnx.Initializer, place: ArrayPlace, shape: Shape, dtype: np.dtype
    ) -> np.ndarray:
        asked, layer = shape, place.module
        if isinstance(layer, nnx.LinearGeneral):  # Flax draws this kernel as a matrix, and reshapes it.
            fan_in = math.prod(shape[: -len(layer.out_features)][-len(layer.in_features) :])
            asked = (fan_in, math.prod(shape) // fan_in)
        values = np.asarray(init(jax.random.key(int(self._random.integers(2**31))), asked, dtype))
        if values.shape != asked:
            raise BadValueError(
                f"init gave the shape {values.shape} for '{place.path}', in place of {asked}."
            )
        return values.reshape(shape)

    def _draw(self, shape: Shape) -> np.ndarray:
        """A truncated normal with deviation 1."""
        values = self._random.standard_normal(math.prod(shape), np.float32)
        outside = np.flatnonzero(abs(values) > 2)
        while len(outside):
            values[outside] = self._random.standard_normal(len(outside), np.float32)
            outside = outside[abs(values[outside]) > 2]
        return values.reshape(shape) / _TRUNCATED_DEVIATION


def _deviation(old: np.ndarray, shape: Shape, axis: int) -> float:
    """The root mean square of the old entries, but for zeros, which a mask or an edit has put there."""
    count = np.count_nonzero(old)
    if not count:
        return (math.prod(shape) / shape[axis]) ** -0.5
    return float(np.sqrt(np.sum(abs(_wide(old)) ** 2) / count))


def _wide(array: np.ndarray) -> np.ndarray:
    """NumPy would sum bfloat16 in bfloat16."""
    if np.iscomplexobj(array):
        return array
    return array.astype(np.float64)
