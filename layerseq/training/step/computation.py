"""`Computation`: what a trace computes, in a form that another process on another machine can compare.

Each result is named by its operation and its operands, all the way down. So the order of the equations does
not count, and neither does anything that no result depends on, such as a metric or a print.
"""

import collections
import enum
import functools
import hashlib
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.compiler import Tokens
from layerseq.training.data.sketch import Sketch, all_match, from_json, sketch_of
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr
from layerseq.upstream.traces import is_tracer

_SAMPLED_NUMBERS = 1 << 16  # of each captured array
_ROUNDING = 1e-6  # as a part of a single float, which the script may have computed
_MOST_SHOWN = 3
# Operations and parameters that say where or how something is computed, and not what.
_PASSING_ON = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint"}
)
_UNCOUNTED = ("mesh", "precision", "sharding", "unroll", "weak_type")


class Computation(NamedTuple):
    """The operations as a hash. The numbers and arrays in them are kept apart, to allow for rounding."""

    digest: str
    operations: dict[str, int]  # how often each occurs, for messages
    constants: list[Sketch]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Computation":
        terms = _Terms()
        inputs = [terms.add(f"input {n} {_type_text(kind)}") for n, kind in enumerate(jaxpr.in_avals)]
        return terms.computation(terms.through(jaxpr, inputs))

    @classmethod
    def from_json(cls, items: Sequence[Any] | None) -> "Computation | None":
        if items is None:
            return None
        digest, operations, constants = items
        return cls(digest, operations, from_json(constants))

    def difference(self, saved: "Computation") -> str | None:
        """Words that follow "the loss", on how it differs from the saved one; None if it does not."""
        if self.digest == saved.digest and all_match(self.constants, saved.constants):
            return None
        changes = []
        ours, theirs = collections.Counter(self.operations), collections.Counter(saved.operations)
        for word, names in (("more", ours - theirs), ("fewer", theirs - ours)):
            if names:
                changes.append(f"{word} operations ({', '.join(sorted(names)[:_MOST_SHOWN])})")
        new, old = _only_in(self.constants, saved.constants), _only_in(saved.constants, self.constants)
        if any(not _is_number(sketch) for sketch in new):
            changes.append("other values in a fixed array")
        now, before = _numbers_in(new), _numbers_in(old)
        if now and before:
            changes.append(f"{now} where it had {before}")
        elif now or before:
            changes.append(f"{'gained' if now else 'lost'} the number {now or before}")
        return f"has {', and has '.join(changes)}" if changes else "computes something else"


def _only_in(ours: list[Sketch], theirs: list[Sketch]) -> list[Sketch]:
    """The first few constants that the others lack."""
    lacking = (sketch for sketch in ours if not any(map(sketch.matches, theirs)))
    return list(itertools.islice(lacking, _MOST_SHOWN))


def _is_number(sketch: Sketch) -> bool:
    return len(sketch.sums) == 1


def _numbers_in(sketches: list[Sketch]) -> str:
    return ", ".join(f"{sketch.sums[0]:.7g}" for sketch in sketches if _is_number(sketch))


