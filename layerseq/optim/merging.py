"""Turns the jaxpr of an Optax update into a graph in which like equations of like parameters are one vertex.

Every value either belongs to one parameter, its *owner*, or is global. Equations that do the same to
the same inputs for several owners of one group become one `Vertex`, to be run once over the stacked rows.
On the way, it learns whether leaving a parameter out of the update has a sound meaning.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import type_of
from layerseq.compiler import Tokens
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr, called_by, types_of

# A fold combines one number of each parameter into a global one, as the sum in a global norm does.
FOLDS = frozenset({"add", "mul", "max", "min", "and", "or"})


class Select(NamedTuple):
    """Stands for an equation that picks the result of one branch of an inlined cond."""

    dtype: np.dtype


Operation = Equation | Select


@dataclasses.dataclass(eq=False)
class Vertex:
    """An input, a fold, or one equation for several owners."""

    kind: Literal["input", "rows", "global", "fold"]
    operation: Operation | jax.Array | str  # An input has its array here, and a fold its primitive's name.
    inputs: tuple["Output", ...] = ()
    owners: set[int] = dataclasses.field(default_factory=set)
    # Whether it depends on more than its owner's gradient, so that a zero gradient does not silence it.
    stateful: bool = False
    # Whether some parameter's numbers flow into it.
    tainted: bool = False


class Output(NamedTuple):
    """One output of a vertex, for one owner or for none."""

    vertex: Vertex
    number: int
    owner: int | None


@dataclasses.dataclass(eq=False)
class Counted:
    """A value that derives from a step count. It is computed for each owner that reads it."""

    operation: Operation | None = None  # None for the count itself
    inputs: Sequence["Operand"] = ()
    number: int = 0  # which output of the operation it is
    local: dict[int, Output] = dataclasses.field(default_factory=dict)


Operand = Output | Counted


class SharedCountError(Exception):
    """A step count reaches something that belongs to no single parameter."""


class StandInError(Exception):
    """An owner that stands for several reaches something that needs each of them."""


class MergedUpdate:
    """The vertices of one update, in an order in which they can run."""

    def __init__(self, group_of: Sequence[int], stands_for: Mapping[int, Sequence[int]]):
        self.group_of = group_of
        self.stands_for = stands_for  # owners that were traced in place of several
        self.vertices: list[Vertex] = []
        self.couples = False  # whether parameters' state is mixed in a way that cannot leave one out
        self.joins = False  # whether several parameters are laid end to end in one array
        self._known: dict[Hashable, Vertex] = {}
        self._tokens = Tokens()

    def input(self, array: jax.Array, owners: Sequence[int] = (), stateful: bool = False) -> Vertex:
        """A vertex for an array: global, or with one row per owner."""
        self.vertices.append(Vertex("input", array, (), set(owners), stateful, bool(owners)))
        return self.vertices[-1]

    def constant(self, array: jax.Array) -> Output:
        """The value of a literal or a captured array."""
        key = type_of(array), self._tokens.constant(array)
        if key not in self._known:
            self._known[key] = self.input(array)
        return Output(self._known[key], 0, None)

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Operand]) -> list[Operand]:
        """Adds a jaxpr's equations, and returns its outputs."""
        return Body.of(jaxpr).interpret(arguments, self._apply, self.constant)

    def _apply(self, equation: Equation, inputs: list[Operand]) -> Sequence[Operand]:
        inner = called_by(equation)
        if inner is not None:
            return self.inline(inner, inputs)
        if _is_scaling(equation) and type(inputs[1]) is Counted:
            return self.inline(jax.make_jaxpr(_times_inverse)(*types_of(equation.invars)), inputs)
        if equation.primitive.name != "cond" or equation.effects:
            return self._add(equation, inputs)
        return self._inline_cond(equation, inputs)

    def _inline_cond(self, equation: Equation, inputs: list[Operand]) -> list[Operand]:
        """Adds every branch, and selects each result. Left whole, a cond would tie all its parameters."""
        index, *operands = inputs
        branches = [self.inline(branch, operands) for branch in equation.params["branches"]]
        results = []
        for kind, *cases in zip(types_of(equation.outvars), *branches, strict=True):
            if len(set(cases)) == 1:
                results.append(cases[0])
            else:
                results.extend(self._add(Select(kind.dtype), [index, *cases]))
        return results

    def each(self, value: Output) -> list[Output]:
        """`value` for each owner that its own stands for."""
        if value.owner is None:
            return [value]
        return [value._replace(owner=owner) for owner in self.stands_for.get(value.owner, [value.owner])]

    def localised(self, value: Operand, owner: int | None) -> Output:
        """`value`, computed from the step count of `owner` if it derives from one."""
        if isinstance(value, Output):
            return value
        if owner is None:
            raise SharedCountError
        if owner not in value.local:
            if value.operation is None:
                raise SharedCountError
            inputs = [self.localised(operand, owner) for operand in value.inputs]
            value.local[owner] = self._merge(value.operation, inputs)[value.number]
        return value.local[owner]

    def _add(self, operation: Operation, inputs: Sequence[Operand]) -> Sequence[Operand]:
        """The results of an operation. One on step counts waits until an owner reads it."""
        known = [value for value in inputs if isinstance(value, Output)]
        if len(known) == len(inputs):
            return self._merge(operation, known)
        owners, owner = _owners_of(known)
        if not owners and not _has_effects(operation):
            return [Counted(operation, inputs, number) for number in _output_numbers(operation)]
        return self._merge(operation, [self.localised(value, owner) for value in inputs])

    def _merge(self, operation: Operation, inputs: Sequence[Output]) -> list[Output]:
        """The results of an operation, from the vertex of a like one if there is any."""
        effects = _has_effects(operation)
        owners, owner = _owners_of(inputs)

        name = _name_of(operation)
        if name in FOLDS and owners and _gives_numbers(operation):
            extends = any(value.vertex.kind == "fold" and value.vertex.operation == name for value in inputs)
            if extends or owner is None:
                fold = Vertex("fold", name, tuple(inputs), tainted=_is_float(operation))
                self.vertices.append(fold)
                return [Output(fold, 0, None)]

        stateful = any(value.vertex.stateful for value in inputs)
        self.couples |= len(owners) > 1 and stateful
        self.joins |= len(owners) > 1 and name == "concatenate"
        if effects:  # Each effect must happen, so it is merged with no other.
            owner = None
        if owner is None and not owners.isdisjoint(self.stands_for):
            raise StandInError
        key = self._key(operation, inputs, owner)
        vertex = self._known.get(key)
        if vertex is None or effects:
            tainted = _is_float(operation) and any(value.vertex.tainted for value in inputs)
            if owner is None:
                vertex = Vertex("global", operation, tuple(inputs), stateful=stateful, tainted=tainted)
            else:
                # A global array, such as noise, stays in a parameter's update when its gradient is zero.
                stateful |= _reads_global_array(operation, inputs)
                vertex = Vertex("rows", operation, tuple(inputs), stateful=stateful, tainted=tainted)
            self.vertices.append(vertex)
            self._known[key] = vertex
        if owner is not None:
            vertex.owners.update(self.stands_for.get(owner, [owner]))
        return [Output(vertex, number, owner) for number in _output_numbers(operation)]

    def _key(self, operation: Operation, inputs: Sequence[Output], owner: int | None) -> Hashable:
        """What the operations of one vertex have in common."""
        token: Hashable = operation
        if not isinstance(operation, Select):
            token = self._tokens.equation(operation, 0)
        if owner is None:
            return "global", token, tuple(inputs)
        sources = tuple((value.vertex, value.number) for value in inputs)
        # Step counts lie in one vector for all groups, and what is computed from them alone stays one.
        group = None if _gives_numbers(operation) else self.group_of[owner]
        return "rows", token, sources, group


