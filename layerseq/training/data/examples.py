"""Data whose examples can be had by their numbers, and so can be cut into batches in any order."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from layerseq.arrays import Array, PyTree
from layerseq.compiler import Chunk
from layerseq.errors import BadValueError
from layerseq.training.data.chunks import Source, chunk_of, spaced_numbers

LastBatch = Literal["fill", "short", "drop"]


class Examples(Source):
    """Decides which of `size` examples each batch has. `seed` shuffles them, unless they are one batch."""

    size: int
    steps: int
    is_indexed = True

    def __init__(self, name: str, given: object, size: int, batch_size: int | None, seed: int | None):
        if not size:
            raise BadValueError(f"{name} is empty: it has no examples.")
        super().__init__(name, given)
        self.size = size
        self._batch_size = min(batch_size or size, size)
        self._is_one_batch = self._batch_size == size
        self._seed = None if self._is_one_batch else seed
        self.end_epochs_with("short")

    def end_epochs_with(self, last_batch: LastBatch) -> None:
        """Chooses what becomes of the examples that do not make a whole batch."""
        self.last_batch = last_batch
        whole = self.size / self._batch_size
        self.steps = math.floor(whole) if last_batch == "drop" else math.ceil(whole)
        self._epoch_size = self.size if last_batch == "short" else self.steps * self._batch_size
        self._orders: dict[int, np.ndarray] = {}  # by epoch

    def _order_of(self, epoch: int) -> np.ndarray:
        """The examples in the order in which an epoch takes them."""
        if self._seed is None:
            epoch = 0
        if epoch not in self._orders:
            if self._seed is None:
                order = np.arange(self.size)
            else:
                order = np.random.default_rng([self._seed, epoch]).permutation(self.size)
            self._orders[epoch] = np.resize(order, self._epoch_size)  # It cuts, or begins again.
        return self._orders[epoch]

    def _steps_to(self, most: float, until: float) -> int:
        """How many batches a `read` with these arguments gives."""
        return int(min(most, (until - self.epoch) * self.steps - self.index))

    def _advance(self, steps: int) -> None:
        epochs, index = divmod(self.index + steps, self.steps)
        self.seek(self.epoch + epochs, index, self.done + steps)
        if self._seed is not None:
            self._orders = {epoch: order for epoch, order in self._orders.items() if epoch >= self.epoch}


class Fetched(Examples):
    """Examples that `fetch` makes into a batch only when it is due, as from a sparse matrix."""

    def __init__(
        self,
        name: str,
        given: object,
        size: int,
        fetch: Callable[[np.ndarray], PyTree],
        batch_size: int | None,
        seed: int | None,
    ):
        super().__init__(name, given, size, batch_size, seed)
        self._fetch = fetch

    def read(self, most: float = math.inf, until: float = math.inf) -> Iterator[Chunk]:
        for _ in range(self._steps_to(most, until)):
            chunk = self._batch(self._order_of(self.epoch), self.index)._replace(first=self.done)
            self._advance(1)
            yield chunk

    def peek(self) -> Chunk:
        with self.generators.unmoved():
            return self.example()

    def example(self) -> Chunk:
        return self._batch(np.arange(self._batch_size), 0)

    def samples(self, batches: int) -> Iterator[Array]:
        order = np.arange(self.size)
        for number in spaced_numbers(math.ceil(self.size / self._batch_size), batches):
            yield from self._batch(order, number).arrays_of(0)

    def _batch(self, order: np.ndarray, number: int) -> Chunk:
        start = number * self._batch_size
        return chunk_of(self._fetch(order[start : start + self._batch_size]), self.name)
