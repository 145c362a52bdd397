"""Rows and packs inside a trace.

Under `ls.jit` and `fit`, a packed Variable holds one row of a stacked array. All code may use that
row, and is right by construction. Code that wants the whole pack calls `stack`, which recognises
untouched rows and hands back the array they came from. The slices that nobody read are dead code.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerseq.compiler.packs import storage
from layerseq.upstream.traces import is_tracer, is_tracing


class _Origin(NamedTuple):
    """Where a traced row came from."""

    pack: jax.Array
    position: int
    row: weakref.ref[jax.Array]  # Its callback forgets this entry.


# By the id of each traced row that still lives.
_ORIGINS: dict[int, _Origin] = {}


def unstack(pack: jax.Array) -> list[jax.Array]:
    """The rows of `pack`."""
    if not is_tracing():
        return storage.unstack(pack)
    rows = list(jnp.unstack(pack))
    if is_tracer(rows[0]):
        for position, row in enumerate(rows):
            # The callback gets the dead reference, which `pop` takes as its default.
            forget = functools.partial(_ORIGINS.pop, id(row))
            _ORIGINS[id(row)] = _Origin(pack, position, weakref.ref(row, forget))
    return rows


def stack(rows: Sequence[jax.Array]) -> jax.Array:
    """The rows as one array, cut from the packs they came from where that is possible."""
    if not is_tracing():
        return storage.stack(rows)
    pieces = []
    for pack_id, group in itertools.groupby(rows, _id_of_pack):
        neighbours = list(group)
        if pack_id is None:
            pieces.append(jnp.stack(neighbours))
        else:
            origins = [_ORIGINS[id(row)] for row in neighbours]
            pieces.append(_cut(origins[0].pack, [origin.position for origin in origins]))
    return _joined(pieces)


def by_origin(values: Sequence[object]) -> list[list[int]]:
    """For each pack that some of the values are traced rows of, their indices in the order of its rows."""
    if not _ORIGINS:
        return []
    found: dict[int, list[tuple[int, int]]] = {}
    for index, value in enumerate(values):
        origin = _ORIGINS.get(id(value))
        if origin is not None:
            found.setdefault(id(origin.pack), []).append((origin.position, index))
    return [[index for _, index in sorted(rows)] for rows in found.values()]


def _id_of_pack(row: jax.Array) -> int | None:
    origin = _ORIGINS.get(id(row))
    return None if origin is None else id(origin.pack)


def _cut(pack: jax.Array, positions: Sequence[int]) -> jax.Array:
    """Some rows of a pack, by slices, since those keep rows apart in the backward pass."""
    pieces = []
    start = 0
    while start < len(positions):
        stop, stride = _evenly_spaced(positions, start)
        low, high = sorted((positions[start], positions[stop - 1]))
        piece = pack
        if stop - start < len(pack):
            piece = jax.lax.slice_in_dim(pack, low, high + 1, abs(stride) or 1)
        if stride < 0:
            piece = jax.lax.rev(piece, [0])
        pieces.append(piece)
        start = stop
    return _joined(pieces)


def _evenly_spaced(positions: Sequence[int], start: int) -> tuple[int, int]:
    """Where the positions from `start` on stop having one stride, and that stride."""
    stop = start + 1
    if stop == len(positions):
        return stop, 1
    stride = positions[stop] - positions[start]
    while stride and stop < len(positions) and positions[stop] - positions[stop - 1] == stride:
        stop += 1
    return stop, stride


def _joined(pieces: list[jax.Array]) -> jax.Array:
    if len(pieces) == 1:
        return pieces[0]
    return jax.lax.concatenate(pieces, 0)
