"""`Trail`: recognises a stream of batches, which can be read only in order."""

from collections.abc import Callable
from typing import Any

import numpy as np

from layerseq.compiler import Chunk
from layerseq.training.data.sketch import Sketch, all_match, from_json, sketch_of

_SAMPLED_NUMBERS = 1 << 12  # of each array


class Trail:
    """Sketches of a run's first batch and of its latest ones, by their numbers.

    After a resume some of them come again. If one is another now, `on_mismatch` is called with its number.
    """

    def __init__(self) -> None:
        self.first: Chunk | None = None
        self.on_mismatch: Callable[[int], None] | None = None
        self._sketches: dict[int, list[Sketch]] = {}

    def note(self, chunk: Chunk) -> None:
        """Takes in a batch."""
        number = chunk.first
        if self.on_mismatch and not self.fits(chunk):
            self.on_mismatch(number)
        if number == 0:  # The source may refill its arrays.
            leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in chunk.leaves]
            self.first = chunk._replace(leaves=leaves)
        self._sketches[number] = _sketches_of(chunk)
        # The latest batch may be left untrained, so the one before it stays too.
        if number > 2:
            self._sketches.pop(number - 2, None)

    def fits(self, chunk: Chunk) -> bool:
        """Whether a batch is the one that is known under its number, if any is."""
        known = self._sketches.get(chunk.first)
        return known is None or all_match(known, _sketches_of(chunk))

    def to_json(self) -> list[Any]:
        """What a checkpoint keeps."""
        return sorted(self._sketches.items())

    def expect(self, saved: list[Any]) -> None:
        """Takes up what a checkpoint kept."""
        self._sketches = {number: from_json(sketches) for number, sketches in saved}

    def agrees_with(self, other: "Trail") -> bool:
        """Whether both have seen the same batches."""
        if self._sketches.keys() != other._sketches.keys():
            return False
        return all(all_match(own, other._sketches[number]) for number, own in self._sketches.items())


def _sketches_of(chunk: Chunk) -> list[Sketch]:
    return [sketch_of(leaf[0], _SAMPLED_NUMBERS) for leaf in chunk.leaves]
