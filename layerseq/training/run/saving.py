"""`RunFile`: the checkpoint that `fit` writes. docs/internals/checkpoint-format.md has its keys."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq import paths
from layerseq.checkpoint import embedded, file, save_load
from layerseq.compiler import Chunk, Placement
from layerseq.errors import CheckpointError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.journal import Journal
from layerseq.training.data.state import Generators, Positions, saved_state
from layerseq.training.run.callbacks import Callbacks
from layerseq.training.run.identity import Identity, Start, versions
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.schedule import Schedule
from layerseq.training.run.stopping import StopperState
from layerseq.training.step.member import Member
from layerseq.upstream.signals import while_changed

_MOST_SECONDS_UNSAVED = 600

# The `progress` of one member in the file.
Saved = dict[str, Any]


class Record(NamedTuple):
    """What had happened to a run at some moment. Each list has an entry for each member."""

    progress: list[Saved]
    stopper_states: list[list[StopperState]]  # one for each stopper
    generators: Positions


class Memory(NamedTuple):
    """What a run leaves with its optimizers, so that they can go on with it without the file."""

    path: Path
    checksum: str | None  # of the file as the run left it
    record: Record
    is_finished: bool
    is_cut_short: bool  # whether the record is from the start of a pause, which must come again
    first_batch: Chunk | None
    generators: Positions  # as the run left them
    # The members as the run left them, and as it would go on. Early stopping and errors make those differ.
    left: list[Snapshot]
    go_on_from: list[Snapshot]


class RunFile:
    """Saves the members with their histories, the position in the data, and the identity of the run."""

    def __init__(
        self,
        schedule: Schedule,
        logs: Sequence[Log],
        callbacks: Callbacks,
        placement: Placement,
        is_ensemble: bool,
    ):
        self.path = file.as_path(schedule.checkpoint)
        self.schedule = schedule
        self.logs = logs
        self.callbacks = callbacks
        self.is_ensemble = is_ensemble
        self.generators = Generators({source.name: source.given for source in schedule.sources})
        for source in schedule.sources:
            source.generators = self.generators
        self.journal = Journal(schedule.train, callbacks.with_state)
        self.identity = Identity(schedule, logs[0].member, callbacks.stoppers, placement, self.journal)
        # For each member, the states that the run may be started from; None if they are unknown.
        self.starts: list[list[Start] | None] = []
        self._saved_at = time.monotonic()

    def begin(self) -> None:
        """Notes how a new run starts."""
        self.journal.begin()
        self.starts = [[Start.of(*log.member.pair)] for log in self.logs]
        for source in self.schedule.sources:
            self.identity.sketch_of(source)
        self.callback_states()  # One that a file cannot hold must fail before the first step.

    def note_first_loss(self) -> None:
        """Completes `begin`, once the first batch has been read."""
        loss = self.identity.loss_to_save()
        self.starts[0] = [start._replace(loss=loss) for start in self.starts[0] or ()]

    def contents(self, progress: Sequence[Saved | None]) -> dict[str, Any]:
        """The object in the file."""
        entries = [
            {"model": log.member.model, "optimizer": log.member.optimizer, "progress": saved}
            for log, saved in zip(self.logs, progress, strict=True)
        ]
        if self.is_ensemble:
            return {"order": self.schedule.order, "members": entries}
        return {"order": self.schedule.order, **entries[0]}

    def is_due(self) -> bool:
        """Whether so much time has passed that the run should be saved without waiting for a pause."""
        is_due = np.bool_(time.monotonic() - self._saved_at > _MOST_SECONDS_UNSAVED)
        if jax.process_count() > 1:  # All must save together, and their clocks do not agree.
            is_due = multihost_utils.broadcast_one_to_all(is_due)
        return bool(is_due)

    def callback_states(self) -> list[list[Any]]:
        """The name and the state of each callback that has one."""
        return [[paths.name_of(callback), saved_state(callback)] for callback in self.callbacks.with_state]

    def position(self) -> int:
        """How many batches the run has had. Members that are ahead will wait for the others."""
        running = [log.position for log in self.logs if not log.has_ended]
        return min(running, default=max(log.position for log in self.logs))

    def record(self) -> Record:
        """What has happened so far. The members must be current."""
        for log in self.logs:  # Saving would do it, and a resumed run must find the same traces.
            log.member.follow_edits()
        progress = [self._progress(log, starts) for log, starts in zip(self.logs, self.starts, strict=True)]
        identity, schedule = self.identity, self.schedule
        progress[0]["identity"] |= {
            "versions": versions(),
            "settings": identity.settings(),
            "data": identity.sketch_of(schedule.train),
            "validation": identity.sketch_of(schedule.validation),
            "loss": identity.loss_to_save(),
        }
        progress[0]["run"] = {
            "journal": self.journal.saved(self.position()),
            "callbacks": self.callback_states(),
            "last_batch": schedule.train.last_batch,
        }
        for saved in progress:  # One text keeps the many small lists out of the file's architecture.
            saved["identity"] = json.dumps(saved["identity"], separators=(",", ":"))
        stoppers = self.callbacks.stoppers
        states = [[stopper._memory.state_of(log.member.model) for stopper in stoppers] for log in self.logs]
        return Record(progress, states, self.generators.positions())

    def _progress(self, log: Log, starts: list[Start] | None) -> Saved:
        source = self.schedule.train
        named = [{"monitor": stopper.monitor, "mode": stopper.mode} for stopper in self.callbacks.stoppers]
        progress = {
            "epochs": source.epoch,
            "position": [source.index, source.done],
            "origin": list(self.schedule.origin),
            "earlier_steps": log.member.earlier_steps,
            "total": [self.schedule.epochs, self.schedule.steps],
            "paused_at": log.paused_at,
            "history": dict(log.history()),
            "skipped": np.array(log.skipped, int),
            "validated": np.array(log.validated, int),
            "stopped": log.has_ended,
            "error": None if log.error is None else str(log.error),
            "stopping": named,
            "identity": {"starts": starts, "updates": list(map(self.identity.update, log.member.optimizers))},
            "run": None,
        }
        if log.logged:
            progress["logged"] = {name: np.array(steps, int) for name, steps in log.logged.items()}
        return progress

    def save(self, record: Record, last: Sequence[Snapshot] | None = None) -> None:
        """Writes the models as they are. A finished run gives the `last` states, which they may not have."""
        progress = []
        for number, (log, saved) in enumerate(zip(self.logs, record.progress, strict=True)):
            own_last = last[number] if last else None
            states = _states(log.member, saved["stopping"], record.stopper_states[number], own_last)
            progress.append({**saved, **states, "finished": bool(last)})
        # Resuming loads into the live models, so lambdas in them need no warning.
        save_load.write(self.path, self.contents(progress))
        self._saved_at = time.monotonic()

    def note_divergence(self, step: int) -> None:
        """Lets a later refusal say so. The file stays at its last pause."""
        if self.path.exists() and jax.process_index() == 0:
            file.add_note(
                self.path, f"That run diverged at step {step}, and the file has its last pause before."
            )

    # Going on in the same process.

    def leave_memory(
        self, record: Record, go_on_from: Sequence[Snapshot], is_finished: bool, is_cut_short: bool
    ) -> None:
        """Lets the optimizers go on from `record`, and from any snapshots that belong to it."""
        members = [log.member for log in self.logs]
        go_on_from = [snapshot for snapshot in go_on_from if not snapshot.is_current()]
        is_needed = go_on_from or self.callbacks.stoppers  # Otherwise they would only keep old weights alive.
        memory = Memory(
            path=self.path,
            checksum=file.checksum_of(self.path),
            record=record,
            is_finished=is_finished,
            is_cut_short=is_cut_short,
            first_batch=self.journal.first_batch,
            generators=self.generators.positions(),
            left=[Snapshot(*member.pair) for member in members if is_needed],
            go_on_from=go_on_from,
        )
        for number, member in enumerate(members):
            state_in(member.lead).bookmark.run = memory, number

    def memory(self) -> Memory | None:
        """That of the run which left the file as it is, if these are its optimizers."""
        runs = [state_in(log.member.lead).bookmark.run or (None, 0) for log in self.logs]
        memory, _ = runs[0]
        if not isinstance(memory, Memory) or len(memory.record.progress) != len(runs):
            return None
        if any(own is not memory or its_number != number for number, (own, its_number) in enumerate(runs)):
            return None
        return memory if (memory.path, memory.checksum) == (self.path, file.checksum_of(self.path)) else None


def _states(
    member: Member, stoppers: Sequence[Saved], stopper_states: Sequence[StopperState], last: Snapshot | None
) -> Saved:
    """The stoppers' records, and each best or `last` state that differs from the present one."""
    others: list[Snapshot] = []

    def number_of(snapshot: Snapshot | None) -> int | None:
        if snapshot is None or snapshot.is_current():
            return None
        if snapshot not in others:
            others.append(snapshot)
        return others.index(snapshot)

    stopping = [
        {"best": best, "waited": waited, "seen": seen, **named, "state": number_of(snapshot)}
        for named, (best, waited, seen, snapshot) in zip(stoppers, stopper_states, strict=True)
    ]
    saved: Saved = {"stopping": stopping, "last": number_of(last), "states": []}
    places = embedded.places_in(member.pair) if others else {}
    for snapshot in others:
        with snapshot.restored():
            saved["states"].append(embedded.embed(member.pair, places))
    return saved


def while_locked(path: Path, function: Callable[[], None]) -> None:
    """`function()`, with other runs kept off a path. The system ends the lock with its process too."""
    import filelock  # It takes 80 ms, which a run without a checkpoint need not spend.

    file.require_writable(path)
    if jax.process_index() != 0:
        function()
        return
    lock_path = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_path, blocking=False)
    is_ours = False

    def acquire() -> None:
        nonlocal is_ours
        try:
            lock.acquire()
        except filelock.Timeout:
            raise CheckpointError(
                f"another run is using '{path}', and each would overwrite the other, whatever resume= says. "
                "Give each run a checkpoint of its own, or wait for that one to end. If it was killed on "
                f"another machine, delete its lock '{lock_path}'."
            ) from None
        except OSError:  # Some network file systems have no locks, and a run there must still be saved.
            pass
        is_ours = True

    def release() -> None:
        nonlocal is_ours
        if is_ours:
            is_ours = False
            with contextlib.suppress(OSError):  # Windows cannot remove an open file.
                lock_path.unlink()
        lock.release()

    while_changed(acquire, release, function)
