"""A quick test, by identity, of whether some mutable objects still hold what they held."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from operator import call
from typing import Any

import numpy as np
from flax import nnx

from layerseq.arrays import Leaf
from layerseq.upstream import flax


class Watch:
    """Collects what to look at; after `arm`, `changed` compares the contents."""

    def __init__(self) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[Collection[Any]] = []
        self.variables: list[nnx.Variable[Leaf]] = []  # for their metadata
        self.readers: list[Callable[[], list[Any]]] = []
        self._items: list[object] = []  # kept alive, so that no other object gets one of their addresses
        self._sizes: list[int] = []
        self._addresses = b""

    def _read(self) -> tuple[Iterator[object], list[int]]:
        dicts = [*self.dicts, *map(flax.metadata_of, self.variables)]
        groups: list[Collection[object]] = [*dicts, *self.sequences, *map(call, self.readers)]
        return chain.from_iterable(chain(groups, map(dict.values, dicts))), [*map(len, groups)]

    def arm(self) -> "Watch":
        """Remembers the present contents."""
        items, self._sizes = self._read()
        self._items = list(items)
        self._addresses = _addresses(self._items, len(self._items))
        return self

    def changed(self) -> bool:
        """Whether anything was added, removed or replaced since `arm`."""
        items, sizes = self._read()
        return sizes != self._sizes or _addresses(items, len(self._items)) != self._addresses


def _addresses(items: Iterable[object], count: int) -> bytes:
    """The `id` of each item. An array of objects holds just that, and is filled without a Python call."""
    return np.fromiter(items, object, count).tobytes()
