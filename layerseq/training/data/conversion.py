"""Turns the arrays that people have into the arrays that JAX takes, or says why it cannot."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, PyTree, describe, is_key, is_on_host
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.data import rounding
from layerseq.upstream.packages import is_a

_ALIGNMENT = 64


def is_sparse(value: object) -> bool:
    """Whether `value` is a sparse matrix or array of SciPy."""
    return is_a(value, "scipy") and hasattr(value, "toarray")


def as_array(value: Any, name: str) -> Any:
    """`value` in NumPy if it is an array of NumPy, PyTorch or pandas, or a column; else as it is."""
    if isinstance(value, jax.Array | str | bytes):
        return value
    if is_sparse(value):
        value = value.toarray()
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise BadTypeError(
            f"{name} has a masked array, and JAX has no masks. "
            "Pass array.filled(...), and the mask beside it."
        )
    if is_a(value, "torch") and hasattr(value, "detach"):
        value = value.detach().cpu()
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype.startswith(("bfloat16", "float8")):  # PyTorch does not know that NumPy has these.
            value = value.float().numpy().astype(jnp.dtype(dtype))
    if isinstance(value, Sequence) and not isinstance(value, list | tuple):
        value = np.asarray(value[:])
    if not hasattr(value, "__array__"):
        return value
    labels = labels_of(value)
    if labels is not None and not is_a(value, "pandas"):
        _require_numbers(value, labels, name)
    array = value if isinstance(value, np.memmap) else np.asarray(value)
    # pandas gives objects or times if any column is not numeric, so only then must each be looked at.
    if array.dtype.kind in "OMm" and hasattr(value, "iloc"):
        frame = value.to_frame() if labels is None else value
        _require_numbers(frame, tuple(frame.columns), name)
        array = value.to_numpy(dtype=float)
    if array.dtype.names:
        raise BadTypeError(
            f"{name} has a structured array. "
            f"Pass its fields apart, as in (array[{array.dtype.names[0]!r}], ...)."
        )
    if array.dtype.kind in "OSUMm":
        raise BadTypeError(
            f"{name} has an array of dtype {array.dtype}. JAX takes numbers and Booleans only."
        )
    if labels is not None:
        rounding.require_distinct_integers(array, name, labels, functools.partial(_column, value, labels))
    elif array.ndim == 1 and hasattr(value, "iloc") and value.name is not None:
        labels = (value.name,)
    rounding.require_variation(array, name, labels)
    return array


def labels_of(value: Any) -> tuple[Hashable, ...] | None:
    """The names of the columns, if `value` is a frame of pandas or Polars, or a table of Arrow."""
    if hasattr(type(value), "column_names") and is_a(value, "pyarrow"):
        return tuple(value.column_names)
    if hasattr(type(value), "columns") and (is_a(value, "pandas") or is_a(value, "polars")):
        return tuple(value.columns)
    return None


def batch_of(arguments: PyTree, name: str) -> PyTree:
    """A ready batch with its arrays in NumPy. A rectangular list of numbers is an array too."""

    def convert(value: Any) -> Any:
        if not isinstance(value, list):
            return as_array(value, name)
        try:
            array = np.asarray(value)
        except ValueError:  # It is ragged, and stays a list of lists.
            array = np.empty(0)
        if array.size and array.dtype.kind in "biufc":
            return as_array(array, name)
        return map_leaves(lambda item: as_array(item, name), value)

    return map_leaves(convert, arguments, lambda node: isinstance(node, list) and _has_only_numbers(node))


def _has_only_numbers(items: Sequence[object]) -> bool:
    for item in items:
        if isinstance(item, int | float | complex | np.number | np.bool_):
            continue
        is_row = isinstance(item, list) or type(item) is tuple
        if not (is_row and _has_only_numbers(item)):  # type: ignore[arg-type]
            return False
    return True


def column_of(value: object, name: str, stream: bool) -> Array:
    """One of the user's arrays, in a form that batches can be cut from."""
    try:
        array = as_array(np.asarray(value) if isinstance(value, list) else value, name)
    except BadValueError:  # Our own, which says more.
        raise
    except ValueError as error:
        raise BadValueError(f"{name} has a list that is no rectangular array: {error}") from None
    if not np.ndim(array):
        raise BadValueError(f"{name} has {describe(value)}, with no axis of examples to cut batches from.")
    if not isinstance(array, np.memmap):  # A file is checked batch by batch, as it is read.
        require_fitting(array, name)
    if isinstance(array, np.ndarray) or is_key(array):
        return array
    is_on_one_device = (
        isinstance(array, jax.Array) and array.sharding.num_devices == 1 and not is_on_host(array)
    )
    if is_on_one_device and not stream:  # `Placement` moves it if the model is elsewhere.
        return array
    return np.asarray(array)


