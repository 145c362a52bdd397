"""Leaves bulk data unread, for a graph that is only lent and needs no key.

A loss often names its dataset, and reading 50,000 examples would cost more than the gradient. So a long
container that only code leads to is passed over. A module in there is a constant to every transform anyway,
and Flax refuses to let it be changed. `Graph` sees to it that nothing else is ever passed over.
"""

import gc
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.encoder import ATOMS, Encoder
from layerseq.compiler.graph.kinds import Contents, Kind
from layerseq.paths import is_node

_MOST_ITEMS = 256  # in one container
_MOST_ITEMS_IN_ALL = 1024
_ALWAYS_READ = 4
_MOST_NESTING = 6  # It also ends a cycle.


class SkippingEncoder(Encoder):
    """Passes over long containers whose first items are data, and over shorter ones once it has read many.

    It reads those whose ids are in `needed`.
    """

    def __init__(self, needed: Collection[int]):
        super().__init__()
        self._needed = needed
        self._items_read = 0

    def passes_over(self, container: Any) -> bool:
        is_judged = id(container) in self.unread or id(container) in self._needed
        if not is_judged and self._is_bulk(container):
            self.unread.add(id(container))
        return id(container) in self.unread

    def _is_bulk(self, container: Any) -> bool:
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


def is_plain_data(container: object) -> bool:
    """Whether a container is known to hold only numbers, strings, arrays and plain records of those.

    It looks at every item, but mostly in C, and so is far quicker than a walk.
    """
    level = [container]
    for _ in range(_MOST_NESTING):
        samples = dict(zip(map(type, level), level, strict=True))
        holders = {cls for cls, item in samples.items() if not _holds_nothing(item)}
        if not all(
            issubclass(cls, tuple) or type(kinds.kind_of(samples[cls])) is kinds.Instance for cls in holders
        ):
            return False
        if np.ndarray in samples and any(item.dtype.hasobject for item in level if type(item) is np.ndarray):
            return False
        level = gc.get_referents(*{id(item): item for item in level if type(item) in holders}.values())
    return not level


def _holds_nothing(item: object) -> bool:
    """Whether the objects of this one's class lead to no module. What a class leads to is nobody's own."""
    cls = type(item)
    if cls in ATOMS or cls is np.ndarray or issubclass(cls, np.number | type):
        return True
    return type(kinds.kind_of(item)) in (kinds.Sealed, kinds.Tensor)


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
