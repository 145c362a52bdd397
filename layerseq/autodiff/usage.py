"""Finds which gradients are structurally zero, from the jaxpr of the backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, PyTree
from layerseq.autodiff import flags as fl
from layerseq.autodiff.flags import LIVE, OTHER, ZERO, Flag
from layerseq.upstream.jaxprs import (
    PRODUCTS,
    Body,
    Equation,
    Jaxpr,
    bind,
    called_by,
    contains,
    keeps_zeros,
    over_shards,
    scan_parts,
)
from layerseq.upstream.primitives import gate_p


def used_outputs(
    jaxpr: Jaxpr, cotangents: Sequence[jax.Array], rows: Sequence[int | None]
) -> list[bool | Array]:
    """Whether each of the first outputs of a pullback is used; for a pack of `rows[i]` rows, each row.

    An answer is a bool or a NumPy array if it is known now, and a JAX array if a Switch decides it.
    """

    def shaped(flags: Sequence[Flag]) -> list[Flag]:
        pairs = zip(flags, rows, strict=False)
        return [fl.collapse(flag) if count is None else fl.per_row(flag, count) for flag, count in pairs]

    live = [LIVE] * len(cotangents)
    levels = shaped(_static(jaxpr, live))
    answers = [level != ZERO for level in levels]
    if contains(jaxpr, _is_gate):
        gated: set[int] = set()

        def decide(constants: list[jax.Array], cotangents: list[jax.Array]) -> list[bool | Array]:
            body = Body.of(jaxpr)
            body = body._replace(constants=dict(zip(body.constants, constants, strict=True)))
            flags = shaped(_dynamic(body, live, cotangents)[0])
            gated.update(index for index, flag in enumerate(flags) if isinstance(flag, jax.Array))
            return [(a == OTHER) | ((a == LIVE) & (b == LIVE)) for a, b in zip(levels, flags, strict=True)]

        decided = jax.jit(decide)(list(jaxpr.consts), list(cotangents))  # jit drops all but the indices.
        for index in gated:
            if np.any(answers[index]):
                answers[index] = decided[index]
    return answers


def _is_gate(equation: Equation) -> bool:
    return equation.primitive is gate_p


def _static(jaxpr: Jaxpr, inputs: Sequence[Flag]) -> list[Flag]:
    """The levels of a jaxpr's outputs, whatever branches are taken."""
    return Body.of(jaxpr).interpret(
        inputs, _static_equation, lambda _: OTHER, lambda value: OTHER if np.any(np.asarray(value)) else ZERO
    )


def _static_equation(equation: Equation, flags: list[Flag]) -> list[Flag]:
    if (inner := called_by(equation)) is not None:
        return _static(inner, flags)
    if equation.primitive.name == "shard_map":  # A shard's rows are not the array's.
        return list(map(fl.collapse, _static(equation.params["jaxpr"], list(map(fl.collapse, flags)))))
    if equation.primitive.name == "cond":
        branches = [_static(branch, flags[1:]) for branch in equation.params["branches"]]
        return [fl.highest(column) for column in zip(*branches, strict=True)]
    if equation.primitive.name == "scan":
        return _static_scan(equation, flags)
    return fl.through_rows(equation, flags) or [_level(equation, flags)] * len(equation.outvars)


def _level(equation: Equation, flags: list[Flag]) -> int:
    levels = [int(fl.collapse(flag)) for flag in flags]
    if LIVE in levels:
        return LIVE
    # A custom rule may return a gradient that ignores the cotangent, so only a proven zero is unused.
    name = equation.primitive.name
    if (name in (*PRODUCTS, "mul") and ZERO in levels) or (name == "div" and levels[0] == ZERO):
        return ZERO
    if not keeps_zeros(equation):
        return OTHER
    dtypes = [getattr(atom.aval, "dtype", bool) for atom in equation.invars]
    floats = [
        level for level, dtype in zip(levels, dtypes, strict=True) if jnp.issubdtype(dtype, jnp.inexact)
    ]
    return max(floats, default=OTHER)


def _static_scan(equation: Equation, flags: list[Flag]) -> list[Flag]:
    """Follows the iterations one by one: the last layer of a run may be unused where the others are not."""
    constants, carry, sequences = (flags[part] for part in scan_parts(equation))
    carry = [fl.collapse(flag) for flag in carry]
    order = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
    seen: dict[tuple[Flag, ...], list[Flag]] = {}
    emitted: list[list[Flag]] = [[] for _ in order]
    for position in order:
        key = (*carry, *(fl.collapse(fl.row(flag, position)) for flag in sequences))
        if key not in seen:
            seen[key] = _static(equation.params["jaxpr"], [*constants, *key])
        carry, emitted[position] = [fl.collapse(f) for f in seen[key][: len(carry)]], seen[key][len(carry) :]
    return carry + [
        fl.stacked([row[i] for row in emitted]) for i in range(len(equation.outvars) - len(carry))
    ]


