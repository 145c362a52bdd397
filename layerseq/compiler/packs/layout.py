"""`Layout`: how a list of values travels as fewer arrays."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from layerseq import packing
from layerseq.arrays import bytes_of
from layerseq.compiler.packs import rows
from layerseq.compiler.rolling import scope
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.traces import is_tracer

# The positions of the values that travel as one array: the rows of a pack, or one lone value.
Group = tuple[int, ...]
Combine = Callable[[list[Any]], Any]
Split = Callable[[Any], list[Any]]
# Makes the leaves that `traced_arrays` took from the outputs of a transform. It may be given a `Split` too.
Restore = Callable[..., list[Any]]


class Layout(NamedTuple):
    """The groups of `size` values. Packs come first."""

    groups: tuple[Group, ...]
    size: int

    @classmethod
    def with_packs(cls, size: int, packs: Sequence[Sequence[int]]) -> "Layout":
        """The layout that stacks these values, and leaves the others alone."""
        packed = {index for pack in packs for index in pack}
        lone = [(index,) for index in range(size) if index not in packed]
        return cls((*map(tuple, packs), *lone), size)

    @classmethod
    def of(cls, values: Sequence[object]) -> "Layout":
        """The layout that puts traced rows of the same pack together again."""
        packs = [siblings for siblings in rows.by_origin(values) if len(siblings) > 1]
        return cls.with_packs(len(values), packs)

    @classmethod
    def for_all(cls, lists: Sequence[Sequence[jax.Array]]) -> "Layout":
        """The one for work on several like lists: that of the list with the largest packs.

        The arguments of a compiled function are in no pack. If that is all there is, like ones make packs.
        """
        best = min(map(cls.of, lists), key=lambda layout: len(layout.groups))
        active = scope.current()
        if best.packs or active is None:
            return best
        alike: dict[ArrayType, list[int]] = {}
        for index, value in enumerate(lists[0]):
            if is_tracer(value):
                alike.setdefault(jax.typeof(value), []).append(index)
        packs = [
            indices
            for kind, indices in alike.items()
            if len(indices) > 1 and not packing.obstacle(active.pack, len(indices), bytes_of(kind), 0, True)
        ]
        return cls.with_packs(best.size, packs)

    @classmethod
    def map(
        cls, function: Callable[..., jax.Array], first: Sequence[Any], *rest: Sequence[Any]
    ) -> list[jax.Array]:
        """Applies an elementwise function to lists of arrays, a whole pack at a time."""
        layout = cls.of(first)
        operands = [layout.pack(values) for values in (first, *rest)]
        return layout.unpack(list(map(function, *operands)))

    @staticmethod
    def on_whole_packs(name: str) -> contextlib.AbstractContextManager[None]:
        """Tells the roller that a block works on packs already, so that it need not search there."""
        return scope.finished(name)

    @property
    def packs(self) -> list[Group]:
        """The groups that have several rows."""
        return [group for group in self.groups if len(group) > 1]

    def pack(self, values: Sequence[Any], join: Combine = rows.stack) -> list[Any]:
        """One array for each group."""
        arrays = []
        for group in self.groups:
            if len(group) == 1:
                arrays.append(values[group[0]])
            else:
                arrays.append(join([values[index] for index in group]))
        return arrays

    def unpack(self, arrays: Sequence[Any], split: Split = rows.unstack) -> list[Any]:
        """The values again."""
        values: list[Any] = [None] * self.size
        for group, array in zip(self.groups, arrays, strict=True):
            if len(group) == 1:
                values[group[0]] = array
                continue
            for index, row in zip(group, split(array), strict=True):
                values[index] = row
        return values


def traced_arrays(leaves: Sequence[object]) -> tuple[list[jax.Array], Restore]:
    """The arrays to return from a transform, with packs whole, and the function that makes leaves of them."""
    layout = Layout.of(leaves)
    arrays = layout.pack(leaves)
    constants = {index: array for index, array in enumerate(arrays) if not is_tracer(array)}

    def restore(outputs: Sequence[jax.Array], split: Split = rows.unstack) -> list[Any]:
        supply = iter(outputs)
        whole = [constants[i] if i in constants else next(supply) for i in range(len(layout.groups))]
        return layout.unpack(whole, split)

    return [array for array in arrays if is_tracer(array)], restore
