"""Compares a call with the little that files of formats 2 and 3 record of their runs."""

import json
import zlib
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import is_key
from layerseq.autodiff.structure import Parameters
from layerseq.compiler import Chunk
from layerseq.optim.optimizer import Optimizer
from layerseq.training.data.chunks import Source
from layerseq.training.data.examples import Fetched
from layerseq.training.data.sketch import all_match, format_3_sketch, from_json
from layerseq.training.data.slicing import Arrays
from layerseq.training.run.identity import Start
from layerseq.upstream import optax

# How much of the data those formats have read.
_BATCHES = 64
_BYTES = 16 << 20
_NUMBERS = 4 << 20
_NUMBERS_OF_A_STREAM = 1 << 12


class OlderRecord:
    """What one member's `progress` has in place of an identity. That of the first has the data."""

    def __init__(self, progress: dict[str, Any]):
        self._given = progress.get("given") or {}  # of format 2
        self._sketches = json.loads(progress.get("sketches") or "{}")  # of format 3
        self._trail = dict(self._sketches.get("trail") or ())  # some batches of a stream, by their numbers

    def has_other_data(self, source: Source | None) -> bool:
        """Whether the training or the validation data is known to differ."""
        if source is None or not source.is_indexed or isinstance(source, Fetched):
            return False
        share = 1 if isinstance(source, Arrays) else _BATCHES
        if self._sketches.get(source.name) is not None:
            sketches = [format_3_sketch(array, _NUMBERS // share) for array in source.samples(_BATCHES)]
            return not all_match(from_json(self._sketches[source.name]), sketches)
        if self._given.get(source.name) is None:
            return False
        checksum = 0
        for array in source.samples(_BATCHES):
            array = jax.random.key_data(array) if is_key(array) else array
            rows = array[:: array.nbytes // (_BYTES // share) + 1] if array.ndim else array
            checksum = zlib.crc32(np.asarray(rows).tobytes(), checksum)
        return checksum != self._given[source.name]

    def has_other_batch(self, chunk: Chunk) -> bool:
        """Whether a batch of a stream is known to differ."""
        if chunk.first not in self._trail:
            return False
        sketches = [format_3_sketch(array, _NUMBERS_OF_A_STREAM) for array in chunk.arrays_of(0)]
        return not all_match(from_json(self._trail[chunk.first]), sketches)

    def has_other_settings(self, optimizer: Optimizer, number: int) -> bool:
        """Whether the optimizer of the member with this number is known to differ."""
        return bool(self._given) and self._given["optimizer settings"][number] != optax.numbers(optimizer.tx)

    def starts(self) -> list[Start] | None:
        """The states that the run may be started from, to compare with `start_of`; None if unknown."""
        if self._sketches.get("starts") is None:
            return None
        starts = self._sketches["starts"]
        return [Start.from_json([dict(enumerate(weights)), *rest, [], None]) for weights, *rest in starts]


def start_of(model: nnx.Module, optimizer: Optimizer) -> Start:
    """A state as format 3 describes it: by its parameters alone, and without their paths."""
    weights: dict[Any, jax.Array] = dict(enumerate(Parameters(model, (nnx.Param, optimizer.wrt)).values()))
    return Start.with_arrays(model, optimizer, dict(weights), format_3_sketch)
