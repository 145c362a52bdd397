"""The one way to run a traced call. `run` changes nothing; the outcome's `commit` makes every change."""

from collections.abc import Sequence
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

    def preview(self) -> tuple[Any, list[jax.Array]]:
        """The result, which must hold no new object, and the arrays that are written besides `new`."""
        leaves = iter(self.effects.restore(self.others, storage.unstack))
        result = decode(self.effects.changes.result, leaves, ())
        return result, [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def commit(self) -> Any:
        """Makes all of the call's changes or, if it has failed on the device, none. Returns its result."""
        state, effects = self.state, self.effects
        write = state.prepare_write(effects.changed, self.new)
        leaves = effects.restore(self.others, beside.split)
        if not (effects.changed or effects.changes.edits or effects.changes.targets):
            return effects.changes.apply(state.graph, leaves, effects.nodes(state))
        if is_tracing():
            state.require_writable(effects.changed)
        else:
            # A failure on the device shows here, while the old state is still there.
            jax.block_until_ready((self.new, self.others))
        with uninterrupted():
            result = effects.changes.apply(state.graph, leaves, effects.nodes(state))
            write()
        return result


def execute(traced: Traced, leaves: Sequence[Leaf]) -> Any:
    """Runs a call with these arguments, commits it, and returns its result."""
    state, trace, _ = traced
    if any(type(state.graph.current_leaf(index)) is Held for index in trace.effects.changes.targets):
        raise HeldError  # An array gets another type, which its holding cannot take.
    held = _changed_holdings(traced)
    if held and is_tracing():
        raise UsageError("held arrays cannot be changed inside another transform. Call this outside it.")
    if not is_large(holding.type for holding in held.values()):
        return _run_beside(traced, leaves, held).commit()
    with uninterrupted():
        return _run_in_place(traced, leaves, held).commit()


def run(traced: Traced, leaves: Sequence[Leaf]) -> Outcome:
    """Starts a call with these arguments. Its inputs stay as they are."""
    return _run_beside(traced, leaves, _changed_holdings(traced))


def _run_beside(traced: Traced, leaves: Sequence[Leaf], held: dict[int, Holding]) -> Outcome:
    state, trace, arrays = traced
    # A CPU's allocator returns large blocks to the system, and each page of a new one costs a fault. Writing
    # into the arrays of the step before the last was measured to take a step from 61 to 45 ms.
    reused = {
        trace.effects.changed.index(number): holding
        for number, holding in held.items()
        if holding.is_worth_reusing
    }
    if reused:
        spares = [holding.take_spare() for holding in reused.values()]
        outputs = trace.program.writing_into(tuple(reused))(spares, *arrays, *leaves)
    else:
        outputs = trace.program.jitted()(*arrays, *leaves)
    return _outcome(state, trace.effects, arrays, outputs)


def run_eagerly(state: State, call: Call, leaves: Sequence[Leaf]) -> Outcome:
    """As `run`, but the function's Python runs on values."""
    arrays = state.read()
    outputs, effects = tracing.observe(state, call, list(map(jnp.asarray, [*arrays, *leaves])))
    return _outcome(state, effects, arrays, outputs)


def _run_in_place(traced: Traced, leaves: Sequence[Leaf], held: dict[int, Holding]) -> Outcome:
    """As `run`, but the held arrays are overwritten. The outcome must be committed."""
    state, trace, arrays = traced
    for number, holding in held.items():
        holding.own()
        arrays[number] = holding.array
    outputs = trace.program.jitted(donated=tuple(held))(*arrays, *leaves)
    return _outcome(state, trace.effects, arrays, outputs)


def _outcome(state: State, effects: Effects, arrays: list[jax.Array], outputs: list[jax.Array]) -> Outcome:
    count = len(effects.changed)
    old = [arrays[number] for number in effects.changed]
    return Outcome(state, effects, old, as_sharded(outputs[:count], old), outputs[count:])


def _changed_holdings(traced: Traced) -> dict[int, Holding]:
    """The held groups that a call changes."""
    holdings = {number: traced.state.holding(number) for number in traced.trace.effects.changed}
    return {number: holding for number, holding in holdings.items() if holding is not None}


def as_sharded(new: Sequence[jax.Array], old: Sequence[Leaf]) -> list[jax.Array]:
    """The new arrays, each put back where its old value was if the compiler chose otherwise."""
    placed = list(new)
    if is_tracing():
        return placed
    for number, sharding in enumerate(map(spread_of, old)):
        if sharding is not None and placed[number].sharding != sharding:
            placed[number] = jax.device_put(placed[number], sharding)
    return placed
