"""Where in its data a run begins, so that several short calls of `fit` equal one long one.

The optimizer is what such calls have in common, so each run leaves a bookmark in it for the next. Calls that
are given a bare Optax transformation have only their model in common, so that gets a note too.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.iterables import Batches
from layerseq.training.step.member import Member


class RunOrigin(NamedTuple):
    """The first batch of a run: how many the optimizer had before it, and where it lies in the data."""

    batches: int = 0
    epoch: int = 0
    place: int = 0  # in that epoch


class Reader(NamedTuple):
    """A stream as a run has left it."""

    data: Callable[[], object]  # gives the user's object, or None once that is gone
    stands_at: RunOrigin
    source: Batches | None  # with the open iterator
    has_ended_pass: bool = False


@dataclasses.dataclass
class LastFit:
    """How far a model has come. It keeps nothing alive, since the data may refer to the model."""

    batches: int = 0
    epoch_length: int = 0
    reader: Reader | None = None
    # If it returned with a checkpoint: that file's checksum, and the call's `epochs` and `steps`.
    finished: tuple[str | None, tuple[int | None, int | None]] | None = None


# By the model's id, since a module may define `==`.
_LAST_FITS: dict[int, LastFit] = {}


def last_fit_of(model: object) -> LastFit:
    """The note on a model, which dies with it."""
    if id(model) not in _LAST_FITS:
        weakref.finalize(model, _LAST_FITS.pop, id(model), None)
        _LAST_FITS[id(model)] = LastFit()
    return _LAST_FITS[id(model)]


def go_on_from_last_fit(member: Member) -> None:
    """Lets a fresh optimizer take the batches and the keys that come after those of its model's last run."""
    last = last_fit_of(member.model)
    bookmark = state_in(member.lead).bookmark
    bookmark.offset, bookmark.epoch_length, bookmark.reader = last.batches, last.epoch_length, last.reader
    member.earlier_steps = last.batches


def origin_for(source: Source, optimizers: Sequence[Optimizer], by_epochs: bool) -> RunOrigin:
    """Where a new run begins, so that it goes on as one longer call would."""
    count = max(
        state_in(optimizer).updates_made + state_in(optimizer).bookmark.offset for optimizer in optimizers
    )
    reader = reader_of(source, optimizers)
    if isinstance(source, Batches) and source.is_iterator:
        return RunOrigin(count)
    if reader is not None and reader.stands_at.batches == count and not by_epochs:
        return reader.stands_at
    if not source.steps:
        return RunOrigin(count)
    epoch, index = divmod(count, source.steps)
    is_same_data = all(state_in(optimizer).bookmark.epoch_length == source.steps for optimizer in optimizers)
    if by_epochs and index and not (is_same_data and source.is_indexed):
        # An epoch of other data is a whole pass, wherever the count has come to.
        return RunOrigin((epoch + 1) * source.steps, epoch + 1, 0)
    return RunOrigin(count, epoch, index)


def reader_of(source: Source, optimizers: Sequence[Optimizer]) -> Reader | None:
    """How the optimizers' last run left this very stream, if it did."""
    reader = state_in(optimizers[0]).bookmark.reader
    if isinstance(reader, Reader) and isinstance(source, Batches) and reader.data() is source.given:
        return reader
    return None


def go_to(origin: RunOrigin, source: Source, optimizers: Sequence[Optimizer]) -> None:
    """Puts the source at the run's first batch."""
    source.seek(origin.epoch, origin.place, 0)
    reader = reader_of(source, optimizers)
    if reader is None or reader.source is None or not isinstance(source, Batches):
        return
    if reader.stands_at == origin or source.is_iterator:
        source.take_over(reader.source)


def leave_bookmark(member: Member, source: Source, count: int) -> None:
    """Notes that the member's next batch is the one after so many."""
    state = state_in(member.lead)
    state.bookmark.offset = count - state.updates_made
    state.bookmark.epoch_length = source.steps or 0
    for optimizer in member.optimizers:
        state_in(optimizer).bookmark.has_own_steps |= member.own_step is not None


def leave_note(member: Member, source: Source, count: int) -> None:
    """The same, for a fresh optimizer of its model."""
    last = last_fit_of(member.model)
    last.batches, last.epoch_length = count, source.steps or 0


def leave_reader(member: Member, source: Source, origin: RunOrigin) -> None:
    """Lets the optimizer keep a stream, which cannot be put back where it is now."""
    bookmark, last = state_in(member.lead).bookmark, last_fit_of(member.model)
    bookmark.reader = last.reader = None
    if not isinstance(source, Batches) or source.is_indexed:
        return
    source.on_batch = source.on_pass = None
    stands_at = RunOrigin(origin.batches + source.done, source.epoch, source.index)
    with contextlib.suppress(TypeError):  # Builtin iterators have no weak references, and need no note.
        reader = Reader(weakref.ref(source.given), stands_at, None, source.has_ended_pass)
        bookmark.reader = last.reader = reader
    if source.is_left_open:
        bookmark.reader = Reader(lambda: source.given, stands_at, source)
