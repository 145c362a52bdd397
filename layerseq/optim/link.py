"""Which parameters an optimizer serves when it is given a model: its own module's, or those of a new one."""

import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from flax import nnx

from layerseq.arrays import Leaf
from layerseq.runtime.state import Follower


class Link(NamedTuple):
    """The very module and Variables that an optimizer last saw."""

    model: nnx.Module | None  # None for a slice that was loaded from a file
    variables: tuple[nnx.Variable[Leaf], ...]
    # "part" once it was given a larger model; "whole" if it is known to have stepped its own module before
    # that.
    role: Literal["part", "whole", None] = None

    def is_of(self, variables: Sequence[nnx.Variable[Leaf]]) -> bool:
        """Whether these are its Variables, in order."""
        return len(variables) == len(self.variables) and all(map(operator.is_, variables, self.variables))


class Linked(Follower):
    """What an optimizer keeps in slots, where Flax does not look. So Flax's copies of it have neither."""

    __slots__ = ("_clock", "_link")
    _link: Link
    _clock: nnx.Variable[Leaf]  # how many updates it has made

    def link(self) -> Link | None:
        return getattr(self, "_link", None)
