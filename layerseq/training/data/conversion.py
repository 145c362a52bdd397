"""Turns the arrays that people have into the arrays that JAX takes, or says why it cannot."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, PyTree, describe, is_key, is_on_host
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError
from layerseq.upstream.packages import package_of

_ALIGNMENT = 64


def _is_from(value: Any, package: str) -> bool:
    return any(package_of(base.__module__) == package for base in type(value).__mro__)


def as_array(value: Any, name: str) -> Any:
    """`value` in NumPy if it is an array of NumPy, PyTorch or pandas, or a column; else as it is."""
    if isinstance(value, jax.Array | str | bytes):
        return value
    if _is_from(value, "scipy") and hasattr(value, "toarray"):
        raise BadTypeError(
            f"{name} has a SciPy sparse matrix. Pass matrix.toarray(), or yield dense batches."
        )
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise BadTypeError(
            f"{name} has a masked array, and JAX has no masks. "
            "Pass array.filled(...), and the mask beside it."
        )
    if _is_from(value, "torch") and hasattr(value, "detach"):
        value = value.detach().cpu()
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype.startswith(("bfloat16", "float8")):  # PyTorch does not know that NumPy has these.
            value = value.float().numpy().astype(jnp.dtype(dtype))
    if isinstance(value, Sequence) and not isinstance(value, list | tuple):
        value = np.asarray(value[:])
    if not hasattr(value, "__array__"):
        return value
    array = value if isinstance(value, np.memmap) else np.asarray(value)
    if array.dtype.kind == "O" and _is_from(value, "pandas"):
        array = _from_table(value, name)
    if array.dtype.names:
        raise BadTypeError(
            f"{name} has a structured array. "
            f"Pass its fields apart, as in (array[{array.dtype.names[0]!r}], ...)."
        )
    if array.dtype.kind in "OSUMm":
        raise BadTypeError(
            f"{name} has an array of dtype {array.dtype}. JAX takes numbers and Booleans only."
        )
    labels = labels_of(value)
    frame = value if labels is not None and hasattr(value, "iloc") else None
    if array.ndim == 1 and hasattr(value, "iloc") and value.name is not None:
        labels = (value.name,)
    _require_spread(array, name, labels, frame)
    return array


def labels_of(value: Any) -> tuple[Hashable, ...] | None:
    """The names of the columns, if `value` is a frame of pandas or Polars, or a table of Arrow."""
    if hasattr(type(value), "column_names") and _is_from(value, "pyarrow"):
        return tuple(value.column_names)
    if hasattr(type(value), "columns") and (_is_from(value, "pandas") or _is_from(value, "polars")):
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


def _from_table(table: Any, name: str) -> np.ndarray:
    """A table whose columns have several dtypes, or a column of one of pandas's own."""
    columns = table.items() if table.ndim == 2 else [(table.name, table)]
    for label, column in columns:
        if column.dtype.kind not in "biuf":
            fault = f"has the dtype {column.dtype}"
        elif column.isna().any():
            fault = "has missing values"
        else:
            continue
        raise BadTypeError(f"the column {label!r} of {name} {fault}. JAX takes numbers and Booleans only.")
    return table.to_numpy(dtype=float)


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


def to_device(array: Array, device: jax.Device | None) -> jax.Array:
    """An array on `device`, or else on its own or the default one. Later writes to it do not show there."""
    if not isinstance(array, np.ndarray) or jax.default_backend() != "cpu":
        return jax.device_put(array, device)
    # On a CPU, JAX takes aligned memory as it is. NumPy copies several times faster, into huge pages.
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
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


# Refusing float64 data whose variation would not survive the cast to float32, such as timestamps.

# A column is lost if rounding moves a value by more than this share of the column's range.
_MOST_ERROR = 0.01
# From here on, float32 cannot hold every whole number.
_LARGE = 2.0**24
# Integers are lost if more than this share of the distinct ones merge with another.
_MOST_MERGED = 0.1
# Fewer values than this may lie close together by chance.
_FEWEST_LARGE_ROWS = 4
_FEWEST_SMALL_VALUES = 8
# Up to this relative range, a column is a constant with the rounding errors of float64.
_LARGE_NOISE = 1e-15
_SMALL_NOISE = 1e-11
# A few rows clear ordinary data. Only a column that they do not clear is read, and a file only in part.
_SAMPLED_ROWS = 64
_MOST_ROWS_OF_A_FILE = 1 << 14


def _require_spread(array: np.ndarray, name: str, labels: tuple[Hashable, ...] | None, frame: Any) -> None:
    """Raises if float32 loses a column of `array`, which is an entry of its last axis.

    `frame` is the pandas DataFrame that the array was made from, or None.
    """
    is_double = array.dtype.kind == "f" and array.dtype.itemsize > 4
    if not is_double or not array.ndim or not array.size:
        return
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return
    table = array[:, None] if array.ndim == 1 else array
    for number in _doubtful_columns(table):
        column = table[..., number]
        if isinstance(array, np.memmap):
            column = _spaced(column, _MOST_ROWS_OF_A_FILE)
        is_lost = _loses_range(column)
        if frame is not None and frame.dtypes.iloc[number].kind in "iu":
            column = frame.iloc[:, number].to_numpy()  # Above 2**53, float64 has merged them already.
            is_lost = is_lost or _merges(column)
        if not is_lost:
            continue
        place = f"an array of shape {array.shape} in {name}"
        if labels is not None:
            place = f"the column {labels[number]!r} of {name}"
        elif array.ndim > 1:
            place = f"column {number} of {place}"
        raise BadValueError(
            f"{place} runs from {np.nanmin(column)} to {np.nanmax(column)}, and float32, which JAX will "
            "give it, cannot tell such values apart. Subtract an offset first, as in t - t0, or pass ids as "
            "an integer array of their own, or set jax_enable_x64. If the differences do not matter, cast "
            'it yourself with .astype("float32").'
        )


def _spaced(array: np.ndarray, rows: int) -> np.ndarray:
    return array[:: max(1, len(array) // rows)]


def _doubtful_columns(table: np.ndarray) -> np.ndarray:
    """The columns that are large, or vary little for their size, in a sample of the rows."""
    sample = _spaced(table, _SAMPLED_ROWS)
    axes = tuple(range(table.ndim - 1))
    low, high = np.fmin.reduce(sample, axes), np.fmax.reduce(sample, axes)
    size = np.maximum(-low, high)
    with np.errstate(all="ignore"):  # Infinities are for the check of each step to report.
        is_narrow = (high > low) & ((high - low) * _MOST_ERROR < size * np.finfo(np.float32).eps)
    return np.flatnonzero(is_narrow | (size >= _LARGE))


def _loses_range(column: np.ndarray) -> bool:
    values = column[np.abs(column) <= np.finfo(np.float32).max]
    if values.size < _FEWEST_LARGE_ROWS:
        return False
    low, high = values.min(), values.max()
    size, spread = max(-low, high), high - low
    if np.abs(values - values.astype(np.float32)).max() <= _MOST_ERROR * spread:
        return False
    if size >= _LARGE:
        return bool(spread > _LARGE_NOISE * size)
    return bool(spread > _SMALL_NOISE * size) and len(np.unique(values)) >= _FEWEST_SMALL_VALUES


def _merges(integers: np.ndarray) -> bool:
    if len(integers) < _FEWEST_LARGE_ROWS:
        return False
    distinct = np.unique(integers)
    return len(np.unique(distinct.astype(np.float32))) < (1 - _MOST_MERGED) * len(distinct)
