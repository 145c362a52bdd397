"""Makes the checks in a program, such as a Switch's of its index, one of its results.

By itself a check calls Python when it fails. JAX keeps no program with such a callback in its compilation
cache, and an exception in one destroys donated arrays. So where layerseq runs a program, the first failure is
carried out through its loops and branches, and raised on the host. A check that lies out of reach, as in a
`shard_map`, keeps its callback.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import on_device, placed_as
from layerseq.errors import LayerseqError
from layerseq.rolling.tokens import Tokens
from layerseq.runtime.program import Program
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr
from layerseq.upstream.primitives import alarm_p

MakeError = Callable[[np.ndarray], LayerseqError]
# Two integers: the number of the first check that failed, from 1, and its detail. Zeros if none has failed.
Code = jax.Array


@functools.partial(jax.tree_util.register_dataclass, data_fields=["code"], meta_fields=["errors"])
@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the checks of one call found. It is a pytree, so a compiled function can return it."""

    code: Code
    errors: tuple[MakeError, ...]

    def failure(self) -> LayerseqError | None:
        """Waits for the call, and gives the error of its first failed check."""
        number, detail = jax.device_get(self.code.addressable_data(0))
        if not number:
            return None
        return self.errors[number - 1](detail)


def has_checks(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr has a check at any depth."""
    return jaxprs.contains(jaxpr, _is_check)


def call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Verdict]:
    """In a trace that will not be differentiated, the result of `function` and the verdict of its checks."""
    jaxpr, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    outputs, verdict = _evaluate(jaxpr, [])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), verdict


class Judged(NamedTuple):
    """A program whose last output is the code of a verdict."""

    program: Program
    errors: tuple[MakeError, ...]


def judged(program: Program, kept: tuple[int, ...]) -> Judged | None:
    """`program` with a verdict, or None if it has no checks.

    If one fails, its first outputs are the arguments with the numbers in `kept`, which may then be donated.
    """

    def make() -> Judged | None:
        if not has_checks(program.jaxpr):
            return None
        errors: list[MakeError] = []

        def function(*arrays: jax.Array) -> list[jax.Array]:
            outputs, verdict = _evaluate(program.jaxpr, arrays)
            errors.extend(verdict.errors)
            for position, number in enumerate(kept):
                old, new = arrays[number], outputs[position]
                outputs[position] = placed_as(_old_if_failed(verdict.code, old, new), old)
            return [*outputs, verdict.code]

        jaxpr = jax.make_jaxpr(function)(*program.jaxpr.in_avals)
        return Judged(Program(jaxpr, program._name, Tokens()), tuple(errors))

    return program.variant((Judged, kept), make)


def _old_if_failed(code: Code, old: jax.Array, new: jax.Array) -> jax.Array:
    chosen = jax.lax.select(code[0] != 0, on_device(old), on_device(new))
    return jaxprs.with_weak_type(chosen, jax.typeof(old))


def _is_check(equation: Equation) -> bool:
    return equation.primitive is alarm_p and "error" in equation.params


def _evaluate(jaxpr: Jaxpr, arguments: Sequence[jax.Array]) -> tuple[list[jax.Array], Verdict]:
    carrier = _Carrier()
    outputs, code = carrier.run(jaxpr, arguments, jnp.zeros(2, int))
    return outputs, Verdict(code, tuple(carrier.errors))


class _Carrier:
    """Evaluates jaxprs, with a code that passes through every equation that holds a check."""

    def __init__(self) -> None:
        self.errors: list[MakeError] = []
        self._mesh = jax.sharding.get_abstract_mesh()

    def run(self, jaxpr: Jaxpr, arguments: Sequence[jax.Array], code: Code) -> tuple[list[jax.Array], Code]:
        def apply(equation: Equation, inputs: list[jax.Array]) -> list[jax.Array]:
            nonlocal code
            if not self._is_in_reach(equation):
                return jaxprs.bind(equation, inputs)
            outputs, code = self._apply(equation, inputs, code)
            return outputs

        outputs = Body.of(jaxpr).interpret(arguments, apply)
        return outputs, code

    def _is_in_reach(self, equation: Equation) -> bool:
        if not jaxprs.matches(equation, _is_check):
            return False
        with equation.ctx.manager:  # Values of two meshes cannot meet in one operation.
            return jax.sharding.get_abstract_mesh() == self._mesh

    def _apply(self, equation: Equation, inputs: list[jax.Array], code: Code) -> tuple[list[jax.Array], Code]:
        name, params = equation.primitive.name, equation.params
        if _is_check(equation):
            return inputs[:1], self._note(params["error"], inputs[0], inputs[1], code)
        if name == "scan":
            return self._scan(equation, inputs, code)
        if name == "while":
            return self._while(equation, inputs, code)
        if name == "cond" and jaxprs.bodies_of(equation):
            branches = [functools.partial(self.run, branch) for branch in params["branches"]]
            return jax.lax.switch(inputs[0], branches, inputs[1:], code)
        called = jaxprs.called_by(equation)
        has_shardings = name == "jit" and not jaxprs.bodies_of(equation)
        if called is None or has_shardings:
            return jaxprs.bind(equation, inputs), code
        if params.get("differentiated") and params["prevent_cse"]:  # As JAX lowers a recomputation.
            inputs = jax.lax.optimization_barrier(inputs)
        return self.run(called, inputs, code)

    def _note(self, error: MakeError, failed: jax.Array, detail: jax.Array, code: Code) -> Code:
        self.errors.append(error)
        # Under vmap, several examples may have failed, and the error names one.
        details = jnp.where(failed, jnp.asarray(detail).astype(code.dtype), jnp.iinfo(code.dtype).min)
        own = jnp.array([len(self.errors), details.max(initial=jnp.iinfo(code.dtype).min)], code.dtype)
        return jnp.where(jnp.any(failed) & (code[0] == 0), own, code)

    def _scan(self, equation: Equation, inputs: list[jax.Array], code: Code) -> tuple[list[jax.Array], Code]:
        params = equation.params
        constants, start, rows = (inputs[part] for part in jaxprs.scan_parts(equation))

        def step(state: tuple[list[jax.Array], Code], row: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
            carry, code = state
            outputs, code = self.run(params["jaxpr"], constants + carry + row, code)
            return (outputs[: len(carry)], code), outputs[len(carry) :]

        options = params["length"], params["reverse"], params["unroll"]
        (last, code), emitted = jax.lax.scan(step, (start, code), rows, *options)
        return last + emitted, code

    def _while(self, equation: Equation, inputs: list[jax.Array], code: Code) -> tuple[list[jax.Array], Code]:
        params = equation.params
        if params["cond_jaxpr"].out_avals[0].shape:  # vmap made it, and `while_loop` takes no such test.
            return jaxprs.bind(equation, inputs), code
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def goes_on(state: tuple[list[jax.Array], Code]) -> jax.Array:
            return jaxprs.evaluate(params["cond_jaxpr"], inputs[:first] + state[0])[0]

        def step(state: tuple[list[jax.Array], Code]) -> tuple[list[jax.Array], Code]:
            return self.run(params["body_jaxpr"], inputs[first:second] + state[0], state[1])

        return jax.lax.while_loop(goes_on, step, (inputs[second:], code))
