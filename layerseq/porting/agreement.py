"""Whether a layer's output equals PyTorch's, to rounding, with the channels first or last.

A fixed `allclose` would refuse a right port in 16 bits, or pass the wrong GELU in 32. So the tolerance
follows from the dtype and from the size of the values.
"""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, PyTree, is_inexact
from layerseq.training.data.conversion import map_leaves

# How many roundings apart two libraries may be. In float32 that is 2.4e-5, and the two GELUs differ by 5e-4.
_ROUNDINGS = 200
_ROUNDINGS_IN_16_BITS = 4  # The sums are made in float32, and rounded once.
_LEAST_SIZE = 0.05  # Near zero, functions such as GELU are right only in absolute terms.


def roundoff_of(dtypes: Iterable[np.dtype]) -> float:
    """The relative size of one rounding in the narrowest of these float dtypes."""
    return max(float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps) for dtype in dtypes)


def default_rtol(roundoff: float) -> float:
    is_narrow = roundoff > np.finfo(np.float32).eps
    return roundoff * (_ROUNDINGS_IN_16_BITS if is_narrow else _ROUNDINGS)


def arrays_in(tree: PyTree) -> list[Array]:
    """The arrays of a tree, with those of a mapping in its own order."""
    leaves: list[object] = []
    map_leaves(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]


def pairs_of(actual: PyTree, expected: PyTree) -> list[tuple[Array, Array]]:
    """The arrays that both outputs have, by key or in order. PyTorch's layers often return more."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        return [pair for key in expected if key in actual for pair in pairs_of(actual[key], expected[key])]
    return list(zip(arrays_in(actual), arrays_in(expected), strict=False))


def layouts_of(expected: Array) -> list[np.ndarray]:
    """One of PyTorch's arrays as it is, and with its channels last if it has spatial axes."""
    array = np.asarray(expected)
    if array.ndim < 3:
        return [array]
    return [array, np.moveaxis(array, 1, -1)]


def forms_of(expected: Array, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The layouts of `expected` that have this shape, give or take axes of size 1."""
    long_axes = tuple(size for size in shape if size != 1)
    return [form.reshape(shape) for form in layouts_of(expected) if form.squeeze().shape == long_axes]


def gap(actual: Array, expected: Array) -> np.ndarray:
    """How far apart the entries are. Equal infinities are not apart, and a NaN is infinitely far."""
    one, other = _wide(actual), _wide(expected)
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(np.abs(one - other), nan=np.inf, posinf=np.inf)
    return np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, distance)


def excess(actual: Array, expected: Array, inputs: PyTree, rtol: float) -> np.ndarray:
    """How far each entry is beyond its tolerance: `rtol` times the sum of its own size and a typical one."""
    gaps = gap(actual, expected)
    if not is_inexact(expected) or not gaps.any():
        return gaps
    sizes = _sizes(expected)
    floats = [array for array in arrays_in(inputs) if is_inexact(array)]
    largest_input = max((_sizes(array).max(initial=0) for array in floats), default=0)
    least = _LEAST_SIZE * min(largest_input, 1)
    return np.maximum(gaps - rtol * (sizes + max(typical_size(sizes, gaps > 0), least)), 0)


def typical_size(values: np.ndarray, differs: np.ndarray) -> float:
    """The typical size of the entries that differ: for normal ones, about their median.

    It is read from the smallest tenth, so that a mask of -1e9 sets no tolerance, even if it covers most.
    """
    return 5 * float(np.quantile(values[differs], 0.1, method="lower"))


def perturbed(inputs: PyTree, roundoff: float, seed: int) -> PyTree:
    """The inputs, with each float off by one or two roundings."""
    generator = np.random.default_rng(seed)

    def perturb(leaf: object) -> object:
        if not isinstance(leaf, jax.Array | np.ndarray) or not is_inexact(leaf):
            return leaf
        roundings = generator.choice([-1, 1], leaf.shape) * generator.uniform(1, 2, leaf.shape)
        return jnp.asarray(_wide(leaf) * (1 + roundoff * roundings), jnp.result_type(leaf))

    return jax.tree.map(perturb, inputs)


def _wide(array: Array) -> np.ndarray:
    return np.asarray(array).astype(complex if jnp.iscomplexobj(array) else float)


def _sizes(array: Array) -> np.ndarray:
    return np.nan_to_num(np.abs(_wide(array)), nan=0, posinf=0)
