"""Refuses Python that a compiled step would freeze: a draw from a generator, and under `fit` a counter.

Python runs only while a function is traced, so every later call would get the same draw or the same count.
"""

import functools
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from layerseq import paths
from layerseq.compiler.graph.difference import numbers_in
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.rehearsal import Rehearsal, undo_own_writes
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import Trace, is_same_trace
from layerseq.errors import UsageError
from layerseq.generators import global_generators, is_generator, state_of

_MOST_ROUNDS = 8
_MOST_SECONDS = 2.0  # It ends only the rounds that can prove nothing for certain.


class Place(NamedTuple):
    """A generator, or else a counter: a number, an iterator or a NumPy array."""

    is_generator: bool
    path: tuple[object, ...] | str  # A global generator has a name instead.

    def __str__(self) -> str:
        if isinstance(self.path, str):
            return self.path
        shown = paths.join([part for part in self.path if isinstance(part, str)])
        return f"the generator '{shown}'" if self.is_generator else f"'{shown}'"


Positions = dict[Place, Hashable]


def global_positions() -> Positions:
    """Where the global generators of NumPy, Python and PyTorch stand."""
    found = global_generators()
    return {Place(True, name): state_of(generator) for name, generator in found.items()}


class FirstTrace:
    """What moved while a call was first traced. That has led from `before` to `after`, which may be the same.

    `generators` has the global ones as they stood before.
    """

    def __init__(self, before: State, after: State, generators: Positions, call: Call, name: str):
        self._before = before
        self._after = after
        self._call = call
        self._name = name
        self._changed = [id(before.graph.nodes[number]) for number in before.graph.changed_outside()]
        self._moved = _moved(generators, global_positions())
        if after is not before:
            self._moved |= _moved(_positions(before), _positions(after))

    @property
    def has_drawn(self) -> bool:
        """Whether a generator has moved, whoever moved it."""
        return any(place.is_generator for place in self._moved)

    @property
    def has_used_up_something(self) -> bool:
        """Whether an iterator or an array has moved. Those have no copies, so no rehearsal may follow."""
        graph = self._before.graph
        moved = graph.moved_since(self._before.fingerprints)
        return any(not is_generator(graph.nodes[number]) for number in moved)

    def require_no_counter(self) -> None:
        """Raises if the function advances one number or iterator each time it runs."""
        counters = [place for place in self._moved if not place.is_generator]
        counter = self._own(counters, self._after, quiet_rounds=1)
        if counter is not None:
            raise self._refusal(
                f"advances {counter} in Python each time it runs. But it runs only while it is traced, and "
                "not once for each step. For the number of the step, give the loss a keyword-only parameter "
                "`step`. Count or time anything else in a callback, and pass further batches with the data."
            )

    def require_no_draw(self) -> None:
        """Raises if the function draws from a generator, even if no result shows it."""
        traces: list[Trace] = []
        generators = [place for place in self._moved if place.is_generator]
        own = self._own(generators, self._before, quiet_rounds=2, note=traces.append)
        # A generator that the function makes is gone afterwards, so only its numbers can give it away.
        deadline = time.perf_counter() + _MOST_SECONDS
        while own is None and self._before.graph.words.makes_generators and len(traces) < _MOST_ROUNDS:
            self._rehearse(self._before, traces.append)
            if len(traces) > 1 and time.perf_counter() > deadline:
                break
        if own is None and all(is_same_trace(traces[0], trace) for trace in traces[1:]):
            return
        raise self._refusal(
            f"draws from {own or min(generators, key=str, default='a generator without a seed')}. That "
            "happens only while it is traced, so every call would get the same numbers. Draw with jax.random "
            "from a key: under fit, give the loss a keyword-only parameter `key`; elsewhere pass a key, or "
            "use an nnx.Rngs. For numbers that are meant to be fixed, draw them outside the function, or "
            "seed a generator inside it."
        )

    def _refusal(self, problem: str) -> UsageError:
        undo_own_writes(self._before, self._call)
        return UsageError(f"{self._name} {problem}")

    def _rehearse(self, start: State, note: Callable[[Trace], None]) -> set[Place]:
        """What moves when the function runs again, on the objects as they were at `start`."""
        rehearsal = Rehearsal(start, self._call, self._changed)
        moved = _moved_during(lambda: note(rehearsal.trace()), rehearsal.state, rehearsal.call)
        graph = self._after.graph
        graph.undo_outside(graph.reached_through_code().intersection(graph.changed_outside()))
        return moved

    def _own(
        self,
        places: list[Place],
        start: State,
        quiet_rounds: int,
        note: Callable[[Trace], None] = lambda trace: None,
    ) -> Place | None:
        """One of these that moves whenever the function runs, and rests in between; or None.

        Generators and iterators are not copied, and a loader's thread may move them too. But such a thread
        goes on while we wait. The wait is as long as two traces, so one that keeps its pace cannot miss it.
        """
        suspects = set(places)
        deadline = time.perf_counter() + _MOST_SECONDS
        quiet = 0
        for _ in range(_MOST_ROUNDS if suspects else 0):
            began = time.perf_counter()
            suspects &= self._rehearse(start, note)  # A generator that is seeded inside ends where it did.
            if not suspects or quiet == quiet_rounds:
                return min(suspects, key=str, default=None)
            wait = functools.partial(time.sleep, 2 * (time.perf_counter() - began))
            resting = suspects - _moved_during(wait, self._after, self._call)
            if not resting and time.perf_counter() > deadline:
                break
            quiet = quiet + 1 if resting else 0
            suspects = resting or suspects
        return None


def _moved_during(work: Callable[[], object], state: State, call: Call) -> set[Place]:
    def read() -> Positions:
        return global_positions() | _positions(State(call.roots, state.pack, state.held_twice))

    before = read()
    work()
    return _moved(before, read())


def _moved(before: Positions, after: Positions) -> set[Place]:
    return {place for place, position in after.items() if before.get(place) != position}


def _positions(state: State) -> Positions:
    """Where the generators and the counters in reach stood when the state was made."""
    graph = state.graph
    positions: Positions = {Place(False, path): value for path, value in numbers_in(graph).items()}
    for number, fingerprint in zip(graph.fingerprinted, state.fingerprints, strict=True):
        positions[Place(is_generator(graph.nodes[number]), graph.paths[number])] = fingerprint
    return positions
