"""Learns what a call does to a state, by making it with tracers in the real objects."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, type_of
from layerseq.compiler.graph.loan import Changes, Kept, Loan
from layerseq.compiler.packs import rows
from layerseq.compiler.packs.layout import Restore, traced_arrays
from layerseq.compiler.rolling import scope
from layerseq.compiler.rolling.scope import Scope
from layerseq.compiler.rolling.tokens import constant_key
from layerseq.compiler.runtime import passes
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.program import Program, shared_program
from layerseq.compiler.runtime.state import State
from layerseq.upstream import traces
from layerseq.upstream.jaxprs import ArrayType, Jaxpr


class Effects(NamedTuple):
    """What the outputs of a call mean. The first replace the groups in `changed`, with the same types."""

    changed: tuple[int, ...]
    changes: Changes  # the result, and all else that the call did
    restore: Restore  # makes the leaves of `changes` from the other outputs
    # For each node that `changes` speaks of, its number now or a box with itself; None if nothing has moved.
    numbers: tuple[int | list[object], ...] | None = None
    constants: tuple[Hashable, ...] = ()  # a key for each output that needed no computing

    @property
    def changes_anything(self) -> bool:
        """Whether the call does more than give a result."""
        return bool(self.changed or self.changes.edits or self.changes.targets)

    @property
    def changes_only_values(self) -> bool:
        """Whether the call only gives arrays new values, so that a compiled loop can repeat it."""
        return not (self.changes.edits or self.changes.targets or self.changes.created)

    def nodes(self, state: State) -> list[object]:
        """The nodes to apply `changes` to."""
        nodes = state.graph.nodes
        if self.numbers is None:
            return nodes
        return [nodes[number] if isinstance(number, int) else number[0] for number in self.numbers]


class Trace(NamedTuple):
    """What a call computes, and what it does with that."""

    program: Program
    numbers: tuple[jax.Array, ...]  # the program's last arguments
    effects: Effects
    failures: tuple[str, ...]  # the passes that it goes without
    # Whether the function's own writes to Python objects have been seen not to matter.
    is_repeat: bool = False

    @property
    def is_personal(self) -> bool:
        """Whether the program calls a user's function when it runs."""
        return self.program.is_personal

    def renumbered(self, old: State, new: State) -> "Trace":
        """The trace for another state of the same modules."""
        numbers = [new.graph.numbers.get(id(node), [node]) for node in self.effects.nodes(old)]
        return self._replace(effects=self.effects._replace(numbers=tuple(numbers)))


def has_same_numbers(a: Trace, b: Trace) -> bool:
    """Whether two traces give their programs the same numbers."""
    return list(map(constant_key, a.numbers)) == list(map(constant_key, b.numbers))


def is_same_trace(a: Trace, b: Trace) -> bool:
    """Whether two traces of one function compute and return the same, whatever their callbacks close over."""
    ours, theirs = a.effects, b.effects
    if ours.changed != theirs.changed or ours.changes.result != theirs.changes.result:
        return False
    if ours.constants != theirs.constants or not has_same_numbers(a, b):
        return False
    if a.program is b.program:
        return True
    return a.program.is_like(b.program)


def observe(state: State, call: Call, arrays: Sequence[Leaf]) -> tuple[list[jax.Array], Effects]:
    """Makes the call with `arrays` in the real objects, and undoes it. Returns its outputs."""
    graph, count = state.graph, len(state.groups)
    graph.read_values()
    try:
        lent = state.layout.unpack(arrays[:count])
        loan = Loan(graph, lent)
        changes, found = loan.run(lambda: loan.changes(call(arrays[count:])))
    finally:
        graph.forget_values()
    leaves: list[Any] = [leaf if isinstance(leaf, jax.Array | Kept) else jnp.asarray(leaf) for leaf in found]
    first_target = len(leaves) - len(changes.targets)
    written = dict(zip(changes.targets, leaves[first_target:], strict=True))
    changed = _take_groups(state, lent, written)
    others, restore = traced_arrays([*leaves[:first_target], *written.values()])
    effects = Effects(tuple(changed), changes._replace(targets=tuple(written)), restore)
    if traces.is_tracing():
        constants = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not traces.is_tracer(leaf)]
        effects = effects._replace(constants=tuple(map(constant_key, constants)))
    return [*changed.values(), *others], effects


def _take_groups(state: State, lent: list[jax.Array], written: dict[int, jax.Array]) -> dict[int, jax.Array]:
    """The new array of each group that was written to and kept its type. Its leaves leave `written`."""
    changed = {}
    for number, group in enumerate(state.groups):
        touched = [index for index in group if index in written]
        if not touched or not all(_is_like(written[index], lent[index]) for index in touched):
            continue
        values = [written.pop(index, lent[index]) for index in group]
        changed[number] = rows.stack(values) if len(group) > 1 else values[0]
    return changed


def _is_like(a: jax.Array, b: jax.Array) -> bool:
    one, other = type_of(a), type_of(b)
    return (one.shape, one.dtype, one.weak_type) == (other.shape, other.dtype, other.weak_type)


def trace(state: State, call: Call, types: Sequence[ArrayType], order: int) -> Trace:
    """Traces a call on arrays of these types, and rolls it. It may be differentiated `order` times."""
    failures: list[str] = []
    errors: list[Exception] = []
    settings = Scope(state.pack, state.held_twice, order, errors=errors)

    def again(settings: Scope) -> tuple[Jaxpr, Effects]:
        state.graph.undo_outside()
        return plain_trace(state, call, types, settings)

    try:
        jaxpr, effects = plain_trace(state, call, types, settings)
    except Exception:  # It goes on to the user, unless rolling may have caused it.
        if not errors or not passes.fails(lambda: again(settings)):
            raise
    if errors:  # Differentiating a rolled function has failed. If that is the user's error, it comes again.
        failures.append(passes.failure_to(passes.ROLLING, errors[0]))
        errors.clear()
        settings = settings._replace(rolls=False, errors=None)
        jaxpr, effects = again(settings)
    staged = passes.optimized(passes.Staged(jaxpr, settings), failures)
    program = shared_program(staged.jaxpr, order, call.name, failures)
    return Trace(program, jax.device_put(staged.numbers), effects, tuple(failures))


def plain_trace(
    state: State, call: Call, types: Sequence[ArrayType], settings: Scope
) -> tuple[Jaxpr, Effects]:
    """The jaxpr of a call, before any pass, and what its outputs mean."""
    observed: list[Effects] = []

    def function(*arrays: jax.Array) -> list[jax.Array]:
        outputs, effects = scope.within(settings, lambda: observe(state, call, arrays))
        observed.append(effects)
        return outputs

    with traces.fresh_caches():
        return jax.make_jaxpr(function)(*types), observed[0]
