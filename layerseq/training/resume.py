"""The checkpoint that `fit` writes after each epoch."""

from typing import Any

from layerseq.checkpoint import api, file
from layerseq.errors import CheckpointError, DivergenceError
from layerseq.training.history import Log
from layerseq.training.members import Member


class Resume:
    """Saves and restores the members. `order` holds all that decides the order of the data."""

    def __init__(self, path: Any, members: list[Member], order: dict[str, Any], ensemble: bool):
        self._path, self._members, self._order, self._ensemble = file.as_path(path), members, order, ensemble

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
                "epochs": member.epochs,
                "history": dict(member.log.history()),
                "error": member.error and str(member.error),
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
        loaded = api.load(self._path, into=self._contents([None] * len(self._members)))
        records = [entry["progress"] for entry in (loaded["members"] if self._ensemble else [loaded])]
        for member, record in zip(self._members, records, strict=True):
            member.epochs, member.log = record["epochs"], Log(record["history"])
            member.stopped = record["epochs"] < max(other["epochs"] for other in records)
            if record["error"]:
                member.stopped = True
                member.error = DivergenceError(record["error"], member.log.steps, member.log.history())
