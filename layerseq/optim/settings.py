"""An optimizer's options, and what it knows of its parameters. None of it is an array."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from layerseq.autodiff.structure import Parameters, Structure
from layerseq.errors import BadTypeError, BadValueError, require_choice, require_count
from layerseq.keys import Immutable

Shapes = tuple[tuple[tuple[int, ...], str], ...]
Counters = Mapping[str, Literal["parameter", "global"]]


@dataclasses.dataclass(frozen=True)
class Options(Immutable):
    """The arguments of `Optimizer` that a step depends on."""

    unused: str
    accumulate: int
    ema: float | None
    master: bool
    counters: tuple[tuple[str, str], ...]

    @classmethod
    def checked(
        cls, unused: str, accumulate: int, ema: float | None, master: bool, counters: Counters | None
    ) -> "Options":
        require_choice("unused", unused, "skip", "zero")
        if ema is not None and (isinstance(ema, bool | str) or not hasattr(ema, "__float__")):
            raise BadTypeError(f"ema must be a decay such as 0.999, or None; got {ema!r}.")
        if ema is not None and not 0 <= ema < 1:
            raise BadValueError(f"ema must be at least 0 and below 1, got {ema}.")
        if not isinstance(master, bool):
            raise BadTypeError(f"master must be True or False, got {master!r}.")
        if not isinstance(counters, Mapping | None):
            raise BadTypeError(f'counters maps a name to "parameter" or "global", got {counters!r}.')
        for name, scope in (counters or {}).items():
            require_choice(f"counters[{name!r}]", scope, "parameter", "global")
        declared = tuple(sorted((counters or {}).items()))
        return cls(
            unused,
            require_count("accumulate", accumulate),
            ema if ema is None else float(ema),
            master,
            declared,
        )

    def with_unused(self, unused: str) -> "Options":
        require_choice("unused", unused, "skip", "zero")
        return dataclasses.replace(self, unused=unused)


@dataclasses.dataclass(frozen=True)
class Subject(Immutable):
    """The parameters that an optimizer has state for."""

    structure: Structure
    shapes: Shapes

    def __hash__(self) -> int:
        return hash(self.structure)

    @classmethod
    def of(cls, found: Parameters) -> "Subject":
        return cls(found.structure, tuple((kind.shape, kind.dtype.name) for kind in found.types()))

    def mismatch(self, other: "Subject", ours: str, theirs: str) -> str | None:
        """A sentence on how the two differ, or None."""
        if found := self.structure.mismatch(other.structure, ours, theirs):
            return found
        for path, a, b in zip(self.structure.paths, self.shapes, other.shapes, strict=True):
            if a != b:
                return (
                    f"'{path}' is {a[1]} of shape {a[0]} in {ours}, but {b[1]} of shape {b[0]} in {theirs}."
                )
        return None


@dataclasses.dataclass(frozen=True)
class Edited(Immutable):
    """What edits of the model have done to the state. Not every transformation can go on after each."""

    grown: bool = False  # parameters have joined since the first step
    reordered: bool = False  # the parameters no longer lie in the order in which they did
