"""A small cache of compiled programs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Key:
    """A large key that is hashed once, and compared in full only once with each equal key."""

    def __init__(self, value: Hashable):
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Key) or self._hash != other._hash:
            return False
        if self._value is not other._value and self._value != other._value:
            return False
        other._value = self._value
        return True


class Recent(Generic[Item]):
    """Keeps the items that were asked for last."""

    def __init__(self, capacity: int):
        self._capacity = capacity
        self._items: OrderedDict[Hashable, Item] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        """The item for `key`, made now if there is none."""
        item = self._items.pop(key, None)
        self._items[key] = item = make() if item is None else item
        if len(self._items) > self._capacity:
            self._items.popitem(last=False)
        return item
