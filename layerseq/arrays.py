"""Questions about arrays and their types."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NoReturn, TypeVar, cast

import jax
import numpy as np

from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.traces import is_tracer, typeof

# Python's types cannot describe a pytree.
PyTree = Any
Array = jax.Array | np.ndarray
Shape = tuple[int, ...]
# Where an array lies if it spans several devices; None if it is on one.
Spread = jax.sharding.Sharding | None


class Placeholder:
    """Stands in a Variable for an array that is kept elsewhere."""

    type: ArrayType


class Unreadable(Placeholder):
    """A placeholder that refuses every use, so that nothing computes with the wrong weights."""

    def error(self) -> Exception:
        """Says where the array is."""
        raise NotImplementedError

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises `error`."""
        raise self.error()

    __array__ = __jax_array__ = __getitem__ = __setitem__ = __len__ = __iter__ = refuse
    __bool__ = __float__ = __int__ = __neg__ = __lt__ = __gt__ = __pow__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __reduce_ex__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and JAX probe for their protocols.
            raise AttributeError(name)
        self.refuse()


# What may stand where a compiled function has an array: in a Variable, an argument or a result.
Leaf = Array | np.generic | jax.ShapeDtypeStruct | Placeholder | int | float | complex
AnyLeaf = TypeVar("AnyLeaf", bound=Leaf)


def is_held(value: object) -> bool:
    """Whether `value` is a placeholder that cannot be read, as under `fit` or `ls.hold`."""
    return isinstance(value, Unreadable)


def require_not_held(values: Iterable[object]) -> None:
    """Raises if one of the values is a placeholder."""
    for value in values:
        if isinstance(value, Unreadable):
            value.refuse()


_ARRAYS = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_MOST_DESCRIBED = 6


def is_array_type(kind: type) -> bool:
    """Whether values of this type are arrays or numbers."""
    return kind in (int, float, complex) or issubclass(kind, _ARRAYS)


def type_of(leaf: Leaf) -> ArrayType:
    """A leaf's JAX type: its shape, dtype and weak type, and its sharding under Explicit axes."""
    if isinstance(leaf, Placeholder):
        return leaf.type
    return typeof(leaf)


def is_on_host(leaf: Leaf) -> bool:
    """Whether an array lies in the host's memory, as with `memory_kind="pinned_host"`."""
    return type_of(leaf).memory_space == jax.memory.Space.Host


def on_device(leaf: AnyLeaf) -> AnyLeaf:
    """`leaf` in the device's memory. JAX computes only with arrays that lie in the same."""
    if is_on_host(leaf):
        return jax.device_put(leaf, jax.memory.Space.Device)
    return leaf


def placed_as(array: jax.Array, old: Leaf) -> jax.Array:
    """`array` in the memory that `old` lies in."""
    if is_on_host(old) and not is_on_host(array):
        return jax.device_put(array, jax.memory.Space.Host)
    return array


def bytes_of(kind: ArrayType) -> int:
    """The size of an array of this type."""
    return kind.size * kind.dtype.itemsize


def spread_of(leaf: Leaf) -> Spread:
    """A concrete array's sharding if it spans several devices, else None."""
    if is_tracer(leaf) or not issubclass(type(leaf), jax.Array):  # Quicker than `isinstance` of `jax.Array`.
        return None
    sharding = cast(jax.Array, leaf).sharding
    return sharding if sharding.num_devices > 1 else None


def kind_of(leaf: Leaf) -> Hashable:
    """What two leaves must share to be rows of one array."""
    return type_of(leaf), spread_of(leaf)


def describe(value: Any) -> str:
    """A value's shapes and dtypes in short: `float32[8, 4]`, `(int32[8], 'train')`."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{', '.join(map(str, np.shape(value)))}]"
    if isinstance(value, dict):
        return "{" + _first_few(f"{key}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({_first_few(map(describe, value))})"
    if isinstance(value, list):
        return f"[{_first_few(map(describe, value))}]"
    if isinstance(value, int | float | str | None):
        return repr(value)[:40]
    return type(value).__name__


def _first_few(texts: Iterable[str]) -> str:
    shown = list(itertools.islice(texts, _MOST_DESCRIBED + 1))
    if len(shown) > _MOST_DESCRIBED:
        shown[-1] = "..."
    return ", ".join(shown)


def is_inexact(value: Any) -> bool:
    """Whether `value` is a floating or complex number or array."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return jax.dtypes.issubdtype(value.dtype, np.inexact)
    return isinstance(value, float | complex)


def is_key(array: Array | np.generic | jax.ShapeDtypeStruct) -> bool:
    """Whether `array` holds typed random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_writable(node: object) -> bool:
    """Whether a NumPy array, or the one that it is a view of, can be written to."""
    return isinstance(node, np.ndarray) and (node.flags.writeable or is_writable(node.base))
