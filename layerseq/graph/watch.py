"""A quick test, by identity, of whether some mutable objects still hold what they held."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from operator import call, is_, methodcaller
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
        self._held: tuple[list[Any], list[int]] = ([], [])

    def _read(self) -> tuple[list[Any], list[int]]:
        dicts = [*self.dicts, *map(flax.metadata_of, self.variables)]
        groups: list[Any] = [*dicts, *self.sequences, *map(call, self.readers)]
        return [*chain.from_iterable(groups), *chain.from_iterable(map(_values, dicts))], [*map(len, groups)]

    def arm(self) -> "Watch":
        """Remembers the present contents."""
        self._held = self._read()
        return self

    def changed(self) -> bool:
        """Whether anything was added, removed or replaced since `arm`."""
        items, sizes = self._read()
        return sizes != self._held[1] or not all(map(is_, items, self._held[0]))
