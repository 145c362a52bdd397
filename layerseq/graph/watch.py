"""A quick test, by identity, of whether some mutable objects still hold what they held."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from operator import call, is_not, methodcaller
from typing import Any

from flax import nnx

from layerseq.arrays import Leaf
from layerseq.upstream import flax

_values = methodcaller("values")


class Watch:
    """Collects what to look at; after `arm`, `changed` compares the contents."""

    def __init__(self) -> None:
        self.dicts: list[Mapping[Any, Any]] = []
        self.sequences: list[Collection[Any]] = []
        self.variables: list[nnx.Variable[Leaf]] = []  # for their metadata
        self.readers: list[Callable[[], list[Any]]] = []
        self._items: list[object] = []
        self._sizes: list[int] = []

    def _read(self) -> tuple[Iterator[object], list[int]]:
        dicts = [*self.dicts, *map(flax.metadata_of, self.variables)]
        groups: list[Collection[object]] = [*dicts, *self.sequences, *map(call, self.readers)]
        return chain.from_iterable(chain(groups, map(_values, dicts))), [*map(len, groups)]

    def arm(self) -> "Watch":
        """Remembers the present contents."""
        items, self._sizes = self._read()
        self._items = list(items)
        return self

    def changed(self) -> bool:
        """Whether anything was added, removed or replaced since `arm`."""
        items, sizes = self._read()
        return sizes != self._sizes or any(map(is_not, items, self._items))
