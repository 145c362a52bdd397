"""Chooses the source of batches for the data that a user gives."""

from collections.abc import Iterable, Mapping
from typing import Any

from layerseq.arrays import PyTree, describe
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError
from layerseq.training.data import datasets
from layerseq.training.data.chunks import Data, Source
from layerseq.training.data.columns import Columns
from layerseq.training.data.iterables import Batches
from layerseq.training.data.slicing import Arrays


def source_of(
    name: str,
    data: Data,
    batch_size: int | None,
    seed: int | None = None,
    stream: bool = False,
    prefetch: int = 0,
    columns: Columns | None = None,
    trains: bool = False,
) -> Source:
    """The source for `data`.

    Arrays are shuffled by `seed`, and with `stream` never put on the device whole. Frames are put in the
    order of `columns`, which learns that order from the data that `trains`.
    """
    columns = columns or Columns()
    data = datasets.arrays_of(data, name)
    if isinstance(data, Mapping):
        data = (data,)
    if isinstance(data, tuple):
        return Arrays(name, columns.matched(data, name, trains), batch_size, seed, stream)
    is_one_array = hasattr(data, "__array__") or hasattr(data, "toarray")
    if is_one_array or isinstance(data, str) or not isinstance(data, Iterable):
        raise BadTypeError(
            f"{name} must be a tuple of arrays, such as (x, y) or (x,), a dict of arrays, or an iterable of "
            f"batches; got {describe(data)}."
        )
    source = _MatchedBatches(name, data, prefetch, columns, trains)
    if trains:
        columns.look_at_training = source.peek
    if isinstance(data, list):  # Its frames can be refused before the first step.
        for batch in data:
            columns.matched(batch, name, trains)
            if not columns.has_frames:
                break
    return source


class _MatchedBatches(Batches):
    """Ready batches, whose frames are matched by name as they come."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int, columns: Columns, trains: bool):
        super().__init__(name, data, prefetch)
        self._columns = columns
        self._trains = trains

    def _chunk(self, batch: PyTree) -> Chunk:
        return super()._chunk(self._columns.matched(batch, self._name, self._trains))
