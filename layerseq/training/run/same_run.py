"""Refuses a checkpoint that belongs to another run, as resume="same" asks."""

from pathlib import Path
from typing import Any, NoReturn

from layerseq.errors import CheckpointError
from layerseq.optim.optimizer import state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.sketch import Sketch, all_match, from_json
from layerseq.training.run.identity import Portrait, frozen_difference
from layerseq.training.run.resumed_member import ResumedMember
from layerseq.training.run.saving import RunFile
from layerseq.upstream import optax

_WAYS_ON = (
    'Name another file, or pass resume="never" to start afresh and overwrite it, or resume="anyway" to go on '
    "from its state."
)


def refuse(path: Path, difference: str) -> NoReturn:
    """Raises the error for a file of another run."""
    raise CheckpointError(f"'{path}' belongs to another run: {difference}. {_WAYS_ON}")


def require_same_data(run_file: RunFile, first: ResumedMember) -> None:
    """Raises if the data or the validation data is other than the first member's record says."""
    if first.identity is None:  # An older format has at most a checksum.
        known = (first.saved["given"] or {}).get("data")
        if known is not None and known != run_file.schedule.train.checksum():
            refuse(run_file.path, "it was trained on other data")
        return
    if is_other_data(first.identity["data"], run_file.schedule.train):
        refuse(run_file.path, "it was trained on other data")
    if is_other_data(first.identity["validation"], run_file.schedule.validation):
        refuse(run_file.path, "it was validated on other data")


def require_same_member(run_file: RunFile, member: ResumedMember, number: int) -> None:
    """Raises if a member came with other optimizer settings, or in a state that the run never had."""
    difference = _settings_difference(run_file, member, number) or _start_difference(run_file, member)
    if difference and run_file.is_ensemble:
        difference = f"for member {number}, {difference}"
    if difference:
        refuse(run_file.path, difference)


def _settings_difference(run_file: RunFile, member: ResumedMember, number: int) -> str | None:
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


def _start_difference(run_file: RunFile, member: ResumedMember) -> str | None:
    """What loading the file would take from the user's model and optimizer."""
    starts = member.known_starts()
    known = [Portrait.of(*member.pair), *(starts or ())]
    updates = state_in(member.pair[1]).updates_made
    is_known = member.given.difference(known) is None and member.given_updates <= updates
    if not is_known and member.saved["last"] is not None:
        with member.state(member.saved["last"]).restored():
            known.append(Portrait.of(*member.pair))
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


def require_same_loss(run_file: RunFile, first: ResumedMember) -> None:
    """Raises if the first member's loss has another value than it had, on the same batch and weights."""
    known = first.identity
    if known is None or known["loss"] is None:
        return
    loss = run_file.loss()
    if loss is not None and not loss.matches(Sketch(*known["loss"])):
        refuse(
            run_file.path,
            "on the same batch and weights, the loss has another value. It is another function, has "
            "another seed, or reads something that has changed. Only the model is saved, so keep an "
            "nnx.Rngs or a moving teacher in it",
        )


def is_other_data(known: list[Any] | None, source: Source | None) -> bool:
    """Whether data is known to be other than it was."""
    if known is None or source is None:
        return False
    sketches = source.sketches()
    return sketches is not None and not all_match(from_json(known), sketches)
