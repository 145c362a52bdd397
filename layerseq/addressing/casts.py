"""Brings an array into the dtype and the sharding of a model's own.

NumPy and JAX overflow silently in a cast, which would load wrong weights. Here that is an error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.addressing.settable import Target
from layerseq.arrays import Array, Leaf
from layerseq.checkpoint.weights import LazyArray
from layerseq.errors import BadValueError
from layerseq.upstream.traces import is_tracer

# Each kind of number can stand for those before it.
_KINDS: tuple[type[np.generic], ...] = (np.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def fits(array: LazyArray, value: Any) -> bool:
    """Whether the shapes are equal, and a cast would lose nothing but precision."""
    dtype = jnp.result_type(value)
    if array.shape != jnp.shape(value):
        return False
    for rank, kind in enumerate(_KINDS):
        if jnp.issubdtype(array.dtype, kind):
            return any(jnp.issubdtype(dtype, wider) for wider in _KINDS[rank:])
    return False


def require_in_range(array: Array, target: Target) -> None:
    """Raises if the cast would wrap an integer around, or make a finite number infinite."""
    dtype = jnp.result_type(target.value)
    if isinstance(target.value, np.ndarray):
        dtype = target.value.dtype
    if array.dtype == jnp.bool_ or not array.size:
        return
    least, most = _range_of(dtype)
    least_given, most_given = _range_of(array.dtype)
    if least <= least_given and most_given <= most:
        return
    fix = "Give the model a wider dtype, or cast the source yourself with astype."
    if is_tracer(array):
        if jnp.issubdtype(dtype, jnp.integer):
            raise BadValueError(
                f"'{target.path}' is {array.dtype} in the source and {dtype} in the model, and a traced "
                f"value cannot be checked to fit. {fix}"
            )
        return
    values = np.asarray(array)
    if jnp.issubdtype(dtype, jnp.integer):
        beyond = [number for number in (int(values.min()), int(values.max())) if not least <= number <= most]
    else:
        with np.errstate(over="ignore"):
            beyond = list(values[np.isfinite(values) & ~np.isfinite(values.astype(dtype))][:1])
    if beyond:
        raise BadValueError(
            f"'{target.path}' has {beyond[0]} in the source, which does not fit the model's {dtype}. {fix}"
        )


def _range_of(dtype: np.dtype) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def converted(array: Array, old: Leaf) -> Array:
    """`array` in the dtype and the place of `old`, sharing no memory that can be written to."""
    if isinstance(old, np.ndarray) and not is_tracer(array):
        return np.array(array, old.dtype)
    array = _in_dtype(array, jnp.result_type(old))
    if is_tracer(array) or is_tracer(old):
        return jnp.asarray(array)
    sharding = _chosen_sharding(old)
    if sharding is not None:
        return jax.device_put(array, sharding)
    if isinstance(array, jax.Array) and array.committed:
        array = np.asarray(array)  # Only a trip through the host frees it from its device.
    return jax.device_put(array)


def _in_dtype(array: Array, dtype: np.dtype) -> Array:
    if isinstance(array, jax.Array):
        return jnp.asarray(array, dtype)
    return np.array(array, dtype)  # A copy, because JAX may take over NumPy's memory.


def _chosen_sharding(leaf: Leaf) -> jax.sharding.Sharding | None:
    """The sharding that `leaf` was given, or None if JAX is free to move it."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding
    if isinstance(leaf, jax.Array) and leaf.committed:
        return leaf.sharding
    return None
