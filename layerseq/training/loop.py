"""The loop that `fit` and `fit_ensemble` share."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.errors import BadTypeError, BadValueError, UsageError, require_count
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training import batches, futility
from layerseq.training.averages import Means, Weights
from layerseq.training.batches import Chunk
from layerseq.training.members import Member
from layerseq.training.progress import Progress
from layerseq.training.resume import Resume
from layerseq.training.step import train_step, validation_step
from layerseq.training.stopping import EarlyStopping
from layerseq.training.team import Team
from layerseq.upstream.traces import is_on, is_tracing


@dataclasses.dataclass
class Schedule:
    """The data of a run, its length, and what happens in its pauses. Making one checks all arguments."""

    data: Any
    epochs: int | None
    steps: int | None
    every: int | None
    batch_size: int | None
    shuffle: bool
    seed: int
    validation: Any
    callbacks: Any
    checkpoint: Any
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
        self.seed, self.prefetch = (
            require_count("seed", self.seed, 0),
            require_count("prefetch", self.prefetch, 0),
        )
        self.last_step = math.inf if self.steps is None else self.steps
        self.last_epoch = (1 if self.steps is None else math.inf) if self.epochs is None else self.epochs
        seed, self.held_out = self.seed if self.shuffle else None, None
        self.train = batches.source("data", self.data, self.batch_size, seed, self.has_mesh, self.prefetch)
        if self.validation is not None:
            self.held_out = batches.source(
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
        if self.batch_size and not any(isinstance(s, batches.Arrays) for s in (self.train, self.held_out)):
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
                raise BadValueError(
                    f"{name} is a generator or iterator, which would be spent in epoch 2. Pass a list, a "
                    "DataLoader "
                    "or another object that can be iterated again" + ", or use steps=." * (name == "data")
                )

    @property
    def is_over(self) -> bool:
        return self.train.done >= self.last_step or self.train.epoch >= self.last_epoch

    def until_pause(self) -> Iterator[Chunk]:
        """The batches up to the next validation, callback or checkpoint."""
        train, pauses = self.train, self.pauses
        most = self.every - train.done % self.every if pauses and self.every else math.inf
        until = train.epoch + 1 if pauses and not self.every else self.last_epoch
        return train.read(min(most, self.last_step - train.done), until)


class Loop:
    """Trains teams, all on the same batches. `shared` says that other processes take part."""

    def __init__(self, schedule: Schedule, teams: list[Team], ensemble: bool, shared: bool):
        self._schedule, self._teams, self._ensemble, self._shared = schedule, teams, ensemble, shared
        self._members = [member for team in teams for member in team.members]
        self._stoppers = [callback for callback in schedule.callbacks if isinstance(callback, EarlyStopping)]
        self._resume: Resume | None = None
        self._progress = Progress(False, None, 0)
        self._names: set[str] | None = None  # of the validation's metrics, until the first step is traced

    def run(self) -> None:
        """Trains. However it ends, the models are current, and an exception has the `history` so far."""
        try:
            try:
                self._begin()
                self._train()
                for team in self._teams:
                    team.give_back()
            finally:
                self._end()
        except BaseException as error:
            self._end()  # The exception may be a signal's that came during the first attempt.
            histories = [member.log.history() for member in self._members]
            vars(error).setdefault("history", histories if self._ensemble else histories[0])
            raise

    def _begin(self) -> None:
        schedule, train = self._schedule, self._schedule.train
        for stopper, member in itertools.product(self._stoppers, self._members):
            stopper.begin(member.model, None)
        if schedule.checkpoint is not None:
            self._resume = Resume(
                schedule.checkpoint, self._members, train, schedule.order, self._stoppers, self._ensemble
            )
            self._resume.restore()
        if self._is_over():
            return self._resume.warn_of_news() if self._resume else None
        for member in self._members:
            futility.warn_before(member)
        self._names = set()
        for source in filter(None, (train, schedule.held_out)):
            source.expose_to([callback for callback in schedule.callbacks if callback not in self._stoppers])
        if schedule.held_out and not is_on("disable_jit"):
            chunk = schedule.held_out.peek()
            for team in self._teams:
                self._names.update(f"val_{name}" for name in team.names(validation_step, chunk))
        total = (
            schedule.steps
            if schedule.steps is not None
            else train.steps and train.steps * int(schedule.last_epoch)
        )
        self._progress = Progress(
            schedule.progress, total and total * len(self._teams), train.done * len(self._teams)
        )

    def _end(self) -> None:
        with uninterrupted():
            for team in self._teams:
                team.give_back(check=False)
            for stopper, member in itertools.product(self._stoppers, self._members):
                stopper.end(member.model)
        for source in filter(None, (self._schedule.train, self._schedule.held_out)):
            source.close()
        self._progress.close()

    def _is_over(self) -> bool:
        return self._schedule.is_over or all(member.stopped for member in self._members)

    def _train(self) -> None:
        train, first = self._schedule.train, self._schedule.train.done
        while not self._is_over():
            epoch, done = train.epoch, train.done
            for chunk in self._schedule.until_pause():
                self._check(chunk)
                for team in self._teams:
                    team.train(
                        chunk, lambda steps, loss: self._progress.advance(steps, loss=loss), train.look_ahead
                    )
                if all(member.stopped for member in self._members):
                    return
            if train.done > done:
                self._pause(epoch if self._schedule.every is None else train.done)
            elif self._resume:  # An epoch's end showed only now.
                self._save()
        for member in self._members:
            futility.warn_after(member, train.done - first)

    def _check(self, chunk: Chunk) -> None:
        if self._shared:
            _require_same_everywhere(chunk)
        if self._names is not None and self._stoppers and not is_on("disable_jit"):
            for stopper in self._stoppers:
                # The batches of an iterable may each have metrics of their own.
                if isinstance(self._schedule.train, batches.Arrays) or stopper.monitor.startswith("val_"):
                    stopper.require_among(self._names | set(self._teams[0].names(train_step, chunk)))
        self._names = None

    def _pause(self, count: int) -> None:
        schedule = self._schedule
        if schedule.held_out:
            self._validate(schedule.held_out.whole())
        for team in self._teams if schedule.callbacks else ():
            team.give_back(for_long=False)
        for member in self._members if schedule.callbacks else ():
            member.stopped = member.stopped or _call_back(schedule.callbacks, count, member)
        if self._resume:
            self._save()

    def _save(self) -> None:
        assert self._resume is not None
        for team in self._teams:
            team.give_back(for_long=False)
        self._resume.save()

    def _validate(self, chunks: Iterable[Chunk]) -> None:
        trials = [
            (team, team.trial(validation_step))
            for team in self._teams
            if not all(m.stopped for m in team.members)
        ]
        means = {member: Means() for member in self._members if not member.stopped}
        weights = Weights("validation")
        for chunk in chunks:
            weight = weights.of(chunk.lengths)
            for team, trial in trials:
                for results in trial.run(chunk):
                    for member, metrics in zip(team.members, results, strict=True):
                        if member in means:
                            means[member].add(metrics, weight)
        for member, mean in means.items():
            member.log.add_validation(result := mean.result())
            self._progress.advance(0, val_loss=float(result["loss"]))


def _require_same_everywhere(chunk: Chunk) -> None:
    plain = [leaf[: chunk.steps] for leaf in chunk.leaves if isinstance(leaf, np.ndarray)]
    digest = np.array([zlib.crc32(b"".join(leaf.tobytes() for leaf in plain))], np.uint32)
    if len(np.unique(multihost_utils.process_allgather(digest))) > 1:
        raise BadValueError(
            f"process {jax.process_index()} has other batches than the rest. "
            "Every process passes the same whole data and seed, and fit gives each device its share."
        )


def _call_back(callbacks: Sequence[Callable[..., Any]], count: int, member: Member) -> bool:
    """Calls every callback, and tells whether one returned True."""
    results = [callback(count, member.model, member.log.history()) for callback in callbacks]
    return any(
        isinstance(result, bool | np.bool_ | jax.Array)
        and np.asarray(result).dtype == bool
        and np.all(result)
        for result in results
    )