class _Terms:
    """Numbers each distinct term, which is a label and the numbers of its operands."""

    def __init__(self) -> None:
        self._terms: list[tuple[str, tuple[int, ...]]] = []
        self._numbers: dict[Hashable, int] = {}
        self._constants: dict[int, Any] = {}  # by the number of the term
        self._tokens = Tokens()

    def add(self, label: str, *operands: int, key: Hashable = None) -> int:
        number = self._numbers.setdefault((label, operands, key), len(self._terms))
        if number == len(self._terms):
            self._terms.append((label, operands))
        return number

    def through(self, jaxpr: Jaxpr, inputs: Sequence[int], follows_rules: bool = True) -> list[int]:
        """The outputs of a jaxpr. Any inputs beyond the given ones are its own, as those of a loop's body."""
        body = Body.of(jaxpr).pruned()
        own = enumerate(jaxprs.types_of(body.invars[len(inputs) :]))
        inputs = [*inputs, *(self.add(f"argument {n} {_type_text(kind)}") for n, kind in own)]
        return body.interpret(inputs, functools.partial(self._apply, follows_rules), self._constant)

    def _constant(self, value: Any) -> int:
        if is_tracer(value) or jaxprs.is_concrete_reference(value):
            return self.add("unknown")
        number = self.add(f"constant {_type_text(jax.typeof(value))}", key=self._tokens.constant(value))
        self._constants[number] = value
        return number

    def _apply(self, follows_rules: bool, equation: Equation, operands: list[int]) -> list[int]:
        if _passes_on(equation):
            return operands
        called = jaxprs.called_by(equation)
        if called is not None:
            outputs = self.through(called, operands, follows_rules)
            derivative = self._custom_derivative(equation, operands) if follows_rules else []
            return [
                self.add("derivative rule", output, *derivative) if derivative else output
                for output in outputs
            ]
        params = {name: value for name, value in equation.params.items() if not name.endswith(_UNCOUNTED)}
        bodies = [n for body in jaxprs.jaxprs_in(equation) for n in self.through(body, (), follows_rules)]
        term = self.add(f"{equation.primitive.name} {_text(sorted(params.items()))}", *operands, *bodies)
        return [self.add(f"result {n}", term) for n in range(len(equation.outvars))]

    def _custom_derivative(self, equation: Equation, operands: list[int]) -> list[int]:
        if equation.primitive.name not in jaxprs.CUSTOM_RULES:
            return []
        self._tokens.equation(equation, order=1)
        rule = self._tokens.traced_rule(equation)
        return [] if rule is None else self.through(rule.jaxpr, operands, follows_rules=False)

    def computation(self, outputs: Sequence[int]) -> Computation:
        """Lists the terms that these depend on, numbered anew in the order in which they are met."""
        numbers = {term: n for n, term in enumerate(dict.fromkeys(outputs))}
        met = list(numbers)
        lines = [str([numbers[term] for term in outputs])]
        for term in met:  # The list grows as it is read.
            label, operands = self._terms[term]
            for operand in operands:
                if operand not in numbers:
                    numbers[operand] = len(met)
                    met.append(operand)
            lines.append(f"{label} {[numbers[operand] for operand in operands]}")
        names = collections.Counter(self._terms[term][0].partition(" ")[0] for term in met)
        return Computation(
            digest=hashlib.sha256("\n".join(lines).encode()).hexdigest(),
            operations={
                name: n
                for name, n in names.items()
                if name not in ("argument", "constant", "input", "result")
            },
            constants=[_sketch(self._constants[term]) for term in met if term in self._constants],
        )


def _passes_on(equation: Equation) -> bool:
    if equation.primitive.name == "convert_element_type":  # It may change only the sharding or the weak type.
        before, after = jaxprs.types_of([*equation.invars, *equation.outvars])
        return before.dtype == after.dtype
    return equation.primitive.name in _PASSING_ON


def _sketch(value: Any) -> Sketch:
    kind = jax.typeof(value)
    if kind.shape or not (
        jnp.issubdtype(kind.dtype, jnp.floating) or jnp.issubdtype(kind.dtype, jnp.integer)
    ):
        return sketch_of(value if isinstance(value, jax.Array) else np.asarray(value), _SAMPLED_NUMBERS)
    number = float(value)
    is_rounded = jnp.issubdtype(kind.dtype, jnp.floating) and np.isfinite(number)
    return Sketch([], [number], _ROUNDING * abs(number) if is_rounded else 0.0)


def _type_text(kind: Any) -> str:
    return f"{kind.dtype}{list(kind.shape)}"


def _text(value: object) -> str:
    """A parameter of an equation. Of an object, only the class is the same in each process."""
    if isinstance(value, tuple | list):
        return f"({' '.join(map(_text, value))})"
    if isinstance(value, set | frozenset):
        return _text(sorted(map(_text, value)))
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int | float | str | np.generic | np.dtype | None):
        return str(value)
    return type(value).__name__
