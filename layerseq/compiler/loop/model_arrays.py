"""The arrays of one member, from its first step until they are given back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import PyTree, Spread
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.watch import Watch
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.placement import Placement
from layerseq.compiler.packs import storage
from layerseq.compiler.runtime import executor
from layerseq.compiler.runtime.cache import Traces
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.executor import Outcome
from layerseq.compiler.runtime.follower import Follower
from layerseq.compiler.runtime.hold import Holder
from layerseq.compiler.runtime.slowness import Slowness
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import Trace
from layerseq.compiler.runtime.tracker import Traced, Tracker
from layerseq.devices import put
from layerseq.errors import UsageError
from layerseq.packing import Pack
from layerseq.upstream.signals import uninterrupted

# The traces of every `fit`, `evaluate` and `predict`. Each goes with its model or its loss.
_TRACES = Traces()


# A function of a member's `arguments`.
StepFunction = Callable[..., Any]


class Member(Protocol):
    """One model in a loop, as the compiler needs to know it."""

    model: nnx.Module
    pack: Pack
    stopped: bool  # whether it sits out the present batches
    diverged_on: tuple[Chunk, int] | None  # the last batch whose step was not finite

    @property
    def seed(self) -> np.ndarray: ...

    @property
    def optimizers(self) -> Sequence[Follower]: ...

    def arguments(self, step: StepFunction, batch: PyTree) -> tuple[object, ...]:
        """Those of a step. Their arrays are the seed, the position of the batch, and then the batch's own."""

    def copied(self, copy_of: Callable[[Any], Any]) -> Self:
        """A like member, with `copy_of` each of its objects."""


def call_of(member: Member, step: StepFunction, batch: PyTree) -> Call:
    """The call of a step."""
    return Call.of(step, member.arguments(step, batch))


class Ready(NamedTuple):
    """A traced step, with the arrays to run it on: one for each group of the state."""

    traced: Traced
    arrays: list[jax.Array]
    shardings: list[Spread]  # None where an array is on one device

    @property
    def trace(self) -> Trace:
        return self.traced.trace

    @property
    def is_repeatable(self) -> bool:
        """Whether the trace may serve for more than one step."""
        return self.traced.before_writes is None


