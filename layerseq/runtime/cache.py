"""The cache of traces: one for each state and form of the arguments."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from layerseq.graph.specs import Spec
from layerseq.runtime import collector, notices, tracing
from layerseq.runtime.call import Call
from layerseq.runtime.following import state_after_following
from layerseq.runtime.state import State
from layerseq.runtime.tracing import Trace
from layerseq.upstream import traces
from layerseq.upstream.jaxprs import ArrayType

_MOST_TRACES = 256
# How many times a caller's own transforms are taken to differentiate.
_FOREIGN_ORDER = 2

_TRACES: collections.OrderedDict[Hashable, Trace] = collections.OrderedDict()


class Form(NamedTuple):
    """All that a trace depends on besides the state."""

    arguments: Spec
    static: Spec
    types: tuple[ArrayType, ...]
    order: int  # how many times it may be differentiated
    configuration: object

    @classmethod
    def of(cls, call: Call, types: Sequence[ArrayType]) -> "Form":
        order = _FOREIGN_ORDER if traces.is_tracing() else 0
        return cls(call.arguments, call.static, tuple(types), order, traces.configuration())


def _key(state: State, form: Form, is_personal: bool) -> Hashable:
    # A program that calls a user's function when it runs cannot serve for a like function.
    return state.key, state.identities if is_personal else None, form


def find(state: State, form: Form) -> Trace | None:
    """The known trace. Its warnings are given again, once for each state."""
    for is_personal in (False, True):
        key = _key(state, form, is_personal)
        trace = _TRACES.get(key)
        if trace is not None:
            _TRACES.move_to_end(key)
            for message in sorted(trace.warnings - state.warned):
                notices.warn(message)
            state.warned |= trace.warnings
            return trace
    return None


@collector.paused()
def learn(state: State, call: Call, form: Form) -> tuple[State, Trace]:
    """Traces a call, and keeps the trace if it can serve again. Returns it with the state that it fits."""
    with notices.recorded() as warnings:
        trace = tracing.trace(state, call, form.types, form.order)
    trace = trace._replace(warnings=frozenset(warnings))
    if not state.has_same_objects():
        # What the function itself wrote to Python objects, such as a log, is no reason to trace it again.
        after = state_after_following(call.roots, state.pack, state.held_twice)
        if not _has_same_arrays(state, after):
            return state, trace
        numbers = [after.graph.numbers.get(id(node), [node]) for node in state.graph.nodes]
        trace = trace._replace(effects=trace.effects._replace(numbers=tuple(numbers)))
        state = after
    state.warned |= trace.warnings
    # The tracers of a transform around the call end with it.
    if not state.has_tracers and not any(map(traces.is_tracer, trace.program.jaxpr.consts)):
        _TRACES[_key(state, form, trace.is_personal)] = trace
        if len(_TRACES) > _MOST_TRACES:
            _TRACES.popitem(last=False)
    return state, trace


def _has_same_arrays(a: State, b: State) -> bool:
    def owners(state: State) -> list[int]:
        return [id(state.graph.nodes[number]) for number in state.graph.state]

    return owners(a) == owners(b) and a.layout == b.layout
