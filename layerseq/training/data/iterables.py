"""Batches that come ready from an iterable."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from layerseq.arrays import Array, PyTree, describe
from layerseq.errors import BadTypeError, BadValueError
from layerseq.training.data import conversion
from layerseq.training.data.chunks import SAMPLED_BYTES, Chunk, Source, checksum, encode_batch
from layerseq.training.data.prefetch import read_ahead

_SAMPLED_BATCHES = 64


class Batches(Source):
    """Any other iterable of batches. It is read ahead only by `prefetch` batches."""

    def __init__(self, name: str, data: Iterable[Any], prefetch: int):
        self._name = name
        self._data = data
        self._prefetch = prefetch
        self._open: Generator[Chunk, None, None] | None = None  # the rest of the present epoch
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
                chunks = map(self._chunk, itertools.islice(self._data, passed, None))
                self._open = read_ahead(chunks, self._prefetch)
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
        message = f"{self._name} is empty: it gave no batches in epoch {self.epoch + 1}."
        if self.epoch:
            message += " It may hand out a generator that is spent; make a new one in __iter__."
        return BadValueError(message)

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
        stride = math.ceil(len(self._data) / _SAMPLED_BATCHES)
        chunks = [self._chunk(self._data[number]) for number in range(0, len(self._data), stride)]
        arrays = [array for chunk in chunks for array in chunk.arrays_of(0)]
        return checksum(arrays, SAMPLED_BYTES // _SAMPLED_BATCHES)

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
        arguments = conversion.map_leaves(lambda value: conversion.as_array(value, self._name), arguments)
        spec, objects, leaves = encode_batch(arguments)
        lengths = tuple(conversion.lengths_in(arguments))
        if lengths and not any(lengths):
            raise BadValueError(f"{self._name} gave an empty batch: {describe(arguments)}.")
        arrays = [self._array(leaf)[None] for leaf in leaves]
        return Chunk(spec, objects, arrays, rows=None, steps=1, room=1, first=0, lengths=lengths)

    def _array(self, leaf: Array | float) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        array = conversion.narrowed(np.asarray(leaf), self._name)
        if self._prefetch:  # The source may refill the same array before this batch has its turn.
            return array.copy()
        return array
