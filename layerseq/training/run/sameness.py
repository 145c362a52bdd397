"""The checks of resume="same", and their words.

Loading overwrites the user's model, so a file that another experiment left at the same path would silently
replace this one.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from layerseq import paths
from layerseq.checkpoint import file
from layerseq.errors import CheckpointError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.sketch import Sketch
from layerseq.training.run.identity import versions
from layerseq.training.run.saved_member import SavedMember
from layerseq.training.run.saving import RunFile
from layerseq.training.step.computation import Computation

_ADVICE = (
    'For a new run, name another file, or pass resume="never" to overwrite this one. To go on from its state '
    'all the same, pass resume="anyway".'
)
_GIVE_IT_STATE = "needs the methods state_dict and load_state_dict"


class Sameness:
    """Compares a call with the record of its file, after that was loaded."""

    def __init__(self, run_file: RunFile, members: Sequence[SavedMember]):
        self._file = run_file
        self._members = members

    @property
    def _has_traces(self) -> bool:
        """Other versions of a library trace the same code to other operations."""
        return self._members[0].identity.get("versions") == versions()

    def refuse(self, difference: str) -> NoReturn:
        """Raises the error for a file of another run."""
        path = self._file.path
        sentences = [f"'{path}' belongs to another run: {difference}.", file.note_of(path), _ADVICE]
        raise CheckpointError(" ".join(filter(None, sentences)))

    def refuse_stream(self) -> NoReturn:
        """Raises for a loader or a generator that has not given its batches again."""
        self.refuse(
            "the data does not give the batches that it gave. It has changed, or it draws from a generator "
            "that it makes itself without a seed. A generator must start from its beginning, and a callback "
            f"that changes the loader {_GIVE_IT_STATE}"
        )

    def require_settings(self, saved: Mapping[str, object], given: Mapping[str, object]) -> None:
        """Raises unless these agree."""
        for name, value in given.items():
            if saved[name] != value:
                self.refuse(f"its {name} was {saved[name]}, and this call's is {value}")

    def require_given(self) -> None:
        """Raises if what can be seen without reading or tracing differs."""
        first = self._members[0]
        if first.identity:
            self.require_settings(first.identity["settings"], self._file.identity.settings())
            saved = [name for name, _ in first.saved["run"]["callbacks"]]
            given = list(map(paths.name_of, self._file.callbacks.with_state))
            self.require_settings(
                {"list of callbacks with a state": saved}, {"list of callbacks with a state": given}
            )
        for number, member in enumerate(self._members):
            self._refuse_member(number, self._start_difference(member))

    def _start_difference(self, member: SavedMember) -> str | None:
        """In words, what the user's model or optimizer would lose by loading the file; None if nothing."""
        states = member.own_states()
        with states[-1].restored():
            updates = state_in(member.lead).updates_made
        if member.given_updates > updates:
            return f"the optimizer has made {member.given_updates} steps, and the file's only {updates}"
        given, starts = member.start_of(member.given), member.starts()
        known = list(map(member.start_of, states))
        if starts is not None:
            return given.difference([*starts, *known])
        # The file does not tell how its run began, and a callback may have frozen layers since.
        if given.frozen != known[0].frozen and not self._file.callbacks.others:
            return given.frozen_difference(known[0])
        return None

    def _refuse_member(self, number: int, difference: str | None) -> None:
        if difference:
            self.refuse(f"for member {number}, {difference}" if self._file.is_ensemble else difference)

    def has_other(self, name: str, source: Source | None) -> bool:
        """Whether the "data" or the "validation" differs."""
        first = self._members[0]
        if not first.identity:
            return first.older.has_other_data(source)
        saved, given = first.identity[name], self._file.identity.sketch_of(source)
        if saved is None or given is None:
            return saved is not given
        return not given.matches(Sketch(*saved))

    def require_data(self) -> None:
        """Raises if the training or the validation data differs."""
        hint = "A random split, and any noise that was added, needs a seed"
        if self.has_other("data", self._file.schedule.train):
            self.refuse(f"it was trained on other data. {hint}")
        validation, first = self._file.schedule.validation, self._members[0]
        if first.identity and (validation is None) != (first.identity["validation"] is None):
            self.refuse("it had no validation" if validation else "it had validation, and this call has none")
        if self.has_other("validation", validation):
            self.refuse(f"it was validated on other data. {hint}")

    def require_traces(self, first_loss: Computation | None) -> None:
        """Raises if an update or the loss differs. `first_loss` is that of the model as this call gave it."""
        for number, member in enumerate(self._members):
            self._refuse_member(number, self._update_difference(member, number))
        if not self._has_traces:
            return
        first = self._members[0]
        name = "the loss" if first.log.member.own_step is None else "train_step or the validation loss"
        given = first.start_of(first.given)
        alike = [start.loss for start in first.starts() or () if given.other_array(start) is None]
        differences = [_difference(first_loss, loss) for loss in alike]
        if differences and all(differences):
            self.refuse(f"{name}, with the model that it calls, {differences[0]}")
        difference = _difference(self._file.identity.loss(), Computation.from_json(first.identity["loss"]))
        if difference and not alike:
            self.refuse(f"{name}, with the model that it calls, {difference}")
        if difference:
            self.refuse(
                f"{name} began as this one, and had changed by the last save. Against that, this one "
                f"{difference}. A callback that changes what the loss reads {_GIVE_IT_STATE}. An nnx.Rngs or "
                "a moving teacher is saved only if it is in the model"
            )

    def _update_difference(self, member: SavedMember, number: int) -> str | None:
        other = "the optimizer has other settings, such as its learning rate, schedule or decay"
        if member.older.has_other_settings(member.lead, number):
            return other
        if not self._has_traces:
            return None
        optimizers = member.log.member.optimizers
        for position, (optimizer, saved) in enumerate(
            zip(optimizers, member.identity["updates"], strict=True)
        ):
            difference = _difference(self._file.identity.update(optimizer), Computation.from_json(saved))
            if difference:
                whose = f"The update of optimizer {position}" if len(optimizers) > 1 else "Its update"
                return f"{other}. {whose} {difference}"
        return None


def _difference(given: Computation | None, saved: Computation | None) -> str | None:
    return None if given is None or saved is None else given.difference(saved)
