"""The settings `pack` and `remat`, and which runs of like layers are worth a scan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from layerseq.errors import BadValueError
from layerseq.upstream.traces import is_on

Pack = bool | Literal["auto"]
Remat = Literal["layer", "sqrt"] | Callable[..., bool] | None

LONGEST_PATTERN = 32
# What "auto" asks of a run. docs/internals/rolling.md gives the reasons.
FEWEST_REPEATS = 4
_WIDE_BYTES = 1 << 20
_FEWEST_WIDE_REPEATS = 48
_MOST_BYTES_HELD_TWICE = 256 << 20


class Run(NamedTuple):
    """`repeats` repeats of a pattern of `period` items."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats


def require_pack(pack: object) -> None:
    """Raises unless `pack` is a setting of that name."""
    if not (isinstance(pack, bool) or (isinstance(pack, str) and pack == "auto")):
        raise BadValueError(f"pack must be 'auto', True or False; got {pack!r}.")


def obstacle(pack: Pack, repeats: int, size: int, nested: int, held_twice: bool) -> str | None:
    """Why `pack` leaves a run to the loop, or None.

    `size` is the bytes of one repeat's own arrays, and `nested` the length of the longest list inside it.
    """
    if is_on("debug_key_reuse"):
        return "jax_debug_key_reuse cannot follow stacked keys"
    if isinstance(pack, bool):
        return None if pack else "it has pack=False"
    if repeats < FEWEST_REPEATS:
        return f"a scan does not pay for fewer than {FEWEST_REPEATS} repeats"
    if size > _WIDE_BYTES and repeats < _FEWEST_WIDE_REPEATS:
        return "a loop is faster for few, wide layers"
    if held_twice and size * repeats > _MOST_BYTES_HELD_TWICE:
        return f"ls.jit would hold {size * repeats >> 20} MiB of weights twice (fit and hold pack them)"
    if nested > max(repeats, LONGEST_PATTERN):
        return "the longer runs inside these layers are packed instead"
    return None


def find_runs(kinds: Sequence[Hashable]) -> list[Run]:
    """From left to right, the pattern that repeats most often at each point."""
    runs, start = [], 0
    while start < len(kinds):
        best = Run(start, 1, 1)
        for period in range(1, LONGEST_PATTERN + 1):
            if period * (best.repeats + 1) > len(kinds) - start:
                break
            stop = start + period
            while stop < len(kinds) and kinds[stop] == kinds[stop - period]:
                stop += 1
            if (stop - start) // period > best.repeats:
                best = Run(start, period, (stop - start) // period)
        if best.repeats > 1:
            runs.append(best)
        start = best.stop
    return runs
