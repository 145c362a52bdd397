"""Finds where steps repeat, and how the repeats are wired to each other."""

import bisect
import collections
import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from layerseq.compiler.rolling.plans import Carry, Scan, Step, Value, Values
from layerseq.packing import Run

_MOST_LAG = 3  # how many repeats back a repeat may read
_RECENT = 4  # how many earlier like items suggest a period
_GROWTH = 8  # how many repeats are checked first, and the factor by which that number grows


class Stretch:
    """A list of steps, of which `outputs` are read afterwards. Runs in it are counted in steps."""

    def __init__(self, values: Values, steps: Sequence[Step], outputs: Sequence[Value]):
        self.values = values
        self.steps = steps
        # A value's *rank* is its position here. One from outside the stretch has the rank -1.
        self.made = [value for step in steps for value in step.outputs]
        self._first_made = np.cumsum([0, *(len(step.outputs) for step in steps)])
        self._first_read = np.cumsum([0, *(len(step.inputs) for step in steps)])
        self._read = np.array([value for step in steps for value in step.inputs], np.int64)
        ranks = {value: rank for rank, value in enumerate(self.made)}
        self._ranks = np.array([ranks.get(value, -1) for value in self._read.tolist()], np.int64)
        self.last_read = {value: position for position, step in enumerate(steps) for value in step.inputs}
        self.last_read.update(dict.fromkeys(outputs, len(steps)))

    def read_after(self, start: int, stop: int) -> list[Value]:
        """The values that these steps make for later ones."""
        made = self.made[self._first_made[start] : self._first_made[stop]]
        return [value for value in made if self.last_read.get(value, -1) >= stop]

    def _table(self, array: np.ndarray, run: Run) -> np.ndarray:
        """For each repeat, a row with an entry for each operand."""
        return array[self._first_read[run.start] : self._first_read[run.stop]].reshape(run.repeats, -1)

    def _width(self, run: Run) -> int:
        return int(self._first_made[run.start + run.period] - self._first_made[run.start])

    def wired_alike(self, run: Run) -> int:
        """How many of the repeats of like steps, from the first, one scan can stand for."""
        # A long range is asked again after each early mismatch, so a check must not read all of it.
        count = min(_GROWTH, run.repeats)
        while True:
            found = self._wired_alike(run._replace(repeats=count))
            if found < count or count == run.repeats:
                return found
            count = min(_GROWTH * count, run.repeats)

    def _wired_alike(self, run: Run) -> int:
        # Each operand is from outside the run until, if ever, it follows one place through the repeats.
        ranks = self._table(self._ranks, run) - self._first_made[run.start]
        width = self._width(run)
        inside = ranks >= 0
        repeat = np.arange(run.repeats)[:, None]
        # For each operand, the first repeat in which it is from inside, and the rank that it has there.
        lags = np.where(inside.any(0), inside.argmax(0), run.repeats)
        source = ranks[np.minimum(lags, run.repeats - 1), np.arange(len(lags))]
        follows = (ranks == source + (repeat - lags) * width) & (source < width) & (lags <= _MOST_LAG)
        fits = ((repeat < lags) | follows).all(1)
        count = run.repeats if fits.all() else int(fits.argmin())
        # Stacking one weight twice would copy it. Those repeats belong to a longer pattern, or to a second
        # run.
        for column in self._table(self._read, run)[:count, lags >= count].T.tolist():
            kind = self.values.types[column[0]]
            if 1 < len(set(column)) < len(column) and kind.shape and jnp.issubdtype(kind.dtype, jnp.inexact):
                varying = next(i for i, value in enumerate(column) if value != column[0])
                repeated = next(i for i, value in enumerate(column) if value in column[:i])
                count = min(count, max(varying, repeated))
        return count

    def crossing(self, start: int, stop: int) -> int:
        """How many values these steps hand on to as many steps after them."""
        next_stop = min(2 * stop - start, len(self.steps))
        ranks = self._ranks[self._first_read[stop] : self._first_read[next_stop]]
        is_handed_on = (ranks >= self._first_made[start]) & (ranks < self._first_made[stop])
        return len(set(ranks[is_handed_on].tolist()))

    def scan_of(self, run: Run) -> tuple[Scan, "Stretch"]:
        """The scan for a run that is wired alike, with an empty body, and the steps that belong there."""
        values = self.values
        low = int(self._first_made[run.start])
        width = self._width(run)
        ranks = (self._table(self._ranks, run) - low).T
        arguments: dict[tuple[Value, ...], Value] = {}
        carries, rows = [], {}
        columns = list(map(tuple, self._table(self._read, run).T.tolist()))
        for column, rank in zip(columns, ranks, strict=True):
            # What a repeat makes itself, or what is the same for all, needs no argument.
            if column in arguments or rank[0] >= 0 or len(set(column)) == 1:
                continue
            arguments[column] = argument = values.new(values.types[column[0]])
            if rank[-1] >= 0:
                lag = int((rank >= 0).argmax())
                carries.append(Carry(argument, column[:lag], column[lag]))
            else:
                rows[argument] = column
                if column[0] in values.given:
                    values.given.add(argument)
        operands = iter([arguments.get(column, column[0]) for column in columns])
        first = self.steps[run.start : run.start + run.period]
        steps = [step._replace(inputs=tuple([next(operands) for _ in step.inputs])) for step in first]

        carried = {carry.source: carry.argument for carry in carries}
        emitted, last = {}, {}
        for rank in range(low, low + width):
            column = tuple(self.made[rank : low + width * run.repeats : width])
            wanted = [i for i, value in enumerate(column) if self.last_read.get(value, -1) >= run.stop]
            if wanted == [run.repeats - 1] and column[0] in carried:
                last[carried[column[0]]] = column[-1]
            elif wanted:
                emitted[column[0]] = column
        scan = Scan([], run.repeats, carries, rows, emitted, last, remat=None)
        return scan, Stretch(values, steps, [*carried, *emitted])


