"""The checkpoint that `fit` writes as it goes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerseq.checkpoint import api, file
from layerseq.checkpoint.decode import require_plain
from layerseq.errors import CheckpointError, DivergenceError
from layerseq.training.batches import Source
from layerseq.training.history import Log
from layerseq.training.members import Member
from layerseq.training.stopping import EarlyStopping
from layerseq.upstream import optax


class Resume:
    """Saves and restores the members, and the position in `data`. `order` has all that decides its order."""

    def __init__(
        self,
        path: Any,
        members: list[Member],
        data: Source,
        order: dict[str, Any],
        stoppers: Sequence[EarlyStopping],
        ensemble: bool,
    ):
        self._path, self._members, self._data, self._order = file.as_path(path), members, data, order
        self._stoppers, self._ensemble = stoppers, ensemble
        file.require_writable(self._path)
        rates = [optax.numbers(member.optimizer.tx) for member in members if member.optimizer]
        self._given = {"data": data.fingerprint(), "optimizer settings": rates}
        self._saved_with = self._given

    def _contents(self, progress: list[Any]) -> dict[str, Any]:
        entries = [
            {"model": member.model, "optimizer": member.optimizer, "progress": record}
            for member, record in zip(self._members, progress, strict=True)
        ]
        return {"order": dict(self._order), **({"members": entries} if self._ensemble else entries[0])}

    def save(self) -> None:
        """Writes the file. Resuming loads into the live models, so lambdas in them need no warning."""
        progress = [
            {
                "epochs": self._data.epoch,
                "position": [self._data.index, self._data.done],
                "history": dict(member.log.history()),
                "skipped": np.array(member.log.skipped, int),
                "validated": np.array(member.log.validated, int),
                "stopped": member.stopped,
                "error": member.error and str(member.error),
                "stopping": [stopper.saved(member.model) for stopper in self._stoppers],
                "given": self._given,
            }
            for member in self._members
        ]
        api.write(self._path, self._contents(progress))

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
        api.read(self._path, self._contents([None] * len(self._members)), before_writing=self._take_up)

    def _take_up(self, loaded: dict[str, Any]) -> None:
        records = [
            require_plain(entry["progress"]) for entry in (loaded["members"] if self._ensemble else [loaded])
        ]
        # Format 1 has whole epochs, and a member that stopped has fewer than the others.
        last = max(records, key=lambda record: record["epochs"])
        index, done = last.get("position", (0, len(last["history"]["loss"])))
        self._data.seek(int(last["epochs"]), int(index), int(done))
        self._saved_with = dict(last.get("given", self._given))
        for member, record in zip(self._members, records, strict=True):
            history = {str(name): np.asarray(values) for name, values in record["history"].items()}
            count, per_epoch = len(history.get("val_loss", ())), done // max(1, last["epochs"])
            validated = record.get("validated", (np.arange(count) + 1) * per_epoch)
            member.log = Log(history, list(map(int, record.get("skipped", ()))), list(map(int, validated)))
            member.stopped = bool(record.get("stopped", record["epochs"] < last["epochs"]) or record["error"])
            if record["error"]:
                member.error = DivergenceError(str(record["error"]), member.log.steps, member.log.history())
            for stopper, saved in zip(self._stoppers, record.get("stopping", ()), strict=False):
                stopper.begin(member.model, saved)

    def warn_of_news(self) -> None:
        """For a run that has nothing left to do, warns if this call was given other data or rates."""
        if new := [name for name, value in self._given.items() if self._saved_with.get(name) != value]:
            warnings.warn(
                f"'{self._path}' holds a finished run, so nothing trains, although this call has other "
                f"{' and '.join(new)}. Name a new file, or ask for more epochs or steps.",
                stacklevel=4,
            )
