"""Batches that come as plain objects, such as a dataclass of arrays.

Any other plain object counts by its identity, and its arrays are constants. A new batch for each call would
then be a new program for each call. So a batch is taken apart like a pytree, and its arrays are traced.
The function then gets a copy, and what it writes to that is carried out to the caller's own.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.encoder import ATOMS, Encoder, Fields, Mode
from layerseq.compiler.graph.kinds import Contents
from layerseq.compiler.graph.specs import Branch, Spec
from layerseq.paths import Keywords

_MOST_NESTING = 8  # It also ends a cycle.


class ArgumentEncoder(Encoder):
    """Encodes the arguments of a compiled call, and lists the `batches` among them, inner ones first."""

    def __init__(self, opens_batches: bool = True):
        super().__init__()
        self._opens_batches = opens_batches
        self.batches: list[object] = []

    def plain_object(self, value: object, mode: Mode, is_container: bool) -> Spec:
        is_inner = mode is Mode.FIELD and _is_record(value)
        if not (is_inner or (mode is Mode.TREE and self._opens_batches and is_batch(value))):
            return super().plain_object(value, mode, is_container)
        names, items = kinds.kind_of(value).read(value)
        specs = [self.encode(item, Mode.FIELD) for item in (type(value), names, *items)]
        self.batches.append(value)
        return Branch(_make_batch, tuple(specs))


def is_batch(value: object) -> bool:
    """Whether `value` is a dataclass or a namespace that has arrays, and nothing but plain data besides."""
    if not _is_record(value):
        return False
    has_arrays = False
    for item in data_in(value):
        is_array = isinstance(item, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        if not (is_array or type(item) in ATOMS or isinstance(item, np.generic)):
            return False
        has_arrays |= is_array
    return has_arrays


def data_in(value: Any, depth: int = 0, is_frozen: bool = False) -> Iterator[object]:
    """What lies in a value, with records and tuples opened.

    A list or a dict may be a log that others hold too, and must not be copied. Only a frozen record's are.
    """
    items: Iterable[object]
    if depth < _MOST_NESTING and _is_record(value):
        items = fields_of(value).values()
        is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    elif depth < _MOST_NESTING and (type(value) is tuple or (is_frozen and type(value) in (list, dict))):
        items = value.values() if type(value) is dict else value
    else:
        yield value
        return
    for item in items:
        yield from data_in(item, depth + 1, is_frozen)


def fields_of(record: object) -> dict[str, object]:
    """The attributes of a dataclass or a namespace. A subclass may have both slots and a `__dict__`."""
    kind = cast(kinds.Instance, kinds.kind_of(record))
    fields = dict(kind.attributes(record))
    for slot in kind.slots:
        with contextlib.suppress(AttributeError):  # The slot is empty.
            fields[slot.__name__] = slot.__get__(record)
    return fields


def _is_record(value: object) -> bool:
    is_plain = dataclasses.is_dataclass(type(value)) or type(value) is types.SimpleNamespace
    if not is_plain or callable(value):
        return False
    kind = kinds.kind_of(value)
    return type(kind) is kinds.Instance and kind.base is None


def _make_batch(parts: list[Any]) -> object:
    cls, names, *items = parts
    kind = kinds.Instance(cls)
    batch = kind.blank(None, lambda cell: cell)
    kind.write(batch, Contents(names, items))
    return batch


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
