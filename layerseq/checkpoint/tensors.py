"""Arrays to and from the tensors that safetensors can hold.

It knows nothing of random keys, weak types or the rarer dtypes. So the architecture says what kind of array
each tensor was, and a dtype that safetensors lacks is stored as bytes.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.arrays import Array, is_key
from layerseq.errors import CheckpointError

# A piece of a file's architecture. `Any`, because a file may hold anything: it is checked as it is read.
Json = Any
JsonObject = dict[str, Json]
# Where a loaded array goes; None is the default device.
Device: TypeAlias = jax.Device | jax.sharding.Sharding | None
# An array or NumPy scalar with values, and one that may have only a shape and a dtype.
Concrete = Array | np.generic
Shaped = Concrete | jax.ShapeDtypeStruct

_INTEGERS = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_NATIVE = _INTEGERS | {"bool", "bfloat16", "float16", "float32", "float64", "complex64"}


def dtype_name(dtype: np.dtype) -> str:
    """A string from which `parse_dtype` makes the same dtype."""
    # The name of a string's dtype cannot be parsed, and no name tells the byte order.
    if dtype.kind in "SUMm" or not dtype.isnative:
        return dtype.str
    return dtype.name


def parse_dtype(name: str) -> np.dtype:
    """The dtype with this name."""
    dtype = np.dtype(str(name))
    if dtype.hasobject or dtype.fields or dtype.subdtype:
        raise CheckpointError(f"the file has an array of dtype {name!r}, which layerseq never writes.")
    return dtype


def description(array: Shaped) -> JsonObject:
    """What the architecture says about an array, beside the name of its tensor."""
    if isinstance(array, np.ndarray | np.generic):
        kind = "numpy" if isinstance(array, np.ndarray) else "scalar"
        return {"kind": kind, "dtype": dtype_name(array.dtype), "shape": list(array.shape)}
    if is_key(array):
        impl = str(jax.random.key_impl(array)) if isinstance(array, jax.Array) else None
        return {"kind": "key", "dtype": str(array.dtype), "shape": list(array.shape), "impl": impl}
    return {
        "kind": "weak" if array.weak_type else "jax",
        "dtype": array.dtype.name,
        "shape": list(array.shape),
    }


def to_tensor(array: Concrete) -> Array:
    """A contiguous NumPy array with the bits of `array`; one spread over processes stays where it is."""
    if isinstance(array, jax.Array) and is_key(array):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return array
    plain = np.asarray(array, order="C")
    if dtype_name(plain.dtype) in _NATIVE:
        return plain
    return as_bytes(plain).reshape(*plain.shape, plain.dtype.itemsize)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array's bytes."""
    if not array.nbytes:
        return np.zeros(0, np.uint8)
    return array.reshape(-1).view(np.uint8)


def from_tensor(entry: JsonObject, tensor: np.ndarray, device: Device) -> Any:
    """The array that `entry` describes."""
    kind = entry["kind"]
    shape = tuple(entry["shape"])
    array: Array
    if kind == "key":
        array = jax.random.wrap_key_data(_placed(tensor, device, shape), impl=str(entry["impl"]))
    else:
        dtype = parse_dtype(entry["dtype"])
        array = tensor
        if entry["dtype"] not in _NATIVE and tensor.dtype == np.uint8:
            array = _from_bytes(tensor, dtype, shape)
        if array.dtype != dtype:
            raise ValueError(f"'{entry['tensor']}' has another dtype than the architecture says")
    if array.shape != shape:
        raise ValueError(f"'{entry['tensor']}' has another shape than the architecture says")
    if kind in ("jax", "weak"):
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise CheckpointError(
                f"'{entry['tensor']}' is {dtype}, which JAX would round here. "
                'Call jax.config.update("jax_enable_x64", True) before loading.'
            )
        if kind == "weak":
            array = _weak(array)
        return _placed(array, device, shape)
    if kind == "scalar":
        return array[()]
    return array


def _from_bytes(tensor: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The array of a dtype that safetensors lacks."""
    if not dtype.itemsize:  # Empty strings have no bytes to view.
        return np.zeros(shape, dtype)
    return tensor.view(dtype).reshape(shape)


def abstract(entry: JsonObject, device: Device) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `entry` describes."""
    shape = tuple(entry["shape"])
    if entry["kind"] == "key":
        dtype = jax.eval_shape(lambda: jax.random.key(0, impl=str(entry["impl"]))).dtype
    else:
        dtype = parse_dtype(entry["dtype"])
    sharding = _fitting(device, shape) if isinstance(device, jax.sharding.Sharding) else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=entry["kind"] == "weak")


def _weak(array: Array) -> Array:
    """`array` with a weak type, if its dtype is the one that a Python number gets."""
    # JAX has no public cast to a weak type, but an array that is filled with a Python number has one.
    blank = jnp.full(array.shape, np.zeros((), array.dtype).item())
    if blank.dtype != array.dtype:
        return array
    return blank.at[...].set(array)


def _fitting(device: Device, shape: tuple[int, ...]) -> Device:
    """`device`, or replication on its mesh for an array that it cannot divide."""
    if isinstance(device, NamedSharding):
        try:
            device.check_compatible_aval(shape)
            device.shard_shape(shape)
        except (ValueError, AssertionError):  # JAX 0.10 asserts where the mesh has Manual axes.
            return NamedSharding(device.mesh, PartitionSpec())
    return device


def _placed(array: Array, device: Device, shape: tuple[int, ...]) -> jax.Array:
    return jax.device_put(array, _fitting(device, shape))
