"""`inputs`: a Hypothesis strategy of the arrays that break layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from layerseq.errors import require_count

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

ShapeOrStrategy: TypeAlias = "int | Sequence[int] | SearchStrategy[tuple[int, ...]]"

# exp overflows in float32 from 89, and a square underflows below 1e-19.
_FACTORS = (1e2, 1e4, 1e-6, 1e-20)
_SPECIAL_VALUES = (0.0, 1.0, -1.0)
_MOST_EDITS = 3
_INTEGERS = 4


def inputs(shape: ShapeOrStrategy, dtype: DTypeLike = float) -> "SearchStrategy[jax.Array]":
    """A Hypothesis strategy of finite arrays that favours zero rows, ties, and large and tiny values.

    >>> import hypothesis
    >>> x = hypothesis.find(testing.inputs((2, 3)), lambda x: not x.any(-1).all())
    >>> x[0].tolist()
    [0.0, 0.0, 0.0]

    A row lies along the last axis. A failure shrinks to normal draws with the fewest such changes.

    Args:
        shape: A shape, or a strategy of shapes.
        dtype: Any dtype of JAX. Integers lie from 0 to 3, so that they can serve as ids.
    """
    from hypothesis import strategies as st  # An extra, which the checks do not need.

    shapes = shapes_of(shape)

    @st.composite
    def arrays(draw: "DrawFn") -> jax.Array:
        size = draw(shapes)
        array = random_array(size, dtype, draw(st.integers(0, 2**16)), _INTEGERS)
        if array.size:
            rows = array.reshape(-1, size[-1] if size else 1)
            for _ in range(draw(st.integers(0, _MOST_EDITS))):
                _edit(draw, rows)
        return as_jax(array, dtype)

    return arrays()


def _edit(draw: "DrawFn", rows: np.ndarray) -> None:
    """One change, in place."""
    from hypothesis import strategies as st

    kinds = ["zero row", "tie", "constant row", "equal rows", "special value", "all zero"]
    has_floats = rows.dtype.kind in "fc"
    if has_floats:
        kinds += ["scaled row", "all scaled"]
    kind = draw(st.sampled_from(kinds))
    row = draw(st.integers(0, len(rows) - 1))
    if kind == "zero row":
        rows[row] = 0
    elif kind == "tie":  # for the largest, which is what pooling and softmax look at
        rows[row, rows[row].argmin()] = rows[row].max()
    elif kind == "constant row":
        rows[row] = rows[row, 0]
    elif kind == "equal rows":
        rows[:] = rows[row]
    elif kind == "special value":
        value = draw(st.sampled_from(_SPECIAL_VALUES))
        if not has_floats:  # Integers may serve as ids.
            value = abs(value)
        column = draw(st.integers(0, rows.shape[1] - 1))
        rows[row, column] = value
    elif kind == "all zero":
        rows[:] = 0
    else:
        part = rows[row] if kind == "scaled row" else rows
        factor = draw(st.sampled_from(_FACTORS))
        part *= factor / max(1, np.abs(part).max() / 10)  # Two edits must not multiply to a huge number.


def shapes_of(shape: ShapeOrStrategy) -> "SearchStrategy[tuple[int, ...]]":
    """The strategy for an argument that is a shape or a strategy."""
    from hypothesis import strategies as st

    if isinstance(shape, st.SearchStrategy):
        return shape
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return st.just(tuple(require_count("each size in shape", size, 0) for size in sizes))


def random_array(shape: tuple[int, ...], dtype: DTypeLike, seed: int, integers: int) -> np.ndarray:
    """Normal draws, or integers below `integers`, in NumPy's widest dtype of that kind."""
    random = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.asarray(random.normal(size=shape) + 1j * random.normal(size=shape))
    if jnp.issubdtype(dtype, jnp.floating):
        return np.asarray(random.normal(size=shape))
    return np.asarray(random.integers(2 if np.dtype(dtype) == bool else integers, size=shape))


def as_jax(array: np.ndarray, dtype: DTypeLike) -> jax.Array:
    """`array` in the dtype that JAX takes for `dtype`, and still finite."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        largest = float(jnp.finfo(dtype).max)
        array = np.clip(array, -largest, largest)
    return jnp.asarray(array.astype(dtype))
