"""Takes a run up from its checkpoint, if the checkpoint is that run's."""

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
from layerseq.checkpoint import api, compare, embedded, file
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import BadValueError, CheckpointError, StructureError
from layerseq.optim import editing
from layerseq.optim.clock import catch_up, updates_made
from layerseq.training.data.chunks import Source
from layerseq.training.data.iterables import Batches
from layerseq.training.data.sketch import Sketch, all_match, from_json
from layerseq.training.run import position
from layerseq.training.run.identity import Portrait, frozen_difference
from layerseq.training.run.log import Log
from layerseq.training.run.position import RunOrigin
from layerseq.training.run.saving import RunFile, Saved
from layerseq.training.run.snapshot import Snapshot
from layerseq.training.run.stopping import EarlyStopping, Standing, signed
from layerseq.training.run.trail import Trail
from layerseq.upstream import optax

_WAYS_ON = (
    'Name another file, or pass resume="never" to start afresh and overwrite it, or resume="anyway" to go on '
    "from its state."
)


def _refuse(path: Path, difference: str) -> NoReturn:
    raise CheckpointError(f"'{path}' belongs to another run: {difference}. {_WAYS_ON}")


def _refuse_batch(path: Path, number: int) -> NoReturn:
    _refuse(
        path,
        f"batch {number} of the data is not the one that it had. To resume, a generator must start from its "
        "beginning, and a DataLoader that shuffles needs generator=torch.Generator().manual_seed(...)",
    )


class _Member:
    """One member as this call gave it, and as the file has it."""

    def __init__(self, log: Log):
        self.log = log
        self.pair = log.member.pair
        self.given = Portrait.of(*self.pair)
        self.given_updates = updates_made(self.pair[1])
        self.given_hyperparams = dict(self.pair[1].hyperparams)
        self.given_scales = editing.scale_settings(self.pair[1])
        variables = [node for _, node in paths.walk(self.pair[0]) if isinstance(node, nnx.Variable)]
        self.given_flags = [(variable, is_frozen(variable)) for variable in variables]
        self.saved: Saved = {}
        self.identity: dict[str, Any] | None = None  # None in a file of format 1 or 2


