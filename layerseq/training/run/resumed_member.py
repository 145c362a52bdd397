"""`ResumedMember`: the states that one member has in a run's checkpoint, and the one that it came with."""

import contextlib
import math
from pathlib import Path
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.autodiff.parameters import freeze, unfreeze
from layerseq.autodiff.structure import is_frozen
from layerseq.checkpoint import embedded
from layerseq.errors import BadValueError, CheckpointError
from layerseq.optim import editing
from layerseq.optim.optimizer import adopt, state_in
from layerseq.training.data.sketch import all_match
from layerseq.training.run.identity import Portrait
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.saving import Saved


class ResumedMember:
    """One member as this call gave it, and as the file has it."""

    def __init__(self, log: Log, path: Path):
        self._path = path
        self.log = log
        self.pair = log.member.pair
        self.given = Portrait.of(*self.pair)
        self.given_updates = state_in(self.pair[1]).updates_made
        self.given_hyperparams = dict(self.pair[1].hyperparams)
        self.given_scales = editing.scale_settings(state_in(self.pair[1]))
        variables = [node for _, node in paths.walk(self.pair[0]) if isinstance(node, nnx.Variable)]
        self.given_flags = [(variable, is_frozen(variable)) for variable in variables]
        # These two are set once the file is loaded.
        self.saved: Saved = {}
        self.identity: dict[str, Any] | None = None  # None in a file of format 1 or 2

    def state(self, number: int | None) -> Snapshot:
        """One of the file's further states, or with None the one that the member holds. It keeps that one."""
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
        """The best state in a stopper's saved standing, if it has found one."""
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
        """Gives the member the state of its last step, where a finished run has left it the best.

        With resume="anyway", a frozen set, rate or scale that the run never had is this call's wish.
        """
        starts = self.known_starts()
        known = [Portrait.of(*self.pair), *(starts or ())]
        self.state(self.saved["last"]).restore()
        if is_strict or starts is None:
            return
        known.append(Portrait.of(*self.pair))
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

    def known_starts(self) -> list[Portrait] | None:
        """The states that the file's run may be started from, if it tells."""
        if self.identity is None or self.identity["starts"] is None:
            return None
        return list(map(Portrait.from_json, self.identity["starts"]))

    def starts_to_save(self) -> list[Portrait] | None:
        """The known starts, and this call's if it is a new one."""
        starts = self.known_starts()
        if self.given_updates:
            return starts
        # The script that has taken the run over may be started again.
        if starts is None or self.given.difference(starts):
            return [*(starts or ()), self.given]
        return starts
