"""Hashable stand-ins for values that must not be compared with their own `==`."""

import hashlib
import weakref
from collections.abc import Hashable

import numpy as np

_MOST_BYTES_UNHASHED = 64


class Identity:
    """Equals only the key of the same object, and does not keep that alive if it can help it."""

    __slots__ = ("_get", "_hash")

    def __init__(self, value: object):
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        self._hash = id(value)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if type(other) is not Identity:
            return False
        value = self._get()  # None once it has died, and two dead objects are not the same.
        return value is not None and value is other._get()

    def __hash__(self) -> int:
        return self._hash


class Key:
    """A large key that is hashed once. Make it with `key_for`."""

    def __init__(self, value: Hashable):
        self._value = value
        self._hash = hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._hash == other._hash and self._value == other._value


_LIVE_KEYS: weakref.WeakKeyDictionary[Key, weakref.ref[Key]] = weakref.WeakKeyDictionary()


def key_for(value: Hashable) -> Key:
    """The one key for all equal values. Dicts then find it by identity, and never compare it in full."""
    key = Key(value)
    first = _LIVE_KEYS.setdefault(key, weakref.ref(key))()
    if first is None:  # It has died since the look-up.
        return key
    return first


def digest(array: np.ndarray) -> Hashable:
    """A key for the dtype, the shape and the bytes of an array."""
    if array.nbytes <= _MOST_BYTES_UNHASHED:
        return array.dtype, array.shape, array.tobytes()
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha1(flat.data, usedforsecurity=False).digest()
