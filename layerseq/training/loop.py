"""The epoch loop that `fit` and `fit_ensemble` share."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.errors import BadTypeError, BadValueError, UsageError, require_count
from layerseq.training import batches
from layerseq.training.members import Member
from layerseq.training.progress import Progress
from layerseq.training.resume import Resume
from layerseq.training.step import validation_step
from layerseq.training.team import Team
from layerseq.upstream.traces import is_tracing


@dataclasses.dataclass
class Schedule:
    """The data of a run, and what happens after each epoch. Making one checks all arguments."""

    data: Any
    epochs: int
    batch_size: int | None
    shuffle: bool
    seed: int
    validation: Any
    callbacks: Any
    checkpoint: Any
    progress: bool | None

    def __post_init__(self) -> None:
        if is_tracing():
            raise UsageError(
                "fit cannot run inside jit or another transform. Use ls.grad and Optimizer there."
            )
        self.epochs, self.seed = require_count("epochs", self.epochs, 0), require_count("seed", self.seed, 0)
        if self.batch_size is not None:
            self.batch_size = require_count("batch_size", self.batch_size)
        seed = self.seed if self.shuffle else None
        self.train = batches.source("data", self.data, self.batch_size, seed, self.epochs)
        self.held_out = None
        if self.validation is not None:
            self.held_out = batches.source("validation", self.validation, self.batch_size, None, self.epochs)
        if self.batch_size and not any(isinstance(s, batches.Arrays) for s in (self.train, self.held_out)):
            raise BadValueError(
                f"batch_size cuts a tuple of arrays, but data is a {type(self.data).__name__} of ready "
                "batches. Pass data=(x, y), or drop batch_size."
            )
        self.callbacks = list(self.callbacks) if isinstance(self.callbacks, Iterable) else [self.callbacks]
        if not all(map(callable, self.callbacks)):
            raise BadTypeError("each callback must be a function of (epoch, model, history).")
        self.order = {"examples": self.train.size, "batch_size": self.batch_size, "seed": seed}


def run(schedule: Schedule, teams: list[Team], ensemble: bool, shared: bool) -> None:
    """Trains the teams, all on the same batches. `shared` says that other processes take part."""
    members = [member for team in teams for member in team.members]
    resume = None
    if schedule.checkpoint is not None:
        resume = Resume(schedule.checkpoint, members, schedule.order, ensemble)
        resume.restore()
    first = max(member.epochs for member in members)
    # With nothing to do between epochs, one call may run the steps of several.
    pauses = bool(schedule.callbacks or schedule.held_out or resume)
    remaining = range(first, schedule.epochs)
    spans = (range(epoch, epoch + 1) for epoch in remaining) if pauses else [remaining]
    per_epoch = schedule.train.steps and schedule.train.steps * len(teams)
    progress = Progress(
        schedule.progress, per_epoch and per_epoch * schedule.epochs, first * (per_epoch or 0)
    )
    try:
        for span in spans:
            _train(schedule.train.chunks(span), teams, progress, shared)
            if all(member.stopped for member in members):
                break
            if pauses:
                _end_epoch(schedule, span[0], teams, progress, resume)
            if all(member.stopped for member in members):
                break
        for team in teams:
            team.give_back()
    finally:
        for team in teams:
            team.give_back(check=False)
        progress.close()


def _active(team: Team) -> list[Member]:
    return [member for member in team.members if not member.stopped]


def _train(chunks: Iterable[batches.Chunk], teams: list[Team], progress: Progress, shared: bool) -> None:
    for chunk in chunks:
        if shared:
            _require_same_everywhere(chunk)
        for team in teams:
            team.train(chunk, lambda steps, loss: progress.advance(steps, loss=loss))
        if not any(map(_active, teams)):
            return


def _require_same_everywhere(chunk: batches.Chunk) -> None:
    plain = [leaf[: chunk.steps] for leaf in chunk.leaves if isinstance(leaf, np.ndarray)]
    digest = np.array([zlib.crc32(b"".join(leaf.tobytes() for leaf in plain))], np.uint32)
    if len(np.unique(multihost_utils.process_allgather(digest))) > 1:
        raise BadValueError(
            f"process {jax.process_index()} has other batches than the rest. "
            "Every process passes the same whole data and seed, and fit gives each device its share."
        )


def _end_epoch(
    schedule: Schedule, epoch: int, teams: list[Team], progress: Progress, resume: Resume | None
) -> None:
    if schedule.held_out:
        _validate(schedule.held_out.chunks(range(epoch, epoch + 1)), list(filter(_active, teams)), progress)
    for team in teams if schedule.callbacks or resume else ():
        team.give_back(for_long=False)
    for member in [member for team in teams for member in _active(team)]:
        member.epochs = epoch + 1
        member.stopped = _call_back(schedule.callbacks, epoch, member)
    if resume:
        resume.save()


def _call_back(callbacks: list[Callable[..., Any]], epoch: int, member: Member) -> bool:
    """Calls every callback, and tells whether one returned True."""
    results = [callback(epoch, member.model, member.log.history()) for callback in callbacks]
    return any(
        isinstance(result, bool | np.bool_ | jax.Array)
        and np.asarray(result).dtype == bool
        and np.all(result)
        for result in results
    )


def _validate(chunks: Iterable[batches.Chunk], teams: list[Team], progress: Progress) -> None:
    """Logs the mean of each metric, with each batch weighted by its number of examples."""
    sums: dict[Member, dict[str, tuple[Any, int]]] = {
        member: {} for team in teams for member in _active(team)
    }
    chunks = list(chunks)
    for team in teams:
        for chunk, results in team.apply(validation_step, iter(chunks)):
            for member, metrics in zip(team.members, results, strict=True):
                for name, value in metrics.items() if member in sums else ():
                    total, weight = sums[member].get(name, (0, 0))
                    sums[member][name] = (
                        total + value.astype(float).sum(0) * chunk.examples,
                        weight + len(value) * chunk.examples,
                    )
    for member, totals in sums.items():
        means = {name: total / weight for name, (total, weight) in totals.items()}
        member.log.add_validation(means)
        progress.advance(0, val_loss=float(means["loss"]))
