"""Refuses Python that a compiled step would freeze: a draw from a generator, and under `fit` a counter.

Python runs only while a function is traced, so every later call would get the same draw or the same count.
"""

import pickle
import random
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from layerseq import paths
from layerseq.errors import UsageError
from layerseq.graph import kinds
from layerseq.graph.difference import counters_in, place_of
from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Graph
from layerseq.runtime.state import State
from layerseq.runtime.tracing import Trace, is_same_trace

# Where each generator or counter stands.
Positions = Mapping[Any, Hashable]

_ROUNDS_OF_PROOF = 2
_MOST_ROUNDS = 8
_MOST_SECONDS = 2.0  # It ends the rounds only while another thread moves the same thing.


def trace_without_draws(state: State, name: str, trace: Callable[[], Trace]) -> Trace:
    """`trace()`, unless the function draws from one of Python's, NumPy's or PyTorch's generators."""
    before, others = _generators(state), _other_stamps(state)
    first = latest = trace()
    moved = _moved(before, _generators(state))
    if _other_stamps(state) != others:
        # An iterator cannot be wound back, so it gets one trace for each call, and that draws anew.
        return first._replace(can_repeat=not moved)

    def again() -> None:
        nonlocal latest
        state.graph.undo_outside()
        latest = trace()
        if not is_same_trace(first, latest):
            raise _draw_error(state, name, min(moved, key=str, default=None))

    try:
        own = _moved_by(again, lambda: _generators(state), moved)
        if own is not None:
            raise _draw_error(state, name, own)
        # A generator that the function makes is gone afterwards, so only its numbers can give it away.
        deadline = time.perf_counter() + _MOST_SECONDS
        for _ in range(_MOST_ROUNDS if state.graph.words.makes_generators else 0):
            again()
            if time.perf_counter() > deadline:
                break
    except UsageError:
        state.graph.undo_outside()
        raise
    return latest


def require_no_counter(
    before: State, after: State, roots: Sequence[object], name: str, trace: Callable[[], object]
) -> None:
    """Raises if each trace advances one number or iterator. A first has led from `before` to `after`."""

    def read() -> Positions:
        graph = Graph(tuple(roots), Mode.OUTSIDE)
        return counters_in(graph, graph.stamps())

    moved = _moved(counters_in(before.graph, before.stamps), counters_in(after.graph, after.stamps))
    if not moved:
        return
    try:
        counter = _moved_by(trace, read, moved)
    finally:
        after.graph.undo_outside()
    if counter is None:
        return
    before.graph.undo_outside()
    shown = paths.join([part for part in counter if isinstance(part, str)])
    raise UsageError(
        f"{name} advances '{shown}' in Python each time it runs. But it runs only while it is traced, and "
        "not once for each step. For the number of the step, give the loss a keyword-only parameter `step`. "
        "Keep any other count in an nnx.Variable or in a callback, and pass further batches with the data."
    )


def _moved_by(action: Callable[[], object], read: Callable[[], Positions], suspects: set[Any]) -> Any:
    """One of the `suspects` that moves whenever `action` runs, and only then; or None.

    A loader's thread may draw from the same generator, and nothing tells which thread has drawn. But such a
    thread goes on while we wait. The wait is as long as two actions, so a steady one cannot miss it.
    """

    def moved_during(work: Callable[[], object]) -> set[Any]:
        before = read()
        work()
        return _moved(before, read())

    deadline = time.perf_counter() + _MOST_SECONDS
    quiet_rounds = 0
    for _ in range(_MOST_ROUNDS if suspects else 0):
        began = time.perf_counter()
        suspects = suspects & moved_during(action)  # A generator that is seeded inside ends where it did.
        if not suspects:
            return None
        if quiet_rounds == _ROUNDS_OF_PROOF:
            return min(suspects, key=str)
        seconds = 2 * (time.perf_counter() - began)
        resting = suspects - moved_during(lambda: time.sleep(seconds))  # noqa: B023 (It is called at once.)
        if resting:
            suspects = resting
            quiet_rounds += 1
        elif time.perf_counter() > deadline:
            return None
        else:
            quiet_rounds = 0
    return None


def _moved(before: Positions, after: Positions) -> set[Any]:
    return {place for place, position in after.items() if before.get(place) != position}


def _generators(state: State) -> Positions:
    """The global generators by name, and those in reach by their node."""
    positions: dict[str | int, Hashable] = {
        "np.random": pickle.dumps(np.random.get_state(legacy=False)),
        "Python's random": random.getstate(),
    }
    torch_state = getattr(sys.modules.get("torch"), "get_rng_state", None)
    if torch_state is not None:
        positions["PyTorch's generator"] = torch_state().numpy().tobytes()
    graph = state.graph
    for number in graph.stamped:
        if kinds.is_generator(graph.nodes[number]):
            positions[number] = graph.kinds[number].stamp(graph.nodes[number])
    return positions


def _other_stamps(state: State) -> list[Hashable]:
    """The state of the iterators and NumPy arrays in reach."""
    graph = state.graph
    others = [number for number in graph.stamped if not kinds.is_generator(graph.nodes[number])]
    return [graph.kinds[number].stamp(graph.nodes[number]) for number in others]


def _draw_error(state: State, name: str, generator: str | int | None) -> UsageError:
    if isinstance(generator, int):
        generator = f"the generator {place_of(state.graph, generator)}"
    return UsageError(
        f"{name} draws from {generator or 'a generator without a seed'}. That happens only while it is "
        "traced, so every call would get the same numbers. Draw with jax.random from a key: under fit, give "
        "the loss a keyword-only parameter `key`; elsewhere pass a key, or use an nnx.Rngs. For numbers that "
        "are meant to be fixed, draw them outside the function, or seed a generator inside it."
    )
