"""The one cache: a trace for each state and form of the arguments, and a program for each distinct trace."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, PyTree, type_of
from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.loan import Changes, Kept, Loan
from layerseq.graph.specs import Spec, decode
from layerseq.keys import Key
from layerseq.paths import Node
from layerseq.rolling import rows, scope
from layerseq.rolling.planner import Planner
from layerseq.rolling.run import run
from layerseq.rolling.scope import Scope
from layerseq.rolling.tokens import Tokens
from layerseq.runtime import collector, notices
from layerseq.runtime.state import State
from layerseq.upstream import jaxprs, traces
from layerseq.upstream.jaxprs import ArrayType, Jaxpr
from layerseq.upstream.xla import compiler_options

Variant = TypeVar("Variant")

_MOST_TRACES = 256
# How many times a caller's own transforms are taken to differentiate.
FOREIGN_ORDER = 2
# A trace borrows the real objects, so two threads must not work on them at once.
LOCK = threading.RLock()


class Call(NamedTuple):
    """A function and its arguments: arrays, objects with an identity (`roots`), and a static rest."""

    spec: tuple[Spec, Spec]
    leaves: list[Leaf]
    roots: list[Node]

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: PyTree, kwargs: PyTree = None, static: PyTree = None
    ) -> "Call":
        """`static` has the arguments whose numbers are not traced, by position or name."""
        encoder = Encoder()
        spec = encoder.encode((args, kwargs), Mode.TREE), encoder.encode((function, static), Mode.STATIC)
        return cls(spec, encoder.leaves, [*encoder.nodes, *encoder.modules.values()])

    def __call__(self, leaves: Sequence[Leaf]) -> Any:
        (args, kwargs), (function, static) = (decode(spec, iter(leaves), self.roots) for spec in self.spec)
        args, kwargs = list(args), kwargs or {}
        for place, value in (static or {}).items():
            (args if isinstance(place, int) else kwargs)[place] = value
        return function(*args, **kwargs)


class Program:
    """A rolled jaxpr, from the parts of a state and the leaves of a call to new parts and other leaves."""

    def __init__(self, jaxpr: Jaxpr, name: str):
        self.jaxpr, self._name = jaxpr, name
        self._compiled: dict[Hashable, Any] = {}

    def variant(self, key: Hashable, make: Callable[[Jaxpr], Variant]) -> Variant:
        """Something that is made from the jaxpr, and lives as long as the program."""
        if key not in self._compiled:
            self._compiled[key] = make(self.jaxpr)
        return self._compiled[key]

    def jitted(self, donated: tuple[int, ...] = ()) -> Any:
        """The program under `jax.jit`."""

        def make(jaxpr: Jaxpr) -> Any:
            def function(*arrays: Leaf) -> list[Any]:
                return jaxprs.evaluate(jaxpr, arrays)

            function.__name__ = self._name
            return jax.jit(function, donate_argnums=donated, compiler_options=compiler_options())

        return self.variant((donated, traces.is_tracing()), make)

    def writing_into(self, positions: tuple[int, ...]) -> Any:
        """The program under `jax.jit`, with a first argument: the arrays that these outputs overwrite."""

        def make(jaxpr: Jaxpr) -> Any:
            def function(spares: list[jax.Array], *arrays: Leaf) -> list[Any]:
                outputs = list(jaxprs.evaluate(jaxpr, arrays))
                for position, spare in zip(positions, spares, strict=True):
                    outputs[position] = jax.lax.dynamic_update_slice(
                        spare, outputs[position], [0] * spare.ndim
                    )
                return outputs

            function.__name__ = self._name
            return jax.jit(function, donate_argnums=0, compiler_options=compiler_options())

        return self.variant(("into", positions), make)


class Trace(NamedTuple):
    """What a call does. The program's first outputs replace the parts in `changed`, with the same types."""

    program: Program
    changed: tuple[int, ...]
    changes: Changes  # all else
    restore: Callable[..., list[Leaf]]  # makes the leaves of `changes` from the other outputs
    # For each node that `changes` speaks of, its number now or a box with itself; None if nothing has moved.
    numbers: tuple[int | list[Any], ...] | None = None
    warnings: frozenset[str] = frozenset()

    def nodes(self, state: State) -> list[Node]:
        """The nodes to apply `changes` to."""
        nodes = state.graph.nodes
        return (
            nodes
            if self.numbers is None
            else [nodes[n] if isinstance(n, int) else n[0] for n in self.numbers]
        )


_TRACES: collections.OrderedDict[Hashable, Trace] = collections.OrderedDict()
_PROGRAMS: weakref.WeakValueDictionary[Key, Program] = weakref.WeakValueDictionary()


class _Form(NamedTuple):
    """All that a trace depends on besides the state."""

    spec: tuple[Spec, Spec]
    types: tuple[ArrayType, ...]
    order: int  # how many times it may be differentiated
    configuration: object


def _form(call: Call, types: Sequence[ArrayType]) -> _Form:
    return _Form(call.spec, tuple(types), FOREIGN_ORDER if traces.is_tracing() else 0, traces.configuration())


