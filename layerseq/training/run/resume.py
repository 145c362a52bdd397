"""`RunFile`: the checkpoint that `fit` writes as it goes, and resumes from."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerseq.checkpoint import api, file
from layerseq.checkpoint.api import FilePath
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import CheckpointError
from layerseq.training.run.log import Log
from layerseq.training.run.schedule import Schedule
from layerseq.training.run.stopping import EarlyStopping
from layerseq.upstream import optax

# The `progress` of one member in the file. docs/checkpoint-format.md has the keys.
Saved = dict[str, Any]


class RunFile:
    """Saves and restores the members, their histories, and the position in the data."""

    def __init__(
        self,
        path: FilePath,
        schedule: Schedule,
        logs: Sequence[Log],
        stoppers: Sequence[EarlyStopping],
        is_ensemble: bool,
    ):
        self._path = file.as_path(path)
        file.require_writable(self._path)
        self._data = schedule.train
        self._order = schedule.order
        self._logs = logs
        self._stoppers = stoppers
        self._is_ensemble = is_ensemble
        rates = [optax.numbers(log.member.optimizer.tx) for log in logs if log.member.optimizer]
        self._given = {"data": self._data.fingerprint(), "optimizer settings": rates}
        self._saved_with = self._given

    def _contents(self, progress: Sequence[Saved | None]) -> dict[str, Any]:
        entries = [
            {"model": log.member.model, "optimizer": log.member.optimizer, "progress": saved}
            for log, saved in zip(self._logs, progress, strict=True)
        ]
        if self._is_ensemble:
            return {"order": dict(self._order), "members": entries}
        return {"order": dict(self._order), **entries[0]}

    def save(self) -> None:
        """Writes the file. Resuming loads into the live models, so lambdas in them need no warning."""
        api.write(self._path, self._contents([self._progress_of(log) for log in self._logs]))

    def _progress_of(self, log: Log) -> Saved:
        return {
            "epochs": self._data.epoch,
            "position": [self._data.index, self._data.done],
            "history": dict(log.history()),
            "skipped": np.array(log.skipped, int),
            "validated": np.array(log.validated, int),
            "stopped": log.member.stopped,
            "error": log.error and str(log.error),
            "stopping": [stopper.saved(log.member.model) for stopper in self._stoppers],
            "given": self._given,
        }

    def restore(self) -> None:
        """Loads the file, if there is one."""
        if not self._path.exists():
            return
        order = api.peek(self._path, "order")
        if order is None:
            raise CheckpointError(f"'{self._path}' exists, but fit did not write it. Name another file.")
        if order != self._order:
            raise CheckpointError(
                f"'{self._path}' was trained with {order}, but this call has {self._order}, so it cannot "
                "resume. Use the same data and settings, or load it with ls.load and name a new file."
            )
        api.read(self._path, self._contents([None] * len(self._logs)), before_writing=self._take_up)

    def _take_up(self, loaded: dict[str, Any]) -> None:
        entries = loaded["members"] if self._is_ensemble else [loaded]
        progress = [require_plain(entry["progress"]) for entry in entries]
        # A member that has stopped may be behind the others.
        furthest = max(progress, key=lambda saved: saved["epochs"])
        epochs = int(furthest["epochs"])
        index, done = map(int, furthest["position"])
        self._data.seek(epochs, index, done)
        if furthest["given"] is not None:  # Settings that are unknown give no warning.
            self._saved_with = dict(furthest["given"])
        for log, saved in zip(self._logs, progress, strict=True):
            self._restore_member(log, saved, steps_per_epoch=done // max(1, epochs))

    def _restore_member(self, log: Log, saved: Saved, steps_per_epoch: int) -> None:
        history = {str(name): np.asarray(values) for name, values in saved["history"].items()}
        validated = saved["validated"]
        if validated is None:  # Unknown, so each validation is taken to have ended an epoch.
            count = len(history.get("val_loss", ()))
            validated = np.arange(1, count + 1) * steps_per_epoch
        log.restore(history, list(map(int, saved["skipped"])), list(map(int, validated)))
        log.member.stopped = bool(saved["stopped"])
        if saved["error"]:
            log.fail(str(saved["error"]))
        # This call may have more or fewer stoppers than the one that saved.
        for stopper, record in zip(self._stoppers, saved["stopping"], strict=False):
            stopper.begin(log.member.model, record)

    def warn_of_other_settings(self) -> None:
        """For a run that has nothing left to do, warns if this call was given other data or rates."""
        other = [name for name, value in self._given.items() if self._saved_with.get(name) != value]
        if other:
            warnings.warn(
                f"'{self._path}' holds a finished run, so nothing trains, although this call has other "
                f"{' and '.join(other)}. Name a new file, or ask for more epochs or steps.",
                stacklevel=4,
            )
