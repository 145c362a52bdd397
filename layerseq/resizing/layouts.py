"""Where units lie on an axis, in a form that holds for any number of them.

An axis need not have one position for each unit: a flatten gives each unit several, and a concatenation puts
other features beside them. So a layout is a sequence of segments. `labels` spell one out for a given number
of units: they have the unit at each position, or `NO_UNIT`.
"""

from typing import NamedTuple

import numpy as np

from layerseq.optim.moves import FRESH

NO_UNIT = -1


class Segment(NamedTuple):
    """All the units in order, with `size` positions each; or else `size` positions that are no unit's."""

    has_units: bool
    size: int


UnitLayout = tuple[Segment, ...]


def layout_of(labels: np.ndarray, count: int) -> UnitLayout | None:
    """The layout with this unit at each position, or None if they are not whole sets of units in order."""
    firsts = np.flatnonzero(np.diff(labels, prepend=NO_UNIT - 1))
    repeats = dict(zip(firsts.tolist(), np.diff(firsts, append=len(labels)).tolist(), strict=True))
    layout, position = [], 0
    while position < len(labels):
        if position not in repeats:
            return None
        segment = Segment(bool(labels[position] != NO_UNIT), repeats[position])
        expected = labels_of((segment,), count)
        if not np.array_equal(labels[position : position + len(expected)], expected):
            return None
        layout.append(segment)
        position += len(expected)
    return tuple(layout)


def labels_of(layout: UnitLayout, count: int) -> np.ndarray:
    """The unit at each position."""
    pieces = []
    for has_units, size in layout:
        if has_units:
            pieces.append(np.repeat(np.arange(count), size))
        else:
            pieces.append(np.full(size, NO_UNIT))
    return np.concatenate(pieces)


def length_of(layout: UnitLayout, count: int) -> int:
    """The length of the axis with this many units."""
    return sum(size * count if has_units else size for has_units, size in layout)


def sources_of(layout: UnitLayout, count: int, units: np.ndarray) -> np.ndarray:
    """The sources of a `Move` to these `units`, each of which is one of the present `count`, or `FRESH`."""
    pieces, start = [], 0
    for segment in layout:
        within = start + np.arange(segment.size)
        if segment.has_units:
            column = units[:, None]
            pieces.append(np.where(column == FRESH, FRESH, column * segment.size + within).ravel())
        else:
            pieces.append(within)
        start += length_of((segment,), count)
    return np.concatenate(pieces)
