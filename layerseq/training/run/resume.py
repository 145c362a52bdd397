"""Resumes a run from its checkpoint: the models, the histories, the place in the data, and the stoppers.

Loading overwrites the user's model, so a file that another experiment left at the same path would silently
replace this one. With resume="same", such a file is refused by the fingerprints of `identity.py`.
"""

import contextlib
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.autodiff.parameters import freeze, unfreeze
from layerseq.autodiff.structure import is_frozen
from layerseq.checkpoint import compare, embedded, file, save_load
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import BadValueError, CheckpointError, StructureError
from layerseq.optim import editing
from layerseq.optim.optimizer import adopt, state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.iterables import Batches
from layerseq.training.data.sketch import Sketch, all_match, from_json
from layerseq.training.run import position
from layerseq.training.run.identity import StateFingerprint, StreamFingerprint, frozen_difference
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.position import RunOrigin
from layerseq.training.run.saving import RunFile, Saved
from layerseq.training.run.stopping import EarlyStopping, StopperState, signed
from layerseq.upstream import optax


class _ResumedMember:
    """One member as this call gave it, and as the file has it."""

    def __init__(self, log: Log, path: Path):
        self._path = path
        self.log = log
        self.pair = log.member.pair
        self.given = StateFingerprint.of(*self.pair)
        self.given_updates = state_in(self.pair[1]).updates_made
        self.given_hyperparams = dict(self.pair[1].hyperparams)
        self.given_scales = editing.scale_settings(state_in(self.pair[1]))
        variables = [node for _, node in paths.walk(self.pair[0]) if isinstance(node, nnx.Variable)]
        self.given_flags = [(variable, is_frozen(variable)) for variable in variables]
        # These two are set once the file is loaded.
        self.saved: Saved = {}
        self.identity: dict[str, Any] | None = None  # None in a file of format 1 or 2

    def state(self, number: int | None) -> Snapshot:
        """A snapshot of the file's state of that number, or with None of the present one. Nothing changes."""
        present = Snapshot(*self.pair)
        if number is None:
            return present
        try:
            embedded.load_into(self.pair, self.saved["states"][number], self._path)
            return Snapshot(*self.pair)
        except CheckpointError as error:
            raise CheckpointError(
                f"'{self._path}' cannot be resumed: its best and its last model have different layers, and "
                f'one cannot be rebuilt ({error}) Load its model, and go on with resume="never".'
            ) from None
        finally:
            present.restore()

    def best_state(self, saved: Saved) -> Snapshot | None:
        """The best state in a stopper's saved record, if it has found one."""
        if saved["best"] == math.inf:
            return None
        if "values" not in saved:
            return self.state(saved["state"])
        # Format 2 kept the model's arrays alone.
        present = Snapshot(*self.pair)
        for parts, node in paths.walk(self.pair[0]):
            if isinstance(node, nnx.Variable) and paths.join(parts) in saved["values"]:
                node.set_raw_value(saved["values"][paths.join(parts)])
        best = Snapshot(*self.pair)
        present.restore()
        return best

    def go_to_last_state(self, is_strict: bool) -> None:
        """Gives the member the state of its last step: the file of a finished run holds the best one instead.

        With resume="anyway", this call's frozen layers, hyperparameters and scales win over the file's if
        the saved run never had them, since the user must then have changed them on purpose.
        """
        starts = self.known_starts()
        known = [StateFingerprint.of(*self.pair), *(starts or ())]
        self.state(self.saved["last"]).restore()
        if is_strict or starts is None:
            return
        known.append(StateFingerprint.of(*self.pair))
        if not any(self.given.frozen == other.frozen for other in known):
            for variable, was_frozen in self.given_flags:
                if was_frozen:
                    freeze(variable)
                else:
                    unfreeze(variable)
        if not any(all_match(self.given.hyperparams, other.hyperparams) for other in known):
            for name, value in self.given_hyperparams.items():
                with contextlib.suppress(BadValueError):  # One that follows a schedule is nobody's to set.
                    self.pair[1].hyperparams[name] = value
        if not any(all_match(self.given.scales, other.scales) for other in known):
            adopt(self.pair[1], editing.with_scale_settings(state_in(self.pair[1]), self.given_scales))

    def known_starts(self) -> list[StateFingerprint] | None:
        """The states that the file's run may be started from, if it tells."""
        if self.identity is None or self.identity["starts"] is None:
            return None
        return list(map(StateFingerprint.from_json, self.identity["starts"]))

    def starts_to_save(self) -> list[StateFingerprint] | None:
        """The known starts, and this call's if it is a new one."""
        starts = self.known_starts()
        if self.given_updates:
            return starts
        # The script that has taken the run over may be started again.
        if starts is None or self.given.difference(starts):
            return [*(starts or ()), self.given]
        return starts