def common_length(lengths: Sequence[int], name: str) -> int:
    """The number of examples in arrays of these lengths."""
    if len(set(lengths)) > 1:
        raise BadValueError(
            f"the arrays in {name} have unequal lengths {lengths}; each needs one row per example."
        )
    return max(lengths, default=0)


def _column(frame: Any, labels: Sequence[Hashable], number: int) -> Any:
    """One column, as the frame's own library has it."""
    return frame.iloc[:, number] if hasattr(frame, "iloc") else frame[labels[number]]


def _require_numbers(frame: Any, labels: Sequence[Hashable], name: str) -> None:
    """Looks at each column by itself. Polars and Arrow would turn a date beside floats into a number."""
    for number, label in enumerate(labels):
        column = _column(frame, labels, number)
        if hasattr(column, "iloc"):
            is_numeric = column.dtype.kind in "biuf"
        else:
            first = np.asarray(column[:1])
            is_numeric = first.dtype.kind in "biuf" or all(isinstance(x, Decimal | None) for x in first.flat)
        if not is_numeric:
            fault = f"has the dtype {column.dtype if hasattr(column, 'dtype') else column.type}"
        elif hasattr(column, "iloc") and column.isna().any():
            fault = "has missing values"
        else:
            continue
        raise BadTypeError(f"the column {label!r} of {name} {fault}. JAX takes numbers and Booleans only.")


def narrow_dtype(array: Array) -> np.dtype:
    """The dtype that JAX will give an array."""
    if not isinstance(array, np.ndarray):
        return array.dtype
    return jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))


def require_fitting(array: Array, name: str) -> None:
    """Raises if JAX would wrap some of an array's integers around."""
    dtype = narrow_dtype(array)
    if dtype != array.dtype and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            raise BadValueError(
                f"{name} has integers that do not fit in {dtype}. Rescale them, or set jax_enable_x64."
            )


def narrowed(array: Array, name: str) -> Array:
    """An array in the dtype that JAX will give it."""
    if not isinstance(array, np.ndarray):
        return array
    require_fitting(array, name)
    with np.errstate(over="ignore"):  # An infinite input shows as a divergence.
        return np.asarray(array).astype(narrow_dtype(array), copy=False)


def to_device(array: Array, device: jax.Device | None, length: int) -> jax.Array:
    """An array on `device`, or else on its own or the default one. Later writes to it do not show there.

    A NumPy array gets further rows, which are never to be read, up to `length`.
    """
    if not isinstance(array, np.ndarray):
        return jax.device_put(array, device)
    # On a CPU, JAX takes aligned memory as it is. NumPy copies several times faster, into huge pages.
    size = length * array[0].nbytes
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = memory[start : start + size].view(array.dtype).reshape(length, *array.shape[1:])
    aligned[: len(array)] = array
    return jax.device_put(aligned, device, may_alias=True)


def map_leaves(
    function: Callable[[Any], Any], tree: PyTree, is_leaf: Callable[[Any], bool] = lambda node: False
) -> PyTree:
    """Like `jax.tree.map`, but mappings become dicts and keep their order."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item, is_leaf) for key, item in tree.items()}

    def visit(node: Any) -> Any:
        return map_leaves(function, node, is_leaf) if isinstance(node, Mapping) else function(node)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Mapping) or is_leaf(node))


def lengths_in(batch: PyTree) -> list[int]:
    """The length of each array, and of each list of numbers or strings, in a batch."""
    lengths = []
    for leaf in jax.tree.leaves(batch, is_leaf=_is_column):
        fields = Chunk.fields_of(leaf)
        if fields is not None:
            lengths += lengths_in(fields)
        elif _is_column(leaf) or np.ndim(leaf):
            lengths.append(len(leaf))
    return lengths


def _is_column(node: object) -> bool:
    if not isinstance(node, list):
        return False
    return all(isinstance(item, int | float | str | np.generic) or _is_column(item) for item in node)
