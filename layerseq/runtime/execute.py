"""Runs a traced call, and makes its changes to the objects."""

from collections.abc import Sequence
from typing import Any

import jax

from layerseq.arrays import Leaf, bytes_of, is_on_host, spread_of, type_of
from layerseq.errors import UsageError
from layerseq.runtime import cache, packs
from layerseq.runtime.cache import Call, Trace
from layerseq.runtime.hold import is_large
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.state import HeldError, State
from layerseq.upstream.traces import is_tracing

_FEWEST_BYTES_REUSED = 256 << 10


def _held(state: State, trace: Trace) -> dict[int, packs.Holding]:
    """The held parts that a call changes."""
    return {number: holding for number in trace.changed if (holding := state.holding(number))}


def _is_donated(held: dict[int, packs.Holding]) -> bool:
    """Whether a call overwrites these parts in place."""
    return is_large(type_of(holding.array) for holding in held.values())


def _is_worth_reusing(array: Leaf) -> bool:
    """A CPU's allocator returns large blocks to the system, and each page of a new one costs a fault."""
    kind = type_of(array)
    return (
        bytes_of(kind) >= _FEWEST_BYTES_REUSED
        and jax.default_backend() == "cpu"
        and isinstance(array, jax.Array)
        and not (kind.weak_type or spread_of(array) or is_on_host(array))
    )


def _start(trace: Trace, arrays: list[Leaf], held: dict[int, packs.Holding]) -> list[jax.Array]:
    """Starts a call that leaves its inputs as they are."""
    reused = {
        trace.changed.index(n): holding for n, holding in held.items() if _is_worth_reusing(holding.array)
    }
    if not reused:
        return trace.program.jitted()(*arrays)
    return trace.program.writing_into(tuple(reused))([h.take_spare() for h in reused.values()], *arrays)


def start_early(state: State, call: Call) -> list[jax.Array] | None:
    """The outputs of a call if `state` proves current, where computing them in vain would show nowhere."""
    if (parts := state.held_arrays() or state.read()) is None:
        return None
    arrays = parts + call.leaves
    trace = cache.harmless(state, call, list(map(type_of, arrays)))
    if trace is None or _is_donated(held := _held(state, trace)):
        return None
    return _start(trace, arrays, held)


def execute(state: State, trace: Trace, arrays: list[Leaf], outputs: list[jax.Array] | None) -> Any:
    """Runs a call, unless its `outputs` are there. It makes all of its changes or, if it fails, none."""
    if any(type(state.graph.current_leaf(index)) is packs.Held for index in trace.changes.targets):
        raise HeldError
    if is_tracing():
        if any(map(state.holding, trace.changed)):
            raise UsageError("held arrays cannot be changed inside another transform. Call this outside it.")
        return finish(state, trace, trace.program.jitted()(*arrays))
    if outputs is not None or not _is_donated(held := _held(state, trace)):
        outputs = _start(trace, arrays, held) if outputs is None else outputs
        return finish(state, trace, as_sharded(outputs, [arrays[number] for number in trace.changed]))
    with uninterrupted():
        for number, holding in held.items():
            holding.own()
            arrays[number] = holding.array
        outputs = trace.program.jitted(tuple(held))(*arrays)
        return finish(state, trace, as_sharded(outputs, [arrays[number] for number in trace.changed]))


def finish(state: State, trace: Trace, outputs: Sequence[Leaf]) -> Any:
    """Makes the changes of a call that gave `outputs`, and returns its result."""
    count = len(trace.changed)
    commit = state.write(trace.changed, outputs[:count])
    leaves = trace.restore(outputs[count:], packs.split)
    if not (count or trace.changes.edits or trace.changes.targets):
        return trace.changes.apply(state.graph, leaves, trace.nodes(state))
    if is_tracing():
        state.require_writable(trace.changed)
    else:
        # A failure on the device shows here, while the old state is still there.
        jax.block_until_ready(outputs)
    with uninterrupted():
        result = trace.changes.apply(state.graph, leaves, trace.nodes(state))
        commit()
    return result


def as_sharded(outputs: list[jax.Array], old: Sequence[Leaf]) -> list[jax.Array]:
    """Puts new state back where its old value was, if the compiler chose otherwise."""
    for number, sharding in enumerate(map(spread_of, old)):
        if sharding is not None and outputs[number].sharding != sharding:
            outputs[number] = jax.device_put(outputs[number], sharding)
    return outputs
