"""Refuses a function that draws from a Python generator while it is traced: all calls would get that draw."""

import pickle
import random
import sys
import time
from collections.abc import Callable, Hashable

import numpy as np

from layerseq.errors import UsageError
from layerseq.graph import kinds
from layerseq.graph.difference import place_of
from layerseq.runtime.state import State
from layerseq.runtime.tracing import Trace, is_same_trace

# A draw may decide a branch, and then two traces agree by chance. More are made while they are quick.
_MOST_REPEATS = 8
_MOST_SECONDS = 2.0


def trace_without_noise(state: State, name: str, trace: Callable[[], Trace]) -> Trace:
    """`trace()`. If a generator moves meanwhile, it is traced again, and must give the same.

    Moving alone proves nothing: a loader's thread may draw from the same generator.
    """
    before, others = _positions(state), _other_stamps(state)
    first = latest = trace()
    after = _positions(state)
    moved = _moved(before, after)
    if moved is None and not state.graph.words.makes_generators:
        return first
    if _other_stamps(state) != others:
        # An iterator cannot be wound back. But then each call is traced, and draws anew, until two agree.
        return first
    deadline = time.perf_counter() + _MOST_SECONDS
    for _ in range(_MOST_REPEATS):
        state.graph.undo_outside()
        latest = trace()
        if not is_same_trace(first, latest):
            state.graph.undo_outside()
            raise _frozen_noise(state, name, moved)
        before, after = after, _positions(state)
        # A generator that is seeded inside the function ends where it did.
        if _moved(before, after) is None or time.perf_counter() > deadline:
            break
    return latest


def _positions(state: State) -> dict[str | int, Hashable]:
    """Where each generator stands: the global ones by name, and those in reach by their node."""
    positions: dict[str | int, Hashable] = {
        "np.random": pickle.dumps(np.random.get_state(legacy=False)),
        "Python's random": random.getstate(),
    }
    torch_state = getattr(sys.modules.get("torch"), "get_rng_state", None)
    if torch_state is not None:
        positions["PyTorch's generator"] = torch_state().numpy().tobytes()
    graph = state.graph
    for number in graph.stamped:
        if isinstance(graph.nodes[number], kinds.GENERATORS):
            positions[number] = graph.kinds[number].stamp(graph.nodes[number])
    return positions


def _other_stamps(state: State) -> list[Hashable]:
    """The state of the iterators and NumPy arrays in reach."""
    graph = state.graph
    others = [number for number in graph.stamped if not isinstance(graph.nodes[number], kinds.GENERATORS)]
    return [graph.kinds[number].stamp(graph.nodes[number]) for number in others]


def _moved(before: dict[str | int, Hashable], after: dict[str | int, Hashable]) -> str | int | None:
    return next((generator for generator in before if before[generator] != after[generator]), None)


def _frozen_noise(state: State, name: str, generator: str | int | None) -> UsageError:
    if isinstance(generator, int):
        generator = f"the generator {place_of(state.graph, generator)}"
    return UsageError(
        f"{name} draws from {generator or 'a generator without a seed'}. That happens only while it is "
        "traced, so every call would get the same numbers. Draw with jax.random from a key: under fit, give "
        "the loss a keyword-only parameter `key`; elsewhere pass a key, or use an nnx.Rngs. For numbers that "
        "are meant to be fixed, draw them outside the function, or seed a generator inside it."
    )
