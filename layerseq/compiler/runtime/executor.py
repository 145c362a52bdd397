"""The one way to run a traced call. A run leaves the objects as they are; its `commit` makes every change.

launch = prepare(traced, leaves)   # with the lock, for it reads the objects
outcome = launch.run()             # without it, for it waits for the device
outcome.commit()                   # with it again
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf
from layerseq.compiler.graph.specs import decode
from layerseq.compiler.packs import beside, storage
from layerseq.compiler.runtime import pending, tracing
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.holding import Held, HeldError, Holding
from layerseq.compiler.runtime.pending import PendingCall
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import Effects
from layerseq.compiler.runtime.tracker import Traced
from layerseq.devices import as_sharded
from layerseq.errors import UsageError
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing


class Outcome(NamedTuple):
    """What a call gave. It may be looked at, and then committed or dropped."""

    state: State
    effects: Effects
    old: list[jax.Array]  # the arrays of the groups that the call changes
    new: list[jax.Array]  # their new values
    others: list[jax.Array]
    write: Callable[[], None]  # puts `new` in
    pending_call: PendingCall | None = None  # if the device may still be working on the call

    def preview(self) -> tuple[Any, list[jax.Array]]:
        """The result, which must hold no new object, and the arrays that are written besides `new`."""
        leaves = iter(self.effects.restore(self.others, storage.unstack))
        result = decode(self.effects.changes.result, leaves, ())
        return result, [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def commit(self) -> Any:
        """Makes all of the call's changes, and returns its result."""
        state, effects = self.state, self.effects
        leaves = effects.restore(self.others, beside.split)
        if not effects.changes_anything:
            return effects.changes.apply(state.graph, leaves, effects.nodes(state))
        if is_tracing():
            state.require_writable(effects.changed)
        with uninterrupted():
            result = effects.changes.apply(state.graph, leaves, effects.nodes(state))
            self.write()
            if self.pending_call is not None:
                self.pending_call.start()
        return result


class Launch(NamedTuple):
    """A call with its arguments. Running it touches no module or Variable."""

    traced: Traced
    leaves: Sequence[Leaf]
    held: dict[int, Holding]  # the held groups that the call changes
    is_in_place: bool  # whether it overwrites those, so that its outcome must be committed
    earlier: list[PendingCall]  # the calls that it builds on, and that may yet fail

    def run(self, may_return_early: bool = False) -> Outcome:
        """Runs the call. If that changes anything, a failure on the device shows here.

        With `may_return_early`, it may instead show when the outcome's `pending_call` is confirmed.
        """
        trace = self.traced.trace
        is_early = may_return_early and self._can_return_early()
        # A call that can be dropped without a trace is queued behind the earlier ones, so the device never
        # waits for the host.
        if self.is_in_place or not is_early:
            pending.confirm(self.earlier)
        if is_tracing():
            return self._outcome(self._start(is_early))
        with trace.program.catching_alarms() as errors:
            outputs = self._start(is_early)
            outcome = self._outcome(outputs)
            if is_early:
                return outcome._replace(pending_call=PendingCall(self.held.values(), outputs))
            if trace.effects.changes_anything or trace.is_personal or trace.program.alarms:
                jax.block_until_ready(outputs)
            if trace.is_personal:
                wait_for_callbacks(has_outputs=bool(outputs))
        if errors:
            raise errors[0]
        return outcome

    def _can_return_early(self) -> bool:
        """Whether putting back the arrays of its holdings undoes the call."""
        # A CPU computes with the host's own cores, and its calls write into the arrays that would be kept.
        if not self.held or jax.default_backend() == "cpu":
            return False
        trace = self.traced.trace
        effects = trace.effects
        if len(self.held) < len(effects.changed) or effects.changes.edits or effects.changes.targets:
            return False
        return not (trace.is_personal or trace.program.jaxpr.effects or trace.program.alarms)

    def _start(self, is_early: bool) -> list[jax.Array]:
        try:
            return self._in_place() if self.is_in_place else self._beside(is_early)
        finally:
            pending.confirm(self.earlier)

    def _beside(self, is_early: bool) -> list[jax.Array]:
        trace = self.traced.trace
        arguments = (*self.traced.arrays, *self.leaves, *trace.numbers)
        # A CPU's allocator returns large blocks to the system, and each page of a new one costs a fault.
        # Writing into the arrays of the step before the last takes 64 blocks of width 256 from 39 to 30 ms.
        reused = {
            trace.effects.changed.index(number): holding
            for number, holding in self.held.items()
            if holding.is_worth_reusing and not is_early
        }
        if not reused:
            return trace.program.jitted()(*arguments)
        spares = [holding.take_spare() for holding in reused.values()]
        return trace.program.writing_into(tuple(reused))(spares, *arguments)

    def _in_place(self) -> list[jax.Array]:
        arrays, trace = self.traced.arrays, self.traced.trace
        for number, holding in self.held.items():
            holding.own()
            arrays[number] = holding.array
        return trace.program.jitted(donated=tuple(self.held))(*arrays, *self.leaves, *trace.numbers)

    def _outcome(self, outputs: list[jax.Array]) -> Outcome:
        return _outcome(self.traced.state, self.traced.trace.effects, self.traced.arrays, outputs, self.held)


def prepare(traced: Traced, leaves: Sequence[Leaf]) -> Launch:
    """The launch of a traced call with these arguments."""
    state, effects = traced.state, traced.trace.effects
    if any(type(state.graph.current_leaf(index)) is Held for index in effects.changes.targets):
        raise HeldError  # An array gets another type, which its holding cannot take.
    held = state.holdings(effects.changed)
    if held and is_tracing():
        raise UsageError("held arrays cannot be changed inside another transform. Call this outside it.")
    program = traced.trace.program
    # After a failed check the results are spoilt, so the old arrays must still be there.
    is_in_place = program.can_donate(holding.type for holding in held.values()) and not program.alarms
    return Launch(traced, leaves, held, is_in_place, pending.behind(state))


def run_eagerly(state: State, call: Call, leaves: Sequence[Leaf]) -> Outcome:
    """As a launch's `run`, but the function's Python runs on values. It needs the lock."""
    pending.confirm(pending.behind(state))
    arrays = state.read()
    outputs, effects = tracing.observe(state, call, list(map(jnp.asarray, [*arrays, *leaves])))
    return _outcome(state, effects, arrays, outputs, state.holdings(effects.changed))


def _outcome(
    state: State,
    effects: Effects,
    arrays: list[jax.Array],
    outputs: list[jax.Array],
    held: dict[int, Holding],
) -> Outcome:
    count = len(effects.changed)
    old = [arrays[number] for number in effects.changed]
    new = as_sharded(outputs[:count], old)
    return Outcome(state, effects, old, new, outputs[count:], state.prepare_write(effects.changed, new, held))


def wait_for_callbacks(has_outputs: bool = True) -> None:
    """Waits for the host callbacks of a call whose outputs, if it has any, have been waited for."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # The call's own failure has shown in its outputs. JAX repeats an earlier call's at each barrier.
        if not has_outputs:
            raise