def _refuse_batch(path: Path, number: int) -> NoReturn:
    _refuse(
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
        self._members = [_ResumedMember(log, self._path) for log in run_file.logs]
        self._optimizers = [member.pair[1] for member in self._members]

    def run(self) -> bool:
        """Resumes. Tells whether the file's run is finished, so that there is nothing to do."""
        self._load()
        with file.as_corrupt(self._path):
            for member in self._members:
                self._restore_log(member)
        if self._is_strict:
            _require_same_data(self._file, self._members[0])
            for number, member in enumerate(self._members):
                _require_same_member(self._file, member, number)
        self._find_position()
        if self._is_strict:  # A stream has given its first batch only now.
            _require_same_loss(self._file, self._members[0])

        has_ended = self._schedule.is_over or all(member.log.has_ended for member in self._members)
        is_finished = has_ended and all(member.saved["finished"] for member in self._members)
        self._file.starts = [member.starts_to_save() for member in self._members]
        for member in self._members:
            self._restore_stoppers(member)
            if not is_finished:
                member.go_to_last_state(self._is_strict)
        return is_finished

    # The file's contents.

    def _load(self) -> None:
        order = save_load.peek(self._path, "order")
        if order is None:
            raise CheckpointError(f"'{self._path}' exists, but fit did not write it. Name another file.")
        if self._is_strict and order != self._schedule.order:
            _refuse(self._path, f"it was trained with {order}, but this call has {self._schedule.order}")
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

    def _restore_log(self, member: _ResumedMember) -> None:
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
        fingerprint = self._file.stream_fingerprint
        if isinstance(source, Batches) and fingerprint is not None:
            if self._fast_forward(source, fingerprint, done):
                # Whether an epoch has ended shows only when the next batch is asked for.
                if (source.done, source.epoch + 1, 0) == (read, saved["epochs"], place):
                    next(source.read(until=source.epoch + 1), None)
                    source.go_back(done)
                return
            fingerprint.expect([])
        epoch = int(saved["epochs"])
        if source.steps:
            # A stream stays at the end of an epoch until the next batch is asked for.
            last_place = source.steps - 1 if source.is_indexed else source.steps
            if place > last_place:  # The data is shorter now.
                epoch, place = epoch + 1, 0
        source.seek(epoch, place, read)
        source.go_back(done)

    def _fast_forward(self, source: Batches, fingerprint: StreamFingerprint, done: int) -> bool:
        """Skips the batches that the run has had. Gives False for another stream with resume="anyway"."""
        origin = self._schedule.origin
        known = self._members[0].identity
        saved_fingerprint = None if known is None else known["trail"]
        fingerprint.expect(saved_fingerprint or [])
        if self._is_strict:
            fingerprint.on_mismatch = functools.partial(_refuse_batch, self._path)
        reader = position.reader_of(source, self._optimizers)
        if (
            reader
            and reader.fingerprint
            and reader.batches == origin.batches + done
            and reader.fingerprint.agrees_with(fingerprint)
        ):
            # This process has read the very object up to there.
            fingerprint.first = reader.fingerprint.first
            source.seek(reader.source.epoch, reader.source.index, done)
            source.take_over(reader.source)
            return True

        position.go_to(origin, source, self._optimizers)
        if done and not self._is_strict and not fingerprint.fits(source.peek()):
            return False
        try:
            for _ in source.read(done):
                pass
        except BadValueError as error:
            _refuse(self._path, f"it has had {done} batches, which the data does not give again ({error})")
        return True

    # Early stopping.

    def _restore_stoppers(self, member: _ResumedMember) -> None:
        for number, stopper in enumerate(self._file.stoppers):
            saved = self._saved_stopper(member, stopper, number)
            # A stopper that is new to the run judges only what comes.
            state = StopperState(seen=len(member.log.history().get(stopper.monitor, ())))
            if saved is not None:
                is_revived = member.saved["stopped"] and not member.log.has_ended
                waited = 0 if is_revived else int(saved["waited"])
                snapshot = member.best_state(saved)
                state = StopperState(float(saved["best"]), waited, int(saved["seen"]), snapshot)
            stopper._memory.states[id(member.pair[0])] = state

    def _saved_stopper(self, member: _ResumedMember, stopper: EarlyStopping, number: int) -> Saved | None:
        """The record of a stopper with the same monitor and mode, if its scores still count."""
        known = self._members[0].identity
        if known is not None and _is_other_data(known["validation"], self._schedule.validation):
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


# The checks of resume="same".

_ADVICE = (
    'For a new run, name another file, or pass resume="never" to overwrite this one. To go on from its state '
    'all the same, pass resume="anyway".'
)


def _refuse(path: Path, difference: str) -> NoReturn:
    """Raises the error for a file of another run."""
    raise CheckpointError(f"'{path}' belongs to another run: {difference}. {_ADVICE}")


def _require_same_data(run_file: RunFile, first: _ResumedMember) -> None:
    """Raises if the training or validation data differs from the saved run's."""
    if first.identity is None:  # An older format has at most a checksum.
        known = (first.saved["given"] or {}).get("data")
        if known is not None and known != run_file.schedule.train.checksum():
            _refuse(run_file.path, "it was trained on other data")
        return
    if _is_other_data(first.identity["data"], run_file.schedule.train):
        _refuse(run_file.path, "it was trained on other data")
    if _is_other_data(first.identity["validation"], run_file.schedule.validation):
        _refuse(run_file.path, "it was validated on other data")


def _require_same_member(run_file: RunFile, member: _ResumedMember, number: int) -> None:
    """Raises if a member came with other optimizer settings, or in a state that the run never had."""
    difference = _settings_difference(run_file, member, number) or _start_difference(run_file, member)
    if difference and run_file.is_ensemble:
        difference = f"for member {number}, {difference}"
    if difference:
        _refuse(run_file.path, difference)


def _settings_difference(run_file: RunFile, member: _ResumedMember, number: int) -> str | None:
    if member.identity is not None:
        updates = run_file.updates_of(member.log.member)
        is_same = all_match(from_json(member.identity["updates"]), updates)
    elif member.saved["given"] is not None:
        known = member.saved["given"]["optimizer settings"][number]
        is_same = known == optax.numbers(member.pair[1].tx)
    else:
        is_same = True
    if is_same:
        return None
    return "the optimizer has other settings, such as its learning rate, schedule or decay"


def _start_difference(run_file: RunFile, member: _ResumedMember) -> str | None:
    """In words, what the user's model or optimizer would lose by loading the file; None if nothing."""
    starts = member.known_starts()
    known = [StateFingerprint.of(*member.pair), *(starts or ())]
    updates = state_in(member.pair[1]).updates_made
    is_known = member.given.difference(known) is None and member.given_updates <= updates
    if not is_known and member.saved["last"] is not None:
        with member.state(member.saved["last"]).restored():
            known.append(StateFingerprint.of(*member.pair))
            updates = state_in(member.pair[1]).updates_made
    if member.given_updates > updates:
        return f"the optimizer has made {member.given_updates} steps, and the file's only {updates}"
    if starts is not None:
        return member.given.difference(known)
    # The file does not tell how its run began, and a callback may have frozen layers since.
    may_have_changed = len(run_file.schedule.callbacks) > len(run_file.stoppers)
    if member.given.frozen != known[0].frozen and not may_have_changed:
        return frozen_difference(member.given.frozen, known[0].frozen)
    return None


def _require_same_loss(run_file: RunFile, first: _ResumedMember) -> None:
    """Raises if the first member's loss has another value than it had, on the same batch and weights."""
    known = first.identity
    if known is None or known["loss"] is None:
        return
    loss = run_file.loss()
    if loss is not None and not loss.matches(Sketch(*known["loss"])):
        _refuse(
            run_file.path,
            "on the same batch and weights, the loss has another value. It is another function, has "
            "another seed, or reads something that has changed. Only the model is saved, so keep an "
            "nnx.Rngs or a moving teacher in it",
        )


def _is_other_data(known: list[Any] | None, source: Source | None) -> bool:
    """Whether data is known to be other than it was."""
    if known is None or source is None:
        return False
    sketches = source.sketches()
    return sketches is not None and not all_match(from_json(known), sketches)
