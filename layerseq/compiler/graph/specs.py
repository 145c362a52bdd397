"""Specs: hashable descriptions of values, equal only if the values behave alike.

Unlike `==`, specs tell `2` from `2.0`, `0.0` from `-0.0`, and dicts by their order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Literal, NamedTuple

from layerseq.arrays import Leaf
from layerseq.paths import Node

LEAF: Final = "leaf"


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
    children: "tuple[Spec, ...]"


# `LEAF` where an array goes, an int for a node, or a pair of a type and a value whose `==` is exact.
Spec = Literal["leaf"] | int | tuple[type, object] | Const | Branch


def decode(spec: Spec, leaves: Iterator[Leaf], nodes: Sequence[Node]) -> Any:
    """The value that `spec` describes, with these arrays and nodes in it."""
    if type(spec) is tuple:
        return spec[1]
    if type(spec) is int:
        return nodes[spec]
    if type(spec) is Const:
        return spec.value
    if type(spec) is Branch:
        build = spec.build.value if isinstance(spec.build, Const) else spec.build
        return build([decode(child, leaves, nodes) for child in spec.children])
    return next(leaves)


def nodes_in(specs: Sequence[Spec]) -> Iterator[int]:
    """The numbers of the nodes in some specs."""
    for spec in specs:
        if type(spec) is Branch:
            yield from nodes_in(spec.children)
        elif type(spec) is int:
            yield spec
