"""A quick test, by identity, of whether some mutable objects still hold what they held."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any


class Watch:
    """Collects dicts, sequences and readers; after `arm`, `changed` compares their contents."""

    def __init__(self) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[Iterable[Any]] = []
        self.readers: list[Callable[[], Any]] = []
        self.dict_readers: list[Callable[[], dict[Any, Any]]] = []
        self._held: tuple[list[Any], list[int]] = ([], [])

    def _read(self) -> tuple[list[Any], list[int]]:
        dicts = self.dicts + [read() for read in self.dict_readers]
        groups: list[Any] = [*dicts, *self.sequences]
        items = [*chain.from_iterable(groups), *chain.from_iterable(map(dict.values, dicts))]
        return items + [read() for read in self.readers], list(map(len, groups))

    def arm(self) -> "Watch":
        """Remembers the present contents."""
        self._held = self._read()
        return self

    def changed(self) -> bool:
        """Whether anything was added, removed or replaced since `arm`."""
        items, sizes = self._read()
        return sizes != self._held[1] or not all(map(is_, items, self._held[0]))
