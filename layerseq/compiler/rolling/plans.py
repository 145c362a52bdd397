"""A jaxpr as a list of steps over numbered values, and the plans that are made of them."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from jax.extend.core import Literal

from layerseq.compiler.rolling.flow import Dataflow, Masks, Seeds, masks_of
from layerseq.compiler.rolling.scope import LayerScope
from layerseq.compiler.rolling.tokens import Tokens, constant_key
from layerseq.packing import Remat
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import ArrayType, Atom, Body, Equation, Jaxpr

Value = int


class Step(NamedTuple):
    """One equation. Steps with the same token do the same to their inputs."""

    equation: Equation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    token: int
    layers: tuple[LayerScope, ...]  # those that it lies in, outermost first
    sources: Masks  # of each input, if they are followed
    sinks: Masks  # of each output, likewise


class Carry(NamedTuple):
    """An `argument` of the body that is `source` of `len(first)` repeats ago."""

    argument: Value
    first: tuple[Value, ...]
    source: Value


class Scan(NamedTuple):
    """Repeats of `body`. A column has one value for each repeat."""

    body: "list[Stage]"
    repeats: int
    carries: list[Carry]
    rows: dict[Value, tuple[Value, ...]]  # the column that feeds each argument
    emitted: dict[Value, tuple[Value, ...]]  # the column that each value of the body stands for
    last: dict[Value, Value]  # values of the last repeat, by the argument of the carry that ends with them
    remat: Remat


class Checkpoint(NamedTuple):
    """Steps that the backward pass computes again."""

    body: "list[Stage]"
    outputs: list[Value]
    remat: Remat


class Nested(NamedTuple):
    """Control flow with something to roll inside."""

    step: Step
    bodies: "list[Plan]"


Stage = Step | Scan | Checkpoint | Nested


class Values:
    """The values of one jaxpr. Equal constants are one value."""

    def __init__(self, jaxpr: Jaxpr, tokens: Tokens, order: int, flow: Dataflow, seeds: Seeds):
        body = Body.of(jaxpr)
        self.types: list[ArrayType] = []
        self.constants: dict[Value, Any] = {}
        # By variable. A constant is there by its contents, and by its id, so that it is hashed only once.
        self._numbers: dict[Hashable, Value] = {}
        self._captured = body.constants
        self.inputs = [self._value(variable) for variable in body.invars]
        body = body.pruned()
        sources = flow.sources(body, seeds.sources, seeds.captured)
        sinks = flow.sinks(body, seeds.sinks)
        # What is given, as opposed to computed: parameters, above all.
        self.given = set(self.inputs)
        varied = set(self.inputs if seeds.by_inputs else ())
        self.steps: list[Step] = []
        numbers: dict[Hashable, int] = {}
        for equation in body.eqns:
            inputs = tuple(map(self._value, equation.invars))
            outputs = tuple(map(self._value, equation.outvars))
            layers = jaxprs.scopes_of(equation, LayerScope)
            is_unstack = equation.primitive.name == "unstack"
            if is_unstack and (inputs[0] in self.given or inputs[0] in self.constants):
                self.given.update(outputs)
                if inputs[0] in varied:
                    varied.update(outputs)
            # A scan has one derivative for all its repeats. So a frozen layer, or one that the loss does not
            # reach, is unlike the others: it must not pay for theirs, nor multiply their zeros by its
            # infinities.
            entering = masks_of(equation.invars, sources) if sources else ()
            leaving = masks_of(equation.outvars, sinks) if sinks else ()
            key = (
                tokens.equation(equation, order),
                tuple([(self.types[value], value in varied) for value in inputs]),
                tuple([(layer.fold.pack, id(layer.fold.remat)) for layer in layers]),
                entering,
                leaving,
            )
            token = numbers.setdefault(key, len(numbers))
            self.steps.append(Step(equation, inputs, outputs, token, layers, entering, leaving))
        self.outputs = [self._value(atom) for atom in body.outvars]

    def new(self, kind: ArrayType) -> Value:
        """A value that no step has yet."""
        self.types.append(kind)
        return len(self.types) - 1

    def _value(self, atom: Atom) -> Value:
        kind = cast(ArrayType, atom.aval)
        if type(atom) is not Literal and atom not in self._captured:
            if atom not in self._numbers:
                self._numbers[atom] = self.new(kind)
            return self._numbers[atom]
        constant = atom.val if type(atom) is Literal else self._captured[atom]
        if id(constant) not in self._numbers or self.types[self._numbers[id(constant)]] != kind:
            key = kind, constant_key(constant)
            if key not in self._numbers:
                self._numbers[key] = self.new(kind)
                self.constants[self._numbers[key]] = constant
            self._numbers[id(constant)] = self._numbers[key]
        return self._numbers[id(constant)]


class Plan(NamedTuple):
    """How to compute a jaxpr."""

    values: Values
    stages: list[Stage]

    @property
    def is_plain(self) -> bool:
        """Whether it is the jaxpr's own steps, and nothing else."""
        return all(type(stage) is Step for stage in self.stages)
