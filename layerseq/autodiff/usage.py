"""Finds which parameters a loss did not use, from the jaxpr of the backward pass.

JAX gives zeros both for a parameter that the loss never touched and for one whose gradient happens to be
zero. An optimizer must skip only the first kind, so the values cannot decide. Here each value in the jaxpr
gets a flag instead: one level (`ZERO`, `OTHER` or `LIVE`) for the whole array, or an array of levels over its
leading axes, one per row of a pack. Levels are ints or NumPy arrays when known while tracing, and JAX arrays
otherwise.

The static pass finds what holds whichever branches run. A traced `Switch` also leaves a gate on the output of
each branch: an identity primitive that knows whether the branch was chosen. If there are gates, the dynamic
pass runs the jaxpr with the flags beside the values, to find what was used in this call.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.upstream.control_flow import over_shards, propagate, scan_parts
from layerseq.upstream.jaxprs import (
    PRODUCTS,
    Body,
    Equation,
    Jaxpr,
    bind,
    called_by,
    contains,
    keeps_zeros,
    types_of,
)
from layerseq.upstream.primitives import gate_p

ZERO = 0  # certainly zero
OTHER = 1  # independent of the cotangent, but perhaps not zero
LIVE = 2  # depends on the cotangent

Flag = int | Array


def used_outputs(
    jaxpr: Jaxpr, cotangents: Sequence[jax.Array], rows: Sequence[int | None]
) -> list[bool | Array]:
    """Whether each of the first outputs of a pullback is used; for a pack of `rows[i]` rows, each row.

    An answer is a bool or a NumPy array if it is known now, and a JAX array if a Switch decides it.
    """

    def shaped(flags: Sequence[Flag]) -> list[Flag]:
        pairs = zip(flags, rows, strict=False)
        return [_collapse(flag) if count is None else _per_row(flag, count) for flag, count in pairs]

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

        # Under jit, all the backward pass is dead code here, except what computes each Switch's index.
        decided = jax.jit(decide)(list(jaxpr.consts), list(cotangents))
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
        inside = propagate(equation, flags, _static, lambda one, other: _highest([one, other]))
        if inside is not None:
            return inside.outputs
    return _through_rows(equation, flags) or [_level(equation, flags)] * len(equation.outvars)


def _collapsed(flags: Iterable[Flag]) -> list[Flag]:
    return [_collapse(flag) for flag in flags]


def _as_arrays(flags: Iterable[Flag]) -> list[jax.Array]:
    """Flags that pass through a scan or a `shard_map` are its operands, and need one dtype."""
    return [jnp.asarray(flag, jnp.int32) for flag in flags]


def _level(equation: Equation, flags: list[Flag]) -> int:
    """The one level of all outputs of an operation that may mix rows."""
    levels = [int(_collapse(flag)) for flag in flags]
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
        key = (*carry, *(_collapse(_row(flag, position)) for flag in sequences))
        if key not in seen:
            seen[key] = _static(equation.params["jaxpr"], [*constants, *key])
        outputs = seen[key]
        carry = _collapsed(outputs[:count])
        emitted[position] = outputs[count:]
    stacks = [_stacked([row[index] for row in emitted]) for index in range(len(equation.outvars) - count)]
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
    level = _highest(_collapsed(flags))
    output_flags = _through_rows(equation, flags) or [level] * len(equation.outvars)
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
    return [_highest(cases) for cases in zip(*flags_by_branch, strict=True)], chosen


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
    rows = _Flagged(_as_arrays(_per_row(flag, length) for flag in flags[scanned]), values[scanned])
    last, emitted = jax.lax.scan(step, start, rows, length, equation.params["reverse"])
    return [*last.flags, *emitted.flags], [*last.values, *emitted.values]


# Flags, and how operations on rows carry them.


def _library(*flags: Flag) -> Any:
    """NumPy wherever it can serve, so that levels which are known while tracing stay known."""
    return jnp if any(isinstance(flag, jax.Array) for flag in flags) else np


def _collapse(flag: Flag, rank: int = 0) -> Flag:
    """The highest level over all but the first `rank` axes."""
    if np.ndim(flag) > rank:
        flag = _library(flag).max(flag, axis=tuple(range(rank, np.ndim(flag))), initial=ZERO)
    return int(flag) if isinstance(flag, np.generic) else flag


def _by_row(flag: Array) -> Array:
    """`_collapse(flag, 1)` of a flag that has rows."""
    if flag.ndim > 1:
        return _library(flag).max(flag, axis=tuple(range(1, flag.ndim)), initial=ZERO)
    return flag


def _per_row(flag: Flag, count: int) -> Array:
    """One level for each of `count` rows."""
    return _library(flag).broadcast_to(_collapse(flag, 1), (count,))


def _row(flag: Flag, position: int) -> Flag:
    """The flag of one row."""
    if isinstance(flag, int) or flag.ndim == 0:
        return flag
    return _collapse(flag[position], flag.ndim - 1)


def _highest(flags: Sequence[Flag]) -> Flag:
    """The rowwise maximum of flags on arrays of one shape."""
    known = max((flag for flag in flags if type(flag) is int), default=ZERO)
    others = list({id(flag): flag for flag in flags if not isinstance(flag, int)}.values())
    if known == LIVE or not others:
        return known
    if known == ZERO and len(others) == 1:
        return others[0]
    rank = max(flag.ndim for flag in others)
    padded = [flag.reshape(flag.shape + (1,) * (rank - flag.ndim)) for flag in others]
    return functools.reduce(_library(*others).maximum, padded, known)


def _stacked(flags: Sequence[Flag]) -> Flag:
    """The flag of a stack of arrays."""
    if all(type(flag) is int for flag in flags) and len(set(flags)) <= 1:
        return flags[0] if flags else ZERO
    xp = _library(*flags)
    shape = max((np.shape(flag) for flag in flags), key=len)
    zeros = xp.zeros(shape, np.int32)
    # `_highest` aligns a flag with the leading axes, but may leave it an int. The sum gives the full shape.
    return xp.stack([_highest([flag, zeros]) + zeros for flag in flags])


def _through_rows(equation: Equation, flags: list[Flag]) -> list[Flag] | None:
    """The output flags of an operation that keeps rows apart; None for any other operation."""
    name, params = equation.primitive.name, equation.params
    if all(type(flag) is int and flag == flags[0] for flag in flags):
        return None
    xp = _library(*flags)
    shapes = [kind.shape for kind in types_of(equation.invars)]
    if name in ("add_any", "convert_element_type", "copy", "reshard", "sharding_constraint"):
        return [_highest(flags)]
    if name == "stack" and params["axis"] == 0:
        return [_stacked(flags)]
    if name == "concatenate" and params["dimension"] == 0:
        return [xp.concatenate([_per_row(flag, shape[0]) for flag, shape in zip(flags, shapes, strict=True)])]
    if name == "pad" and shapes[0] and type(flags[1]) is int and flags[1] == ZERO:
        low, high, interior = params["padding_config"][0]
        if low >= 0 and high >= 0:
            spread = xp.pad(_per_row(flags[0], shapes[0][0])[:, None], ((0, 0), (0, interior))).reshape(-1)
            return [xp.pad(spread[: len(spread) - interior], (low, high))]
    first = flags[0]
    if isinstance(first, int) or first.ndim == 0:
        return None
    if name == "unstack" and params["axis"] == 0:
        return [_row(first, position) for position in range(shapes[0][0])]
    if name == "rev":
        step = -1 if 0 in params["dimensions"] else 1
        return [_by_row(first)[::step]]
    if name == "split" and params["axis"] == 0:
        return list(xp.split(first, np.cumsum(params["sizes"])[:-1]))
    if name == "slice":
        stride = params["strides"][0] if params["strides"] else None
        return [_by_row(first)[params["start_indices"][0] : params["limit_indices"][0] : stride]]
    if name == "reshape" and params["dimensions"] is None:
        shape = types_of(equation.outvars)[0].shape
        for rank in range(1, len(shape) + 1):
            if math.prod(shape[:rank]) == first.size:
                return [first.reshape(shape[:rank])]
    return None
