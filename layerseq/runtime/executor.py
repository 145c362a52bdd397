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
from layerseq.runtime import tracing
from layerseq.runtime.call import Call
from layerseq.runtime.holding import Held, HeldError, Holding, is_large
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.state import State
from layerseq.runtime.tracing import Effects
from layerseq.runtime.tracker import Traced
from layerseq.upstream.traces import is_tracing


class Outcome(NamedTuple):
    """What a call gave. It may be looked at, and then committed or dropped."""

    state: State
    effects: Effects
    old: list[jax.Array]  # the arrays of the groups that the call changes
    new: list[jax.Array]  # their new values
    others: list[jax.Array]
    write: Callable[[], None]  # puts `new` in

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
        return result


class Launch(NamedTuple):
    """A call with its arguments. Running it touches no module or Variable."""

    traced: Traced
    leaves: Sequence[Leaf]
    held: dict[int, Holding]  # the held groups that the call changes
    is_in_place: bool  # whether it overwrites those, so that its outcome must be committed

    def run(self) -> Outcome:
        """Runs the call. If that changes anything, a failure on the device shows here."""
        trace = self.traced.trace
        outputs = self._in_place() if self.is_in_place else self._beside()
        outcome = _outcome(self.traced.state, trace.effects, self.traced.arrays, outputs, self.held)
        if not is_tracing() and (trace.effects.changes_anything or trace.is_personal):
            jax.block_until_ready(outputs)
            if trace.is_personal:
                jax.effects_barrier()
        return outcome

    def _beside(self) -> list[jax.Array]:
        trace, arrays = self.traced.trace, self.traced.arrays
        # A CPU's allocator returns large blocks to the system, and each page of a new one costs a fault.
        # Writing into the arrays of the step before the last took one step from 61 to 45 ms.
        reused = {
            trace.effects.changed.index(number): holding
            for number, holding in self.held.items()
            if holding.is_worth_reusing
        }
        if not reused:
            return trace.program.jitted()(*arrays, *self.leaves, *trace.numbers)
        spares = [holding.take_spare() for holding in reused.values()]
        return trace.program.writing_into(tuple(reused))(spares, *arrays, *self.leaves, *trace.numbers)

    def _in_place(self) -> list[jax.Array]:
        arrays = self.traced.arrays
        for number, holding in self.held.items():
            holding.own()
            arrays[number] = holding.array
        trace = self.traced.trace
        return trace.program.jitted(donated=tuple(self.held))(*arrays, *self.leaves, *trace.numbers)


def prepare(traced: Traced, leaves: Sequence[Leaf]) -> Launch:
    """The launch of a traced call with these arguments."""
    state, effects = traced.state, traced.trace.effects
    if any(type(state.graph.current_leaf(index)) is Held for index in effects.changes.targets):
        raise HeldError  # An array gets another type, which its holding cannot take.
    held = state.holdings(effects.changed)
    if held and is_tracing():
        raise UsageError("held arrays cannot be changed inside another transform. Call this outside it.")
    return Launch(traced, leaves, held, is_large(holding.type for holding in held.values()))


def run_eagerly(state: State, call: Call, leaves: Sequence[Leaf]) -> Outcome:
    """As a launch's `run`, but the function's Python runs on values. It needs the lock."""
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
