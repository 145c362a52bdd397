"""The mean of each metric over batches, in which every example counts alike, or as a `Mean` weighs it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layerseq.errors import BadValueError
from layerseq.training.step.metrics import by_name, weight_of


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
        self._sums: dict[str, tuple[Any, float]] = {}

    def add(self, metrics: Mapping[str, np.ndarray], examples: int) -> None:
        """Adds batches that each have so many examples. Each metric has a row for each."""
        for name, values in by_name(metrics).items():
            total, count = self._sums.get(name, (0, 0))
            wide = values.astype(np.result_type(values.dtype, np.float64))
            weights = weight_of(name, metrics)
            if weights is None:
                self._sums[name] = total + examples * wide.sum(0), count + examples * len(values)
            else:
                self._sums[name] = total + wide @ weights, count + weights.sum(dtype=np.float64)

    def result(self) -> dict[str, Any]:
        """The mean of each metric, over the batches that gave it. That of no weight at all is NaN."""
        return {name: total / (count or np.nan) for name, (total, count) in self._sums.items()}
