"""The arguments of a run that decide its batches and its pauses."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from layerseq.checkpoint.api import FilePath
from layerseq.errors import BadTypeError, BadValueError, UsageError, require_count
from layerseq.training.batches import Chunk, Data
from layerseq.training.from_arrays import Arrays
from layerseq.training.history import History
from layerseq.training.sources import source_of
from layerseq.upstream.traces import is_tracing

# A function of the epoch, the model and the history.
Callback = Callable[[int, Any, History], object]


@dataclasses.dataclass(kw_only=True)
class Schedule:
    """The data of a run, its length, and what happens in its pauses. Making one checks all arguments."""

    data: Data
    epochs: int | None
    steps: int | None
    every: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    validation: Data
    callbacks: Any
    checkpoint: FilePath | None
    prefetch: int
    progress: bool | None
    has_mesh: bool

    def __post_init__(self) -> None:
        if is_tracing():
            raise UsageError(
                "fit cannot run inside jit or another transform. Use ls.grad and Optimizer there."
            )
        if self.steps is not None and self.epochs is not None:
            raise BadValueError("steps is the length of the run in place of epochs. Pass only one of them.")
        for name, least in (("epochs", 0), ("steps", 0), ("every", 1), ("batch_size", 1)):
            if getattr(self, name) is not None:
                setattr(self, name, require_count(name, getattr(self, name), least))
        self.seed = require_count("seed", self.seed, 0)
        self.prefetch = require_count("prefetch", self.prefetch, 0)
        self.last_step = math.inf if self.steps is None else self.steps
        self.last_epoch = (1 if self.steps is None else math.inf) if self.epochs is None else self.epochs
        seed, self.held_out = self.seed if self.shuffle else None, None
        self.train = source_of("data", self.data, self.batch_size, seed, self.has_mesh, self.prefetch)
        if self.validation is not None:
            self.held_out = source_of(
                "validation", self.validation, self.batch_size, None, self.has_mesh, self.prefetch
            )
        self._require_enough_data()
        self.callbacks = list(self.callbacks) if isinstance(self.callbacks, Iterable) else [self.callbacks]
        if not all(map(callable, self.callbacks)):
            raise BadTypeError("each callback must be a function of (epoch, model, history).")
        # With nothing to do in between, one call may run the steps of several epochs.
        self.pauses = bool(self.callbacks or self.held_out or self.checkpoint is not None)
        if self.pauses:
            self.train.expect(self.every or self.train.steps or 1)
        if self.held_out:
            self.held_out.expect(self.held_out.steps or 1)
        self.order = {"examples": self.train.size, "batch_size": self.batch_size, "seed": seed}

    def _require_enough_data(self) -> None:
        if self.batch_size and not any(isinstance(s, Arrays) for s in (self.train, self.held_out)):
            raise BadValueError(
                f"batch_size cuts a tuple of arrays, but data is a {type(self.data).__name__} of ready "
                "batches. Pass data=(x, y), or drop batch_size."
            )
        epochs = self.epochs or 1
        validates_again = (
            self.every is not None or epochs > 1 or (self.steps or 0) > (self.train.steps or math.inf)
        )
        for name, again in (("data", epochs > 1), ("validation", validates_again)):
            if again and isinstance(getattr(self, name), Iterator):
                other_way = ", or use steps=" if name == "data" else ""
                raise BadValueError(
                    f"{name} is a generator or iterator, which would be spent in epoch 2. Pass a list, a "
                    f"DataLoader or another object that can be iterated again{other_way}."
                )

    @property
    def total(self) -> int | None:
        """How many steps the run has, if that is known."""
        if self.steps is not None:
            return self.steps
        return self.train.steps and self.train.steps * int(self.last_epoch)

    @property
    def is_over(self) -> bool:
        return self.train.done >= self.last_step or self.train.epoch >= self.last_epoch

    def until_pause(self) -> Iterator[Chunk]:
        """The batches up to the next validation, callback or checkpoint."""
        train, pauses = self.train, self.pauses
        most = self.every - train.done % self.every if pauses and self.every else math.inf
        until = train.epoch + 1 if pauses and not self.every else self.last_epoch
        return train.read(min(most, self.last_step - train.done), until)
