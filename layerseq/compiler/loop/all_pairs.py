"""Refuses a loss in which outputs (n, 1) meet a target (n,), and so every output meets every target.

`out - y` and `out - y[None, :]` give the same equations. But in the first, one call of `jax.numpy` both adds
the axis and subtracts, so the two equations have the very same traceback.
"""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.model_arrays import Ready, StepFunction, call_of
from layerseq.compiler.rolling.scope import Scope
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracing import plain_trace
from layerseq.errors import BadValueError
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import ArrayType, Body, Equation, Jaxpr

# The functions of `jax.numpy` that broadcast, and stay one equation.
_BROADCASTING_CALLS = frozenset(
    {"_where", "clip", "floor_divide", "hypot", "isclose", "logaddexp", "remainder", "_power"}
)


class AllPairs(NamedTuple):
    """An array (size, 1) that meets an array (size,)."""

    number: int
    size: int
    is_output_the_column: bool


def require_matching_targets(arrays: MemberArrays, step: StepFunction, chunk: Chunk, ready: Ready) -> None:
    """Raises if a traced step pairs all outputs with all targets, and the loss did not ask for that."""
    program, state = ready.trace.program, ready.traced.state
    if not program.variant("pairs", lambda: _is_suspect(program.jaxpr, len(state.groups))):
        return
    # A loss that asks for pairs shares its program with one that does not, so the answer is kept by owner.
    cleared: dict[Hashable, list[weakref.ref[object]]] = program.variant("cleared of pairs", dict)
    key = hash(state.key), state.owner_ids
    if key in cleared:
        return
    call = call_of(arrays.members[0], step, chunk.abstract_batch())
    with Graph.LOCK, arrays.each()[0].placement.context():
        found = _implicit_pairings(state, call, ready.traced.form.types)
    if found:
        raise _error(found[0])
    cleared[key] = [weakref.ref(owner, lambda _: cleared.pop(key, None)) for owner in state.owners()]


def _is_suspect(jaxpr: Jaxpr, groups: int) -> bool:
    return has_square(jaxpr) and bool(pairings_in(jaxpr, groups, only_implicit=False))


def _implicit_pairings(state: State, call: Call, types: Sequence[ArrayType]) -> list[AllPairs]:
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
            found = pairings_in(_traced(state, call, tried), groups, only_implicit=True)
            return [pairing for pairing in found if pairing.size > 1]
    return []


def _traced(state: State, call: Call, types: Sequence[ArrayType]) -> Jaxpr:
    """A trace that is never run, and so must leave nothing behind."""
    with state.graph.leaving_nothing():
        jaxpr, _ = plain_trace(state, call, types, Scope(state.pack, state.held_twice, 0))
    return jaxpr


def _error(pairing: AllPairs) -> BadValueError:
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


class _Value(NamedTuple):
    """What is known of a value."""

    from_model: bool = False
    from_batch: bool = False
    widened_by: Equation | None = None  # the equation that made it, if that only added axes
    # These two last for as long as the value is a square matrix.
    pairings: frozenset[AllPairs] = frozenset()
    from_product: bool = False


def _either(one: _Value, other: _Value) -> _Value:
    return _Value(one.from_model or other.from_model, one.from_batch or other.from_batch)


def has_square(jaxpr: Jaxpr) -> bool:
    """Whether anything makes a square matrix from a column. It is a quick test that most programs fail."""

    def makes_square(equation: Equation) -> bool:
        shape = _result_shape(equation)
        return _is_square(shape) and (shape[0], 1) in _operand_shapes(equation)

    return jaxprs.contains(jaxpr, makes_square)


def pairings_in(jaxpr: Jaxpr, groups: int, only_implicit: bool) -> list[AllPairs]:
    """The pairings of a step, whose inputs are so many groups of state, a seed, a position and a batch."""
    leaves = len(jaxpr.in_avals) - groups - 2
    inputs = [_Value(from_model=True)] * groups + [_Value()] * 2 + [_Value(from_batch=True)] * leaves
    search = _Search(only_implicit)
    search.through(jaxpr, inputs)
    return [pairing for pairing in search.found if pairing not in search.meant]


class _Search:
    def __init__(self, only_implicit: bool):
        self._only_implicit = only_implicit
        self.found: list[AllPairs] = []
        self.meant: set[AllPairs] = set()

    def through(self, jaxpr: Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        return Body.of(jaxpr).interpret(inputs, self._apply, constant=lambda _: _Value())

    def _apply(self, equation: Equation, operands: list[_Value]) -> list[_Value]:
        name = equation.primitive.name
        if name == "stop_gradient":  # So that `reward + stop_gradient(value)` counts as a target.
            return [operands[0]._replace(from_model=False)]
        if equation.params.get("name") not in _BROADCASTING_CALLS:
            inside = control_flow.propagate(equation, operands, self.through, _either)
            if inside is not None:
                return inside.outputs
        value = _Value(
            from_model=any(operand.from_model for operand in operands),
            from_batch=any(operand.from_batch for operand in operands),
        )
        if name == "broadcast_in_dim":
            value = value._replace(widened_by=equation)
        elif _is_square(_result_shape(equation)):
            value = self._square(equation, operands, value)
        return [value] * len(equation.outvars)

    def _square(self, equation: Equation, operands: list[_Value], value: _Value) -> _Value:
        if equation.primitive.name == "dot_general":
            # With one example, any layer of width 1 has such a shape.
            is_product = all(operand.from_batch for operand in operands) and _result_shape(equation) != (1, 1)
            return value._replace(from_product=is_product)
        pairings = frozenset(self._new_pairings(equation, operands))
        pairings = pairings.union(*(operand.pairings for operand in operands))
        from_product = any(operand.from_product for operand in operands)
        if from_product:  # As in the squared distances |a|² + |b|² - 2 a @ b.T.
            self.meant.update(pairings)
        return value._replace(pairings=pairings, from_product=from_product)

    def _new_pairings(self, equation: Equation, operands: list[_Value]) -> list[AllPairs]:
        size = _result_shape(equation)[0]
        columns, vectors = [], []
        for shape, operand in zip(_operand_shapes(equation), operands, strict=True):
            if not operand.from_batch:
                continue
            is_widened_here = self._is_widened_for(equation, operand)
            if shape == (size,) and jaxprs.called_by(equation) is not None:
                vectors.append(operand)
            if shape == (1, size) and is_widened_here:
                vectors.append(operand)
            # `jnp.outer` adds both axes itself.
            if shape == (size, 1) and not (self._only_implicit and is_widened_here):
                columns.append(operand)
        for column in columns:
            if any(vector.from_model != column.from_model for vector in vectors):
                self.found.append(AllPairs(len(self.found), size, column.from_model))
                return self.found[-1:]
        return []

    def _is_widened_for(self, equation: Equation, operand: _Value) -> bool:
        widening = operand.widened_by
        if widening is None or len(_operand_shapes(widening)[0]) != 1:
            return False
        if not self._only_implicit:
            return True
        source = equation.source_info
        if "vmap" in str(source.name_stack):  # It adds axes too, and the user has asked for them.
            return False
        return source.traceback is not None and source.traceback is widening.source_info.traceback


def _result_shape(equation: Equation) -> tuple[int, ...]:
    """The shape of the first result. A call that is differentiated has its residuals after that."""
    if not equation.outvars:
        return ()
    return getattr(equation.outvars[0].aval, "shape", ())  # A token has none.


def _operand_shapes(equation: Equation) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in equation.invars]


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]
