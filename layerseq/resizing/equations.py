"""A jaxpr as one flat list of equations ("steps"), so that the rules for axes need not know control flow.

Calls, branches and loop bodies are inlined, and each value gets a number. Control flow leaves three steps
that are no JAX primitives: `join`, whose operands and result are one value in different iterations or
branches, and `row` and `rows`, which slice the inputs of a scan and stack its outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from layerseq.arrays import Shape
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr

Axis = tuple[int, int]  # a value, and one of its axes


class LayerMark(str):
    """The name of a `jax.named_scope` that is the path of a layer."""


class FlatStep(NamedTuple):
    """One equation, with the numbers of its operands and results."""

    name: str
    params: Mapping[str, Any]
    inputs: list[int]
    outputs: list[int]
    layer: str  # the innermost `LayerMark`


class Steps:
    """The steps of a jaxpr. Its arguments are the first values."""

    def __init__(self, jaxpr: Jaxpr):
        self.shapes: list[Shape] = []
        self.steps: list[FlatStep] = []
        self.constants: dict[int, Any] = {}
        self._layer = ""
        self.results = self._open(jaxpr, self._like(Body.of(jaxpr).invars))

    def size(self, axis: Axis) -> int:
        """The length of an axis."""
        return self.shapes[axis[0]][axis[1]]

    def _new(self, shape: Shape) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _like(self, atoms: Sequence[jaxprs.Atom]) -> list[int]:
        return [self._new(getattr(atom.aval, "shape", ())) for atom in atoms]  # A token has no shape.

    def _constant(self, array: Any) -> int:
        value = self._new(getattr(array, "shape", ()))
        self.constants[value] = array
        return value

    def _own(self, name: str, inputs: Sequence[int], shape: Shape) -> int:
        output = self._new(shape)
        self.steps.append(FlatStep(name, {}, list(inputs), [output], self._layer))
        return output

    def _join(self, *values: int) -> int:
        return self._own("join", values, self.shapes[values[0]])

    def _open(self, jaxpr: Jaxpr, arguments: Sequence[int]) -> list[int]:
        return Body.of(jaxpr).interpret(arguments, self._apply, self._constant)

    def _apply(self, equation: Equation, inputs: list[int]) -> list[int]:
        outer = self._layer
        marks = jaxprs.scopes_of(equation, LayerMark)
        if marks:
            self._layer = marks[-1]
        outputs = self._outputs(equation, inputs)
        self._layer = outer
        return outputs

    def _outputs(self, equation: Equation, inputs: list[int]) -> list[int]:
        name, params = equation.primitive.name, equation.params
        called = jaxprs.called_by(equation)
        if called is not None:
            return self._open(called, inputs)
        if name == "cond":
            branches = [self._open(branch, inputs[1:]) for branch in params["branches"]]
            return [self._join(*values) for values in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while":
            return self._while(equation, inputs)
        outputs = self._like(equation.outvars)
        self.steps.append(FlatStep(name, params, inputs, outputs, self._layer))
        return outputs

    def _scan(self, equation: Equation, inputs: list[int]) -> list[int]:
        constants, start, stacks = (inputs[part] for part in control_flow.scan_parts(equation))
        rows = [self._own("row", [stack], self.shapes[stack][1:]) for stack in stacks]
        last, emitted = self._loop(equation.params["jaxpr"], constants, start, rows)
        length = equation.params["length"]
        return last + [self._own("rows", [row], (length, *self.shapes[row])) for row in emitted]

    def _while(self, equation: Equation, inputs: list[int]) -> list[int]:
        body, skipped, carried = control_flow.loop_parts(equation)
        operands = inputs[skipped:]
        last, _ = self._loop(body, operands[: carried.start], operands[carried], [])
        self._open(equation.params["cond_jaxpr"], inputs[:skipped] + last)
        return last

    def _loop(
        self, jaxpr: Jaxpr, constants: list[int], start: list[int], rows: list[int]
    ) -> tuple[list[int], list[int]]:
        """The last carry, and the body's other results."""
        body = Body.of(jaxpr)
        carry = []
        for position, value in enumerate(start):
            # Flax carries weights that the body only reads. They keep their numbers, so that
            # they are still recognised as the model's arrays.
            if body.invars[len(constants) + position] is body.outvars[position]:
                carry.append(value)
            else:
                carry.append(self._join(value))
        results = self._open(jaxpr, constants + carry + rows)
        last = [self._join(*pair) for pair in zip(carry, results, strict=False)]
        return last, results[len(carry) :]
