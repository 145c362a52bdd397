"""Where in its data a run begins, so that several short calls of `fit` equal one long one.

The optimizer is what such calls have in common, so each run leaves a bookmark in it for the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

from layerseq.optim.optimizer import Optimizer, state_in
from layerseq.training.data.chunks import Source
from layerseq.training.data.iterables import Batches
from layerseq.training.run.identity import StreamFingerprint


class RunOrigin(NamedTuple):
    """The first batch of a run: how many the optimizer had before it, and where it lies in the data."""

    batches: int = 0
    epoch: int = 0
    place: int = 0  # in that epoch


class IterableReader(NamedTuple):
    """An iterable as a run has left it."""

    source: Batches
    batches: int  # how many its optimizer has had
    fingerprint: StreamFingerprint | None


def origin_for(source: Source, optimizers: Sequence[Optimizer], by_epochs: bool) -> RunOrigin:
    """Where a new run begins, so that it goes on as one longer call would."""
    count = max(
        state_in(optimizer).updates_made + state_in(optimizer).bookmark.offset for optimizer in optimizers
    )
    reader = reader_of(source, optimizers)
    if isinstance(source, Batches) and source.is_iterator:
        return RunOrigin(count)
    if reader is not None and reader.batches == count and not by_epochs:
        return RunOrigin(count, reader.source.epoch, reader.source.index)
    if not source.steps:
        return RunOrigin(count)
    epoch, index = divmod(count, source.steps)
    is_same_data = all(state_in(optimizer).bookmark.epoch_length == source.steps for optimizer in optimizers)
    if by_epochs and index and not (is_same_data and source.is_indexed):
        # An epoch of other data is a whole pass, wherever the count has come to.
        return RunOrigin((epoch + 1) * source.steps, epoch + 1, 0)
    return RunOrigin(count, epoch, index)


def reader_of(source: Source, optimizers: Sequence[Optimizer]) -> IterableReader | None:
    """How the optimizers' last run left this very iterable, if it did."""
    reader = state_in(optimizers[0]).bookmark.reader
    if (
        isinstance(reader, IterableReader)
        and isinstance(source, Batches)
        and reader.source.given is source.given
    ):
        return reader
    return None


def go_to(origin: RunOrigin, source: Source, optimizers: Sequence[Optimizer]) -> None:
    """Puts the source at the run's first batch."""
    source.seek(origin.epoch, origin.place, 0)
    reader = reader_of(source, optimizers)
    if reader is None or not isinstance(source, Batches):
        return
    stands_there = (reader.batches, reader.source.epoch, reader.source.index) == origin
    if stands_there or source.is_iterator:
        source.take_over(reader.source)


def leave_bookmark(optimizer: Optimizer, source: Source, count: int) -> None:
    """Notes that the optimizer's next batch is the one after so many."""
    bookmark = state_in(optimizer).bookmark
    bookmark.offset = count - state_in(optimizer).updates_made
    bookmark.epoch_length = source.steps or 0


def leave_reader(
    optimizer: Optimizer, source: Source, origin: RunOrigin, fingerprint: StreamFingerprint | None
) -> None:
    """Lets the optimizer keep an iterable that cannot be put back where it is now."""
    bookmark = state_in(optimizer).bookmark
    bookmark.reader = None
    if isinstance(source, Batches) and (source.is_left_open or fingerprint is not None):
        source.on_batch = None
        bookmark.reader = IterableReader(source, origin.batches + source.done, fingerprint)
