"""Stacks and unstacks concrete arrays.

Both work in chunks through one small compiled function: a single operation on hundreds of arrays
takes seconds to compile.
"""

import ctypes
import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Spread, bytes_of, is_key, spread_of, type_of
from layerseq.devices import put, row_sharding, stacked_sharding

_STACKED_ROWS = 16
# Few calls, so that all of a step's fit in JAX's queue and Python runs on beside the device.
_UNSTACKED_ROWS = 128
_CHUNK_BYTES = 8 << 20
_LARGE_BYTES = 32 << 20


def stack(rows: Sequence[jax.Array]) -> jax.Array:
    """The rows as one new array, each sharded as it was."""
    sharding = stacked_sharding(spread_of(rows[0]))
    row_bytes = bytes_of(type_of(rows[0]))
    size, starts = _chunks(len(rows), row_bytes, _STACKED_ROWS)
    is_large = len(rows) * row_bytes >= _LARGE_BYTES
    if is_large:
        return_freed_memory()
    elif _suit_numpy(rows):  # That compiles nothing.
        return jax.device_put(np.stack(rows))
    pack = _compiled(_repeat, sharding)(rows[0], len(rows))
    for start in starts:
        pack = _compiled(_fill, sharding)(pack, list(rows[start : start + size]), start)
        if is_large:  # Queued calls hold their temporary memory, and keep their rows from being freed.
            jax.block_until_ready(pack)
    return pack


def unstack(pack: jax.Array) -> list[jax.Array]:
    """The rows of `pack` as new arrays."""
    sharding = row_sharding(spread_of(pack))
    size, starts = _chunks(len(pack), bytes_of(type_of(pack)) // max(1, len(pack)), _UNSTACKED_ROWS)
    is_local = sharding is None and jax.sharding.get_abstract_mesh().empty
    rows: list[jax.Array] = []
    for start in starts:
        positions = range(start, start + size)
        # Positions that are on the device already save a transfer for each row.
        indices = _on_device(positions) if is_local else list(positions)
        rows[start:] = _compiled(_take, sharding)(pack, indices)
    return rows


def copy(array: jax.Array) -> jax.Array:
    """A new array with the same values and sharding."""
    if array.is_fully_addressable:
        return jax.device_put(array, spread_of(array), may_alias=False)
    return put(array, array.sharding)


def return_freed_memory() -> None:
    """Gives the memory of freed rows back to the system.

    glibc keeps small freed blocks for itself, yet maps large ones anew, so a process would hold both.
    Without this, training a 500 MB model peaks at 4.0 GB in place of 2.4 GB.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _suit_numpy(rows: Sequence[jax.Array]) -> bool:
    """Whether the rows lie in the CPU's memory, and have no placement or type that NumPy would lose."""
    return (
        jax.default_backend() == "cpu"
        and jax.sharding.get_abstract_mesh().empty
        and all(isinstance(row, jax.Array) and not row.committed for row in rows)
        and not (type_of(rows[0]).weak_type or is_key(rows[0]))
    )


def _chunks(count: int, row_bytes: int, most: int) -> tuple[int, list[int]]:
    """A chunk size, and where each chunk starts. The last one overlaps, so that all have one size."""
    size = max(1, min(count, most, _CHUNK_BYTES // max(1, row_bytes)))
    return size, [min(start, count - size) for start in range(0, count, size)]


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], sharding: Spread) -> jax.stages.Wrapped:
    if function is _fill:
        return jax.jit(function, donate_argnums=0, out_shardings=sharding)
    if function is _repeat:
        return jax.jit(function, static_argnums=1, out_shardings=sharding)
    return jax.jit(function, out_shardings=sharding)


@functools.lru_cache(maxsize=256)
def _on_device(positions: range) -> list[jax.Array]:
    return jax.device_put([np.int32(position) for position in positions])


def _repeat(row: jax.Array, count: int) -> jax.Array:
    return jax.lax.broadcast(row, (count,))


def _fill(pack: jax.Array, rows: list[jax.Array], start: int) -> jax.Array:
    if type_of(pack).weak_type:  # dynamic_update_slice would make it strong.
        return pack.at[start + jnp.arange(len(rows))].set(jnp.stack(rows))
    return jax.lax.dynamic_update_slice_in_dim(pack, jnp.stack(rows), start, 0)


def _take(pack: jax.Array, positions: list[jax.Array]) -> list[jax.Array]:
    # Each position is an argument, so that all rows share one kernel.
    return [
        jax.lax.dynamic_index_in_dim(pack, p, keepdims=False, allow_negative_indices=False) for p in positions
    ]
