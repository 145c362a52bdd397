"""Keeps a state from call to call, so that a model need not be walked again, and finds each call's trace."""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import jax

from layerseq.arrays import require_not_held, type_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.keys import Identity
from layerseq.compiler.runtime import freezing, lifetimes, tracing
from layerseq.compiler.runtime.cache import Form, Traces
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.follower import state_after_following
from layerseq.compiler.runtime.rehearsal import undo_own_writes
from layerseq.compiler.runtime.slowness import Slowness
from layerseq.compiler.runtime.state import State, can_detach
from layerseq.compiler.runtime.tracing import Trace
from layerseq.packing import Pack
from layerseq.paths import Private, is_node
from layerseq.upstream.traces import is_tracing

_MOST_TRACKERS = 16


@dataclasses.dataclass
class Traced:
    """A call that is ready to run: its trace, and one array for each group of its state.

    Tracing has run the function's Python, which may have cleared a flag for its first call. So use this in a
    `with` block: unless it is kept there, its writes to Python objects are undone, and it leaves nothing.
    """

    state: State
    call: Call
    form: Form
    trace: Trace
    arrays: list[jax.Array]
    # The state before a trace whose writes may matter, and which must therefore serve for one call alone.
    before_writes: State | None = None
    _is_kept: bool = False

    def keep(self) -> None:
        """Tells that the call is about to run."""
        self._is_kept = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.before_writes is not None and not self._is_kept:
            with Graph.LOCK:
                undo_own_writes(self.before_writes, self.call)


class Tracker(Private):
    """The state of one function's calls."""

    def __init__(
        self, traces: Traces, slowness: Slowness, pack: Pack, held_twice: bool, refuses_counters: bool = False
    ):
        self._refuses_counters = refuses_counters  # `ls.jit` does not, since people count traces that way.
        self._traces = traces
        self.slowness = slowness
        self._pack = pack
        self._held_twice = held_twice
        self.state: State | None = None
        self._outdated: State | None = None  # the state of the call before, if this call needed another

    def current(self, roots: Sequence[object]) -> State:
        """The state of `roots` as they are now: the last one if that still holds, or else a new one."""
        last = self.state
        if last is not None and last.is_current(roots):
            return last
        self.state = self._new_state(roots)
        if last is not None and last.is_of(roots):
            self._outdated = last
        return self.state

    def _new_state(self, roots: Sequence[object]) -> State:
        return state_after_following(roots, self._pack, self._held_twice)

    def trace(self, call: Call, arrays: list[jax.Array]) -> Traced:
        """The trace of a call on the current state, whose groups have `arrays`."""
        state, outdated = self.state, self._outdated
        assert state is not None
        self._outdated = None
        form = Form.of(call, list(map(type_of, [*arrays, *call.leaves])))
        trace = self._traces.find(state, form)
        if trace is not None:
            self.slowness.reset()
            return Traced(state, call, form, trace, arrays)
        require_not_held(call.leaves)
        self.slowness.note_state(state)
        traced = self._learn(state, call, form, arrays)
        self.state = traced.state
        self.slowness.note_failures(traced.trace.failures)
        self.slowness.note_trace(outdated or traced.before_writes, traced.state, _setting(call, form))
        return traced

    @lifetimes.collector_paused
    def _learn(self, state: State, call: Call, form: Form, arrays: list[jax.Array]) -> Traced:
        generators = freezing.global_positions()
        trace = tracing.trace(state, call, form.types, form.order)
        after = state if state.has_same_objects() else self._new_state(call.roots)
        first = freezing.FirstTrace(state, after, generators, call, self.slowness.name)
        if self._refuses_counters:
            first.require_no_counter()
        if not first.has_used_up_something:
            first.require_no_draw()
        # Where no rehearsal could look for a draw, each call gets a trace of its own, and so draws anew.
        can_repeat = not (first.has_used_up_something and first.has_drawn)
        trace = trace._replace(is_repeat=self._traces.repeats(state, form, trace) and can_repeat)
        if after is state:
            self._traces.keep(state, form, trace)
            return Traced(state, call, form, trace, arrays)

        # Python objects have been written to.
        if not after.has_same_arrays_as(state):
            return Traced(state, call, form, trace, arrays, before_writes=state)
        trace = trace.renumbered(state, after)
        if trace.is_repeat or after.key == state.key:
            self._traces.keep(after, form, trace)
            return Traced(after, call, form, trace, arrays)
        self._traces.expect_again(after, form, trace)
        return Traced(after, call, form, trace, arrays, before_writes=state)

    def note_callbacks(self, roots: Sequence[object], traced: Traced) -> None:
        """After a run, treats what host callbacks wrote as the function's own writes."""
        state, form, trace = traced.state, traced.form, traced.trace
        if traced.before_writes is not None or state.has_same_objects():
            return
        after = self._new_state(roots)
        if not after.has_same_arrays_as(state):
            return
        if trace.is_repeat:
            self._traces.keep(after, form, trace.renumbered(state, after))
        else:
            self._traces.expect_again(after, form, trace)
        self.state = after

    def attach(self, roots: Sequence[object]) -> None:
        """Undoes `detach`."""
        if self.state is not None:
            self.state.attach(roots)

    def detach(self) -> None:
        """Lets go of the roots."""
        self._outdated = None
        if self.state is not None:
            self.state.detach()


