"""Carries a function's writes to a batch object out to the caller's own, of which it got a copy."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from layerseq.compiler.graph.batches import ArgumentEncoder, fields_of
from layerseq.compiler.graph.encoder import Fields, Mode
from layerseq.paths import Keywords


class _WithWrites(NamedTuple):
    result: Any
    written: list[Fields]  # for each batch, the fields that have a new value
    deleted: list[list[str]]  # for each batch, the fields that are gone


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
    written = []
    deleted = []
    for batch, old in zip(encoder.batches, contents, strict=True):
        fields = fields_of(batch)
        written.append({name: value for name, value in fields.items() if _contents(value) != old.get(name)})
        deleted.append([name for name in old if name not in fields])
    if any(written) or any(deleted):
        return _WithWrites(result, [Fields(fields) for fields in written], deleted)
    return result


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
    for batch, written, deleted in zip(batches, result.written, result.deleted, strict=True):
        for name, value in written.by_name.items():
            object.__setattr__(batch, name, value)
        for name in deleted:
            object.__delattr__(batch, name)
    return result.result
