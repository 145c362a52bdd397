"""The errors that layerseq raises. Each derives from `LayerseqError` and from the fitting builtin."""

from collections.abc import Mapping
from typing import Any


class LayerseqError(Exception):
    """The base of every error that layerseq raises."""


class StructureError(LayerseqError, ValueError):
    """Tangents, models, optimizers or checkpoints of different structure were mixed."""


class DivergenceError(LayerseqError, FloatingPointError):
    """A training step gave a loss or parameters that are not finite, and was not applied.

    `step` counts from zero, so it is also the number of steps in `history`.
    """

    def __init__(self, message: str, step: int, history: Mapping[str, Any]):
        super().__init__(message)
        self.step = step
        self.history = history

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.step, self.history)


class BadValueError(LayerseqError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class BadTypeError(LayerseqError, TypeError):
    """An argument has a type that cannot be used."""


class BadIndexError(LayerseqError, IndexError):
    """A position is out of range."""


class BadKeyError(LayerseqError, KeyError):
    """A name or a path is unknown."""

    def __str__(self) -> str:
        return str(self.args[0])


class UsageError(LayerseqError, RuntimeError):
    """An operation is not possible at this moment."""


class CheckpointError(LayerseqError, ValueError):
    """A file is not a checkpoint that can be loaded."""


class StorageError(LayerseqError, OSError):
    """A file could not be read or written."""


class MissingFileError(StorageError, FileNotFoundError):
    """There is no file at a path."""


def require_count(name: str, value: Any, least: int = 1) -> int:
    """Returns `value` as an int, or raises if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise BadTypeError(f"{name} must be a whole number, got {value!r}.")
    if value < least:
        raise BadValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def require_choice(name: str, value: Any, *choices: str) -> None:
    """Raises unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise BadValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
