"""Leaves bulk data unread, for a graph that is only lent and needs no key.

A transform must find the modules that its function may change. Those are not among 50,000 examples, and
reading these would cost more than the gradient. If one is there after all, Flax refuses to let it be changed.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from layerseq.graph import kinds
from layerseq.graph.encoder import Encoder
from layerseq.graph.kinds import Contents, Kind
from layerseq.paths import is_node

_MOST_ITEMS = 256  # in one container
_MOST_ITEMS_IN_ALL = 1024
_ALWAYS_READ = 4


class SkippingEncoder(Encoder):
    """Passes over long containers whose first items are data, and over shorter ones once it has read many."""

    _items_read = 0

    def passes_over(self, container: Any) -> bool:
        if isinstance(container, np.ndarray):
            return container.size > _MOST_ITEMS
        size = len(container)
        is_spent = self._items_read > _MOST_ITEMS_IN_ALL
        longest_read = _ALWAYS_READ if is_spent else _MOST_ITEMS
        if size > longest_read and _begins_with_data(container):
            return True
        self._items_read += size
        return False


def _begins_with_data(container: Collection[object]) -> bool:
    items = container.values() if isinstance(container, Mapping) else container
    return not any(is_node(item) or callable(item) for item in itertools.islice(items, _MOST_ITEMS))


def is_container(kind: Kind, node: Any) -> bool:
    """Whether a node is a builtin container, or an array of objects."""
    if type(kind) is kinds.NumPyArray:
        return node.dtype.kind == "O"
    return kind.base is not None and kind.cls.__module__ in ("builtins", "collections")


def skipped(kind: Kind, node: Any) -> Kind:
    """The kind that reads none of a container's present items."""
    if type(node) in (list, dict):
        return _Tail(type(node), len(node))
    return kinds.Sealed(kind.cls)


class _Tail(Kind):
    """What is added to a long list or dict, such as a log. A traced array in there must get its value."""

    can_write = True

    def __init__(self, cls: type, start: int):
        super().__init__(cls)
        self._start = start

    def read(self, node: Any) -> Contents:
        if self.cls is list:
            return Contents((), node[self._start :])
        keys = list(itertools.islice(reversed(node), max(0, len(node) - self._start)))[::-1]
        return Contents(tuple(keys), [node[key] for key in keys])

    def write(self, node: Any, contents: Contents) -> None:
        if self.cls is list:
            node[self._start :] = contents.items
            return
        for key in self.read(node).names:
            del node[key]
        node.update(zip(contents.names, contents.items, strict=True))
