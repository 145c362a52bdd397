"""The loop that `fit` and `fit_ensemble` share."""

import itertools
import zlib
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.errors import BadValueError
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training import futility
from layerseq.training.averages import Means, Weights
from layerseq.training.batches import Chunk
from layerseq.training.from_arrays import Arrays
from layerseq.training.members import Member
from layerseq.training.progress import Progress
from layerseq.training.resume import Resume
from layerseq.training.schedule import Callback, Schedule
from layerseq.training.step import train_step, validation_step
from layerseq.training.stopping import EarlyStopping
from layerseq.training.team import Team
from layerseq.upstream.traces import is_on


class Loop:
    """Trains teams, all on the same batches."""

    def __init__(self, schedule: Schedule, teams: list[Team], ensemble: bool):
        self._schedule, self._teams, self._ensemble = schedule, teams, ensemble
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
            if self._resume:
                self._resume.warn_of_news()
            return
        for member in self._members:
            futility.warn_before(member)
        self._names = set()
        for source in filter(None, (train, schedule.held_out)):
            source.expose_to([callback for callback in schedule.callbacks if callback not in self._stoppers])
        if schedule.held_out and not is_on("disable_jit"):
            chunk = schedule.held_out.peek()
            for team in self._teams:
                self._names.update(f"val_{name}" for name in team.names(validation_step, chunk))
        total, teams = schedule.total, len(self._teams)
        self._progress = Progress(schedule.progress, total and total * teams, train.done * teams)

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
        if self._teams[0].placement.is_shared:
            _require_same_everywhere(chunk)
        if self._names is not None and self._stoppers and not is_on("disable_jit"):
            for stopper in self._stoppers:
                # The batches of an iterable may each have metrics of their own.
                if isinstance(self._schedule.train, Arrays) or stopper.monitor.startswith("val_"):
                    stopper.require_among(self._names | set(self._teams[0].names(train_step, chunk)))
        self._names = None

    def _pause(self, count: int) -> None:
        schedule = self._schedule
        if schedule.held_out:
            self._validate(schedule.held_out.whole())
        if schedule.callbacks:
            for team in self._teams:
                team.give_back(for_long=False)
            for member in self._members:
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


def _call_back(callbacks: Sequence[Callback], count: int, member: Member) -> bool:
    """Calls every callback, and tells whether one returned True."""
    results = [callback(count, member.model, member.log.history()) for callback in callbacks]
    return any(
        isinstance(result, bool | np.bool_ | jax.Array)
        and np.asarray(result).dtype == bool
        and np.all(result)
        for result in results
    )
