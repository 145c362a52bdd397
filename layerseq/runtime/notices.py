"""Warnings that are given while tracing, and must be given again when that trace serves another model."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_GIVEN: ContextVar[list[str] | None] = ContextVar("layerseq_notices", default=None)


def warn(message: str) -> None:
    """Gives a `UserWarning`."""
    if (given := _GIVEN.get()) is not None:
        given.append(message)
    warnings.warn(message, UserWarning, stacklevel=3)


@contextlib.contextmanager
def recorded() -> Iterator[list[str]]:
    """Lists the warnings of the block."""
    given: list[str] = []
    token = _GIVEN.set(given)
    try:
        yield given
    finally:
        _GIVEN.reset(token)
