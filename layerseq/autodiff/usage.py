"""Finds which gradients are structurally zero, from the jaxpr of the backward pass."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.autodiff import flags as fl
from layerseq.autodiff.flags import LIVE, OTHER, ZERO, Flag
from layerseq.upstream.control_flow import over_shards, propagate, scan_parts
from layerseq.upstream.jaxprs import PRODUCTS, Body, Equation, Jaxpr, bind, called_by, contains, keeps_zeros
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
            flags, _ = _dynamic(body, live, cotangents)
            flags = shaped(flags)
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
    return Body.of(jaxpr).interpret(inputs, _static_equation, lambda _: OTHER, _level_of_literal)


def _level_of_literal(value: jax.typing.ArrayLike) -> int:
    if np.any(np.asarray(value)):
        return OTHER
    return ZERO


def _static_equation(equation: Equation, flags: list[Flag]) -> list[Flag]:
    name = equation.primitive.name
    if name == "scan":  # Its repeats are followed one by one, which tells more than a fixed point.
        return _static_scan(equation, flags)
    if name == "shard_map":  # A shard's rows are not the array's.
        return _collapsed(_static(equation.params["jaxpr"], _collapsed(flags)))
    if name != "while":  # Only a custom rule can have one, and its flags by row would have no fixed point.
        inside = propagate(equation, flags, _static, lambda one, other: fl.highest([one, other]))
        if inside is not None:
            return inside.outputs
    return fl.through_rows(equation, flags) or [_level(equation, flags)] * len(equation.outvars)


def _collapsed(flags: Iterable[Flag]) -> list[Flag]:
    return [fl.collapse(flag) for flag in flags]


def _as_arrays(flags: Iterable[Flag]) -> list[jax.Array]:
    """Flags that pass through a scan or a `shard_map` are its operands, and need one dtype."""
    return [jnp.asarray(flag, jnp.int32) for flag in flags]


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
    carry = _collapsed(carry)
    count = len(carry)
    order = range(equation.params["length"])
    if equation.params["reverse"]:
        order = order[::-1]
    seen: dict[tuple[Flag, ...], list[Flag]] = {}
    emitted: list[list[Flag]] = [[] for _ in order]
    for position in order:
        key = (*carry, *(fl.collapse(fl.row(flag, position)) for flag in sequences))
        if key not in seen:
            seen[key] = _static(equation.params["jaxpr"], [*constants, *key])
        outputs = seen[key]
        carry = _collapsed(outputs[:count])
        emitted[position] = outputs[count:]
    stacks = [fl.stacked([row[index] for row in emitted]) for index in range(len(equation.outvars) - count)]
    return carry + stacks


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
        value, is_chosen = values
        return [_only_if(is_chosen, flags[0])], [value]
    inner = called_by(equation)
    if inner is not None:
        return _dynamic(Body.of(inner), flags, values)
    if equation.primitive.name == "shard_map" and contains(equation.params["jaxpr"], _is_gate):
        return _dynamic_shard_map(equation, flags, values)
    if equation.primitive.name == "scan":
        return _dynamic_scan(equation, flags, values)
    if equation.primitive.name == "cond":
        return _dynamic_cond(equation, flags, values)
    level = fl.highest(_collapsed(flags))
    output_flags = fl.through_rows(equation, flags) or [level] * len(equation.outvars)
    return output_flags, bind(equation, values)


def _only_if(condition: jax.Array, flag: Flag) -> Flag:
    if type(flag) is int and flag == ZERO:
        return ZERO
    return jnp.where(condition, flag, ZERO)


def _dynamic_shard_map(
    equation: Equation, flags: list[Flag], values: list[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    def inside(levels: list[Flag], values: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        flags, outputs = _dynamic(Body.of(equation.params["jaxpr"]), levels, values)
        return _as_arrays(_collapsed(flags)), outputs

    levels, outputs = over_shards(equation, inside, _as_arrays(_collapsed(flags)), values)
    return list(levels), outputs


def _dynamic_cond(
    equation: Equation, flags: list[Flag], values: list[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    index, *operands = values
    branches = equation.params["branches"]
    has_gate = any(contains(branch, _is_gate) for branch in branches)
    flags_by_branch = []
    outputs_by_branch = []
    for number, branch in enumerate(branches):
        own_flags, outputs = _dynamic(Body.of(branch), flags[1:], operands)
        if has_gate:
            # Branches share their residuals, so a gate in one that was not taken reads another's flag.
            own_flags = [_only_if(index == number, flag) for flag in own_flags]
        flags_by_branch.append(own_flags)
        outputs_by_branch.append(outputs)
    chosen = [jax.lax.select_n(index, *cases) for cases in zip(*outputs_by_branch, strict=True)]
    return [fl.highest(cases) for cases in zip(*flags_by_branch, strict=True)], chosen


class _Flagged(NamedTuple):
    """The carry or the rows of a scan, with a flag for each value."""

    flags: list[jax.Array]
    values: list[jax.Array]


def _dynamic_scan(
    equation: Equation, flags: list[Flag], values: list[jax.Array]
) -> tuple[list[Flag], list[jax.Array]]:
    jaxpr, length = equation.params["jaxpr"], equation.params["length"]
    has_traced_flag = any(isinstance(flag, jax.Array) for flag in flags)
    if not (equation.effects or has_traced_flag or contains(jaxpr, _is_gate)):
        # Nothing in it is decided at run time. Here a flag is LIVE or ZERO, so OTHER becomes ZERO.
        return [(level == LIVE) * LIVE for level in _static_scan(equation, flags)], bind(equation, values)
    constants, carried, scanned = scan_parts(equation)
    count = len(flags[carried])

    def step(carry: _Flagged, row: _Flagged) -> tuple[_Flagged, _Flagged]:
        input_flags = [*flags[constants], *carry.flags, *row.flags]
        inputs = [*values[constants], *carry.values, *row.values]
        output_flags, outputs = _dynamic(Body.of(jaxpr), input_flags, inputs)
        kept = _Flagged(_as_arrays(_collapsed(output_flags[:count])), outputs[:count])
        return kept, _Flagged(_as_arrays(output_flags[count:]), outputs[count:])

    start = _Flagged(_as_arrays(_collapsed(flags[carried])), values[carried])
    rows = _Flagged(_as_arrays(fl.per_row(flag, length) for flag in flags[scanned]), values[scanned])
    last, emitted = jax.lax.scan(step, start, rows, length, equation.params["reverse"])
    return [*last.flags, *emitted.flags], [*last.values, *emitted.values]
