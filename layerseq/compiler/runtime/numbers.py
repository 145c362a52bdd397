"""Makes a jaxpr's Python numbers an argument, so that a sweep over a rate or a loss weight compiles once.

The rule depends on the jaxpr alone, and never on what ran before. Equal numbers from one place in the source
share an entry: with an entry for each use, a small step compiled 1.8 times slower. Those from different
places do not, or a rate that happened to equal the decay would get a program of its own.
"""

import collections
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr

# An operand: the id of its equation, and its position there.
Use = tuple[int, int]
# Where a number lies: which vector, and the position in that.
Entry = tuple[int, int]

_ARITHMETIC = jaxprs.ELEMENTWISE | {"clamp", "cos", "eq", "ge", "gt", "le", "log", "lt", "ne", "sin"}


def lifted(jaxpr: Jaxpr) -> tuple[Jaxpr, tuple[np.ndarray, ...]]:
    """The jaxpr with further last inputs in place of its floats, and those: a vector for each dtype.

    It must not be differentiated. A float that is out of reach, as in a custom rule, stays a literal.
    """
    finder = _Finder()
    if not finder.read(jaxpr):
        return jaxpr, ()
    vectors = tuple(np.array(values, dtype) for dtype, values in finder.values.items())
    return _with_arguments(jaxpr, finder, vectors), vectors


class _Finder:
    def __init__(self) -> None:
        self.values: dict[np.dtype, list[np.ndarray]] = collections.defaultdict(list)
        self.entries: dict[Use, Entry] = {}
        self.holders: set[int] = set()  # the ids of the equations that have some in their bodies
        self._known: dict[Hashable, Entry] = {}
        self._has_any: dict[int, bool] = {}  # by the id of a jaxpr, which many equations may share

    def read(self, jaxpr: Jaxpr) -> bool:
        """Tells whether the jaxpr has a number."""
        if id(jaxpr) not in self._has_any:
            # Each equation must be read, so `any` may not stop at the first.
            answers = [self._read_equation(equation) for equation in Body.of(jaxpr).pruned().eqns]
            self._has_any[id(jaxpr)] = any(answers)
        return self._has_any[id(jaxpr)]

    def _read_equation(self, equation: Equation) -> bool:
        positions = [number for number in _open_positions(equation) if _varies(equation.invars[number])]
        for position in positions:
            self.entries[id(equation), position] = self._entry(equation, position)
        for body in _bodies(equation):
            if self.read(body):
                self.holders.add(id(equation))
        return bool(positions) or id(equation) in self.holders

    def _entry(self, equation: Equation, position: int) -> Entry:
        literal = equation.invars[position]
        assert type(literal) is Literal
        value = np.asarray(literal.val, jaxprs.types_of([literal])[0].dtype)
        # A derivative has the source of its operation, and the seed 1.0 of its own.
        role = equation.primitive.name, position, tuple(type(atom) is Literal for atom in equation.invars)
        key = jaxprs.source_of(equation), role, value.dtype, value.tobytes()
        if key not in self._known:
            vector = self.values[value.dtype]
            self._known[key] = list(self.values).index(value.dtype), len(vector)
            vector.append(value)
        return self._known[key]


def _open_positions(equation: Equation) -> Sequence[int]:
    name = equation.primitive.name
    if name == "pow":  # XLA has quick forms for known exponents.
        return (0,)
    if name in _ARITHMETIC or name in ("scan", "while", "cond") or jaxprs.called_by(equation) is not None:
        return range(len(equation.invars))
    return ()


def _varies(atom: jaxprs.Atom) -> bool:
    """Zero and infinity are structure: XLA drops what they multiply or mask."""
    if type(atom) is not Literal:
        return False
    (kind,) = jaxprs.types_of([atom])
    is_float = not kind.shape and jnp.issubdtype(kind.dtype, jnp.floating)
    return bool(is_float and atom.val != 0 and np.isfinite(float(atom.val)))


def _bodies(equation: Equation) -> Sequence[Jaxpr]:
    """The jaxprs in an equation that may have the user's numbers. Those in JAX's own functions are fixed."""
    name = equation.primitive.name
    if name in jaxprs.CUSTOM_RULES or (name == "jit" and jaxprs.is_jaxs_own(equation.params["jaxpr"])):
        return ()
    return control_flow.final_bodies_of(equation)


def _with_arguments(jaxpr: Jaxpr, numbers: _Finder, vectors: tuple[np.ndarray, ...]) -> Jaxpr:
    def function(inputs: list[jax.Array], vectors: tuple[jax.Array, ...]) -> list[jax.Array]:
        scalars = {
            (number, row): jax.lax.index_in_dim(vector, row, keepdims=False)
            for number, vector in enumerate(vectors)
            for row in range(len(vector))
        }

        def apply(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
            for position, kind in enumerate(jaxprs.types_of(equation.invars)):
                entry = numbers.entries.get((id(equation), position))
                if entry is not None:
                    operands[position] = jaxprs.with_weak_type(scalars[entry], kind)
            if id(equation) not in numbers.holders:
                return jaxprs.bind(equation, operands)
            return control_flow.with_final_bodies(equation, evaluate, operands)

        def evaluate(body: Jaxpr, inputs: list[jax.Array]) -> list[jax.Array]:
            return Body.of(body).pruned().interpret(inputs, apply)

        return evaluate(jaxpr, inputs)

    return jax.make_jaxpr(function)(jaxprs.types_of(Body.of(jaxpr).invars), vectors)
