"""The arguments of a run that decide its batches and its pauses.

The length may be in epochs or in steps, and an epoch's length may be unknown. `Schedule` hides those cases
from the training loop.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from layerseq.checkpoint.save_load import FilePath
from layerseq.compiler import Chunk
from layerseq.errors import BadTypeError, BadValueError, UsageError, require_choice, require_count
from layerseq.training.data.chunks import Data, Source
from layerseq.training.data.columns import Columns
from layerseq.training.data.examples import Examples, LastBatch
from layerseq.training.data.sources import source_of
from layerseq.training.run.history import History
from layerseq.training.run.position import RunOrigin
from layerseq.upstream.traces import is_tracing

# A function of the epoch, the model and the history.
Callback = Callable[[int, Any, History], object]
Resume = Literal["same", "anyway", "never"]


class Schedule:
    """The data of a run, its length, and what happens in its pauses. Making one checks all arguments."""

    def __init__(
        self,
        *,
        models: Iterable[object],
        data: Data,
        epochs: int | None,
        steps: int | None,
        every: int | None,
        batch_size: int | None,
        shuffle: bool,
        last_batch: LastBatch | None,
        seed: int,
        validation: Data | None,
        callbacks: Iterable[Callback],
        checkpoint: FilePath | None,
        resume: Resume,
        allow_eval: bool,
        prefetch: int,
        progress: bool | None,
        has_mesh: bool,
    ):
        if is_tracing():
            raise UsageError(
                "fit cannot run inside jit or another transform. Use ls.grad and Optimizer there."
            )
        if steps is not None and epochs is not None:
            raise BadValueError("steps is the length of the run in place of epochs. Pass only one of them.")
        if steps is None and epochs is None:
            epochs = 1
        self.epochs = _optional_count("epochs", epochs, least=0)
        self.steps = _optional_count("steps", steps, least=0)
        self.every = _optional_count("every", every, least=1)
        batch_size = _optional_count("batch_size", batch_size, least=1)
        self.seed = require_count("seed", seed, 0)
        prefetch = require_count("prefetch", prefetch, 0)
        require_choice("resume", resume, "same", "anyway", "never")
        self.checkpoint = checkpoint
        self.resume = resume
        self.allow_eval = allow_eval
        self.origin = RunOrigin()
        self.progress = progress

        order_seed = self.seed if shuffle else None
        columns = Columns(models)
        self.columns = columns
        self.train = source_of("data", data, batch_size, columns, order_seed, has_mesh, prefetch, trains=True)
        self._last_batch = last_batch
        self._choose_last_batch(shuffle)
        self.sources = [self.train]
        self.validation: Source | None = None
        if validation is not None:
            self.validation = source_of(
                "validation", validation, batch_size, columns, None, has_mesh, prefetch
            )
            self.sources.append(self.validation)
        if batch_size and not any(isinstance(source, Examples) for source in self.sources):
            raise BadValueError(
                f"batch_size cuts a tuple of arrays, but data is a {type(data).__name__} of ready "
                "batches. Pass data=(x, y), or drop batch_size."
            )
        self._require_repeatable(data, validation)
        self._order = {"examples": self.train.size, "batch_size": batch_size, "seed": order_seed}

        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not all(map(callable, self.callbacks)):
            raise BadTypeError("each callback must be a function of (epoch, model, history).")
        # With nothing to do in between, one call may run the steps of several epochs.
        self._pauses = bool(self.callbacks or self.validation or checkpoint is not None)

    def _choose_last_batch(self, shuffle: bool) -> None:
        if self._last_batch is not None:
            require_choice("last_batch", self._last_batch, "fill", "short", "drop")
        if isinstance(self.train, Examples):
            self.train.end_epochs_with(self._last_batch or ("fill" if shuffle else "short"))
        elif self._last_batch not in (None, "short"):
            raise BadValueError(
                f'last_batch="{self._last_batch}" is for arrays that fit cuts, but data has ready batches. '
                "Drop it; a DataLoader has drop_last=True."
            )

    def keep_last_batch(self, last_batch: LastBatch) -> None:
        """Takes the rule of a run that is resumed, unless the call has named one."""
        if self._last_batch is None and isinstance(self.train, Examples):
            self.train.end_epochs_with(last_batch)

    @property
    def order(self) -> dict[str, object]:
        """All that decides which examples each batch has."""
        return {**self._order, "last_batch": self.train.last_batch}

    def _require_repeatable(self, data: Data, validation: Data | None) -> None:
        """Raises if an iterator would have to be read twice."""
        spent = (
            "is a generator or iterator, which would be spent in epoch 2. Pass a list, a DataLoader or "
            "another object that can be iterated again"
        )
        has_epochs = (self.epochs or 0) > 1
        if has_epochs and isinstance(data, Iterator):
            raise BadValueError(f"data {spent}, or use steps=.")
        outlasts_epoch = (self.steps or 0) > (self.train.steps or math.inf)
        if (has_epochs or outlasts_epoch or self.every is not None) and isinstance(validation, Iterator):
            raise BadValueError(f"validation {spent}.")

    @property
    def total(self) -> int | None:
        """How many steps the run has, if that is known."""
        if self.epochs is None:
            return self.steps
        if self.train.steps is None:
            return None
        return self.train.steps * self.epochs

    @property
    def _is_shifted(self) -> bool:
        """Whether the run's epochs begin in the middle of the data's, and so are counted in steps."""
        return self.epochs is not None and self.origin.place > 0 and self.train.is_indexed

    @property
    def _most_steps(self) -> float:
        return _limit(self.total if self._is_shifted else self.steps)

    @property
    def _last_epoch(self) -> float:
        return math.inf if self._is_shifted else self.origin.epoch + _limit(self.epochs)

    @property
    def _period(self) -> int | None:
        """The steps from one pause to the next; None if pauses come at the ends of the data's epochs."""
        if self.every is None and self._is_shifted:
            return self.train.steps
        return self.every

    @property
    def is_over(self) -> bool:
        """Whether the run has had all of its batches."""
        return self.train.done >= self._most_steps or self.train.epoch >= self._last_epoch

    @property
    def is_at_pause(self) -> bool:
        """Whether validation, callbacks and the checkpoint are due after the last batch."""
        if self.is_over:
            return True
        if self._period:
            return self.train.done % self._period == 0
        return self.train.index == 0

    @property
    def count(self) -> int:
        """What a callback gets: the steps so far, or the run's epoch that the last batch belongs to."""
        if self.every is not None:
            return self.train.done
        if self._period:
            return (self.train.done - 1) // self._period
        epochs = self.train.epoch - self.origin.epoch
        return epochs - 1 if self.train.index == 0 else epochs

    def until_pause(self, most_done: float) -> Iterator[Chunk]:
        """The batches up to the next pause, or until `most_done` have been read."""
        most_steps = min(self._most_steps, most_done) - self.train.done
        last_epoch = self._last_epoch
        if self._pauses and self._period:
            most_steps = min(most_steps, self._period - self.train.done % self._period)
        elif self._pauses:
            last_epoch = self.train.epoch + 1
        yield from self.train.read(most_steps, last_epoch)
        if not self.train.done:  # The last run left an iterable at the very end of an epoch.
            self.origin = self.origin._replace(epoch=self.train.epoch, place=self.train.index)


def _optional_count(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else require_count(name, value, least)


def _limit(count: int | None) -> float:
    return math.inf if count is None else count
