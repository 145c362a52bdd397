"""The mean of each metric over batches, in which every example counts alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerseq.errors import BadValueError


class BatchWeights:
    """Tells how many examples each batch has."""

    def __init__(self, name: str):
        self._name = name
        self._forms: set[tuple[int, ...]] = set()

    def of(self, lengths: tuple[int, ...]) -> int:
        """The weight of a batch whose arrays and lists have these lengths."""
        self._forms.add(lengths)
        # If all batches have one form, they weigh the same whichever length counts.
        unclear = [form for form in self._forms if len(set(form)) > 1]
        if unclear and len(self._forms) > 1:
            raise BadValueError(
                f"the batches of {self._name} differ in size, and one has arrays of the lengths "
                f"{list(unclear[0])}, so it is unclear how many examples it holds. Give every array one row "
                "per example, and let the loss close over what all examples share."
            )
        return max((*lengths, 1))


class Means:
    """Sums metrics in double precision."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}

    def add(self, metrics: Mapping[str, np.ndarray], weight: int) -> None:
        """Adds batches of one weight. Each metric has a row for each."""
        for name, values in metrics.items():
            total, count = self._sums.get(name, (0, 0))
            wide = values.sum(0, np.result_type(values.dtype, np.float64))
            self._sums[name] = total + weight * wide, count + weight * len(values)

    def result(self) -> dict[str, Any]:
        """The mean of each metric, over the batches that gave it."""
        return {name: total / count for name, (total, count) in self._sums.items()}
