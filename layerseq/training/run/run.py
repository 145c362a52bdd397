"""`TrainingRun`: the loop that `fit` and `fit_ensemble` share."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np

from layerseq.checkpoint import file
from layerseq.compiler import Chunk, Loop
from layerseq.errors import DivergenceError, LayerseqError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.slicing import Arrays
from layerseq.training.run import position, preflight
from layerseq.training.run.callbacks import Callbacks
from layerseq.training.run.diagnosis import diagnosis, require_indices_in_range
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.progress import Progress
from layerseq.training.run.resume import Resumption
from layerseq.training.run.saving import Record, RunFile, while_locked
from layerseq.training.run.schedule import Schedule
from layerseq.training.run.stopping import require_monitored
from layerseq.training.step.member import Member
from layerseq.training.step.metrics import BatchWeights, Means, names_in
from layerseq.training.step.steps import validation_step
from layerseq.training.step.updates import train_step
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import eagerly, is_on


class TrainingRun:
    """Trains the members of some loops, all on the same batches."""

    def __init__(self, schedule: Schedule, loops: Sequence[Loop[Member]], skips: bool, is_ensemble: bool):
        self._schedule = schedule
        self._is_ensemble = is_ensemble
        self._loops = loops
        self._own_placement = loops[0].own_placement
        self._members = [member for loop in loops for member in loop.members]
        self.logs = {member: Log(member, skips) for member in self._members}
        self._callbacks = Callbacks(schedule.callbacks)
        self._mode_checks = {
            member: preflight.ModeCheck(member, self._own_placement) for member in self._members
        }
        self._progress = Progress(wanted=False, total=None, done=0)  # until there are steps to count
        self._validation_names: set[str] = set()
        self._has_begun = False
        self._has_trained = False

        self._file: RunFile | None = None
        if schedule.checkpoint is not None:
            logs = list(self.logs.values())
            self._file = RunFile(schedule, logs, self._callbacks, self._own_placement, is_ensemble)
        self._was_resumed = False  # from a file that has more to do
        self._is_unsaved = False
        # A pause that an exception cuts short is saved as not begun, and so comes again after a resume.
        self._before_pause: Record | None = None
        self._before_callbacks: list[Snapshot] = []
        self._forget_columns: dict[Member, Callable[[], None]] = {}  # for those that have taken no step

    def train(self) -> None:
        """Trains. However it ends, the models hold their last step, and an exception has the `history`."""
        try:
            if self._file:
                while_locked(self._file.path, self._train_or_save)
            else:
                self._train_or_save()
        except BaseException as error:  # It is raised again.
            histories = [log.history() for log in self.logs.values()]
            vars(error).setdefault("history", histories if self._is_ensemble else histories[0])
            raise

    def _train_or_save(self) -> None:
        try:
            # A signal handler that raises inside JAX can leave it in a trace. This block resets that.
            with eagerly():
                self._train()
        except BaseException as error:  # Even after Ctrl-C, this saves the steps and raises it again.
            self._release()  # A signal may have cut `_train`'s own release short.
            self._save_on_the_way_out(error)
            raise

    def _train(self) -> None:
        try:
            is_finished = self._begin()
            self._has_begun = True
            if not is_finished:
                self._take_steps()
            for loop in self._loops:
                loop.give_back()
        finally:
            self._release()
        for member, log in self.logs.items():
            if log.error and member.diverged_on:
                log.fail(f"{log.error} {diagnosis(member)}")
            if log.error and not self._is_ensemble:
                raise log.error
        with contextlib.ExitStack() as stack:  # The best model may have its layers at other paths.
            for log in self.logs.values():
                stack.enter_context(log.following_edits())
            self._finish()

    # The beginning.

    def _begin(self) -> bool:
        """Finds the first batch, and checks all that it can. Tells whether the file's run is finished."""
        schedule, source = self._schedule, self._schedule.train
        self._callbacks.begin()
        for each in schedule.sources:
            each.expose_to(self._callbacks.others)
            each.device = self._own_placement.device
        if self._file and schedule.resume != "never":
            memory = self._file.memory()
            if memory or self._file.path.exists():
                return self._resume(Resumption(self._file, memory))
        optimizers = [member.lead for member in self._members]
        schedule.origin = position.origin_for(source, optimizers, by_epochs=schedule.epochs is not None)
        position.go_to(schedule.origin, source, optimizers)
        if self._file:
            self._file.begin()
        self._check()
        return False

    def _resume(self, resumption: Resumption) -> bool:
        undo = resumption.prepare_undo()
        try:
            with eagerly():  # The undoing must not happen in a trace that a signal has left open.
                is_finished = resumption.run()
                self._check()
        except BaseException:  # Whatever stops a resume, the user's objects must be left as they came.
            try:
                self._release()  # The models must have their arrays before they can be put back.
            finally:
                undo()
            raise
        self._was_resumed = self._is_unsaved = not is_finished
        return is_finished

    def _check(self) -> None:
        """Refuses what can be seen to be wrong before a batch is read."""
        schedule = self._schedule
        if self._is_over():
            return
        for log in self._running():
            preflight.require_parameters(log.member)
            if schedule.total:
                preflight.require_update(log.member, schedule.total, schedule.total - log.position)
        if schedule.validation and not is_on("disable_jit"):  # Bad validation data must fail before a step.
            chunk = schedule.validation.peek()
            self._teach_columns()
            for loop in self._loops:
                names = loop.outputs_of(validation_step, chunk)
                self._validation_names.update(f"val_{name}" for name in names_in(names))

    def _teach_columns(self) -> None:
        """Gives the models the names of the data's columns. As an attribute, they must precede the trace."""
        for log in self._running():
            if log.member not in self._forget_columns and self._schedule.columns.is_new_to(log.member.model):
                self._give_back_briefly()
                self._forget_columns[log.member] = self._schedule.columns.teach(log.member.model)

    def _before_first_step(self, chunk: Chunk) -> None:
        self._teach_columns()
        self._check_first(chunk)
        self._compile_ahead(chunk)
        if self._file and not self._was_resumed:  # XLA compiles meanwhile.
            self._give_back_briefly()
            self._file.note_first_loss()

    def _check_first(self, chunk: Chunk) -> None:
        """Refuses what the first batch shows to be wrong, before its step."""
        if is_on("disable_jit"):
            return
        source = self._schedule.train
        for loop in self._loops:
            preflight.require_use(loop, source, chunk)
        if self._callbacks.others:  # They may log what a stopper monitors.
            return
        for stopper in self._callbacks.listed_stoppers:
            # The batches of an iterable may each have metrics of their own.
            if isinstance(source, Arrays) or stopper.monitor.startswith("val_"):
                names = set(names_in(self._loops[0].outputs_of(train_step, chunk)))
                require_monitored(stopper, names | self._validation_names)

    def _compile_ahead(self, first: Chunk) -> None:
        schedule = self._schedule
        later = schedule.train.distinct_chunks((schedule.total or math.inf) - schedule.train.done)
        others = [chunk for chunk in later if chunk.lengths != first.lengths]
        validation = schedule.validation.distinct_chunks(math.inf) if schedule.validation else []
        self._loops[0].compile_ahead(
            [(train_step, chunk) for chunk in (first, *others)],
            [(validation_step, chunk) for chunk in validation],
        )

    def _require_training_mode(self, chunk: Chunk) -> None:
        if not self._schedule.allow_eval:
            for log in self._running():
                self._mode_checks[log.member].require_training(chunk)

    # The steps.

    def _running(self) -> list[Log]:
        return [log for log in self.logs.values() if not log.has_ended]

    def _is_over(self) -> bool:
        return self._schedule.is_over or not self._running()

    def _take_steps(self) -> None:
        schedule, source = self._schedule, self._schedule.train
        count = len(self._loops)  # Each counts its steps on the bar.
        if not self._is_over():
            total = None if schedule.total is None else schedule.total * count
            self._progress = Progress(schedule.progress, total, source.done * count)
        while True:
            if schedule.is_at_pause:
                self._pause()
            if self._is_over():
                return
            for number, chunk in enumerate(schedule.until_pause(self._hold_back_members_ahead())):
                if not number:
                    self._require_training_mode(chunk)
                if not self._has_trained:
                    self._before_first_step(chunk)
                self._train_on(chunk)
                if not self._running():
                    return

    def _hold_back_members_ahead(self) -> float:
        """Stops the members that are ahead of the data, as after a resume, until the others catch up.

        Returns the position at which the first of them joins in again.
        """
        done = self._schedule.train.done
        for log in self.logs.values():
            log.member.stopped = log.has_ended or log.position > done
        return min((log.position for log in self._running() if log.position > done), default=math.inf)

    def _train_on(self, chunk: Chunk) -> None:
        look_ahead = self._schedule.train.look_ahead
        for loop in self._loops:
            running = [self.logs[member] for member in loop.members if not member.stopped] or self._running()
            for steps in loop.train(
                train_step, chunk, self._record, look_ahead, self._progress.show_compiling
            ):
                mean_loss = sum(log.last_loss for log in running) / len(running)
                self._progress.advance(steps, loss=mean_loss)
                if self._file and self._running() and self._file.is_due():
                    self._give_back_briefly()
                    self._file.journal.pause()
                    self._save()

    def _record(self, member: Member, metrics: Mapping[str, np.ndarray], is_finite: bool) -> None:
        self._has_trained = True
        self._is_unsaved = True
        if is_finite or len(metrics["loss"]) > 1:  # A step was applied.
            self._forget_columns.pop(member, None)
        self.logs[member].add_steps(metrics, is_finite)

    # The pauses.

    def _pause(self) -> None:
        """Validates, calls back and saves, for the members that have come here since their last pause."""
        schedule = self._schedule
        due = [log for log in self._running() if log.paused_at < log.position == schedule.train.done]
        if not due:
            return
        self._require_progress(due)
        if self._file:
            self._give_back_briefly()
            self._file.journal.pause()
            self._before_pause = self._file.record()
        if schedule.validation:
            self._validate(schedule.validation.whole(), [log.member for log in due])
        if schedule.callbacks or self._file:
            self._give_back_briefly()
        if schedule.callbacks:
            self._call_back(due)
        with uninterrupted():
            if self._file:
                self._file.journal.go_on()
            for log in due:
                log.paused_at = log.position
            self._before_pause = None
            self._before_callbacks = []
        if not self._is_over():  # The finished run is saved next.
            self._save()

    def _require_progress(self, due: Sequence[Log]) -> None:
        """Refuses what a stream has shown only now to train nothing."""
        schedule = self._schedule
        if not self._has_trained or schedule.train.is_indexed or not self._has_seen_all_batches():
            return
        for log in due:
            if log.idle and not schedule.origin.batches:
                raise preflight.idle_error(log.member, min(log.idle))
            if schedule.is_over and schedule.total is None:
                preflight.require_update(log.member, log.position, to_come=0)

    def _has_seen_all_batches(self) -> bool:
        """Whether the run is over, or has had every batch of its data."""
        if self._schedule.is_over:
            return True
        source = self._schedule.train
        if source.steps:
            return source.done >= source.steps
        return source.epoch > self._schedule.origin.epoch

    def _call_back(self, due: Sequence[Log]) -> None:
        self._leave_bookmarks()  # A callback may save the optimizer.
        snapshots = {}
        if self._file or self._callbacks.stoppers:
            snapshots = {log: Snapshot(*log.member.pair) for log in due}
            self._before_callbacks = list(snapshots.values())
        may_lack_metric = not self._has_seen_all_batches()
        for log in due:
            if self._callbacks.call(self._schedule.count, log, snapshots.get(log), may_lack_metric):
                log.end()

    def _give_back_briefly(self) -> None:
        for loop in self._loops:
            loop.give_back(briefly=True)

    def _validate(self, chunks: Iterable[Chunk], members: Sequence[Member]) -> None:
        means = {member: Means() for member in members}
        on_wait = self._progress.show_compiling
        needed = [loop for loop in self._loops if any(member in means for member in loop.members)]
        passes = [(loop, loop.evaluator(validation_step, has_loss=True, on_wait=on_wait)) for loop in needed]
        weights = BatchWeights("validation")
        for chunk in chunks:
            weight = weights.of(chunk.lengths)
            for loop, run in passes:
                for results in run(chunk):
                    for member, metrics in zip(loop.members, results, strict=True):
                        if member in means:  # Stacked members are all computed, also those that have stopped.
                            means[member].add(metrics, chunk, weight)
        for member, mean in means.items():
            if mean.first_nan and jax.process_count() == 1:
                self._give_back_briefly()
                require_indices_in_range("validation", member, *mean.first_nan)
            result = mean.result()
            self.logs[member].add_validation(result)
            self._progress.advance(0, val_loss=float(result["loss"]))

    def _save(self) -> None:
        if self._file:
            self._leave_bookmarks()
            self._file.save(self._file.record())
            self._is_unsaved = False

    # The end.

    def _release(self) -> None:
        """Writes the loops' arrays back into the models, and stops reading."""
        with uninterrupted():
            for loop in self._loops:
                loop.give_back(check=False)
            while self._forget_columns:
                self._forget_columns.popitem()[1]()
            if self._has_trained or self._was_resumed:
                self._leave_bookmarks()
            self._leave_reader()
        for source in self._schedule.sources:
            source.close()
        self._progress.close()

    def _leave_bookmarks(self) -> None:
        for member, log in self.logs.items():
            count = self._schedule.origin.batches + log.position
            position.leave_bookmark(member, self._schedule.train, count)

    def _leave_reader(self) -> None:
        """Lets a later `fit` go on in the same iterable, at the first batch that was not trained on."""
        source = self._schedule.train
        if not self._has_begun:
            if source.has_read:  # A resume that failed has read from the iterable.
                state_in(self._members[0].lead).bookmark.reader = None
            return
        for member, log in self.logs.items():
            position.leave_note(member, source, self._schedule.origin.batches + log.position)
        reached = max(log.position for log in self.logs.values())
        if source.done > reached:  # It has given a batch that no step was taken on.
            source.go_back(reached)
        position.leave_reader(self._members[0], source, self._schedule.origin)

    def _finish(self) -> None:
        """Gives the models their best states, and saves the finished run."""
        if self._file and (self._has_trained or self._was_resumed):
            self._save_finished(self._file)
        else:
            self._callbacks.restore_best(self._members)
        if self._file:
            total = self._schedule.epochs, self._schedule.steps
            position.last_fit_of(self._members[0].model).finished = file.checksum_of(self._file.path), total

    def _save_finished(self, run_file: RunFile) -> None:
        last = [Snapshot(*member.pair) for member in self._members]
        try:
            self._callbacks.restore_best(self._members)
            record = run_file.record()
            run_file.save(record, last)
        except BaseException:  # After any exception, `fit` promises the last completed step.
            for snapshot in last:
                snapshot.restore()
            raise
        self._is_unsaved = False
        run_file.leave_memory(record, last, is_finished=True, is_cut_short=False)

    def _save_on_the_way_out(self, error: BaseException) -> None:
        """Saves the last completed step. A failure to do so must not hide `error`."""
        if not self._file or not self._has_trained:
            return
        record = self._before_pause
        try:
            record = record or self._file.record()
            # The last pause is a better place to go back to than the step before a divergence. And other
            # processes may never join in a save.
            if isinstance(error, DivergenceError):
                self._file.note_divergence(error.step)
            elif self._is_unsaved and jax.process_count() == 1:
                with contextlib.ExitStack() as stack:
                    for snapshot in self._before_callbacks:
                        stack.enter_context(snapshot.restored())
                    self._file.save(record)
        except Exception as failure:  # Saving runs the code of the user's classes too.
            error.add_note(f"The last steps could not be saved: {failure}")
        if record is not None:
            # If the file cannot be read, the next call will say so.
            with contextlib.suppress(LayerseqError):
                is_cut_short = record is self._before_pause
                self._file.leave_memory(record, self._before_callbacks, False, is_cut_short)
