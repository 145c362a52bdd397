"""Takes a run up from its checkpoint, if the checkpoint is that run's."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from layerseq.checkpoint import compare, file, save_load
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import BadValueError, CheckpointError, StructureError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.iterables import Batches
from layerseq.training.run import position, same_run
from layerseq.training.run.log import Log
from layerseq.training.run.position import RunOrigin
from layerseq.training.run.resumed_member import ResumedMember
from layerseq.training.run.saving import RunFile, Saved
from layerseq.training.run.stopping import EarlyStopping, Standing, signed
from layerseq.training.run.trail import Trail


def _refuse_batch(path: Path, number: int) -> NoReturn:
    same_run.refuse(
        path,
        f"batch {number} of the data is not the one that it had. To resume, a generator must start from its "
        "beginning, and a DataLoader that shuffles needs generator=torch.Generator().manual_seed(...)",
    )


class Resumption:
    """One attempt to resume. It changes the models as it goes, and the caller undoes that if it raises."""

    def __init__(self, run_file: RunFile):
        self._file = run_file
        self._path = run_file.path
        self._schedule = run_file.schedule
        self._is_strict = self._schedule.resume == "same"
        self._members = [ResumedMember(log, self._path) for log in run_file.logs]
        self._optimizers = [member.pair[1] for member in self._members]

    def run(self) -> bool:
        """Resumes. Tells whether the file's run is finished, so that there is nothing to do."""
        self._load()
        with file.as_corrupt(self._path):
            for member in self._members:
                self._restore_log(member)
        if self._is_strict:
            same_run.require_same_data(self._file, self._members[0])
            for number, member in enumerate(self._members):
                same_run.require_same_member(self._file, member, number)
        self._find_position()
        if self._is_strict:  # A stream has given its first batch only now.
            same_run.require_same_loss(self._file, self._members[0])

        has_ended = self._schedule.is_over or all(member.log.has_ended for member in self._members)
        is_finished = has_ended and all(member.saved["finished"] for member in self._members)
        self._file.starts = [member.starts_to_save() for member in self._members]
        for member in self._members:
            self._restore_standings(member)
            if not is_finished:
                member.go_to_last_state(self._is_strict)
        return is_finished

    # The file's contents.

    def _load(self) -> None:
        order = save_load.peek(self._path, "order")
        if order is None:
            raise CheckpointError(f"'{self._path}' exists, but fit did not write it. Name another file.")
        if self._is_strict and order != self._schedule.order:
            same_run.refuse(
                self._path, f"it was trained with {order}, but this call has {self._schedule.order}"
            )
        try:
            loaded = save_load.load(self._path, into=self._file.contents([None] * len(self._members)))
        except StructureError as error:
            raise StructureError(
                f"'{self._path}' cannot be resumed: {str(error).removesuffix(compare.ADVICE)} If a callback "
                "edited the model, load it and the optimizer from the file, and pass those to fit. For any "
                'other model, name another file or pass resume="never"; ls.assign takes the weights.'
            ) from None
        entries = loaded["members"] if self._file.is_ensemble else [loaded]
        with file.as_corrupt(self._path):
            for member, entry in zip(self._members, entries, strict=True):
                member.saved = require_plain(entry["progress"])
                member.identity = json.loads(member.saved["identity"] or "null")
                state_in(member.pair[1]).catch_up()  # Format 1 has no count of updates.

    def _restore_log(self, member: ResumedMember) -> None:
        log, saved = member.log, member.saved
        history = {str(name): np.asarray(values) for name, values in saved["history"].items()}
        validated = saved["validated"]
        if validated is None:  # Unknown, so each validation is taken to have ended an epoch.
            steps_per_epoch = len(history["loss"]) // max(1, saved["epochs"])
            validated = np.arange(1, len(history.get("val_loss", ())) + 1) * steps_per_epoch
        log.restore(
            history, list(map(int, saved["skipped"])), list(map(int, validated)), saved.get("logged", {})
        )
        log.paused_at = int(saved["paused_at"])
        if saved["error"] and self._is_strict:
            log.fail(str(saved["error"]))
        elif saved["stopped"] and not saved["error"] and not self._asks_for_more(saved["total"]):
            log.end()

    def _asks_for_more(self, total: Sequence[int | None] | None) -> bool:
        """Whether this call has a larger total than the one in which a callback stopped the run."""
        schedule = self._schedule
        if total is None:  # An old file does not tell. Without callbacks, this is another call than that.
            return not schedule.callbacks
        epochs, steps = total
        if epochs is not None and schedule.epochs is not None:
            return schedule.epochs > epochs
        if epochs is not None:
            per_epoch = schedule.train.steps
            steps = None if per_epoch is None else per_epoch * epochs
        return steps is None or schedule.total is None or schedule.total > steps

    # The position in the data.

    def _find_position(self) -> None:
        source = self._schedule.train
        saved = max((member.saved for member in self._members), key=lambda saved: saved["position"][1])
        self._schedule.origin = RunOrigin(*map(int, saved["origin"]))
        # Members that go on after a stop, or were interrupted one after another, catch up with the rest.
        running = [member.log.position for member in self._members if not member.log.has_ended]
        done = min(running, default=max(member.log.position for member in self._members))
        place, read = map(int, saved["position"])
        trail = self._file.trail
        if isinstance(source, Batches) and trail is not None:
            if self._wind(source, trail, done):
                # Whether an epoch has ended shows only when the next batch is asked for.
                if (source.done, source.epoch + 1, 0) == (read, saved["epochs"], place):
                    next(source.read(until=source.epoch + 1), None)
                    source.go_back(done)
                return
            trail.expect([])
        epoch = int(saved["epochs"])
        if source.steps:
            # A stream stays at the end of an epoch until the next batch is asked for.
            last_place = source.steps - 1 if source.is_indexed else source.steps
            if place > last_place:  # The data is shorter now.
                epoch, place = epoch + 1, 0
        source.seek(epoch, place, read)
        source.go_back(done)

    def _wind(self, source: Batches, trail: Trail, done: int) -> bool:
        """Reads the batches that the run has had. Gives False if the stream is another, and may be."""
        origin = self._schedule.origin
        known = self._members[0].identity
        saved_trail = None if known is None else known["trail"]
        trail.expect(saved_trail or [])
        if self._is_strict:
            trail.on_mismatch = functools.partial(_refuse_batch, self._path)
        reader = position.reader_of(source, self._optimizers)
        if (
            reader
            and reader.trail
            and reader.batches == origin.batches + done
            and reader.trail.agrees_with(trail)
        ):
            # This process has read the very object up to there.
            trail.first = reader.trail.first
            source.seek(reader.source.epoch, reader.source.index, done)
            source.take_over(reader.source)
            return True

        position.go_to(origin, source, self._optimizers)
        if done and not self._is_strict and not trail.fits(source.peek()):
            return False
        try:
            for _ in source.read(done):
                pass
        except BadValueError as error:
            same_run.refuse(
                self._path, f"it has had {done} batches, which the data does not give again ({error})"
            )
        return True

    # Early stopping.

    def _restore_standings(self, member: ResumedMember) -> None:
        for number, stopper in enumerate(self._file.stoppers):
            saved = self._saved_standing(member, stopper, number)
            # A stopper that is new to the run judges only what comes.
            standing = Standing(seen=len(member.log.history().get(stopper.monitor, ())))
            if saved is not None:
                is_revived = member.saved["stopped"] and not member.log.has_ended
                waited = 0 if is_revived else int(saved["waited"])
                snapshot = member.best_state(saved)
                standing = Standing(float(saved["best"]), waited, int(saved["seen"]), snapshot)
            stopper._ledger.standings[id(member.pair[0])] = standing

    def _saved_standing(self, member: ResumedMember, stopper: EarlyStopping, number: int) -> Saved | None:
        """The record of a stopper with the same monitor and mode, if its scores still count."""
        known = self._members[0].identity
        if known is not None and same_run.is_other_data(known["validation"], self._schedule.validation):
            return None
        records = member.saved["stopping"]
        at_same_position = records[number : number + 1]  # Two stoppers may have one monitor.
        for saved in [*at_same_position, *records]:
            if (saved["monitor"], saved["mode"]) == (stopper.monitor, stopper.mode):
                return saved
            if saved["monitor"] is None and _could_be_of(saved, stopper, member.log):
                return saved
        return None


def _could_be_of(saved: Saved, stopper: EarlyStopping, log: Log) -> bool:
    """Whether a record of format 2, which names no monitor, has a best that this stopper could have found."""
    values = log.history().get(stopper.monitor, np.zeros(0))
    scores = [signed(float(value), stopper.mode) for value in values.ravel() if not np.isnan(value)]
    if not scores:
        return False
    if stopper.monitor.startswith("val_"):
        return math.isclose(saved["best"], min(scores))
    return bool(min(scores) <= saved["best"] <= max(scores))
