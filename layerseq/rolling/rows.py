"""Rows and packs inside a trace.

Under `ls.jit` and `fit`, a packed Variable holds one row of a stacked array. All code may use that
row, and is right by construction. Code that wants the whole pack calls `stack`, which recognises
untouched rows and hands back the array they came from. The slices that nobody read are dead code.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf
from layerseq.rolling import storage
from layerseq.upstream.traces import is_tracer, is_tracing

# By the id of each traced row that still lives: its pack, its position, and a weak reference to it.
_ORIGINS: dict[int, tuple[Any, int, weakref.ref[Any]]] = {}


def unstack(pack: Leaf) -> list[Leaf]:
    """The rows of `pack`."""
    if not is_tracing():
        return storage.unstack(pack)
    rows = list(jnp.unstack(pack))
    for position, row in enumerate(rows if is_tracer(rows[0]) else ()):
        _ORIGINS[id(row)] = pack, position, weakref.ref(row, functools.partial(_ORIGINS.pop, id(row)))
    return rows


def stack(rows: Sequence[Leaf]) -> Leaf:
    """The rows as one array, cut from the packs they came from where that is possible."""
    if not is_tracing():
        return storage.stack(rows)
    pieces, places = [], [(*_ORIGINS.get(id(row), (None, 0))[:2], row) for row in rows]
    for _, group in itertools.groupby(places, lambda place: id(place[0])):
        packs, positions, values = zip(*group, strict=True)
        pieces.append(jnp.stack(values) if packs[0] is None else _cut(packs[0], positions))
    return pieces[0] if len(pieces) == 1 else jax.lax.concatenate(pieces, 0)


def _cut(pack: Leaf, positions: Sequence[int]) -> Leaf:
    """Some rows of a pack, by slices, since those keep rows apart in the backward pass."""
    pieces, start = [], 0
    while start < len(positions):
        step = positions[start + 1] - positions[start] if start + 1 < len(positions) else 1
        stop = start + 1
        while step and stop < len(positions) and positions[stop] - positions[stop - 1] == step:
            stop += 1
        low, high = sorted((positions[start], positions[stop - 1]))
        piece = (
            pack if stop - start == len(pack) else jax.lax.slice_in_dim(pack, low, high + 1, abs(step) or 1)
        )
        pieces.append(jax.lax.rev(piece, [0]) if step < 0 else piece)
        start = stop
    return pieces[0] if len(pieces) == 1 else jax.lax.concatenate(pieces, 0)


class Layout(NamedTuple):
    """How a list of values is held as fewer arrays: an int is one value, a tuple is a stack of them."""

    parts: tuple[int | tuple[int, ...], ...]
    size: int

    @classmethod
    def grouped(cls, size: int, groups: Sequence[Sequence[int]]) -> "Layout":
        """The layout that stacks these groups and leaves the other values alone."""
        stacked = {index for group in groups for index in group}
        return cls((*map(tuple, groups), *(index for index in range(size) if index not in stacked)), size)

    @classmethod
    def of(cls, values: Sequence[Leaf]) -> "Layout":
        """The layout that puts rows of the same pack together again."""
        found: dict[int, list[tuple[int, int]]] = {}
        for index, value in enumerate(values if _ORIGINS else ()):
            if origin := _ORIGINS.get(id(value)):
                found.setdefault(id(origin[0]), []).append((origin[1], index))
        groups = [[index for _, index in sorted(rows)] for rows in found.values() if len(rows) > 1]
        return cls.grouped(len(values), groups)

    def pack(self, values: Sequence[Leaf], join: Callable[[list[Leaf]], Leaf] = stack) -> list[Leaf]:
        """One array per part."""
        return [values[p] if isinstance(p, int) else join([values[i] for i in p]) for p in self.parts]

    def unpack(self, arrays: Sequence[Leaf], split: Callable[[Leaf], list[Leaf]] = unstack) -> list[Leaf]:
        """The values again."""
        values: list[Leaf] = [None] * self.size
        for part, array in zip(self.parts, arrays, strict=True):
            if isinstance(part, int):
                values[part] = array
            else:
                for index, row in zip(part, split(array), strict=True):
                    values[index] = row
        return values


def traced_part(leaves: Sequence[Leaf]) -> tuple[list[Leaf], Callable[..., list[Leaf]]]:
    """The arrays to return from a transform, with packs whole, and the function that makes leaves of them."""
    layout = Layout.of(leaves)
    arrays = layout.pack(leaves)
    constants = {index: array for index, array in enumerate(arrays) if not is_tracer(array)}

    def restore(outputs: Sequence[Leaf], split: Callable[[Leaf], list[Leaf]] = unstack) -> list[Leaf]:
        supply = iter(outputs)
        whole = [constants[i] if i in constants else next(supply) for i in range(len(layout.parts))]
        return layout.unpack(whole, split)

    return [array for array in arrays if is_tracer(array)], restore


def map_rows(function: Callable[..., Any], first: Sequence[Leaf], *rest: Sequence[Leaf]) -> list[Leaf]:
    """Applies an elementwise function to lists of arrays, a whole pack at a time."""
    layout = Layout.of(first)
    return layout.unpack(list(map(function, *(layout.pack(values) for values in (first, *rest)))))
