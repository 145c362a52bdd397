"""Resumes a run: the models, the histories, the place in the data, the generators and the callbacks.

The record comes from the file. The optimizers that wrote that file have it in memory, and so go on without
loading or comparing anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

from layerseq import paths
from layerseq.checkpoint import compare, file, save_load
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import BadValueError, CheckpointError, StructureError
from layerseq.optim.optimizer import state_in
from layerseq.training.data import state
from layerseq.training.data.iterables import Batches
from layerseq.training.run import position
from layerseq.training.run.identity import Start
from layerseq.training.run.position import RunOrigin
from layerseq.training.run.sameness import Sameness
from layerseq.training.run.saved_member import SavedMember
from layerseq.training.run.saving import Memory, RunFile
from layerseq.training.step.computation import Computation


class Resumption:
    """One attempt to resume, from `memory` or else from the file."""

    def __init__(self, run_file: RunFile, memory: Memory | None):
        self._file = run_file
        self._memory = memory
        self._path = run_file.path
        self._schedule = run_file.schedule
        self._source = self._schedule.train
        self._is_strict = self._schedule.resume == "same" and memory is None
        self._members = [SavedMember(log, self._path) for log in run_file.logs]
        self._first = self._members[0]
        self._optimizers = [member.lead for member in self._members]
        self._sameness = Sameness(run_file, self._members)

    def prepare_undo(self) -> Callable[[], None]:
        """A function that puts the user's objects back as they came."""
        owners = [*self._file.callbacks.with_state, *filter(state.has_state, [self._source.given])]
        positions = self._file.generators.positions()
        states = list(map(state.saved_state, owners))
        self._file.generators.restore(positions)  # A loader may draw when it is asked for its state.

        def undo() -> None:
            for member in self._members:
                member.given.restore()
            for owner, saved in zip(owners, states, strict=True):
                state.load_state(owner, saved)
            self._file.generators.restore(positions)

        return undo

    def run(self) -> bool:
        """Resumes. Tells whether the run is finished, so that there is nothing to do."""
        if self._memory is None:
            was_finished = self._load()
        else:
            was_finished = self._recall(self._memory)
        for member in self._members:
            self._restore_ending(member)
        if self._is_strict:
            self._sameness.require_given()
        drawn = self._drawn_since(self._memory)
        first_loss = self._find_position()
        self._file.generators.restore(drawn)
        if self._is_strict:
            self._sameness.require_data()
            self._sameness.require_traces(first_loss)

        has_ended = self._schedule.is_over or all(member.log.has_ended for member in self._members)
        is_finished = has_ended and was_finished
        if is_finished:
            self._require_larger_total()
        self._file.starts = [self._starts_of(member, first_loss) for member in self._members]
        self._restore_stoppers()
        if not is_finished:
            self._go_to_last_states()
        return is_finished

    # The record.

    def _load(self) -> bool:
        order = save_load.peek(self._path, "order")
        if order is None:
            raise CheckpointError(f"'{self._path}' exists, but fit did not write it. Name another file.")
        with file.as_corrupt(self._path):
            self._schedule.keep_last_batch(order["last_batch"])
            if self._is_strict:
                self._sameness.require_settings(order, self._schedule.order)
        try:
            loaded = save_load.load(self._path, into=self._file.contents([None] * len(self._members)))
        except StructureError as error:
            raise StructureError(
                f"'{self._path}' cannot be resumed: {str(error).removesuffix(compare.ADVICE)} If the model "
                "was edited in that run, load it and the optimizer from the file, and pass those to fit. "
                'For any other model, name another file or pass resume="never"; ls.assign takes the weights.'
            ) from None
        entries = loaded["members"] if self._file.is_ensemble else [loaded]
        with file.as_corrupt(self._path):
            for member, entry in zip(self._members, entries, strict=True):
                member.read(require_plain(entry["progress"]))
                state_in(member.lead).catch_up()  # Format 1 has no count of updates.
            if self._first.saved["run"]:
                self._file.journal.load(self._first.saved["run"]["journal"])
            return all(member.saved["finished"] for member in self._members)

    def _recall(self, memory: Memory) -> bool:
        record = memory.record
        for number, member in enumerate(self._members):
            member.read(record.progress[number])
            member.live_states = record.stopper_states[number]
        self._schedule.keep_last_batch(self._first.saved["run"]["last_batch"])
        self._file.journal.load(self._first.saved["run"]["journal"])
        return memory.is_finished

    def _drawn_since(self, memory: Memory | None) -> state.Positions:
        """The generators that the script has moved since its last call. They must not go back."""
        if memory is None:
            return {}
        shared = self._file.generators.shared_positions()
        return state.moved(memory.generators, shared)

    def _restore_ending(self, member: SavedMember) -> None:
        saved = member.saved
        if saved["error"] and self._is_strict:
            member.log.fail(str(saved["error"]))
        elif saved["stopped"] and not saved["error"] and not self._asks_for_more(saved["total"]):
            member.log.end()

    def _asks_for_more(self, total: Sequence[int | None] | None) -> bool:
        """Whether this call has a larger total than an earlier one."""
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

    def _require_larger_total(self) -> None:
        """A script that starts again may pass over what it has done. A loop on one model means to train."""
        checksum, total = position.last_fit_of(self._first.pair[0]).finished or (None, None)
        if total is None or checksum != file.checksum_of(self._path) or self._asks_for_more(total):
            return
        unit = "steps" if self._schedule.epochs is None else "epochs"
        raise BadValueError(
            f"this model has already finished the run in '{self._path}', so the call would train nothing. "
            f"With a checkpoint, {unit}={getattr(self._schedule, unit)} is the total of the run, and not a "
            f"number to add. Pass a larger total, as in `for n in range(1, 6): fit(..., {unit}=n)`, or name "
            "another file."
        )

    def _starts_of(self, member: SavedMember, first_loss: Computation | None) -> list[Start] | None:
        """The known starts, and this call's if it is a new one: its script may be started again."""
        starts = member.starts() if member.identity else None
        if member.given_updates or (starts is not None and self._schedule.resume == "same"):
            return starts
        with member.given.restored():
            given = Start.of(*member.pair)._replace(loss=first_loss if member is self._first else None)
        return [given, *(start for start in starts or () if given.difference([start]))]

    def _go_to_last_states(self) -> None:
        if self._memory is None:
            for member in self._members:
                member.go_to_last_state(self._is_strict)
            return
        untouched = [member.pair[0] for member in self._members if not self._was_changed(member)]
        for snapshot in self._memory.go_on_from:
            if any(snapshot.model is model for model in untouched):
                snapshot.restore()

    def _was_changed(self, member: SavedMember) -> bool:
        """Whether the user has changed it since the last call. No earlier state may then undo that."""
        if self._memory is None:
            return False
        return not any(left.model is member.pair[0] and left.is_current() for left in self._memory.left)

    def _restore_stoppers(self) -> None:
        stoppers = self._file.callbacks.stoppers
        if not stoppers:
            return
        is_same_data = self._is_strict or not self._sameness.has_other(
            "validation", self._schedule.validation
        )
        for member in self._members:
            do_scores_count = is_same_data and not self._was_changed(member)
            for number, stopper in enumerate(stoppers):
                member.restore_stopper(stopper, number, do_scores_count)

    # The position in the data.

    def _find_position(self) -> Computation | None:
        """Also restores the generators and the callbacks. Gives the loss of the model as it was given."""
        saved = max((member.saved for member in self._members), key=lambda saved: saved["position"][1])
        self._schedule.origin = RunOrigin(*map(int, saved["origin"]))
        done = self._file.position()
        # Only the end of a pass that was read to the last batch can be reached again.
        epoch = int(saved["epochs"]) if saved["position"][1] == done else 0
        for source in self._schedule.sources:  # As in a new run, before a callback gets another state.
            if self._first.identity:
                self._file.identity.sketch_of(source)
        if self._memory and self._goes_on_in_open_data(self._memory, saved, done):
            return None
        journal = self._file.journal
        is_stream = not self._source.is_indexed
        if is_stream:
            position.go_to(self._schedule.origin, self._source, self._optimizers)
        else:
            self._seek(saved, done)
        if not self._first.identity:
            self._wind_older_file(saved, done, epoch)
            return self._first_loss()

        begins_alike = not is_stream or journal.replay_first_batch()
        first_loss = self._first_loss() if begins_alike else None
        if not (begins_alike and journal.replay(done, epoch)):
            self._take_other_data(saved, done)
        self._restore_callbacks()
        return first_loss

    def _seek(self, saved: dict[str, Any], done: int) -> None:
        source = self._source
        epoch = int(saved["epochs"])
        place, read = map(int, saved["position"])
        if source.steps:
            # A stream stays at the end of an epoch until the next batch is asked for.
            last_place = source.steps - 1 if source.is_indexed else source.steps
            if place > last_place:  # The data is shorter now.
                epoch, place = epoch + 1, 0
        source.seek(epoch, place, read)
        source.go_back(done)

    def _goes_on_in_open_data(self, memory: Memory, saved: dict[str, Any], done: int) -> bool:
        """Goes on in this process without reading, if the data is indexed or stands where the run left it."""
        source, journal = self._source, self._file.journal
        if source.is_indexed:
            self._seek(saved, done)
            if self._first.identity["data"] is None:  # It was a stream.
                journal.begin()
        else:
            reader = position.reader_of(source, self._optimizers)
            if reader is None or reader.stands_at.batches != self._schedule.origin.batches + done:
                return False
            assert isinstance(source, Batches)
            # A pass that an exception has ended may have drawn even before its first batch. And a callback
            # that was cut short may have changed a loader's own state.
            is_as_left = reader.has_ended_pass and not state.has_state(source.given)
            is_broken = reader.stands_at.place or not (memory.is_finished or is_as_left)
            if reader.source is None and is_broken and not source.is_iterator:
                return False
            source.seek(reader.stands_at.epoch, reader.stands_at.place, done)
            if reader.source is not None:
                source.take_over(reader.source)
            journal.first_batch = memory.first_batch
        if memory.is_cut_short:
            self._restore_callbacks()
            self._file.generators.restore(memory.record.generators)
        return True

    def _take_other_data(self, saved: dict[str, Any], done: int) -> None:
        """Goes on in a stream that is not the run's own: from where it is, if it cannot start again."""
        if self._is_strict:
            self._sameness.refuse_stream()
        self._require_first_pass()
        source = self._source
        if not (isinstance(source, Batches) and source.is_iterator):
            source.leave_pass()
        elif source.done < done:
            source.go_back(max(0, source.done - 1))  # Its first batch is still to be trained on.
        self._seek(saved, done)
        self._file.journal.begin()

    def _require_first_pass(self) -> None:
        """The run's own loader is not other data, though a pass that an earlier call drew is gone."""
        # Not `reader_of`: a refusal clears the optimizer's reader, and the next try must be refused too.
        reader = position.last_fit_of(self._first.pair[0]).reader
        if self._memory is None or self._memory.is_finished or reader is None:
            return
        is_same_loader = reader.data() is self._source.given
        if is_same_loader and self._schedule.origin.place and self._schedule.resume == "same":
            raise CheckpointError(
                f"the run in '{self._path}' cannot go on with the same batches: an exception ended its "
                "loader's pass, and it began in a random pass of an earlier call of fit, which cannot be "
                'read again. Pass resume="anyway" to go on in a newly drawn pass.'
            )

    def _wind_older_file(self, saved: dict[str, Any], done: int, epoch: int) -> None:
        """Such a file has no randomness, so a stream is read from its start."""
        source = self._source
        self._file.journal.begin()
        if source.is_indexed:
            return
        for chunk in source.read(done):
            if self._first.older.has_other_batch(chunk) and (self._is_strict or not chunk.first):
                self._take_other_data(saved, done)
                return
        if source.epoch < epoch:  # A stream shows the end of a pass only when it is asked for more.
            next(source.read(until=epoch), None)
            source.go_back(done)

    def _first_loss(self) -> Computation | None:
        if self._memory is not None:
            return None
        with self._first.given.restored():
            return self._file.identity.loss_to_save()

    def _restore_callbacks(self) -> None:
        saved = list(self._first.saved["run"]["callbacks"])
        for callback in self._file.callbacks.with_state:
            found = next((entry for entry in saved if entry[0] == paths.name_of(callback)), None)
            if found is not None:
                saved = [entry for entry in saved if entry is not found]
                state.load_state(callback, found[1])