def harmless(state: State, call: Call, types: Sequence[ArrayType]) -> Trace | None:
    """The known trace of a call, if running it in vain would show nowhere."""
    trace = _TRACES.get((state.key, False, _form(call, types)))
    return trace if trace and not trace.program.jaxpr.effects else None


def lookup(state: State, call: Call, types: Sequence[ArrayType]) -> tuple[State, Trace, bool]:
    """The trace of a call on arrays of these types, the state that goes with it, and whether it is new."""
    form = _form(call, types)
    for is_personal in (False, True):
        key = (state.key, is_personal and state.identities, form)
        if trace := _TRACES.get(key):
            _TRACES.move_to_end(key)
            for message in sorted(trace.warnings - state.warned):
                notices.warn(message)
            state.warned |= trace.warnings
            return state, trace, False

    state, trace = _learn(state, call, form)
    return state, trace, True


@collector.paused()
def _learn(state: State, call: Call, form: _Form) -> tuple[State, Trace]:
    """Traces a call, and keeps the trace if it can serve again."""
    with notices.recorded() as warnings:
        trace, is_personal = _trace(state, call, form.types, form.order)
    trace = trace._replace(warnings=frozenset(warnings))
    if not state.is_current():
        # What the function itself wrote to Python objects, such as a log, is no reason to trace it again.
        after = State(call.roots, state.pack, state.held_twice)
        if not _has_same_state(state, after):
            return state, trace
        numbers = [after.graph.numbers.get(id(node), [node]) for node in state.graph.nodes]
        state, trace = after, trace._replace(numbers=tuple(numbers))
    state.warned |= trace.warnings
    if not state.has_tracers and not any(map(traces.is_tracer, trace.program.jaxpr.consts)):
        # A program that calls a user's function when it runs cannot serve for a like function.
        _TRACES[state.key, is_personal and state.identities, form] = trace
        if len(_TRACES) > _MOST_TRACES:
            _TRACES.popitem(last=False)
    return state, trace


def _has_same_state(a: State, b: State) -> bool:
    one, other = ([id(s.graph.nodes[number]) for number in s.graph.state] for s in (a, b))
    return one == other and a.layout == b.layout


def observe(state: State, call: Call, arrays: Sequence[Leaf]) -> tuple[list[Leaf], Trace]:
    """Calls the function with `arrays` in the real objects, and undoes it. The trace has no program yet."""
    graph, count = state.graph, len(state.parts)
    graph.read_values()
    try:
        lent = state.layout.unpack(arrays[:count])
        with Loan(graph, lent) as loan:
            changes, leaves = loan.changes(call(arrays[count:]))
    finally:
        graph.forget_values()
    leaves = [leaf if isinstance(leaf, jax.Array | Kept) else jnp.asarray(leaf) for leaf in leaves]
    split = len(leaves) - len(changes.targets)
    new = dict(zip(changes.targets, leaves[split:], strict=True))
    changed, outputs = [], []
    for number, part in enumerate(state.parts):
        if not new.keys().isdisjoint(part) and all(_is_like(new[i], lent[i]) for i in part if i in new):
            column = [new.pop(index, lent[index]) for index in part]
            changed.append(number)
            outputs.append(rows.stack(column) if len(part) > 1 else column[0])
    others, restore = rows.traced_part([*leaves[:split], *new.values()])
    return outputs + others, Trace(None, tuple(changed), changes._replace(targets=tuple(new)), restore)  # type: ignore[arg-type]


def _is_like(a: Leaf, b: Leaf) -> bool:
    one, other = type_of(a), type_of(b)
    return (one.shape, one.dtype, one.weak_type) == (other.shape, other.dtype, other.weak_type)


def _trace(state: State, call: Call, types: Sequence[ArrayType], order: int) -> tuple[Trace, bool]:
    settings, shapes, observed = Scope(state.pack, state.held_twice, order), types, []

    def function(*arrays: Leaf) -> list[Leaf]:
        with scope.entered(settings):
            outputs, trace = observe(state, call, arrays)
        observed.append(trace)
        return outputs

    def rolled(*arrays: Leaf) -> list[Leaf]:
        with scope.entered(settings):
            return run(plan, arrays)

    with traces.fresh_caches():
        jaxpr = jax.make_jaxpr(function)(*shapes)
    plan = Planner(settings).plan(jaxpr)
    if not plan.is_plain:
        jaxpr = jax.make_jaxpr(rolled)(*shapes)
    tokens, name = Tokens(), _name(decode(call.spec[1], iter(()), call.roots)[0])
    key = Key((tokens.jaxpr(jaxpr, order), name, traces.configuration()))
    program = _PROGRAMS.setdefault(key, Program(jaxprs.with_own_constants(jaxpr), name))
    return observed[0]._replace(program=program), tokens.is_personal


def _name(function: Any) -> str:
    return getattr(
        function.func if isinstance(function, functools.partial) else function, "__name__", "function"
    )
