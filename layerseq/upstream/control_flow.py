"""Goes into JAX's calls, branches and loops: to analyse what they hold, or to build them again.

Only this file knows how their operands reach their bodies. Any equation that it does not name is opaque.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax

from layerseq.upstream.jaxprs import (
    ArrayType,
    Atom,
    Body,
    Equation,
    Jaxpr,
    called_by,
    types_of,
    with_weak_type,
)

Fact = TypeVar("Fact")

_REBUILT = frozenset({"cond", "jit", "remat2", "scan", "while"})


class Inside(NamedTuple, Generic[Fact]):
    """What an analysis has found in an equation."""

    bodies: list[tuple[Jaxpr, list[Fact]]]  # each with the facts about its inputs
    outputs: list[Fact]


def propagate(
    equation: Equation,
    operands: Sequence[Fact],
    through: Callable[[Jaxpr, list[Fact]], Sequence[Fact]],
    join: Callable[[Fact, Fact], Fact],
) -> Inside[Fact] | None:
    """Carries one fact for each value through a call, a branch or a loop. None for any other equation.

    `through` gives the facts about a jaxpr's outputs, from those about its inputs. `join` gives what holds of
    a value that may be either of two: it meets the branches, and a loop's carry until that stays the same.
    """
    name, params = equation.primitive.name, equation.params
    inputs = list(operands)
    called = params["jaxpr"] if name == "shard_map" else called_by(equation)
    if called is not None:
        return Inside([(called, inputs)], list(through(called, inputs)))
    if name == "cond":
        bodies = [(branch, inputs[1:]) for branch in params["branches"]]
        cases = zip(*(through(*body) for body in bodies), strict=True)
        return Inside(bodies, [functools.reduce(join, facts) for facts in cases])
    if name not in ("scan", "while"):
        return None

    body, skipped, carry = loop_parts(equation)
    tested, inputs = inputs[:skipped], inputs[skipped:]
    while True:
        outputs = through(body, inputs)
        carried = list(map(join, inputs[carry], outputs))
        if carried == inputs[carry]:
            break
        inputs[carry] = carried
    bodies = [(body, inputs)]
    if name == "while":
        bodies.insert(0, (params["cond_jaxpr"], tested + carried))
    return Inside(bodies, [*carried, *outputs[len(carried) :]])


def scan_parts(equation: Equation) -> tuple[slice, slice, slice]:
    """Where a scan's constants, carry and rows lie among its inputs."""
    body = Body.of(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(a.shape == b.shape for a, b in zip(types_of(outer), types_of(inner), strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    first_row = unstacked(equation.invars, body.invars)
    first_carry = first_row - carried
    return slice(first_carry), slice(first_carry, first_row), slice(first_row, None)


def loop_parts(equation: Equation) -> tuple[Jaxpr, int, slice]:
    """The body of a scan or a while, how many first operands it does not get, and its inputs that carry."""
    params = equation.params
    if equation.primitive.name == "scan":
        return params["jaxpr"], 0, scan_parts(equation)[1]
    first = params["body_nconsts"]
    return params["body_jaxpr"], params["cond_nconsts"], slice(first, first + len(equation.outvars))


def bodies_of(equation: Equation) -> Sequence[Jaxpr]:
    """The jaxprs of an equation that `with_bodies` can replace. Any other is to be bound as it is."""
    name, params = equation.primitive.name, equation.params
    if name not in _REBUILT or not all(isinstance(kind, ArrayType) for kind in types_of(equation.outvars)):
        return ()
    if name == "cond":
        # `jax.lax.switch` cannot make a choice by platform again.
        return () if params.get("branches_platforms") else params["branches"]
    if name == "while":
        # Under vmap its condition may be an array, which `jax.lax.while_loop` does not take.
        (condition,) = params["cond_jaxpr"].out_avals
        return () if condition.shape else (params["cond_jaxpr"], params["body_jaxpr"])
    if name == "jit":
        # Its body is inlined, which would drop its shardings.
        shardings = (*params["in_shardings"], *params["out_shardings"])
        return () if any(isinstance(s, jax.sharding.Sharding) for s in shardings) else (params["jaxpr"],)
    if name == "remat2":
        return () if params["differentiated"] else (params["jaxpr"],)
    return (params["jaxpr"],)


def with_bodies(
    equation: Equation,
    bodies: Sequence[Callable[[list[jax.Array]], list[jax.Array]]],
    inputs: list[jax.Array],
) -> list[jax.Array]:
    """The outputs of an equation, with these functions in place of its `bodies_of`."""
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        return jax.lax.switch(inputs[0], [lambda body=body: body(inputs[1:]) for body in bodies])
    if name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: bodies[0](inputs[:first] + carry)[0],
            lambda carry: bodies[1](inputs[first:second] + carry),
            inputs[second:],
        )
    if name == "remat2":
        keep_apart = params["prevent_cse"] is not False
        return jax.checkpoint(lambda: bodies[0](inputs), policy=params["policy"], prevent_cse=keep_apart)()
    if name == "jit":
        return bodies[0](inputs)
    constants, start, rows = (inputs[part] for part in scan_parts(equation))

    def step(carry: list[jax.Array], row: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs = bodies[0](constants + carry + row)
        return outputs[: len(carry)], outputs[len(carry) :]

    last, emitted = jax.lax.scan(step, start, rows, params["length"], params["reverse"], params["unroll"])
    return last + emitted


def final_bodies_of(equation: Equation) -> Sequence[Jaxpr]:
    """`bodies_of` after the last derivative, where checkpoints and custom rules are mere calls."""
    called = called_by(equation)
    return bodies_of(equation) if called is None or equation.primitive.name == "jit" else (called,)


def with_final_bodies(
    equation: Equation, evaluate: Callable[[Jaxpr, list[jax.Array]], list[jax.Array]], inputs: list[jax.Array]
) -> list[jax.Array]:
    """The outputs of an equation, if `evaluate` runs each of its `final_bodies_of`."""
    called = called_by(equation)
    if called is None:
        outputs = with_bodies(
            equation, [functools.partial(evaluate, body) for body in bodies_of(equation)], inputs
        )
    else:
        outputs = evaluate(
            called, _kept_apart(equation, inputs) if equation.primitive.name == "remat2" else inputs
        )
    return list(map(with_weak_type, outputs, types_of(equation.outvars)))


def over_shards(
    equation: Equation,
    function: Callable[..., tuple[list[jax.Array], list[jax.Array]]],
    numbers: list[jax.Array],
    inputs: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """`function(numbers, inputs)` in place of a `shard_map`'s body.

    Of its first results, the largest are kept.
    """
    params, whole = equation.params, jax.sharding.PartitionSpec()
    axes = params["newly_manual_axes"]

    def body(numbers: list[jax.Array], inputs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        numbers, outputs = function(numbers, inputs)
        return [jax.lax.pmax(number, tuple(sorted(axes))) for number in numbers], outputs

    specs = {"in_specs": (whole, list(params["in_specs"])), "out_specs": (whole, list(params["out_specs"]))}
    mapped = jax.shard_map(body, mesh=params["mesh"], axis_names=axes, check_vma=params["check_vma"], **specs)
    return mapped(numbers, inputs)


def _kept_apart(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
    """A checkpoint's operands, as it lowers them: behind a barrier, if XLA must not undo its recomputing."""
    flags = equation.params["prevent_cse"]
    if not isinstance(flags, tuple):
        flags = (flags,) * len(operands)
    chosen = {number: operands[number] for number, flag in enumerate(flags) if flag}
    if not equation.params["differentiated"] or not chosen:
        return operands
    chosen = jax.lax.optimization_barrier(chosen)
    return [chosen.get(number, operand) for number, operand in enumerate(operands)]
