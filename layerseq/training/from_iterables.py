"""Batches that come ready from an iterable."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import PyTree, describe
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training import inputs
from layerseq.training.batches import SAMPLED_BYTES, Chunk, Data, Source, checksum, encode_batch
from layerseq.training.prefetch import read_ahead


class Batches(Source):
    """Any other iterable of batches. It is read ahead only by `prefetch` batches."""

    def __init__(self, name: str, data: Iterable[Data], prefetch: int):
        self._name, self._data, self._prefetch = name, data, prefetch
        self._open: Any = None
        try:
            self.steps = len(data)  # type: ignore[arg-type]
        except TypeError:
            self.steps = None
        if self.steps == 0:
            raise BadValueError(f"{name} is empty: it has no batches.")

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        stop = self.done + most
        while self.done < stop and self.epoch < until:
            if self._open is None:
                # After a resume, an iterator goes on from where it is, and anything else starts again.
                passed = 0 if isinstance(self._data, Iterator) else self.index
                self._open = read_ahead(
                    map(self._chunk, itertools.islice(self._data, passed, None)), self._prefetch
                )
            chunk = next(self._open, None)
            if chunk is not None:
                self.seek(self.epoch, self.index + 1, self.done + 1)
                yield chunk._replace(first=self.done - 1)
            elif self.index:
                self.close()
                self.seek(self.epoch + 1, 0, self.done)
            else:
                raise self._empty()

    def _empty(self) -> BadValueError:
        if isinstance(self._data, Iterator) and self.done:
            return BadValueError(f"{self._name} is an iterator that ran out after {self.done} batches.")
        hint = " It may hand out a generator that is spent; make a new one in __iter__." if self.epoch else ""
        return BadValueError(f"{self._name} is empty: it gave no batches in epoch {self.epoch + 1}.{hint}")

    def peek(self) -> Chunk:
        iterator = iter(self._data)
        for batch in iterator:
            if iterator is self._data:
                self._data = itertools.chain([batch], iterator)
            return self._chunk(batch)
        raise self._empty()

    def fingerprint(self) -> int | None:
        if not isinstance(self._data, Sequence):
            return None
        sample = [self._data[number] for number in range(0, len(self._data), -(-len(self._data) // 64))]
        return checksum(
            [leaf[0] for batch in sample for leaf in self._chunk(batch).leaves], SAMPLED_BYTES // 64
        )

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None

    def _chunk(self, batch: PyTree) -> Chunk:
        if not isinstance(batch, tuple | list | Mapping):
            raise BadTypeError(
                f"{self._name} gave {describe(batch)} as a batch, not a tuple. "
                "Pass arrays in a tuple, data=(x, y), or yield tuples such as (x,)."
            )
        arguments = (batch,) if isinstance(batch, Mapping) else tuple(batch)
        arguments = inputs.map_leaves(
            lambda value: inputs.as_array(value, self._name), arguments, lambda _: False
        )
        spec, objects, leaves = encode_batch(arguments)
        lengths = tuple(inputs.lengths_in(arguments))
        if lengths and not any(lengths):
            raise BadValueError(f"{self._name} gave an empty batch: {describe(arguments)}.")
        arrays = [
            a if isinstance(a, jax.Array) else inputs.narrowed(np.asarray(a), self._name) for a in leaves
        ]
        if self._prefetch:  # The source may refill the same arrays before this batch has its turn.
            arrays = [array if isinstance(array, jax.Array) else array.copy() for array in arrays]
        return Chunk(spec, objects, [array[None] for array in arrays], None, 1, 1, 0, lengths)
