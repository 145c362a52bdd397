"""How `fit` holds the arrays of one model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, PyTree, Spread, type_of
from layerseq.errors import UsageError
from layerseq.graph.watch import Watch
from layerseq.rolling import storage
from layerseq.runtime import cache, hold
from layerseq.runtime.cache import Call, Trace
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.jit import Retraces
from layerseq.runtime.packs import Holding
from layerseq.runtime.state import State
from layerseq.training.members import Member, Step
from layerseq.training.meshes import Placement, put


class Ready(NamedTuple):
    """A traced step, with the arrays to run it on."""

    trace: Trace
    arrays: list[Leaf]
    shardings: list[Spread]  # None where an array is on one device

    @property
    def is_regular(self) -> bool:
        """Whether the step changes only the values of arrays, so that it can run in a compiled loop."""
        changes = self.trace.changes
        return not (changes.edits or changes.targets or changes.created)


class Alone:
    """Holds one member's arrays from its first step until `give_back`."""

    def __init__(self, member: Member, placement: Placement):
        self.member, self._placement = member, placement
        self._holdings: list[Holding] = []
        self._roots: list[Any] = []
        self._state: State | None = None
        self._own: set[int] = set()  # the parts of the state that lie in the model and the optimizer
        self._guard: Watch | None = None  # on the model, for as long as it is held
        self._retraces, self.context = Retraces(), placement.context

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state

    def read(self, call: Call) -> list[Leaf]:
        """The arrays for a call. Packs take the place of their rows, one after another."""
        self._require_untouched()
        is_same = list(map(id, call.roots)) == list(map(id, self._roots))
        if not (is_same and self.state.is_current() and (arrays := self.state.read()) is not None):
            self._start(State(call.roots, self.member.pack, held_twice=self.member.optimizer is None), call)
            self._hold([number for number, part in enumerate(self.state.parts) if len(part) > 1])
            return self.state.read() or []
        return arrays

    def _start(self, state: State, call: Call) -> None:
        self._state, self._roots = state, call.roots
        self._nodes = hold.state_under(
            state, [o for o in (self.member.model, self.member.optimizer) if o is not None]
        )
        self._own = set(hold.parts_in(state, self._nodes))

    def _hold(self, parts: Sequence[int]) -> None:
        if self.member.optimizer is None:  # Nothing is trained, so the model keeps its arrays.
            return
        if parts := [number for number in parts if number in self._own and not self.state.holding(number)]:
            with uninterrupted():
                hold.take(self.state, parts, "fit", self._holdings)
        if self._guard is None:
            self._guard = self.state.graph.watch(self._nodes)

    def trace(self, call: Call, arrays: Sequence[Leaf], old: State | None = None) -> Trace:
        """The trace of a call on arrays like these."""
        state, trace, is_new = cache.lookup(self.state, call, list(map(type_of, [*arrays, *call.leaves])))
        if state is not self._state:
            self._start(state, call)
        self._retraces.note("the loss", old, state, is_new)
        return trace

    def ready(self, step: Step, batch: PyTree) -> Ready:
        """Traces a step, with the state on its devices."""
        call = self.member.call(step, batch)
        before = (
            self._state if self._guard and list(map(id, call.roots)) == list(map(id, self._roots)) else None
        )
        arrays = self.read(call)
        shardings = self._placement.state(arrays, [len(part) > 1 for part in self.state.parts])
        moved = [
            i
            for i, to in enumerate(shardings)
            if to is not None and getattr(arrays[i], "sharding", None) != to
        ]
        self._hold(moved)
        for number in moved:
            arrays[number] = put(arrays[number], shardings[number])
            if self.member.optimizer and (holding := self.state.holding(number)):
                holding.replace(arrays[number], is_owned=False)
        with self._placement.context():
            trace = self.trace(call, arrays, before if before is not self._state else None)
        return Ready(trace, arrays, shardings)

    def claim(self, ready: Ready, donate: bool) -> None:
        """Takes the arrays that a step changes. With `donate`, they become copies that nobody else has."""
        self._hold(ready.trace.changed)
        for number in ready.trace.changed if donate else ():
            if holding := self.state.holding(number):
                holding.own()
            ready.arrays[number] = (
                holding.array if holding else storage.copy(jnp.asarray(ready.arrays[number]))
            )

    def keep(self, parts: Sequence[int], arrays: Sequence[jax.Array]) -> None:
        """Takes a step's new arrays."""
        self.state.write(parts, arrays)()
        if any(self.state.parts[number][0] not in self.state.graph.variables for number in parts):
            self._guard = None  # A module's own attribute was written, and by us.

    def release(self, keep_packs: bool = False) -> None:
        """Makes the model and the optimizer current, as they lie on the devices now."""
        self._guard, self._retraces.count = None, 0
        hold.release(self._holdings, keep_packs)

    def give_back(self, check: bool = True, for_long: bool = True) -> None:
        """Makes the model and the optimizer current."""
        with uninterrupted():
            try:
                if check:
                    self._require_untouched()
                for holding in self._holdings:
                    if isinstance(holding.array, jax.Array) and not holding.array.is_deleted():
                        holding.array = self._placement.final(holding.array)
            finally:
                self.release(keep_packs=not (for_long or hold.has_large_packs(self._holdings)))

    def _require_untouched(self) -> None:
        if self._guard and (
            self._guard.changed() or not all(holding.is_intact() for holding in self._holdings)
        ):
            raise UsageError(
                "the model or its optimizer was changed while fit held it, by the data source or another "
                "thread. Make changes in a callback."
            )
