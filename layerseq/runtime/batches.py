"""Carries a function's writes to a batch object out to the caller's own, of which it got a copy."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from layerseq.graph.batches import ArgumentEncoder, fields_of
from layerseq.graph.encoder import Mode
from layerseq.paths import Keywords


class _WithWrites(NamedTuple):
    result: Any
    fields: list[dict[str, object]]  # for each batch, those that were written to


def call_and_note_writes(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Keywords, traced: Any
) -> Any:
    """The function's result, for `apply_writes`. `traced` has the arguments that batches may be among."""
    encoder = ArgumentEncoder()
    encoder.encode(traced, Mode.TREE)
    before = [fields_of(batch) for batch in encoder.batches]
    contents = [{name: _contents(value) for name, value in fields.items()} for fields in before]
    try:
        result = function(*args, **kwargs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        name = type(encoder.batches[-1]).__name__
        error.add_note(
            f"The arrays of the {name} are traced. If they are settings, list it in static_argnames."
        )
        raise
    written = [
        {name: value for name, value in fields_of(batch).items() if _contents(value) != old.get(name)}
        for batch, old in zip(encoder.batches, contents, strict=True)
    ]
    return _WithWrites(result, written) if any(written) else result


def _contents(value: object) -> Hashable:
    """Equal as long as a field holds the very same arrays, and equal numbers and strings."""
    encoder = ArgumentEncoder()
    spec = encoder.encode(value, Mode.FIELD)
    if encoder.batches and encoder.batches[-1] is value:  # An inner batch answers for its own fields.
        return id(value)
    return spec, tuple(map(id, encoder.leaves))


def apply_writes(batches: Sequence[object], result: Any) -> Any:
    """Makes the writes that came with a result, and returns the function's own."""
    if type(result) is not _WithWrites:
        return result
    for batch, fields in zip(batches, result.fields, strict=True):
        for name, value in fields.items():
            object.__setattr__(batch, name, value)
    return result.result
