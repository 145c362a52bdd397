"""`Run`: the loop that `fit` and `fit_ensemble` share."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.errors import BadValueError
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training.data.arrays import Arrays
from layerseq.training.data.chunks import Chunk
from layerseq.training.run import preflight
from layerseq.training.run.log import Log
from layerseq.training.run.means import BatchWeights, Means
from layerseq.training.run.progress import Progress
from layerseq.training.run.resume import RunFile
from layerseq.training.run.schedule import Callback, Schedule
from layerseq.training.run.stopping import EarlyStopping
from layerseq.training.trainer.ensemble_arrays import MemberArrays
from layerseq.training.trainer.evaluator import Evaluator
from layerseq.training.trainer.member import Member
from layerseq.training.trainer.steps import train_step, validation_step
from layerseq.training.trainer.trainer import Trainer
from layerseq.upstream.traces import is_on


class Run:
    """Trains some members, all on the same batches. There is one trainer for each of `arrays`."""

    def __init__(self, schedule: Schedule, arrays: Sequence[MemberArrays], skips: bool, is_ensemble: bool):
        self._schedule = schedule
        self._is_ensemble = is_ensemble
        self._trainers = [Trainer(own, self._record, schedule.train.look_ahead) for own in arrays]
        self._members = [member for own in arrays for member in own.members]
        self.logs = {member: Log(member, skips) for member in self._members}
        self._stoppers = [callback for callback in schedule.callbacks if isinstance(callback, EarlyStopping)]
        self._file: RunFile | None = None
        self._progress = Progress(False, None, 0)
        self._validation_names: set[str] = set()

    def train(self) -> None:
        """Trains. However it ends, the models are current, and an exception has the `history` so far."""
        try:
            try:
                self._begin()
                self._loop()
                for trainer in self._trainers:
                    trainer.arrays.give_back()
            finally:
                self._end()
        except BaseException as error:
            self._end()  # The exception may be a signal's that came before it could be held back.
            histories = [log.history() for log in self.logs.values()]
            vars(error).setdefault("history", histories if self._is_ensemble else histories[0])
            raise

    def _begin(self) -> None:
        schedule = self._schedule
        for stopper, member in itertools.product(self._stoppers, self._members):
            stopper.begin(member.model, None)
        if schedule.checkpoint is not None:
            logs = list(self.logs.values())
            self._file = RunFile(schedule.checkpoint, schedule, logs, self._stoppers, self._is_ensemble)
            self._file.restore()
        if self._is_over():
            if self._file:
                self._file.warn_of_other_settings()
            return
        for member in self._members:
            preflight.warn_before(member)
        for source in schedule.sources:
            source.expose_to([callback for callback in schedule.callbacks if callback not in self._stoppers])
        if schedule.validation and not is_on("disable_jit"):  # Bad validation data must fail before a step.
            chunk = schedule.validation.peek()
            for trainer in self._trainers:
                self._validation_names.update(
                    f"val_{n}" for n in trainer.metric_names(validation_step, chunk)
                )
        count = len(self._trainers)
        total = schedule.total and schedule.total * count
        self._progress = Progress(schedule.progress, total, schedule.train.done * count)

    def _end(self) -> None:
        with uninterrupted():
            for trainer in self._trainers:
                trainer.arrays.give_back(check=False)
            for stopper, member in itertools.product(self._stoppers, self._members):
                stopper.end(member.model)
        for source in self._schedule.sources:
            source.close()
        self._progress.close()

    def _has_stopped(self) -> bool:
        return all(member.stopped for member in self._members)

    def _is_over(self) -> bool:
        return self._schedule.is_over or self._has_stopped()

    def _loop(self) -> None:
        schedule, source = self._schedule, self._schedule.train
        first = source.done
        while not self._is_over():
            epoch, done = source.epoch, source.done
            for chunk in schedule.until_pause():
                if chunk.first == first:
                    self._require_monitored(chunk)
                self._train_on(chunk)
                if self._has_stopped():
                    return
            if source.done > done:
                self._pause(epoch if schedule.every is None else source.done)
            else:  # An epoch's end showed only now.
                self._save()
        for member in self._members:
            preflight.warn_after(member, source.done - first)

    def _require_monitored(self, chunk: Chunk) -> None:
        """Raises, before the first step, if a stopper waits for a metric that will not come."""
        if is_on("disable_jit"):
            return
        for stopper in self._stoppers:
            # The batches of an iterable may each have metrics of their own.
            if isinstance(self._schedule.train, Arrays) or stopper.monitor.startswith("val_"):
                names = self._trainers[0].metric_names(train_step, chunk)
                stopper.require_among(self._validation_names.union(names))

    def _train_on(self, chunk: Chunk) -> None:
        if self._trainers[0].arrays.placement.is_shared:
            _require_same_everywhere(chunk)
        for trainer in self._trainers:
            running = [self.logs[member] for member in trainer.members if not member.stopped]
            for steps in trainer.train(chunk):
                self._progress.advance(steps, loss=sum(log.last_loss for log in running) / len(running))

    def _record(self, member: Member, metrics: Mapping[str, np.ndarray], is_finite: bool) -> None:
        self.logs[member].add_steps(metrics, is_finite)

    def _pause(self, count: int) -> None:
        """Validates, calls back, and saves."""
        schedule = self._schedule
        if schedule.validation:
            self._validate(schedule.validation.whole())
        if schedule.callbacks:
            self._give_back_briefly()
            for member, log in self.logs.items():
                member.stopped = member.stopped or _call_back(schedule.callbacks, count, log)
        self._save()

    def _save(self) -> None:
        if self._file:
            self._give_back_briefly()
            self._file.save()

    def _give_back_briefly(self) -> None:
        for trainer in self._trainers:
            trainer.arrays.give_back(briefly=True)

    def _validate(self, chunks: Iterable[Chunk]) -> None:
        running = [trainer for trainer in self._trainers if not trainer.has_stopped]
        evaluators = [Evaluator(trainer.arrays, validation_step) for trainer in running]
        means = {member: Means() for member in self._members if not member.stopped}
        weights = BatchWeights("validation")
        for chunk in chunks:
            weight = weights.of(chunk.lengths)
            for evaluator in evaluators:
                for results in evaluator.run(chunk):
                    for member, metrics in zip(evaluator.members, results, strict=True):
                        if member in means:
                            means[member].add(metrics, weight)
        for member, mean in means.items():
            result = mean.result()
            self.logs[member].add_validation(result)
            self._progress.advance(0, val_loss=float(result["loss"]))


def _require_same_everywhere(chunk: Chunk) -> None:
    """Raises unless every process has these batches."""
    plain = [leaf[: chunk.steps] for leaf in chunk.leaves if isinstance(leaf, np.ndarray)]
    digest = np.uint32(zlib.crc32(b"".join(leaf.tobytes() for leaf in plain)))
    try:
        multihost_utils.assert_equal(digest)
    except AssertionError:
        raise BadValueError(
            f"process {jax.process_index()} has other batches than the rest. "
            "Every process passes the same whole data and seed, and fit gives each device its share."
        ) from None


def _call_back(callbacks: Sequence[Callback], count: int, log: Log) -> bool:
    """Calls every callback, and tells whether one returned True."""
    results = [callback(count, log.member.model, log.history()) for callback in callbacks]
    return any(map(_is_true, results))


def _is_true(result: object) -> bool:
    """Only a Boolean stops a run: a logger's last expression may give anything."""
    if not isinstance(result, bool | np.bool_ | jax.Array):
        return False
    flags = np.asarray(result)
    return flags.dtype == bool and bool(flags.all())
