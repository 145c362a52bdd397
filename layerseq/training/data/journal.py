"""`Journal`: what it takes to read a run's data again, in another process, and get the same batches.

Randomness is saved, and not replayed. A *mark* says where the generators stood at some place in the data. To
resume, the data is read from a mark up to the place at which the run stood. A loader may have further state
that we cannot see, so its batches are compared on the way.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from layerseq.compiler import Chunk
from layerseq.training.data import state
from layerseq.training.data.chunks import NUMBERS_OF_A_BATCH, Place, Source
from layerseq.training.data.iterables import Batches
from layerseq.training.data.sketch import NOTHING, Sketch, sketch_of
from layerseq.training.data.state import Positions
from layerseq.upstream import loaders


class Mark(NamedTuple):
    """How things stood before the batch at `place` was asked for."""

    place: Place
    generators: Positions  # After a pause of a stream, only those that the pause has moved.
    loader: object = None  # its `state_dict`
    # At the start of a pass, the callbacks' states: one of them may set the loader's epoch.
    callbacks: list[object] | None = None


class Check(NamedTuple):
    """The sketch of a pass, up to the batch before `place`."""

    place: Place
    sketch: Sketch


class Journal:
    """Takes notes while `source` is read. `callbacks` are those of the run that have a state."""

    def __init__(self, source: Source, callbacks: Sequence[object]):
        self.first_batch: Chunk | None = None  # of a stream
        self._source = source
        self._generators = source.generators
        self._callbacks = callbacks
        self._is_stream = not source.is_indexed
        self._has_state = self._is_stream and state.has_state(source.given)
        self._can_seek = self._has_state or not self._is_stream
        self._can_skip_passes = loaders.starts_each_pass_afresh(source.given)
        self._start = source.place
        self._marks: list[Mark] = []
        # The first batch, the first pass as far as it went, and the last two batches.
        self._checks: list[Check] = []
        self._paused_at: Positions = {}
        self._is_replaying = False
        self._known: list[Check] = []  # the checks that a replay must meet
        self._pending: list[Mark] = []  # the marks that it has yet to pass

    @property
    def first_positions(self) -> Positions:
        """Where the generators stood when the reading began."""
        return self._marks[0].generators if self._marks else {}

    # Taking notes.

    def begin(self) -> None:
        """Starts afresh, at the source's present place."""
        self.first_batch = None
        self._start = self._source.place
        self._marks, self._checks = [], []
        self._listen()
        self._mark(since={})

    def _listen(self) -> None:
        if isinstance(self._source, Batches) and self._is_stream:
            self._source.on_pass = self._note_pass
            self._source.on_batch = self._note_batch

    def pause(self) -> None:
        """Tells that other code runs now, which may draw from the generators too."""
        self._source.close()  # A thread that reads ahead would draw at the same time.
        if self._can_seek:
            self._mark(since={})
        else:
            self._paused_at = self._generators.positions()

    def go_on(self) -> None:
        """Tells that the pause is over."""
        self._mark(since={} if self._can_seek else self._paused_at)

    def _mark(self, since: Positions, callbacks: list[object] | None = None) -> None:
        # A StatefulDataLoader may draw when it is asked for its state, so that comes first.
        loader = state.saved_state(self._source.given) if self._has_state else None
        moved = state.moved(since, self._generators.positions())
        if moved:
            self._marks.append(Mark(self._source.next_unread(), moved, loader, callbacks))
        if self._can_seek:
            self._marks = self._from_last_before(self._source.done)

    def _from_last_before(self, done: int) -> list[Mark]:
        """The first mark, and the others from the last one that has fewer batches before it."""
        earlier = sum(mark.place.done < done for mark in self._marks)
        return [self._marks[0], *self._marks[max(1, earlier - 1) :]]

    def _note_pass(self) -> None:
        if self._is_replaying or self._can_seek:
            return
        first = self._checks[0].place if self._checks else self._source.place
        between = range(first.epoch + 1, self._source.epoch - 1)
        self._marks = [
            mark
            for mark in self._marks
            if mark.place.epoch not in between or not (self._can_skip_passes or mark.callbacks is not None)
        ]
        self._mark(since={}, callbacks=list(map(state.saved_state, self._callbacks)))

    def _note_batch(self, chunk: Chunk) -> None:
        place = self._source.place
        if self.first_batch is None:
            self.first_batch = chunk
        if self._has_state and self._checks:  # Only its first batch is read again.
            return
        checks = [check for check in self._checks if check.place.done < place.done]
        is_same_pass = bool(checks) and checks[-1].place.epoch == place.epoch
        so_far = checks[-1].sketch if is_same_pass else NOTHING
        sketches = (sketch_of(array, NUMBERS_OF_A_BATCH) for array in chunk.arrays_of(0))
        self._checks = [*_landmarks(checks), Check(place, so_far.followed_by(sketches))]

    # The file.

    def saved(self, done: int) -> dict[str, Any]:
        """Plain values with which `load` and `replay` come back to where so many batches were given."""
        marks = self._marks_up_to(done)
        if self._can_seek:
            del marks[1:-1]
        checks = _landmarks([check for check in self._checks if check.place.done <= done])
        return {
            "start": list(self._start),
            # As arrays, the positions stay out of the file's header, whose size is limited.
            "marks": [[list(place), _as_arrays(generators), *rest] for place, generators, *rest in marks],
            "checks": [[list(place), list(sketch)] for place, sketch in checks],
        }

    def _marks_up_to(self, done: int) -> list[Mark]:
        return [self._marks[0], *(mark for mark in self._marks[1:] if mark.place.done <= done)]

    def load(self, saved: dict[str, Any]) -> None:
        """Takes up what `saved` gave."""
        self._start = Place(*saved["start"])
        self._marks = [
            Mark(Place(*place), {name: array.tobytes() for name, array in generators.items()}, *rest)
            for place, generators, *rest in saved["marks"]
        ]
        self._checks = [Check(Place(*place), Sketch(*sketch)) for place, sketch in saved["checks"]]
        self._listen()

    # Reading again.

    def replay_first_batch(self) -> bool:
        """Reads the first batch of a stream, and tells whether it is the known one. `replay` comes next."""
        if self._start.done:  # The run has changed its data since it began.
            self._source.seek(*self._start)
        self._known, self._checks = self._checks, []
        self._pending = self._marks[:1] if self._has_state else list(self._marks)
        with self._replaying():
            return bool(self._known) and self._gives(self._known[0])

    def replay(self, done: int, epoch: int) -> bool:
        """Goes to where so many batches were given, in that epoch or later. Tells whether all were as known.

        Indexed data must stand there already.
        """
        self._marks = self._marks_up_to(done)
        self._pending = [mark for mark in self._pending if mark.place.done <= done]
        with self._replaying():
            if self._can_seek:
                self._go_to_last_mark()
            elif not all(self._comes_to(check) for check in self._known[1:] if check.place.done <= done):
                return False
            self._read_to(self._marks[-1].place)
            self._source.go_back(min(done, self._source.done))
            _exhaust(self._source.read(done - self._source.done))
            if self._source.epoch < epoch:  # A stream shows the end of a pass only when it is asked for more.
                self._read_to(Place(epoch, 0, done))
        return self._source.done == done

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        prefetch, self._source.prefetch = self._source.prefetch, 0  # A thread would read past the marks.
        self._is_replaying = True
        try:
            yield
        finally:
            self._is_replaying = False
            self._source.prefetch = prefetch

    def _go_to_last_mark(self) -> None:
        mark = self._marks[-1]
        if self._has_state:
            self._source.seek(*mark.place)
        elif self._source.may_draw:
            self._source.go_back(min(mark.place.done, self._source.done))
        self._restore(mark)

    def _comes_to(self, check: Check) -> bool:
        """`_gives`, without reading the passes in between if they leave nothing but randomness behind."""
        source = self._source
        between = check.place.epoch - source.epoch - 1
        if between < 1 or not self._can_skip_passes:
            return self._gives(check)
        # If skipping fails, the loader may count its passes. It then gets them all, the failed one included.
        for passes in (1, between):
            _exhaust(source.read(until=source.epoch + passes))
            source.seek(check.place.epoch, 0, check.place.done - check.place.index)
            self._pending = [mark for mark in self._marks if mark.place.epoch >= source.epoch]
            if self._gives(check):
                return True
        return False

    def _gives(self, check: Check) -> bool:
        """Reads up to a check, and tells whether the batches of its pass were as known."""
        self._read_to(check.place)
        if not self._checks:
            return False
        place, sketch = self._checks[-1]
        return place == check.place and sketch.matches(check.sketch)

    def _read_to(self, place: Place) -> None:
        while self._pending and self._pending[0].place <= place:
            mark = self._pending.pop(0)
            self._advance(mark.place)
            self._restore(mark)
        self._advance(place)

    def _advance(self, place: Place) -> None:
        source = self._source
        if source.is_indexed:  # It is there already, though perhaps in other data.
            return
        _exhaust(source.read(place.done - source.done + 1, until=place.epoch))
        _exhaust(source.read(place.done - source.done, until=place.epoch + 1))

    def _restore(self, mark: Mark) -> None:
        for callback, saved in zip(self._callbacks, mark.callbacks or (), strict=False):
            state.load_state(callback, saved)
        if self._has_state:
            self._source.leave_pass()
            state.load_state(self._source.given, mark.loader)
            state.saved_state(self._source.given)  # It makes the draws that it made before the mark.
        self._generators.restore(mark.generators)


def _landmarks(checks: list[Check]) -> list[Check]:
    """The first check, the last of its pass, and the last of all."""
    if not checks:
        return []
    first_pass = [check for check in checks if check.place.epoch == checks[0].place.epoch]
    return list({check.place: check for check in (checks[0], first_pass[-1], checks[-1])}.values())


def _as_arrays(positions: Positions) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(position, np.uint8) for name, position in positions.items()}


def _exhaust(chunks: Iterable[Chunk]) -> None:
    for _ in chunks:
        pass