class Items:
    """Neighbouring ranges of a stretch: the layers of a container, or single steps. Runs count in items."""

    def __init__(self, stretch: Stretch, bounds: list[int]):
        self.stretch = stretch
        self.bounds = bounds  # the first step of each item, and then the end of the last

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def in_steps(self, run: Run) -> Run:
        """The same run, counted in steps."""
        start = self.bounds[run.start]
        return Run(start, self.bounds[run.start + run.period] - start, run.repeats)

    @functools.cached_property
    def _tokens(self) -> list[int]:
        steps = self.stretch.steps
        numbers: dict[tuple[int, ...], int] = {}
        pairs = zip(self.bounds, self.bounds[1:], strict=False)
        return [
            numbers.setdefault(tuple([s.token for s in steps[start:stop]]), len(numbers))
            for start, stop in pairs
        ]

    def _periods(self) -> set[int]:
        """The distances between like items, and between the items that read one parameter."""
        places: dict[int, list[int]] = collections.defaultdict(list)
        readers: dict[Value, int] = {}
        periods: set[int] = set()
        for item, token in enumerate(self._tokens):
            periods.update([item - earlier for earlier in places[token][-_RECENT:]])
            places[token].append(item)
        given, constants = self.stretch.values.given, self.stretch.values.constants
        for position in range(self.bounds[0], self.bounds[-1]):
            for value in self.stretch.steps[position].inputs:
                if value in given or (value in constants and self.stretch.values.types[value].shape):
                    item = bisect.bisect(self.bounds, position) - 1
                    periods.add(item - readers.get(value, item))
                    readers[value] = item
        return periods - {0}

    def periodic(self, fewest: int) -> Iterator[tuple[int, int, int]]:
        """The start, stop and period of each range in which tokens repeat at least `fewest` times."""
        tokens = np.array(self._tokens)
        for period in sorted(p for p in self._periods() if p * fewest <= len(tokens)):
            same = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
            ranges = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
            for start, stop in ranges[ranges[:, 1] - ranges[:, 0] >= period * (fewest - 1)].tolist():
                yield start, stop + period, period

    def runs(self, start: int, stop: int, period: int, latest: bool) -> Iterator[Run]:
        """The runs that are wired alike in a periodic range. They begin where the fewest values cross."""
        starts = range(start, start + (stop - start) % period + 1)
        if latest:  # Of equal ones, `min` takes the first.
            starts = starts[::-1]
        start = min(
            starts, key=lambda first: self.stretch.crossing(self.bounds[first], self.bounds[first + period])
        )
        while stop - start >= 2 * period:
            most = (stop - start) // period
            count = self.stretch.wired_alike(self.in_steps(Run(start, period, most)))
            if count > 1:
                yield Run(start, period, count)
            if count > _MOST_LAG + 1 or count == most:
                start += period * count
            else:  # A short run may be a first repeat that is wired like no other.
                start += period
