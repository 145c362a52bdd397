"""Chooses the source of batches for the data that a user gives."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from layerseq.arrays import PyTree, describe
from layerseq.errors import BadTypeError
from layerseq.training.data import conversion, datasets
from layerseq.training.data.chunks import Data, Source
from layerseq.training.data.columns import Columns
from layerseq.training.data.examples import Fetched
from layerseq.training.data.iterables import Batches
from layerseq.training.data.slicing import Arrays


def source_of(
    name: str,
    data: Data,
    batch_size: int | None,
    columns: Columns,
    seed: int | None = None,
    stream: bool = False,
    prefetch: int = 0,
    trains: bool = False,
    takes_bare_arrays: bool = False,
) -> Source:
    """The source for `data`.

    Examples are shuffled by `seed`, and with `stream` never put on the device whole. Frames are put in the
    order of `columns`, which learns that order from the data that `trains`. If it `takes_bare_arrays`, a
    ready batch may be one array.
    """
    data = datasets.arrays_of(data, name)
    if isinstance(data, datasets.Transformed):
        fetch = functools.partial(data.batch, name=name)
        return Fetched(name, data.dataset, len(data.dataset), fetch, batch_size, seed)
    if isinstance(data, Mapping):
        data = (data,)
    if isinstance(data, tuple):
        return _cut(name, columns.matched(data, name, trains), batch_size, seed, stream)
    if is_one_array(data) or isinstance(data, str) or not isinstance(data, Iterable):
        raise BadTypeError(
            f"{name} must be a tuple of arrays, such as (x, y) or (x,), a dict of arrays, or an iterable of "
            f"batches; got {describe(data)}."
        )

    def arguments_of(batch: PyTree) -> tuple[PyTree, ...]:
        if isinstance(batch, Mapping) or (takes_bare_arrays and is_one_array(batch)):
            batch = (batch,)
        if not isinstance(batch, tuple | list):
            raise BadTypeError(
                f"{name} gave {describe(batch)} as a batch, not a tuple. "
                "Pass arrays in a tuple, data=(x, y), or yield tuples such as (x,)."
            )
        return columns.matched(tuple(batch), name, trains)

    source = Batches(name, data, prefetch, arguments_of)
    if trains:
        columns.look_at_training = source.peek
    if isinstance(data, list):  # Its frames can be refused before the first step.
        for batch in data:
            arguments_of(batch)
            if not columns.has_frames:
                break
    return source


def is_one_array(value: object) -> bool:
    """Whether `value` is an array or a frame, of any library."""
    return hasattr(value, "__array__") or conversion.is_sparse(value)


def _cut(name: str, data: tuple[Any, ...], batch_size: int | None, seed: int | None, stream: bool) -> Source:
    """The source for arrays. Sparse ones become dense a batch at a time."""
    found: list[object] = []
    conversion.map_leaves(found.append, data, _is_list)
    if not any(map(conversion.is_sparse, found)):
        return Arrays(name, data, batch_size, seed, stream)

    def with_rows(value: Any) -> Any:
        return (
            value.tocsr() if conversion.is_sparse(value) else conversion.column_of(value, name, stream=True)
        )

    arrays = conversion.map_leaves(with_rows, data, _is_list)
    size = conversion.common_length([array.shape[0] for array in jax.tree.leaves(arrays)], name)

    def fetch(rows: np.ndarray) -> PyTree:
        return conversion.map_leaves(lambda array: array[rows], arrays)

    return Fetched(name, None, size, fetch, batch_size, seed)


def _is_list(node: object) -> bool:
    return isinstance(node, list)
