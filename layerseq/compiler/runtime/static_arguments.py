"""`static_argnames` and `static_argnums`, which each hold whether a call passes a name or a position."""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from layerseq.errors import BadTypeError, BadValueError

Names = Iterable[str] | str | None
Positions = Iterable[int] | int | None


class Static(NamedTuple):
    """The static arguments of a function, however a call passes them."""

    names: frozenset[str]
    positions: frozenset[int]  # A negative one counts from the end of a call's arguments.

    @classmethod
    def of(cls, function: Callable[..., Any], names: Names, positions: Positions) -> "Static":
        named = {names} if isinstance(names, str) else set(names or ())
        numbered = _numbers(positions)
        if not named and not numbered:
            return cls(frozenset(), frozenset())
        parameters = inspect.signature(function).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        in_order = [
            name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL
        ]

        unknown = sorted(named - parameters.keys())
        if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise BadValueError(f"static_argnames has {unknown}, but the function takes {list(parameters)}.")
        outside = sorted(number for number in numbered if not -len(in_order) <= number < len(in_order))
        if outside and inspect.Parameter.VAR_POSITIONAL not in kinds:
            raise BadValueError(f"static_argnums has {outside}, but the function takes {in_order}.")

        for position, name in enumerate(in_order):
            if name in named or position in numbered:
                named.add(name)
                numbered.add(position)
        return cls(frozenset(named), frozenset(numbered))

    def positions_among(self, count: int) -> set[int]:
        """Which of so many positional arguments are static."""
        return {position % count for position in self.positions if -count <= position < count}


def _numbers(positions: Any) -> set[int]:
    if positions is None:
        return set()
    try:
        return set(map(operator.index, positions if isinstance(positions, Iterable) else [positions]))
    except TypeError:
        raise BadTypeError(f"static_argnums takes a position or several, got {positions!r}.") from None