class ModelArrays:
    """Traces a member's steps, and puts its state on its devices. If it `holds`, the model is held too."""

    width = None  # Its arrays have no axis of members.

    def __init__(self, member: Member, placement: Placement, holds: bool):
        self.member = member
        self.members = [member]
        self.placement = placement
        placement.note_model(member.model)
        slowness = Slowness("the loss")
        self.tracker = Tracker(_TRACES, slowness, member.pack, held_twice=not holds, refuses_counters=holds)
        held: list[nnx.Pytree] = []
        if holds:
            held = [member.model, *(each for each in member.optimizers if isinstance(each, nnx.Pytree))]
        self._holder = Holder(held, "fit")
        self._roots: list[object] = []
        self._guard: Watch | None = None  # on the model and the optimizer, for as long as they are held

    @property
    def state(self) -> State:
        """The state of the last step that was traced."""
        assert self.tracker.state is not None
        return self.tracker.state

    def read(self, call: Call) -> list[jax.Array]:
        """The arrays for a call. Packs take the place of their rows."""
        self._require_untouched()
        self._roots = call.roots
        state = self.tracker.current(call.roots)
        self._hold(range(len(state.layout.packs)))
        return state.read()

    def ready(self, step: StepFunction, batch: PyTree) -> Ready:
        """Traces a step, with the state on its devices."""
        call = call_of(self.member, step, batch)
        with Graph.LOCK:
            arrays = self.read(call)
            stacked = self._stacked_groups() if self.placement.splits_state else set()
            shardings = self.placement.state(arrays, stacked)
            self._place(arrays, shardings)
            traced = self.placement.traced(lambda: self.tracker.trace(call, arrays))
            return Ready(traced, arrays, shardings)

    def _stacked_groups(self) -> set[int]:
        """The groups whose first axis goes over layers: packs, and stacked optimizer state."""
        state = self.state
        stacked_ids = {
            id(variable) for each in self.member.optimizers for variable in each._stacked_variables()
        }
        return {
            number
            for number, group in enumerate(state.groups)
            if len(group) > 1 or id(state.node_of(number)) in stacked_ids
        }

    def _place(self, arrays: list[jax.Array], shardings: list[Spread]) -> None:
        moves = {
            number: sharding
            for number, sharding in enumerate(shardings)
            if sharding is not None and getattr(arrays[number], "sharding", None) != sharding
        }
        self._hold(moves)
        for number, sharding in moves.items():
            arrays[number] = moved = put(arrays[number], sharding)
            holding = self.state.holding(number)
            if holding is not None and self._holder.objects:
                holding.replace(moved, is_owned=False)

    def _hold(self, groups: Iterable[int]) -> None:
        if not self._holder.objects:
            return
        self._holder.take(self.state, groups)
        if self._guard is None:
            self._guard = self._holder.watch(self.state)

    def claim(self, ready: Ready, donate: bool) -> None:
        """Holds the arrays that a step changes. With `donate`, they become copies that nobody else has."""
        changed = ready.trace.effects.changed
        self._hold(changed)
        if not donate:
            return
        for number in changed:
            holding = self.state.holding(number)
            if holding is None:
                ready.arrays[number] = storage.copy(jnp.asarray(ready.arrays[number]))
            else:
                holding.own()
                ready.arrays[number] = holding.array

    def keep(self, groups: Sequence[int], arrays: Sequence[jax.Array]) -> None:
        """Takes the new arrays of these groups."""
        write = self.state.prepare_write(groups, arrays, self.state.holdings(groups))
        write()
        if any(self.state.groups[number][0] not in self.state.graph.variables for number in groups):
            self._guard = None  # A module's own attribute was written, and by us.

    def run_once(self, step: StepFunction, chunk: Chunk, number: int, eagerly: bool) -> Outcome:
        """Runs the step on one batch of a chunk, as `ls.jit` would. The caller may commit the outcome."""
        batch = chunk.abstract_batch()
        leaves = [self.member.seed, np.int32(chunk.first + number), *chunk.arrays_of(number)]
        with self.placement.context():
            with Graph.LOCK:
                if eagerly:
                    call = call_of(self.member, step, batch)
                    self.release()
                    return executor.run_eagerly(self.tracker.current(call.roots), call, leaves)
                ready = self.ready(step, batch)
                self.release()  # The step may change the very Variables that are held.
                with ready.traced:
                    launch = executor.prepare(ready.traced, leaves)
                    ready.traced.keep()
            outcome = launch.run()
        self.note_callbacks(ready)
        return outcome

    def note_callbacks(self, ready: Ready) -> None:
        """Tells that a step has run, so that what its host callbacks wrote is no reason to trace again."""
        if ready.trace.is_personal:
            executor.wait_for_callbacks()
            with Graph.LOCK:
                self.tracker.note_callbacks(self._roots, ready.traced)

    def each(self) -> "list[ModelArrays]":
        """The arrays of each member by itself."""
        return [self]

    def shares(self, arrays: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """Each member's share of some arrays of the state."""
        return [list(arrays)]

    def release(self, keep_packs: bool = False) -> None:
        """Makes the model and the optimizer current, as they lie on the devices now."""
        self._guard = None
        self.tracker.slowness.reset()
        self._holder.release(keep_packs)

    def give_back(self, check: bool = True, briefly: bool = False) -> None:
        """Makes the model and the optimizer current. If it is only `briefly`, taking them again is quick."""
        with Graph.LOCK, uninterrupted():
            try:
                if check:
                    self._require_untouched()
                self._holder.move(self.placement.final)
            finally:
                self.release(keep_packs=briefly and not self._holder.has_large_packs())

    def _require_untouched(self) -> None:
        if self._guard is None:
            return
        if self._guard.changed() or not self._holder.is_intact():
            raise UsageError(
                "the model or its optimizer was changed while fit held it, by the data source or another "
                "thread. Make changes in a callback."
            )
