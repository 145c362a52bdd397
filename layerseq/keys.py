"""Hashable stand-ins for values that must not be compared with their own `==`."""

import hashlib
import weakref
from collections.abc import Hashable

import numpy as np


class Immutable:
    """The base of layerseq's own descriptions, which never change and have an exact `==`."""


class Private:
    """The base of layerseq's caches, on whose contents no result depends."""


class Unseen(Private):
    """The base of what no traced code reads, so that it does not even matter which object it is."""


class Identity:
    """Equals only the key of the same object, and does not keep that alive if it can help it."""

    __slots__ = ("_get", "_hash")

    def __init__(self, value: object):
        self._get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        self._hash = id(value)

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Identity and self._get() is other._get() is not None)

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
    return _LIVE_KEYS.setdefault(key, weakref.ref(key))() or key


def digest(array: np.ndarray) -> Hashable:
    """A key for the dtype, the shape and the bytes of an array."""
    if array.nbytes <= 64:
        return array.dtype, array.shape, array.tobytes()
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha1(flat.data, usedforsecurity=False).digest()