def _owners_of(values: Sequence[Output]) -> tuple[set[int], int | None]:
    """The owners of some values, and the owner if there is just one."""
    owners = {value.owner for value in values if value.owner is not None}
    if len(owners) == 1:
        return owners, next(iter(owners))
    return owners, None


def _name_of(operation: Operation) -> str:
    if isinstance(operation, Select):
        return "select"
    return operation.primitive.name


def _gives_numbers(operation: Operation) -> bool:
    """Whether all results are known to be scalars."""
    if isinstance(operation, Select):
        return False
    return not any(kind.shape for kind in types_of(operation.outvars))


def _has_effects(operation: Operation) -> bool:
    return not isinstance(operation, Select) and bool(operation.effects)


def _output_numbers(operation: Operation) -> range:
    if isinstance(operation, Select):
        return range(1)
    return range(len(operation.outvars))


def _is_scaling(equation: Equation) -> bool:
    """Whether an equation divides an array by one number."""
    if equation.primitive.name != "div":
        return False
    array, number = types_of(equation.invars)
    return array.size > 1 and not number.shape and array.dtype == jnp.float32


def _times_inverse(array: jax.Array, number: jax.Array) -> jax.Array:
    """XLA divides in this way too, but takes each parameter's inverse in a kernel of its own."""
    return array * (1 / number)


def _is_float(operation: Operation) -> bool:
    if isinstance(operation, Select):
        return jnp.issubdtype(operation.dtype, jnp.inexact)
    return any(jnp.issubdtype(kind.dtype, jnp.inexact) for kind in types_of(operation.outvars))


def _reads_global_array(operation: Operation, inputs: Sequence[Output]) -> bool:
    if isinstance(operation, Select):
        return False
    pairs = zip(inputs, types_of(operation.invars), strict=True)
    return any(value.owner is None and kind.shape for value, kind in pairs)
