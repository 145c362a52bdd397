"""Rows and packs inside a trace.

Under `ls.jit` and `fit`, a packed Variable holds one row of a stacked array. All code may use that
row, and is right by construction. Code that wants the whole pack calls `stack`, which recognises
untouched rows and hands back the array they came from. The slices that nobody read are dead code.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.graph.tracing import is_tracer, is_tracing
from layerseq.packing import storage


class Scope(NamedTuple):
    """The state of one packed trace."""

    held_twice: bool  # whether the model keeps its own arrays beside the packs
    origins: dict[int, tuple[Any, int, Any]]  # id of a row -> its pack, its position, the row
    reports: list[Any] | None


_SCOPE: ContextVar[Scope | None] = ContextVar("layerseq_packing", default=None)


@contextlib.contextmanager
def packing(held_twice: bool, reports: list[Any] | None = None) -> Iterator[None]:
    """Lets folds scan while the block runs."""
    token = _SCOPE.set(Scope(held_twice, {}, reports))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def current_scope() -> Scope | None:
    """The packed trace in progress, if any."""
    return _SCOPE.get()


def unstack(pack: Any) -> list[Any]:
    """The rows of `pack`."""
    if not is_tracing():
        return storage.unstack(pack)
    rows = list(jnp.unstack(pack))
    if scope := _SCOPE.get():
        scope.origins.update({id(row): (pack, position, row) for position, row in enumerate(rows)})
    return rows


def stack(rows: Sequence[Any]) -> Any:
    """The rows as one array, cut from the packs they came from where that is possible."""
    if not is_tracing():
        return storage.stack(rows)
    scope = _SCOPE.get()
    origins = scope.origins if scope else {}
    stretches: list[tuple[Any, int, list[Any]]] = []
    for row in rows:
        pack, position, _ = origins.get(id(row), (None, 0, None))
        last = stretches[-1] if stretches else None
        if last and last[0] is pack and (pack is None or last[1] + len(last[2]) == position):
            last[2].append(row)
        else:
            stretches.append((pack, position, [row]))
    pieces = [_piece(*stretch) for stretch in stretches]
    return pieces[0] if len(pieces) == 1 else jax.lax.concatenate(pieces, 0)


def _piece(pack: Any, start: int, rows: list[Any]) -> Any:
    if pack is None:
        return jnp.stack(rows)
    return pack if len(rows) == len(pack) else jax.lax.slice_in_dim(pack, start, start + len(rows))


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
    def of(cls, values: Sequence[Any]) -> "Layout":
        """The layout that puts rows of the same pack together again."""
        scope = _SCOPE.get()
        found: dict[int, list[tuple[int, int]]] = {}
        for index, value in enumerate(values if scope else ()):
            if scope and (origin := scope.origins.get(id(value))):
                found.setdefault(id(origin[0]), []).append((origin[1], index))
        groups = [[index for _, index in sorted(rows)] for rows in found.values() if len(rows) > 1]
        return cls.grouped(len(values), groups)

    def pack(self, values: Sequence[Any], join: Callable[[list[Any]], Any] = stack) -> list[Any]:
        """One array per part."""
        return [values[p] if isinstance(p, int) else join([values[i] for i in p]) for p in self.parts]

    def unpack(self, arrays: Sequence[Any], split: Callable[[Any], Any] = unstack) -> list[Any]:
        """The values again."""
        values: list[Any] = [None] * self.size
        for part, array in zip(self.parts, arrays, strict=True):
            if isinstance(part, int):
                values[part] = array
            else:
                for index, row in zip(part, split(array), strict=True):
                    values[index] = row
        return values


@jax.tree_util.register_pytree_node_class
class Parcel:
    """Takes leaves and a static note out of a transform, with packs whole and constants untouched."""

    def __init__(self, leaves: Sequence[Any], note: Any = None):
        layout = Layout.of(leaves)
        arrays = layout.pack(leaves)
        constants = {index: array for index, array in enumerate(arrays) if not is_tracer(array)}
        self.arrays = [None if index in constants else array for index, array in enumerate(arrays)]
        self.label = _Label(layout, constants, note)

    @property
    def note(self) -> Any:
        """What was sent with the leaves."""
        return self.label.note

    def open(self, split: Callable[[Any], Any] = unstack) -> list[Any]:
        """The leaves."""
        arrays = [self.label.constants.get(index, array) for index, array in enumerate(self.arrays)]
        return self.label.layout.unpack(arrays, split)

    def tree_flatten(self) -> tuple[list[Any], "_Label"]:
        return self.arrays, self.label

    @classmethod
    def tree_unflatten(cls, label: "_Label", arrays: Sequence[Any]) -> "Parcel":
        parcel = object.__new__(cls)
        parcel.arrays, parcel.label = list(arrays), label
        return parcel


class _Label:
    """A parcel's static part. It compares by identity, which costs JAX nothing."""

    def __init__(self, layout: Layout, constants: dict[int, Any], note: Any):
        self.layout, self.constants, self.note = layout, constants, note


def map_rows(function: Callable[..., Any], first: Sequence[Any], *rest: Sequence[Any]) -> list[Any]:
    """Applies an elementwise function to lists of arrays, a whole pack at a time."""
    layout = Layout.of(first)
    return layout.unpack(list(map(function, *(layout.pack(values) for values in (first, *rest)))))
