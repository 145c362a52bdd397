"""Makes arrays on devices, and moves them between devices, processes and the host."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from layerseq.arrays import Array, Leaf, Spread, is_key, spread_of
from layerseq.upstream.traces import is_tracer, is_tracing

# Above this, a transfer for each array soon costs more than one compilation for all of a shape.
MOST_BYTES = 4 << 20


def is_eager() -> bool:
    """Whether a new array is concrete and lies on the default device: there is no transform, and no mesh."""
    return not is_tracing() and jax.sharding.get_abstract_mesh().empty


def is_unplaced(value: object) -> bool:
    """Whether `value` is a concrete array for which nobody chose a device, a sharding or a memory."""
    return isinstance(value, jax.Array) and not is_tracer(value) and not value.committed


def full(shape: tuple[int, ...], value: float | np.ndarray, dtype: DTypeLike) -> jax.Array:
    """What `jax.lax.full` gives. That compiles for 20 to 60 ms for each shape, so NumPy makes a small one."""
    number = np.array(value, dtype)  # A copy, since on a CPU the result may share its memory.
    view = np.broadcast_to(number, shape)
    if is_eager() and view.nbytes <= MOST_BYTES:
        return jax.device_put(view)
    return jax.lax.full(shape, value, dtype)


def placed_like(values: np.ndarray, old: jax.Array) -> jax.Array:
    """The values as a JAX array that lies where `old` does. Raises `ValueError` if its sharding cannot."""
    if getattr(old, "committed", False):
        return jax.device_put(values, old.sharding)
    return jax.device_put(values)


def as_sharded(new: Sequence[jax.Array], old: Sequence[Leaf]) -> list[jax.Array]:
    """The new arrays, each put back where its old value was if the compiler chose otherwise."""
    placed = list(new)
    if is_tracing():
        return placed
    for number, sharding in enumerate(map(spread_of, old)):
        if sharding is not None and placed[number].sharding != sharding:
            placed[number] = jax.device_put(placed[number], sharding)
    return placed


def stacked_sharding(sharding: Spread) -> NamedSharding | None:
    """The sharding of a stack of arrays that have `sharding`."""
    if not isinstance(sharding, NamedSharding):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))


def row_sharding(sharding: Spread) -> NamedSharding | None:
    """The sharding of the rows of an array that has `sharding`."""
    if not isinstance(sharding, NamedSharding):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[1:]))


def put(array: Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """`array` with `sharding`, also where that spans processes, each of which then gives the same values."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return _copier(sharding)(array)  # Unlike `jax.device_put`, it may move data between processes.
    return through_host(
        array, lambda data: jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
    )


def through_host(array: Array, place: Callable[[np.ndarray], jax.Array]) -> jax.Array:
    """`place` of the array's values in NumPy, which cannot hold typed random keys."""
    if isinstance(array, jax.Array) and is_key(array):
        data = place(np.asarray(jax.random.key_data(array)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return place(np.asarray(array))


@functools.lru_cache(maxsize=256)
def _copier(sharding: jax.sharding.Sharding) -> jax.stages.Wrapped:
    return jax.jit(jnp.copy, out_shardings=sharding)
