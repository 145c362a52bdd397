"""Finds, in a jaxpr, outputs and targets that broadcast into all pairs of examples.

`out - y` and `out - y[None, :]` give the same equations. But in the first, one call of `jax.numpy` both adds
the axis and subtracts, so the two equations have the very same traceback.
"""

from collections.abc import Sequence
from typing import NamedTuple

from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr

# The functions of `jax.numpy` that broadcast, and stay one equation.
_BROADCASTING_CALLS = frozenset(
    {"_where", "clip", "floor_divide", "hypot", "isclose", "logaddexp", "remainder", "_power"}
)


class AllPairs(NamedTuple):
    """An array (size, 1) that meets an array (size,)."""

    number: int
    size: int
    is_output_the_column: bool


class _Value(NamedTuple):
    """What is known of a value."""

    from_model: bool = False
    from_batch: bool = False
    widened_by: Equation | None = None  # the equation that made it, if that only added axes
    # These two last for as long as the value is a square matrix.
    pairings: frozenset[AllPairs] = frozenset()
    from_product: bool = False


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
            return [_Value()]
        called = jaxprs.called_by(equation)
        if called is not None and equation.params.get("name") not in _BROADCASTING_CALLS:
            return self.through(called, operands)
        value = _Value(
            from_model=any(operand.from_model for operand in operands),
            from_batch=any(operand.from_batch for operand in operands),
        )
        bodies = jaxprs.jaxprs_in(equation)
        if bodies and called is None:
            for body in bodies:
                self._enter(body, operands)
        elif name == "broadcast_in_dim":
            value = value._replace(widened_by=equation)
        elif _is_square(_result_shape(equation)):
            value = self._square(equation, operands, value)
        return [value] * len(equation.outvars)

    def _enter(self, body: Jaxpr, operands: list[_Value]) -> None:
        """Searches the body of a loop or a branch, which gets the last of the operands."""
        skipped = len(operands) - len(Body.of(body).invars)
        if skipped >= 0:
            self.through(body, operands[skipped:])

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
