"""Keeps a pack beside the rows that a model has, so that the next call need not stack them again."""

import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax

from layerseq.compiler.packs import rows as row_operations
from layerseq.upstream.traces import is_tracing


class _Kept(NamedTuple):
    rows: list[weakref.ref[jax.Array]]
    pack: jax.Array


# By the id of its first row, each pack whose rows all still live.
_KEPT: dict[int, _Kept] = {}


def find(rows: Sequence[object]) -> jax.Array | None:
    """The pack that is kept for these very rows, if there is one."""
    kept = _KEPT.get(id(rows[0]))
    if kept is None or len(kept.rows) != len(rows):
        return None
    if all(map(operator.is_, map(operator.call, kept.rows), rows)):
        return kept.pack
    return None


def join(rows: Sequence[jax.Array]) -> jax.Array:
    """Like rows, stacked. It costs nothing if they are those of the last time."""
    pack = find(rows)
    if pack is None:
        pack = row_operations.stack(rows)
        _keep(rows, pack)
    return pack


def split(pack: jax.Array) -> list[jax.Array]:
    """The rows of `pack`, remembered for `join`."""
    rows = row_operations.unstack(pack)
    _keep(rows, pack)
    return rows


def forget(rows: Sequence[object]) -> bool:
    """Lets go of the pack of these rows, and tells whether one was kept."""
    return _KEPT.pop(id(rows[0]), None) is not None


def _keep(rows: Sequence[jax.Array], pack: jax.Array) -> None:
    if is_tracing():
        return
    # A NumPy row can change in place, and its pack would not.
    if not all(issubclass(kind, type(pack)) for kind in set(map(type, rows))):
        return
    key = id(rows[0])
    kept = _KEPT  # A row may die as Python shuts down, when globals are gone.

    def drop(_: object) -> None:
        kept.pop(key, None)

    _KEPT[key] = _Kept([weakref.ref(row, drop) for row in rows], pack)
