"""`RunFile`: the checkpoint that `fit` writes as it goes. docs/checkpoint-format.md has its keys."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.checkpoint import embedded, file, save_load
from layerseq.compiler import Placement
from layerseq.errors import CheckpointError, StorageError
from layerseq.optim.optimizer import state_in
from layerseq.optim.settings import Signature
from layerseq.training.data.iterables import Batches
from layerseq.training.data.sketch import Sketch
from layerseq.training.run import identity
from layerseq.training.run.identity import StateFingerprint, StreamFingerprint
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.schedule import Schedule
from layerseq.training.run.stopping import EarlyStopping, StopperState
from layerseq.training.step.member import Member

_MOST_SECONDS_UNSAVED = 600

# The `progress` of one member in the file.
Saved = dict[str, Any]


class MemberRecord(NamedTuple):
    """What had happened to a member at some moment."""

    progress: Saved
    stopper_states: list[StopperState]  # one for each stopper


class RunFile:
    """Saves the members with their histories, the position in the data, and the identity of the run."""

    def __init__(
        self,
        schedule: Schedule,
        logs: Sequence[Log],
        stoppers: Sequence[EarlyStopping],
        placement: Placement,
        is_ensemble: bool,
    ):
        self.path = file.as_path(schedule.checkpoint)
        self.schedule = schedule
        self.logs = logs
        self.stoppers = stoppers
        self.is_ensemble = is_ensemble
        # For each member, the states that the run may be started from; None if they are unknown.
        self.starts: list[list[StateFingerprint] | None] = []
        self.stream_fingerprint: StreamFingerprint | None = None
        if isinstance(schedule.train, Batches) and not schedule.train.is_indexed:
            self.stream_fingerprint = StreamFingerprint()
        self._placement = placement
        self._updates: dict[tuple[int, Signature], list[Sketch]] = {}
        self._saved_at = time.monotonic()

    def contents(self, progress: Sequence[Saved | None]) -> dict[str, Any]:
        """The object in the file."""
        entries = [
            {"model": log.member.model, "optimizer": log.member.optimizer, "progress": saved}
            for log, saved in zip(self.logs, progress, strict=True)
        ]
        if self.is_ensemble:
            return {"order": dict(self.schedule.order), "members": entries}
        return {"order": dict(self.schedule.order), **entries[0]}

    def is_due(self) -> bool:
        """Whether so much time has passed that the run should be saved without waiting for a pause."""
        is_due = np.bool_(time.monotonic() - self._saved_at > _MOST_SECONDS_UNSAVED)
        if jax.process_count() > 1:  # All must save together, and their clocks do not agree.
            is_due = multihost_utils.broadcast_one_to_all(is_due)
        return bool(is_due)

    def records(self) -> list[MemberRecord]:
        """What has happened to each member so far."""
        return [self._record(log) for log in self.logs]

    def _record(self, log: Log) -> MemberRecord:
        source = self.schedule.train
        progress = {
            "epochs": source.epoch,
            "position": [source.index, source.done],
            "origin": list(self.schedule.origin),
            "total": [self.schedule.epochs, self.schedule.steps],
            "paused_at": log.paused_at,
            "history": dict(log.history()),
            "skipped": np.array(log.skipped, int),
            "validated": np.array(log.validated, int),
            "stopped": log.has_ended,
            "error": None if log.error is None else str(log.error),
        }
        if log.logged:
            progress["logged"] = {name: np.array(steps, int) for name, steps in log.logged.items()}
        stopper_states = [stopper._memory.state_of(log.member.model) for stopper in self.stoppers]
        return MemberRecord(progress, stopper_states)

    def save(self, records: Sequence[MemberRecord], last: Sequence[Snapshot] | None = None) -> None:
        """Writes the models as they are. A finished run gives the `last` states, which they may not have."""
        progress = []
        for number, (log, record) in enumerate(zip(self.logs, records, strict=True)):
            states = self._states(log.member, record.stopper_states, last[number] if last else None)
            described = json.dumps(self._identity(number), separators=(",", ":"))
            progress.append({**record.progress, **states, "finished": bool(last), "identity": described})
        # Resuming loads into the live models, so lambdas in them need no warning.
        save_load.write(self.path, self.contents(progress))
        self._saved_at = time.monotonic()

    def _states(self, member: Member, stopper_states: Sequence[StopperState], last: Snapshot | None) -> Saved:
        """The stoppers' records, and each best or `last` state that differs from the present one."""
        others: list[Snapshot] = []

        def number_of(snapshot: Snapshot | None) -> int | None:
            if snapshot is None or snapshot.is_current():
                return None
            if snapshot not in others:
                others.append(snapshot)
            return others.index(snapshot)

        stopping = []
        for stopper, (best, waited, seen, snapshot) in zip(self.stoppers, stopper_states, strict=True):
            named = {"monitor": stopper.monitor, "mode": stopper.mode, "state": number_of(snapshot)}
            stopping.append({"best": best, "waited": waited, "seen": seen, **named})
        saved: Saved = {"stopping": stopping, "last": number_of(last), "states": []}
        places = embedded.places_in(member.pair) if others else {}
        for snapshot in others:
            with snapshot.restored():
                saved["states"].append(embedded.embed(member.pair, places))
        return saved

    def _identity(self, number: int) -> dict[str, Any]:
        described: dict[str, Any] = {
            "starts": self.starts[number],
            "updates": self.updates_of(self.logs[number].member),
        }
        if number == 0:  # The members share the rest.
            validation = self.schedule.validation
            described["data"] = self.schedule.train.sketches()
            described["validation"] = None if validation is None else validation.sketches()
            stream = self.stream_fingerprint
            described["trail"] = None if stream is None else stream.to_json()
            described["loss"] = None
            # The user's loss may raise anything, which must not cost the checkpoint. The next step raises it.
            with contextlib.suppress(Exception):
                described["loss"] = self.loss()
        return described

    def updates_of(self, member: Member) -> list[Sketch]:
        """The fingerprint of the member's optimizer settings."""
        _, optimizer = member.pair
        key = id(optimizer.tx), state_in(optimizer).signature
        if key not in self._updates:
            self._updates[key] = identity.sketches_of_updates(optimizer.tx, state_in(optimizer).signature)
        return self._updates[key]

    def loss(self) -> Sketch | None:
        """The fingerprint of the loss, if there is a batch to compute it on."""
        example = self.stream_fingerprint.first if self.stream_fingerprint else self.schedule.train.example()
        if example is None:
            return None
        log = self.logs[0]
        return identity.sketch_of_loss(log.member, self._placement, example, log.first_loss)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs off a path. The system ends the lock with its process, however that ends."""
    import filelock  # It takes 80 ms, which a run without a checkpoint need not spend.

    file.require_writable(path)
    if jax.process_index() != 0:
        yield
        return
    lock_path = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"another run is using '{path}', and each would overwrite the other, whatever resume= says. "
            "Give each run a checkpoint of its own, or wait for that one to end."
        ) from None
    except OSError as error:
        raise StorageError(f"cannot lock '{path}': {error}.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot remove an open file.
            lock_path.unlink()
        lock.release()
