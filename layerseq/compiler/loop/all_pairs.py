"""Refuses a loss in which outputs (n, 1) meet a target (n,), and so every output meets every target."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence

from layerseq.compiler.loop import pairs
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.model_arrays import Ready
from layerseq.compiler.rolling.scope import Scope
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import plain_trace
from layerseq.compiler.runtime.tracker import LOCK
from layerseq.errors import BadValueError
from layerseq.training.data.chunks import Chunk
from layerseq.training.step.steps import StepFunction
from layerseq.upstream.jaxprs import ArrayType, Jaxpr


def require_matching_targets(arrays: MemberArrays, step: StepFunction, chunk: Chunk, ready: Ready) -> None:
    """Raises if a traced step pairs all outputs with all targets, and the loss did not ask for that."""
    program, state = ready.trace.program, ready.traced.state
    if not program.variant("pairs", lambda: _is_suspect(program.jaxpr, len(state.groups))):
        return
    # A loss that asks for pairs shares its program with one that does not, so the verdict is the owners'.
    cleared: dict[Hashable, list[weakref.ref[object]]] = program.variant("cleared of pairs", dict)
    key = hash(state.key), state.owner_ids
    if key in cleared:
        return
    call = arrays.members[0].call(step, chunk.abstract_batch())
    with LOCK, arrays.each()[0].placement.context():
        found = _implicit_pairings(state, call, ready.traced.form.types)
    if found:
        ready.traced.take_back()
        raise _error(found[0])
    cleared[key] = [weakref.ref(owner, lambda _: cleared.pop(key, None)) for owner in state.owners()]


def _is_suspect(jaxpr: Jaxpr, groups: int) -> bool:
    return pairs.has_square(jaxpr) and bool(pairs.pairings_in(jaxpr, groups, only_implicit=False))


def _implicit_pairings(state: State, call: Call, types: Sequence[ArrayType]) -> list[pairs.AllPairs]:
    """Traces again, on twice the examples: a batch may have just one, or as many as it has features."""
    groups = len(state.groups)
    first = groups + 2  # The seed and the position come before the batch.
    examples = next((kind.shape[:1] for kind in types[first:] if kind.shape), None)
    doubled = list(types)
    for number, kind in enumerate(types[first:], first):
        if kind.shape[:1] == examples:
            doubled[number] = kind.update(shape=(2 * kind.shape[0], *kind.shape[1:]))
    for tried in (doubled, types):
        with contextlib.suppress(Exception):  # A loss may be written for one size of batch.
            found = pairs.pairings_in(_traced(state, call, tried), groups, only_implicit=True)
            return [pairing for pairing in found if pairing.size > 1]
    return []


def _traced(state: State, call: Call, types: Sequence[ArrayType]) -> Jaxpr:
    """A trace that is never run, and so must leave nothing behind."""
    try:
        jaxpr, _ = plain_trace(state, call, types, Scope(state.pack, state.held_twice, 0))
        return jaxpr
    finally:
        if not state.has_same_objects():
            state.graph.undo_outside()


def _error(pairing: pairs.AllPairs) -> BadValueError:
    shapes = "outputs of shape (n,) with a target of shape (n, 1)"
    fix = "y[:, 0], or out[:, None]"
    meant = "out[None, :] - y"
    if pairing.is_output_the_column:
        shapes = "outputs of shape (n, 1) with a target of shape (n,)"
        fix = "y[:, None], or out[:, 0]"
        meant = "out - y[None, :]"
    return BadValueError(
        f"the loss combines {shapes}. They broadcast to (n, n), so each output is compared with every "
        f"example's target. Give both one shape: write {fix}. For a loss over all pairs, add the axis "
        f"yourself, as in {meant}."
    )
