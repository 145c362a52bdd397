"""Specs: hashable descriptions of values, equal only if the values behave alike.

Unlike `==`, specs tell `2` from `2.0`, `0.0` from `-0.0`, and dicts by their order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from layerseq.arrays import Leaf
from layerseq.paths import Node

LEAF = "leaf"
# `LEAF` where an array goes, an int for a node, a pair of a type and a value whose `==` is exact, a `Const`
# or a `Branch`.
Spec = Any


class Const:
    """A value that is passed along as it is, and compared by `key`."""

    __slots__ = ("_hash", "key", "value")

    def __init__(self, value: Any, key: object):
        self.value, self.key, self._hash = value, key, hash(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._hash == other._hash and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


class Many(Const):
    """All the items of a long list of numbers or strings, as one spec."""


class Branch(NamedTuple):
    """A value without identity, such as a tuple. `build` makes it from its decoded children."""

    build: Callable[[list[Any]], Any] | Const
    children: tuple[Spec, ...]


def decode(spec: Spec, leaves: Iterator[Leaf], nodes: Sequence[Node]) -> Any:
    """The value that `spec` describes, with these arrays and nodes in it."""
    kind = type(spec)
    if kind is tuple:
        return spec[1]
    if kind is int:
        return nodes[spec]
    if kind is Const:
        return spec.value
    if kind is Branch:
        build = spec.build.value if type(spec.build) is Const else spec.build
        return build([decode(child, leaves, nodes) for child in spec.children])
    return next(leaves)


def parts(specs: Sequence[Spec]) -> Iterator[Spec]:
    """The leaves and nodes in some specs."""
    for spec in specs:
        if type(spec) is Branch:
            yield from parts(spec.children)
        elif type(spec) is int or spec is LEAF:
            yield spec
