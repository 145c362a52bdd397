"""`SavedMember`: one member of a run that is resumed, as this call gave it and as its record has it."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.autodiff.parameters import freeze, unfreeze
from layerseq.autodiff.structure import is_frozen
from layerseq.checkpoint import embedded
from layerseq.errors import BadValueError, CheckpointError
from layerseq.optim import editing
from layerseq.optim.masks import masks_of
from layerseq.optim.optimizer import adopt, state_in
from layerseq.training.data.sketch import all_match
from layerseq.training.run import older_files
from layerseq.training.run.identity import Start
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.older_files import OlderRecord
from layerseq.training.run.saving import Saved
from layerseq.training.run.stopping import EarlyStopping, StopperState, signed


class SavedMember:
    """It is made before anything is loaded. `read` then gives it the record."""

    def __init__(self, log: Log, path: Path):
        self._path = path
        self.log = log
        self.pair = log.member.pair
        self.lead = log.member.lead
        self.given = Snapshot(*self.pair)
        self.given_updates = state_in(self.lead).updates_made
        self.saved: Saved = {}
        self.identity: dict[str, Any] = {}  # It stays empty for a file before format 4.
        self.older = OlderRecord({})
        self.live_states: Sequence[StopperState] | None = None  # of the stoppers, if no file is read

    def read(self, saved: Saved) -> None:
        """Takes up a `progress`: all but how the member ended."""
        self.saved = saved
        self.identity = json.loads(saved["identity"] or "{}")
        self.older = OlderRecord(saved)
        history = {str(name): np.asarray(values) for name, values in saved["history"].items()}
        validated = saved["validated"]
        if validated is None:  # Unknown, so each validation is taken to have ended an epoch.
            steps_per_epoch = len(history["loss"]) // max(1, saved["epochs"])
            validated = np.arange(1, len(history.get("val_loss", ())) + 1) * steps_per_epoch
        skipped = list(map(int, saved["skipped"]))
        self.log.restore(history, skipped, list(map(int, validated)), saved.get("logged", {}))
        self.log.paused_at = int(saved["paused_at"])
        self.log.member.earlier_steps = int(saved["earlier_steps"])

    # The states that the run may be started from.

    def start_of(self, snapshot: Snapshot) -> Start:
        """A state, in the terms of the record."""
        with snapshot.restored():
            return Start.of(*self.pair) if self.identity else older_files.start_of(self.pair[0], self.lead)

    def starts(self) -> list[Start] | None:
        """Those that the record has, if it tells."""
        if not self.identity:
            return self.older.starts()
        starts = self.identity["starts"]
        return None if starts is None else list(map(Start.from_json, starts))

    def own_states(self) -> list[Snapshot]:
        """The file's state, and the last one if that is another."""
        return [self.state(number) for number in dict.fromkeys([None, self.saved["last"]])]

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

    def go_to_last_state(self, is_strict: bool) -> None:
        """Gives the member the state of its last step: the file of a finished run holds the best one instead.

        With resume="anyway", this call's frozen layers, hyperparameters, scales and masks win over the file's
        if the saved run never had them, since the user must then have changed them on purpose.
        """
        states, starts = self.own_states(), self.starts()
        states[-1].restore()
        if is_strict or starts is None:
            return
        model, optimizers = self.log.member.model, self.log.member.optimizers
        given, known = self.start_of(self.given), [*map(self.start_of, states), *starts]
        with self.given.restored():
            flags = [
                (node, is_frozen(node)) for _, node in paths.walk(model) if isinstance(node, nnx.Variable)
            ]
            settings = [
                (dict(each.hyperparams), editing.scale_settings(state_in(each)), masks_of(state_in(each)))
                for each in optimizers
            ]
        if not any(given.frozen == other.frozen for other in known):
            for variable, was_frozen in flags:
                (freeze if was_frozen else unfreeze)(variable)
        for optimizer, (hyperparams, scales, masks) in zip(optimizers, settings, strict=True):
            if not any(all_match(given.hyperparams, other.hyperparams) for other in known):
                for name, value in hyperparams.items():
                    with contextlib.suppress(BadValueError):  # One that follows a schedule cannot be set.
                        optimizer.hyperparams[name] = value
            if not any(all_match(given.scales, other.scales) for other in known):
                adopt(optimizer, editing.with_scale_settings(state_in(optimizer), scales))
            if not any(all_match(given.masks, other.masks) for other in known):
                optimizer.mask(dict.fromkeys(state_in(optimizer).paths) | masks)

    # Early stopping.

    def restore_stopper(self, stopper: EarlyStopping, number: int, do_scores_count: bool) -> None:
        """Gives a stopper what the one with its monitor and mode knew. A new one judges only what comes."""
        state = StopperState(seen=len(self.log.history().get(stopper.monitor, ())))
        position = self._record_of(stopper, number) if do_scores_count else None
        if position is not None and self.live_states is not None:
            state = self.live_states[position]
        elif position is not None:
            saved = self.saved["stopping"][position]
            state = StopperState(
                float(saved["best"]), int(saved["waited"]), int(saved["seen"]), self._best(saved)
            )
        if self.saved["stopped"] and not self.log.has_ended:  # A larger total brings fresh patience.
            state = state._replace(waited=0)
        stopper._memory.states[id(self.pair[0])] = state

    def _record_of(self, stopper: EarlyStopping, number: int) -> int | None:
        records = self.saved["stopping"]
        # Two stoppers may have one monitor, so the record at its own position comes first.
        for position in sorted(range(len(records)), key=lambda position: position != number):
            saved = records[position]
            if (saved["monitor"], saved["mode"]) == (stopper.monitor, stopper.mode):
                return position
            if saved["monitor"] is None and self._could_be_of(saved, stopper):
                return position
        return None

    def _could_be_of(self, saved: Saved, stopper: EarlyStopping) -> bool:
        """Whether a record of format 2, which names no monitor, has a best that this stopper could find."""
        values = self.log.history().get(stopper.monitor, np.zeros(0))
        scores = [signed(float(value), stopper.mode) for value in values.ravel() if not np.isnan(value)]
        if not scores:
            return False
        if stopper.monitor.startswith("val_"):
            return math.isclose(saved["best"], min(scores))
        return bool(min(scores) <= saved["best"] <= max(scores))

    def _best(self, saved: Saved) -> Snapshot | None:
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
