"""Chooses the source of batches for the data that a user gives."""

from collections.abc import Iterable, Mapping

from layerseq.arrays import describe
from layerseq.errors import BadTypeError
from layerseq.training.data.arrays import Arrays
from layerseq.training.data.chunks import Data, Source
from layerseq.training.data.iterables import Batches


def source_of(
    name: str,
    data: Data,
    batch_size: int | None,
    seed: int | None = None,
    stream: bool = False,
    prefetch: int = 0,
) -> Source:
    """The source for `data`.

    Arrays are shuffled by `seed`, and with `stream` never put on the device whole.
    """
    if isinstance(data, Mapping):
        data = (data,)
    if isinstance(data, tuple):
        return Arrays(name, data, batch_size, seed, stream)
    is_one_array = hasattr(data, "__array__") or hasattr(data, "toarray")
    if is_one_array or isinstance(data, str) or not isinstance(data, Iterable):
        raise BadTypeError(
            f"{name} must be a tuple of arrays, such as (x, y) or (x,), a dict of arrays, or an iterable of "
            f"batches; got {describe(data)}."
        )
    return Batches(name, data, prefetch)