class Resumption:
    """One attempt to resume. It changes the models as it goes, and the caller undoes that if it raises."""

    def __init__(self, run_file: RunFile):
        self._file = run_file
        self._path = run_file.path
        self._schedule = run_file.schedule
        self._is_strict = self._schedule.resume == "same"
        self._members = [_Member(log) for log in run_file.logs]
        self._optimizers = [member.pair[1] for member in self._members]

    def run(self) -> bool:
        """Resumes. Tells whether the file's run is finished, so that there is nothing to do."""
        self._load()
        with file.as_corrupt(self._path):
            for member in self._members:
                self._restore_log(member)
        if self._is_strict:
            self._require_same_data()
            for member in self._members:
                self._require_same_member(member)
        self._find_position()
        if self._is_strict:
            self._require_same_loss()

        has_ended = self._schedule.is_over or all(member.log.has_ended for member in self._members)
        is_finished = has_ended and all(member.saved["finished"] for member in self._members)
        self._file.starts = list(map(self._starts_of, self._members))
        for member in self._members:
            self._restore_standings(member)
            if not is_finished:
                self._go_to_last_state(member)
        return is_finished

    def _go_to_last_state(self, member: _Member) -> None:
        """With "anyway", a frozen set, rate or scale that the run never had is this call's wish."""
        starts = self._known_starts(member)
        known = [Portrait.of(*member.pair), *(starts or ())]
        self._state(member, member.saved["last"]).restore()
        if self._is_strict or starts is None:
            return
        known.append(Portrait.of(*member.pair))
        if not any(member.given.frozen == other.frozen for other in known):
            for variable, was_frozen in member.given_flags:
                (freeze if was_frozen else unfreeze)(variable)
        if not any(all_match(member.given.hyperparams, other.hyperparams) for other in known):
            for name, value in member.given_hyperparams.items():
                with contextlib.suppress(BadValueError):  # One that follows a schedule is nobody's to set.
                    member.pair[1].hyperparams[name] = value
        if not any(all_match(member.given.scales, other.scales) for other in known):
            editing.take_scale_settings(member.pair[1], member.given_scales)

    # The file's contents.

    def _load(self) -> None:
        order = api.peek(self._path, "order")
        if order is None:
            raise CheckpointError(f"'{self._path}' exists, but fit did not write it. Name another file.")
        if self._is_strict and order != self._schedule.order:
            _refuse(self._path, f"it was trained with {order}, but this call has {self._schedule.order}")
        try:
            loaded = api.load(self._path, into=self._file.contents([None] * len(self._members)))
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
                catch_up(member.pair[1])  # Format 1 has no count of updates.

    def _restore_log(self, member: _Member) -> None:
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
            steps = schedule.train.steps and schedule.train.steps * epochs
        return steps is None or schedule.total is None or schedule.total > steps

    def _state(self, member: _Member, number: int | None) -> Snapshot:
        """One of the member's further states, or with None the one that it holds. It keeps that one."""
        present = Snapshot(*member.pair)
        if number is None:
            return present
        try:
            embedded.load_into(member.pair, member.saved["states"][number], self._path)
            return Snapshot(*member.pair)
        except CheckpointError as error:
            raise CheckpointError(
                f"'{self._path}' cannot be resumed: its best and its last model have different layers, and "
                f'one cannot be rebuilt ({error}) Load its model, and go on with resume="never".'
            ) from None
        finally:
            present.restore()

    def _starts_of(self, member: _Member) -> list[Portrait] | None:
        starts = self._known_starts(member)
        if member.given_updates:
            return starts
        # The script that has taken the run over may be started again.
        if starts is None or member.given.difference(starts):
            return [*(starts or ()), member.given]
        return starts

    def _known_starts(self, member: _Member) -> list[Portrait] | None:
        if member.identity is None or member.identity["starts"] is None:
            return None
        return list(map(Portrait.from_json, member.identity["starts"]))

    # Whether it is the same run.

    def _require_same_data(self) -> None:
        first = self._members[0]
        if first.identity is None:
            known = (first.saved["given"] or {}).get("data")
            if known is not None and known != self._schedule.train.checksum():
                _refuse(self._path, "it was trained on other data")
            return
        if _differs(first.identity["data"], self._schedule.train):
            _refuse(self._path, "it was trained on other data")
        if _differs(first.identity["validation"], self._schedule.validation):
            _refuse(self._path, "it was validated on other data")

    def _require_same_member(self, member: _Member) -> None:
        difference = self._settings_difference(member) or self._start_difference(member)
        if difference and self._file.is_ensemble:
            difference = f"for member {self._members.index(member)}, {difference}"
        if difference:
            _refuse(self._path, difference)

    def _settings_difference(self, member: _Member) -> str | None:
        if member.identity is not None:
            updates = self._file.updates_of(member.log.member)
            is_same = all_match(from_json(member.identity["updates"]), updates)
        elif member.saved["given"] is not None:
            known = member.saved["given"]["optimizer settings"][self._members.index(member)]
            is_same = known == optax.numbers(member.pair[1].tx)
        else:
            is_same = True
        if is_same:
            return None
        return "the optimizer has other settings, such as its learning rate, schedule or decay"

    def _start_difference(self, member: _Member) -> str | None:
        """What loading the file would take from the user's model and optimizer."""
        starts = self._known_starts(member)
        known = [Portrait.of(*member.pair), *(starts or ())]
        updates = updates_made(member.pair[1])
        is_known = member.given.difference(known) is None and member.given_updates <= updates
        if not is_known and member.saved["last"] is not None:
            with self._state(member, member.saved["last"]).restored():
                known.append(Portrait.of(*member.pair))
                updates = updates_made(member.pair[1])
        if member.given_updates > updates:
            return f"the optimizer has made {member.given_updates} steps, and the file's only {updates}"
        if starts is not None:
            return member.given.difference(known)
        may_have_changed = len(self._schedule.callbacks) > len(self._file.stoppers)
        if member.given.frozen != known[0].frozen and not may_have_changed:
            return frozen_difference(member.given.frozen, known[0].frozen)
        return None

    def _require_same_loss(self) -> None:
        known = self._members[0].identity
        if known is None or known["loss"] is None:
            return
        loss = self._file.loss()
        if loss is not None and not loss.matches(Sketch(*known["loss"])):
            _refuse(
                self._path,
                "on the same batch and weights, the loss has another value. It is another function, has "
                "another seed, or reads something that has changed. Only the model is saved, so keep an "
                "nnx.Rngs or a moving teacher in it",
            )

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
        if source.steps and place > source.steps - source.is_indexed:  # The data is shorter now.
            epoch, place = epoch + 1, 0
        source.seek(epoch, place, read)
        source.go_back(done)

    def _wind(self, source: Batches, trail: Trail, done: int) -> bool:
        """Reads the batches that the run has had. Gives False if the stream is another, and may be."""
        origin = self._schedule.origin
        known = self._members[0].identity
        trail.expect((known and known["trail"]) or [])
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
            _refuse(self._path, f"it has had {done} batches, which the data does not give again ({error})")
        return True

    # Early stopping.

    def _restore_standings(self, member: _Member) -> None:
        for number, stopper in enumerate(self._file.stoppers):
            saved = self._saved_standing(member, stopper, number)
            # A stopper that is new to the run judges only what comes.
            standing = Standing(seen=len(member.log.history().get(stopper.monitor, ())))
            if saved is not None:
                is_revived = member.saved["stopped"] and not member.log.has_ended
                waited = 0 if is_revived else int(saved["waited"])
                snapshot = self._best_state(member, saved)
                standing = Standing(float(saved["best"]), waited, int(saved["seen"]), snapshot)
            stopper._ledger.standings[id(member.pair[0])] = standing

    def _saved_standing(self, member: _Member, stopper: EarlyStopping, number: int) -> Saved | None:
        """The record of a stopper with the same monitor and mode, if its scores still count."""
        known = self._members[0].identity
        if known is not None and _differs(known["validation"], self._schedule.validation):
            return None
        records = member.saved["stopping"]
        for saved in [*records[number : number + 1], *records]:
            if (saved["monitor"], saved["mode"]) == (stopper.monitor, stopper.mode):
                return saved
            if saved["monitor"] is None and _could_be_of(saved, stopper, member.log):
                return saved
        return None

    def _best_state(self, member: _Member, saved: Saved) -> Snapshot | None:
        if saved["best"] == math.inf:
            return None
        if "values" not in saved:
            return self._state(member, saved["state"])
        # Format 2 kept the model's arrays alone.
        present = Snapshot(*member.pair)
        for parts, node in paths.walk(member.pair[0]):
            if isinstance(node, nnx.Variable) and paths.join(parts) in saved["values"]:
                node.set_raw_value(saved["values"][paths.join(parts)])
        best = Snapshot(*member.pair)
        present.restore()
        return best


def _differs(known: list[Any] | None, source: Source | None) -> bool:
    """Whether data is known to be other than it was."""
    if known is None or source is None:
        return False
    sketches = source.sketches()
    return sketches is not None and not all_match(from_json(known), sketches)


def _could_be_of(saved: Saved, stopper: EarlyStopping, log: Log) -> bool:
    """Whether a record of format 2, which names no monitor, has a best that this stopper could have found."""
    values = log.history().get(stopper.monitor, np.zeros(0))
    scores = [signed(float(value), stopper.mode) for value in values.ravel() if not np.isnan(value)]
    if not scores:
        return False
    if stopper.monitor.startswith("val_"):
        return math.isclose(saved["best"], min(scores))
    return bool(min(scores) <= saved["best"] <= max(scores))
