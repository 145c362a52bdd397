"""Specs: hashable descriptions of values, equal only if the values behave alike.

A spec is `LEAF` (an array goes here), an int (a module or Variable, by number), a `Const`, or a
`Branch`. Unlike `==`, specs tell `2` from `2.0`, `0.0` from `-0.0`, and dicts by their order.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

LEAF = "leaf"
Spec = Any


class Identity:
    """A key that equals only the key of the same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Const:
    """A value that is passed along as it is, and compared by `key`."""

    __slots__ = ("_hash", "key", "value")

    def __init__(self, value: Any, key: object):
        self.value = value
        self.key = key
        self._hash = hash(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._hash == other._hash and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


class Branch(NamedTuple):
    """A value with arrays or modules inside. `builder.value` makes it from its decoded children."""

    builder: Const
    children: tuple[Spec, ...]


def decode(spec: Spec, leaves: Iterator[Any], nodes: Sequence[Any]) -> Any:
    """The value that `spec` describes, with these arrays and modules in it."""
    kind = type(spec)
    if kind is Const:
        return spec.value
    if kind is int:
        return nodes[spec]
    if kind is Branch:
        return spec.builder.value([decode(child, leaves, nodes) for child in spec.children])
    return next(leaves)
