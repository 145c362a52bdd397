"""Turns the jaxpr of an Optax update into a graph in which like equations of like parameters are one node.

Every value either belongs to one parameter, its *owner*, or is global. Equations that do the same to
the same inputs for several owners of one group become one `Node`, to be run once over the stacked rows.
On the way, the program learns whether leaving a parameter out of the update has a sound meaning.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import type_of
from layerseq.rolling.tokens import Tokens, constant_key
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr, called_by, types_of

FOLDS = frozenset({"add", "mul", "max", "min", "and", "or"})


class Select(NamedTuple):
    """Stands for an equation that picks the result of one branch of an inlined cond."""

    dtype: Any


Operation = Any  # An equation or a `Select`.


@dataclasses.dataclass(eq=False)
class Node:
    """An input, a fold, or one equation for several owners."""

    kind: str  # "input", "rows", "global" or "fold"
    operation: Any  # an input's array, an equation, a `Select`, or a fold's primitive name
    inputs: tuple["Value", ...] = ()
    owners: set[int] = dataclasses.field(default_factory=set)
    # Whether it depends on more than its owner's gradient, so that a zero gradient does not silence it.
    stateful: bool = False
    # Whether some parameter's numbers flow into it.
    tainted: bool = False


class Value(NamedTuple):
    """One output of a node, for one owner or for none."""

    node: Node
    output: int
    owner: int | None


@dataclasses.dataclass(eq=False)
class Counted:
    """A value that derives from a step count. It is computed for each owner that reads it."""

    equation: Operation = None
    inputs: Sequence["Operand"] = ()
    output: int = 0
    local: dict[int, Value] = dataclasses.field(default_factory=dict)


Operand = Value | Counted


class SharedCountError(Exception):
    """A step count reaches something that belongs to no single parameter."""


class StandInError(Exception):
    """An owner that stands for several reaches something that needs each of them."""


class Program:
    """The nodes of one update, in an order in which they can run."""

    def __init__(self, group_of: Sequence[int], stands_for: Mapping[Any, Sequence[int]]):
        self.group_of = group_of
        self.stands_for = stands_for  # owners that were traced in place of several
        self.nodes: list[Node] = []
        self.couples = False  # whether parameters' state is mixed in a way that cannot leave one out
        self.joins = False  # whether several parameters are laid end to end in one array
        self._known: dict[Hashable, Node] = {}
        self._tokens = Tokens()

    def input(self, array: jax.Array, owners: Sequence[int] = (), stateful: bool = False) -> Node:
        """A node for an array: global, or with one row per owner."""
        self.nodes.append(Node("input", array, (), set(owners), stateful, bool(owners)))
        return self.nodes[-1]

    def constant(self, array: jax.Array) -> Value:
        """The value of a literal or a captured array."""
        key = type_of(array), constant_key(array)
        if key not in self._known:
            self._known[key] = self.input(array)
        return Value(self._known[key], 0, None)

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[Operand]) -> list[Operand]:
        """Adds a jaxpr's equations, and returns its outputs."""
        return Body.of(jaxpr).interpret(arguments, self._apply, self.constant)

    def _apply(self, equation: Equation, inputs: list[Operand]) -> list[Operand]:
        if (inner := called_by(equation)) is not None:
            return self.inline(inner, inputs)
        if _is_scaling(equation) and type(inputs[1]) is Counted:
            return self.inline(jax.make_jaxpr(_times_inverse)(*types_of(equation.invars)), inputs)
        if equation.primitive.name != "cond" or equation.effects:
            return self._add(equation, inputs)
        branches = [self.inline(branch, inputs[1:]) for branch in equation.params["branches"]]
        return [
            cases[0] if len(set(cases)) == 1 else self._add(Select(kind.dtype), [inputs[0], *cases])[0]
            for kind, *cases in zip(types_of(equation.outvars), *branches, strict=True)
        ]

    def each(self, value: Value) -> list[Value]:
        """`value` for each owner that its own stands for."""
        return [value._replace(owner=owner) for owner in self.stands_for.get(value.owner, [value.owner])]

    def localised(self, value: Operand, owner: int | None) -> Value:
        """`value`, computed from the step count of `owner` if it derives from one."""
        if isinstance(value, Value):
            return value
        if owner is None or (value.equation is None and owner not in value.local):
            raise SharedCountError
        if owner not in value.local:
            inputs = [self.localised(part, owner) for part in value.inputs]
            value.local[owner] = self._add(value.equation, inputs)[value.output]
        return value.local[owner]

    def _add(self, equation: Operation, inputs: list[Any]) -> list[Any]:
        is_select = type(equation) is Select
        outputs = range(1 if is_select else len(equation.outvars))
        effects = not is_select and bool(equation.effects)
        owners = {value.owner for value in inputs if type(value) is Value} - {None}
        owner = next(iter(owners)) if len(owners) == 1 else None
        if any(type(value) is Counted for value in inputs):
            if not owners and not effects:
                return [Counted(equation, inputs, output) for output in outputs]
            inputs = [self.localised(value, owner) for value in inputs]

        name = "select" if is_select else equation.primitive.name
        if name in FOLDS and owners and not equation.outvars[0].aval.shape:
            extends = any(v.node.kind == "fold" and v.node.operation == name for v in inputs)
            if extends or owner is None:
                self.nodes.append(Node("fold", name, tuple(inputs), tainted=_is_float(equation)))
                return [Value(self.nodes[-1], 0, None)]

        stateful = any(value.node.stateful for value in inputs)
        self.couples |= len(owners) > 1 and stateful
        self.joins |= len(owners) > 1 and name == "concatenate"
        owner = None if effects else owner
        if owner is None and not owners.isdisjoint(self.stands_for):
            raise StandInError
        sources = inputs if owner is None else [(value.node, value.output) for value in inputs]
        operation = equation if is_select else self._tokens.equation(equation, 0)
        # Step counts lie in one vector for all groups, and what is computed from them alone stays one.
        is_number = not is_select and not any(out.aval.shape for out in equation.outvars)
        group = None if owner is None or is_number else self.group_of[owner]
        key = operation, tuple(sources), owner is None, group
        node = None if effects else self._known.get(key)
        if node is None:
            # A global array, such as noise, stays in a parameter's update when its gradient is zero.
            stateful |= owner is not None and not is_select and _reads_global_array(equation, inputs)
            tainted = _is_float(equation) and any(value.node.tainted for value in inputs)
            node = Node(
                "global" if owner is None else "rows", equation, tuple(inputs), set(), stateful, tainted
            )
            self.nodes.append(node)
            self._known[key] = node
        if owner is not None:
            node.owners.update(self.stands_for.get(owner, [owner]))
        return [Value(node, output, owner) for output in outputs]


def _is_scaling(equation: Equation) -> bool:
    """Whether an equation divides an array by one number."""
    if equation.primitive.name != "div":
        return False
    array, number = types_of(equation.invars)
    return array.size > 1 and not number.shape and array.dtype == jnp.float32


def _times_inverse(array: jax.Array, number: jax.Array) -> jax.Array:
    """XLA divides in this way too, but takes each parameter's inverse in a kernel of its own."""
    return array * (1 / number)


def _is_float(equation: Operation) -> bool:
    dtypes = [equation.dtype] if type(equation) is Select else [out.aval.dtype for out in equation.outvars]
    return any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)


def _reads_global_array(equation: Operation, inputs: Sequence[Value]) -> bool:
    return any(v.owner is None and atom.aval.shape for v, atom in zip(inputs, equation.invars, strict=True))