def _setting(call: Call, form: Form) -> Hashable:
    """The modules and the shapes of a call, if it has other arguments that may be new objects each time."""
    others = [root for root in call.roots[: call.argument_roots] if not is_node(root)]
    is_users = len(call.roots) > call.argument_roots  # Our own step gets a new `tx` with each new optimizer.
    if not is_users or not (others or call.batches):
        return None
    return tuple(Identity(root) for root in call.roots if is_node(root)), form.types


class Trackers(Private):
    """A tracker for each set of roots that a function was recently called on. One goes when a root dies."""

    def __init__(self, name: str, pack: Pack, held_twice: bool):
        self._new_tracker = functools.partial(Tracker, Traces(), Slowness(name), pack, held_twice)
        # By the ids of its roots, each tracker with the weak references whose callbacks remove it.
        self._kept: dict[tuple[int, ...], tuple[Tracker, list[weakref.ref[object]]]] = {}
        lifetimes.register(self)

    @contextlib.contextmanager
    def of(self, roots: Sequence[object]) -> Iterator[Tracker]:
        """The tracker of these roots, for one call."""
        key = tuple(map(id, roots))
        kept = self._kept.get(key)
        if kept is None:
            tracker, references = self._new_tracker(), None
        else:
            tracker, references = kept
        tracker.attach(roots)
        try:
            # A state that is made inside a transform may hold its tracers, and must not be kept.
            yield copy.copy(tracker) if is_tracing() else tracker
        finally:
            tracker.detach()
            if tracker.state is not None:
                self._keep(key, tracker, references or self._references(key, roots))

    def _references(self, key: tuple[int, ...], roots: Sequence[object]) -> list[weakref.ref[object]]:
        forget = functools.partial(_forget, weakref.ref(self), key)
        return [weakref.ref(root, forget) for root in roots if can_detach(root)]

    def _keep(self, key: tuple[int, ...], tracker: Tracker, references: list[weakref.ref[object]]) -> None:
        self._kept.pop(key, None)
        self._kept[key] = tracker, references
        for oldest in list(self._kept)[:-_MOST_TRACKERS]:
            self._kept.pop(oldest, None)

    def drop_what_may_pin(self) -> None:
        self._kept.clear()  # The next call walks the model again, and finds its trace.


def _forget(trackers: weakref.ref[Trackers], key: tuple[int, ...], _: object) -> None:
    alive = trackers()
    if alive is not None:
        alive._kept.pop(key, None)
