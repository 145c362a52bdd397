"""Remembers which stacked array holds which concrete rows, for as long as all of those rows live."""

import weakref
from collections.abc import Sequence
from operator import call, is_
from typing import Any

import jax

from layerseq.graph.tracing import is_tracing, kind_of
from layerseq.packing import rows as row_ops

_KNOWN: dict[int, tuple[list[weakref.ref[Any]], jax.Array]] = {}


class UnlikeRowsError(Exception):
    """Arrays that were alike when the layout was made no longer are."""


def join(rows: list[Any]) -> Any:
    """The rows stacked. This costs nothing if they have not been replaced since the last time."""
    references, pack = _KNOWN.get(id(rows[0]), ([], None))
    if len(references) == len(rows) and all(map(is_, map(call, references), rows)):
        return pack
    if len(set(map(kind_of, rows))) > 1:
        raise UnlikeRowsError
    pack = row_ops.stack(rows)
    _remember(rows, pack)
    return pack


def split(pack: Any) -> list[Any]:
    """The rows of `pack`, remembered for `join`."""
    rows = row_ops.unstack(pack)
    _remember(rows, pack)
    return rows


def _remember(rows: Sequence[Any], pack: Any) -> None:
    if is_tracing() or not all(issubclass(kind, type(pack)) for kind in set(map(type, rows))):
        return  # NumPy arrays can change in place.
    key, forget = id(rows[0]), _KNOWN.pop

    def drop(_: Any) -> None:
        forget(key, None)

    _KNOWN[key] = [weakref.ref(row, drop) for row in rows], pack
