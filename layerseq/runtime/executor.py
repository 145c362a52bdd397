"""The one way to run a traced call. A run leaves the objects as they are; its `commit` makes every change.

launch = prepare(traced, leaves)   # with the lock, for it reads the objects
outcome = launch.run()             # without it, for it waits for the device
outcome.commit()                   # with it again
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, spread_of
from layerseq.errors import UsageError
from layerseq.graph.specs import decode
from layerseq.packs import beside, storage
from layerseq.runtime import flights, tracing, verdicts
from layerseq.runtime.call import Call
from layerseq.runtime.flights import Flight
from layerseq.runtime.holding import Held, HeldError, Holding
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.program import Program
from layerseq.runtime.state import State
from layerseq.runtime.tracing import Effects
from layerseq.runtime.tracker import Traced
from layerseq.runtime.verdicts import Judged, Verdict
from layerseq.upstream.traces import is_tracing


class Outcome(NamedTuple):
    """What a call gave. It may be looked at, and then committed or dropped."""

    state: State
    effects: Effects
    old: list[jax.Array]  # the arrays of the groups that the call changes
    new: list[jax.Array]  # their new values
    others: list[jax.Array]
    write: Callable[[], None]  # puts `new` in
    flight: Flight | None = None  # if the device may still be working on the call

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
            if self.flight is not None:
                self.flight.start()
        return result


class Launch(NamedTuple):
    """A call with its arguments. Running it touches no module or Variable."""

    traced: Traced
    leaves: Sequence[Leaf]
    held: dict[int, Holding]  # the held groups that the call changes
    is_in_place: bool  # whether it overwrites those, so that its outcome must be committed
    earlier: list[Flight]  # the calls that it builds on, and that may yet fail

    def run(self, may_return_early: bool = False) -> Outcome:
        """Runs the call. If that changes anything, a failure on the device shows here.

        With `may_return_early`, it may instead show when the outcome's `flight` is settled.
        """
        trace = self.traced.trace
        judged = self._judged()
        program = trace.program if judged is None else judged.program
        is_early = may_return_early and self._can_return_early(has_checks=judged is not None)
        # A call that can be dropped without a trace is queued behind the earlier ones, so the device never
        # waits for the host.
        if self.is_in_place or not is_early:
            flights.settle(self.earlier)
        try:
            outputs = self._in_place(program) if self.is_in_place else self._beside(program, is_early)
        finally:
            flights.settle(self.earlier)

        verdict = None
        if judged is not None:
            verdict = Verdict(outputs.pop(), judged.errors)
        outcome = _outcome(self.traced.state, trace.effects, self.traced.arrays, outputs, self.held)
        if is_early:
            return outcome._replace(flight=Flight(self.held.values(), outputs, verdict))
        if not is_tracing() and (trace.effects.changes_anything or trace.is_personal or verdict):
            self._wait(outcome, outputs, verdict)
        return outcome

    def _judged(self) -> Judged | None:
        """The program that returns the verdict of its checks, if it has any and is to run by itself."""
        if is_tracing():
            return None
        trace = self.traced.trace
        return verdicts.judged(trace.program, kept=trace.effects.changed if self.is_in_place else ())

    def _can_return_early(self, has_checks: bool) -> bool:
        """Whether putting back the arrays of its holdings undoes the call."""
        # A CPU computes with the host's own cores, and its calls write into the arrays that would be kept.
        if not self.held or jax.default_backend() == "cpu":
            return False
        trace = self.traced.trace
        effects = trace.effects
        if len(self.held) < len(effects.changed) or effects.changes.edits or effects.changes.targets:
            return False
        if trace.is_personal or trace.program.jaxpr.effects:
            return False
        return not (self.is_in_place and has_checks)

    def _wait(self, outcome: Outcome, outputs: list[jax.Array], verdict: Verdict | None) -> None:
        jax.block_until_ready(outputs)
        if self.traced.trace.is_personal:
            wait_for_callbacks(has_outputs=bool(outputs))
        failure = None if verdict is None else verdict.failure()
        if failure is None:
            return
        if self.is_in_place:  # The old arrays are gone, but the new ones have their values.
            for number, array in zip(outcome.effects.changed, outcome.new, strict=True):
                if number in self.held:
                    self.held[number].replace(array)
        raise failure

    def _beside(self, program: Program, is_early: bool) -> list[jax.Array]:
        trace = self.traced.trace
        arguments = (*self.traced.arrays, *self.leaves, *trace.numbers)
        # A CPU's allocator returns large blocks to the system, and each page of a new one costs a fault.
        # Writing into the arrays of the step before the last took one step from 61 to 45 ms.
        reused = {
            trace.effects.changed.index(number): holding
            for number, holding in self.held.items()
            if holding.is_worth_reusing and not is_early
        }
        if not reused:
            return program.jitted()(*arguments)
        spares = [holding.take_spare() for holding in reused.values()]
        return program.writing_into(tuple(reused))(spares, *arguments)

    def _in_place(self, program: Program) -> list[jax.Array]:
        arrays = self.traced.arrays
        for number, holding in self.held.items():
            holding.own()
            arrays[number] = holding.array
        return program.jitted(donated=tuple(self.held))(*arrays, *self.leaves, *self.traced.trace.numbers)


def prepare(traced: Traced, leaves: Sequence[Leaf]) -> Launch:
    """The launch of a traced call with these arguments."""
    state, effects = traced.state, traced.trace.effects
    if any(type(state.graph.current_leaf(index)) is Held for index in effects.changes.targets):
        raise HeldError  # An array gets another type, which its holding cannot take.
    held = state.holdings(effects.changed)
    if held and is_tracing():
        raise UsageError("held arrays cannot be changed inside another transform. Call this outside it.")
    is_in_place = traced.trace.program.can_donate(holding.type for holding in held.values())
    return Launch(traced, leaves, held, is_in_place, flights.behind(state))


def run_eagerly(state: State, call: Call, leaves: Sequence[Leaf]) -> Outcome:
    """As a launch's `run`, but the function's Python runs on values. It needs the lock."""
    flights.settle(flights.behind(state))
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


def as_sharded(new: Sequence[jax.Array], old: Sequence[Leaf]) -> list[jax.Array]:
    """The new arrays, each put back where its old value was if the compiler chose otherwise."""
    placed = list(new)
    if is_tracing():
        return placed
    for number, sharding in enumerate(map(spread_of, old)):
        if sharding is not None and placed[number].sharding != sharding:
            placed[number] = jax.device_put(placed[number], sharding)
    return placed


def wait_for_callbacks(has_outputs: bool = True) -> None:
    """Waits for the host callbacks of a call whose outputs, if it has any, have been waited for."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # The call's own failure has shown in its outputs. JAX repeats an earlier call's at each barrier.
        if not has_outputs:
            raise
