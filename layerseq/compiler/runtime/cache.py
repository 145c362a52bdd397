"""The known traces. Each belongs to the functions and modules that it was made for, and dies with them.

A function may write to the Python objects that it reads: to a log, or to a flag for its first call. The
first is no reason to trace it again, and the second is. So such a trace serves one call, the function is
traced again from where it left things, and once that gives the same, the trace is kept.
"""

import collections
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from layerseq.compiler.graph.specs import Spec
from layerseq.compiler.keys import Key
from layerseq.compiler.runtime import lifetimes
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import Trace, is_same_trace
from layerseq.paths import Private
from layerseq.upstream import traces
from layerseq.upstream.jaxprs import ArrayType

_MOST_OWNER_SETS = 256
# Each of these has a trace for every form that it was called with.
_MOST_STATES = 32
# How many times a caller's own transforms are taken to differentiate.
_FOREIGN_ORDER = 2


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


class _Owned:
    """The traces of one set of owners."""

    def __init__(self, references: list[weakref.ref[object]]):
        self.references = references  # Their callbacks remove it.
        self.by_state: collections.OrderedDict[Hashable, dict[Form, Trace]] = collections.OrderedDict()
        # For each form, the last trace that wrote to Python objects, and the key of the state that it left.
        self.unconfirmed: dict[Form, tuple[Key, Trace]] = {}
        self.pins_an_owner = False


class Traces(Private):
    """Traces by their owners, their state and their form."""

    def __init__(self) -> None:
        self._owned: dict[tuple[int, ...], _Owned] = {}
        lifetimes.register(self)

    def find(self, state: State, form: Form) -> Trace | None:
        """The known trace, if there is one."""
        owned = self._owned.get(state.owner_ids)
        if owned is None:
            return None
        for is_personal in (False, True):
            key = _key(state, is_personal)
            trace = owned.by_state.get(key, {}).get(form)
            if trace is not None:
                owned.by_state.move_to_end(key)
                return trace
        return None

    def keep(self, state: State, form: Form, trace: Trace) -> None:
        """Lets `trace` serve every call of this form on this state."""
        # The tracers of a transform around the call end with it.
        if state.has_tracers or any(map(traces.is_tracer, trace.program.jaxpr.consts)):
            return
        owned = self._owned_by(state, trace)
        owned.by_state.setdefault(_key(state, trace.is_personal), {})[form] = trace
        if len(owned.by_state) > _MOST_STATES:
            owned.by_state.popitem(last=False)

    def expect_again(self, after: State, form: Form, trace: Trace) -> None:
        """Notes a trace that cannot be reused yet: its writes to Python objects may change the next."""
        if not after.has_tracers:
            self._owned_by(after, trace).unconfirmed[form] = after.key, trace

    def repeats(self, state: State, form: Form, trace: Trace) -> bool:
        """Whether the trace before this one left `state` behind, and was the same."""
        owned = self._owned.get(state.owner_ids)
        if owned is None or form not in owned.unconfirmed:
            return False
        key, last = owned.unconfirmed.pop(form)
        return key == state.key and is_same_trace(last, trace)

    def _owned_by(self, state: State, trace: Trace) -> _Owned:
        key = state.owner_ids
        owned = self._owned.pop(key, None)
        if owned is None:
            forget = functools.partial(_forget, weakref.ref(self), key)
            owned = _Owned([weakref.ref(owner, forget) for owner in state.owners()])
        owned.pins_an_owner |= trace.program.keeps_alive_any(key)
        self._owned[key] = owned
        for oldest in list(self._owned)[:-_MOST_OWNER_SETS]:
            self._owned.pop(oldest, None)
        return owned

    def drop_what_may_pin(self) -> None:
        for key, owned in list(self._owned.items()):
            if owned.pins_an_owner:
                self._owned.pop(key, None)


def _forget(cache: weakref.ref[Traces], key: tuple[int, ...], _: object) -> None:
    # The reference is weak so that a dropped function frees its traces at once, and not as a cycle.
    alive = cache()
    if alive is not None:
        alive._owned.pop(key, None)


def _key(state: State, is_personal: bool) -> Hashable:
    # A program that calls a user's function when it runs cannot serve for like objects.
    if is_personal:
        return state.key, state.identities
    return state.key, None
