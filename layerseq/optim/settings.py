"""An optimizer's options, and what it knows of its parameters. None of it is an array."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from layerseq.autodiff.structure import Parameters, Structure
from layerseq.errors import BadTypeError, BadValueError, require_choice, require_count
from layerseq.paths import Immutable

# The shape of each parameter, and the name of its dtype.
ShapesAndDtypes = tuple[tuple[tuple[int, ...], str], ...]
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
        decay = _checked_decay(ema)
        if not isinstance(master, bool):
            raise BadTypeError(f"master must be True or False, got {master!r}.")
        declared = _checked_counters(counters)
        return cls(unused, require_count("accumulate", accumulate), decay, master, declared)

    def with_unused(self, unused: str) -> "Options":
        require_choice("unused", unused, "skip", "zero")
        return dataclasses.replace(self, unused=unused)


def _checked_decay(ema: float | None) -> float | None:
    if ema is None:
        return None
    if isinstance(ema, bool | str) or not hasattr(ema, "__float__"):
        raise BadTypeError(f"ema must be a decay such as 0.999, or None; got {ema!r}.")
    if not 0 <= ema < 1:
        raise BadValueError(f"ema must be at least 0 and below 1, got {ema}.")
    return float(ema)


def _checked_counters(counters: Counters | None) -> tuple[tuple[str, str], ...]:
    """The counters as sorted pairs, which can be hashed."""
    if counters is None:
        return ()
    if not isinstance(counters, Mapping):
        raise BadTypeError(f'counters maps a name to "parameter" or "global", got {counters!r}.')
    for name, scope in counters.items():
        require_choice(f"counters[{name!r}]", scope, "parameter", "global")
    return tuple(sorted(counters.items()))


@dataclasses.dataclass(frozen=True)
class Signature(Immutable):
    """The paths, shapes and dtypes of the parameters that an optimizer has state for."""

    structure: Structure
    shapes: ShapesAndDtypes

    def __hash__(self) -> int:
        return hash(self.structure)

    @classmethod
    def of(cls, found: Parameters) -> "Signature":
        return cls(found.structure, tuple((kind.shape, kind.dtype.name) for kind in found.types()))

    def mismatch(self, other: "Signature", ours: str, theirs: str) -> str | None:
        """A sentence on how the two differ, or None."""
        sentence = self.structure.mismatch(other.structure, ours, theirs)
        if sentence:
            return sentence
        for path, our_type, their_type in zip(self.structure.paths, self.shapes, other.shapes, strict=True):
            if our_type != their_type:
                return (
                    f"'{path}' is {_in_words(*our_type)} in {ours}, but {_in_words(*their_type)} in {theirs}."
                )
        return None


def _in_words(shape: tuple[int, ...], dtype: str) -> str:
    return f"{dtype} of shape {shape}"


@dataclasses.dataclass(frozen=True)
class Edited(Immutable):
    """What edits of the model have done to the state. Not every transformation can go on after each."""

    grown: bool = False  # parameters have joined since the first step
    reordered: bool = False  # the parameters no longer lie in the order in which they did
    stranded: bool = False  # some parameter has state that does not fit it, until `reset` or `set_state`