def _dynamic(
    body: Body, flags: Sequence[Flag], values: Sequence[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    """Runs a jaxpr with a flag beside each value: LIVE if the cotangent reaches it past every gate."""

    def apart(pairs: list[tuple[Flag, jax.Array]]) -> tuple[list[Flag], list[jax.Array]]:
        return [flag for flag, _ in pairs], [value for _, value in pairs]

    def apply(equation: Equation, inputs: list[tuple[Flag, jax.Array]]) -> Iterable[tuple[Flag, jax.Array]]:
        if not equation.outvars:  # It is an effect, which must not happen twice.
            return []
        return zip(*_dynamic_equation(equation, *apart(inputs)), strict=True)

    return apart(body.interpret(list(zip(flags, values, strict=True)), apply, lambda value: (ZERO, value)))


def _dynamic_equation(
    equation: Equation, flags: list[Flag], values: list[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    if equation.primitive is gate_p:
        return [_only_if(values[1], flags[0])], values[:1]
    if (inner := called_by(equation)) is not None:
        return _dynamic(Body.of(inner), flags, values)
    if equation.primitive.name == "shard_map" and contains(equation.params["jaxpr"], _is_gate):

        def inside(levels: list[Flag], values: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            flags, outputs = _dynamic(Body.of(equation.params["jaxpr"]), levels, values)
            return [jnp.asarray(fl.collapse(flag), jnp.int32) for flag in flags], outputs

        numbers = [jnp.asarray(fl.collapse(flag), jnp.int32) for flag in flags]
        levels, outputs = over_shards(equation, inside, numbers, values)
        return list(levels), outputs
    if equation.primitive.name == "scan":
        return _dynamic_scan(equation, flags, values)
    if equation.primitive.name == "cond":
        branches = equation.params["branches"]
        results = [_dynamic(Body.of(branch), flags[1:], values[1:]) for branch in branches]
        columns = [result[0] for result in results]
        if any(contains(branch, _is_gate) for branch in branches):
            # Branches share their residuals, so a gate in one that was not taken reads another's flag.
            columns = [
                [_only_if(values[0] == i, flag) for flag in column] for i, column in enumerate(columns)
            ]
        chosen = [jax.lax.select_n(values[0], *row) for row in zip(*(r[1] for r in results), strict=True)]
        return [fl.highest(row) for row in zip(*columns, strict=True)], chosen
    level = fl.highest([fl.collapse(flag) for flag in flags])
    return fl.through_rows(equation, flags) or [level] * len(equation.outvars), bind(equation, values)


def _only_if(condition: jax.Array, flag: Flag) -> Flag:
    return ZERO if type(flag) is int and flag == ZERO else jnp.where(condition, flag, ZERO)


def _dynamic_scan(
    equation: Equation, flags: list[Flag], values: list[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    jaxpr, length = equation.params["jaxpr"], equation.params["length"]
    if not (equation.effects or contains(jaxpr, _is_gate) or any(isinstance(f, jax.Array) for f in flags)):
        return [(level == LIVE) * LIVE for level in _static_scan(equation, flags)], bind(equation, values)
    constants, carried, scanned = scan_parts(equation)
    count = len(flags[carried])

    def levels_of(flags: Sequence[Flag]) -> list[jax.Array]:
        return [jnp.asarray(flag, jnp.int32) for flag in flags]

    def step(carry: PyTree, row: Any) -> Any:
        in_flags = [*flags[constants], *carry[0], *row[0]]
        inputs = [*values[constants], *carry[1], *row[1]]
        out_flags, out = _dynamic(Body.of(jaxpr), in_flags, inputs)
        kept = levels_of([fl.collapse(flag) for flag in out_flags[:count]])
        return (kept, out[:count]), (levels_of(out_flags[count:]), out[count:])

    start = levels_of([fl.collapse(flag) for flag in flags[carried]]), values[carried]
    rows = levels_of([fl.per_row(flag, length) for flag in flags[scanned]]), values[scanned]
    last, emitted = jax.lax.scan(step, start, rows, length, equation.params["reverse"])
    return last[0] + emitted[0], last[1] + emitted[1]
