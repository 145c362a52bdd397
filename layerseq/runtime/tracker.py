"""Keeps a state from call to call, so that a model need not be walked again, and finds each call's trace."""

import contextlib
import copy
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from layerseq.arrays import type_of
from layerseq.graph import kinds
from layerseq.graph.difference import difference, place_of
from layerseq.keys import Private
from layerseq.packs.runs import Pack
from layerseq.runtime import cache
from layerseq.runtime.call import Call
from layerseq.runtime.following import state_after_following
from layerseq.runtime.state import State, can_detach
from layerseq.runtime.tracing import Trace
from layerseq.upstream.traces import is_tracing

# A trace borrows the real objects, so two threads must not work on them at once.
LOCK = threading.RLock()

_MOST_TRACES_IN_A_ROW = 8
_MOST_BYTES_READ = 64 << 20
_MOST_TRACKERS = 16


class Traced(NamedTuple):
    """A call that is ready to run: its trace, and one array for each group of its state."""

    state: State
    trace: Trace
    arrays: list[jax.Array]


class Tracker(Private):
    """The state of one function's calls. `name` is that function's, for warnings."""

    def __init__(self, name: str, pack: Pack, held_twice: bool):
        self._name = name
        self._pack = pack
        self._held_twice = held_twice
        self.state: State | None = None
        self._outdated: State | None = None  # the state of the call before, if this call needed another
        self._traces_in_a_row = 0

    def current(self, roots: Sequence[object]) -> State:
        """The state of `roots` as they are now: the last one if that still holds, or else a new one."""
        last = self.state
        if last is not None and last.is_current(roots):
            return last
        self.state = state_after_following(roots, self._pack, self._held_twice)
        if last is not None and last.is_of(roots):
            self._outdated = last
        _warn_of_large_arrays(self.state)
        return self.state

    def trace(self, call: Call, arrays: list[jax.Array]) -> Traced:
        """The trace of a call on the current state, whose groups have `arrays`."""
        assert self.state is not None
        outdated, self._outdated = self._outdated, None
        form = cache.Form.of(call, list(map(type_of, [*arrays, *call.leaves])))
        trace = cache.find(self.state, form)
        if trace is not None:
            self._traces_in_a_row = 0
            return Traced(self.state, trace, arrays)
        self.state, trace = cache.learn(self.state, call, form)
        self._count_trace(outdated, self.state)
        return Traced(self.state, trace, arrays)

    def expect_changes(self) -> None:
        """Tells that changes before the next call are made on purpose, and deserve no warning."""
        self._traces_in_a_row = 0

    def _count_trace(self, outdated: State | None, state: State) -> None:
        if outdated is None:
            self._traces_in_a_row = 0
            return
        self._traces_in_a_row += 1
        if self._traces_in_a_row == _MOST_TRACES_IN_A_ROW:
            warnings.warn(
                f"{self._name} is traced again on every call, which is slow, because something that it can "
                f"reach keeps changing: {difference(outdated.graph, state.graph) or outdated.restamped()}. "
                "Pass that as an argument, keep it in an nnx.Variable, or move it out of reach.",
                RuntimeWarning,
                stacklevel=2,
            )

    def attach(self, roots: Sequence[object]) -> None:
        """Undoes `detach`."""
        if self.state is not None:
            self.state.attach(roots)

    def detach(self) -> None:
        """Lets go of the roots."""
        self._outdated = None
        if self.state is not None:
            self.state.detach()


class Trackers(Private):
    """A tracker for each set of roots that a function was recently called on. One goes when a root dies."""

    def __init__(self, name: str, pack: Pack, held_twice: bool):
        self._new_tracker = functools.partial(Tracker, name, pack, held_twice)
        # By the ids of its roots, each tracker with the weak references whose callbacks remove it.
        self._kept: dict[tuple[int, ...], tuple[Tracker, list[weakref.ref[object]]]] = {}

    @contextlib.contextmanager
    def of(self, roots: Sequence[object]) -> Iterator[Tracker]:
        """The tracker of these roots, for one call."""
        key = tuple(map(id, roots))
        tracker, references = self._kept.get(key) or (self._new_tracker(), None)
        tracker.attach(roots)
        try:
            # A state that is made inside a transform may hold its tracers, and must not be kept.
            yield copy.copy(tracker) if is_tracing() else tracker
        finally:
            tracker.detach()
            if tracker.state is not None:
                self._keep(key, tracker, references or self._references(key, roots))

    def _references(self, key: tuple[int, ...], roots: Sequence[object]) -> list[weakref.ref[object]]:
        forget = functools.partial(self._kept.pop, key)  # The reference that it gets serves as the default.
        return [weakref.ref(root, forget) for root in roots if can_detach(root)]

    def _keep(self, key: tuple[int, ...], tracker: Tracker, references: list[weakref.ref[object]]) -> None:
        self._kept.pop(key, None)
        self._kept[key] = tracker, references
        if len(self._kept) > _MOST_TRACKERS:
            del self._kept[next(iter(self._kept))]


def _warn_of_large_arrays(state: State) -> None:
    for number in state.graph.stamped:
        node = state.graph.nodes[number]
        if isinstance(node, np.ndarray) and kinds.is_writable(node) and node.nbytes > _MOST_BYTES_READ:
            warnings.warn(
                f"the compiled function can reach {place_of(state.graph, number)}, a NumPy array of "
                f"{node.nbytes >> 20} MiB, so every call reads all of it to see whether it has changed. "
                "If it does not change, set its flags.writeable to False.",
                RuntimeWarning,
                stacklevel=2,
            )
