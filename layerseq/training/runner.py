"""Runs a step's program many times in one compiled call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, Spread, bytes_of, on_device
from layerseq.training.batches import Data
from layerseq.training.recompute import with_tail
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import ArrayType, Jaxpr
from layerseq.upstream.xla import compiler_options

_MOST_LOG_BYTES = 16 << 20
_ARRAYS_PER_CHECK = 6


# When to test that the state is finite: at the end, from a state that is kept; before each step overwrites a
# donated state; or never.
Check = Literal["end", "step", None]


class Options(NamedTuple):
    """All that a runner depends on besides its program and the types of its arguments."""

    changed: tuple[int, ...]  # the parts of the state that a step replaces
    check: Check
    room: int  # the most steps in a call
    members: bool  # whether the state has a leading axis of members
    shardings: tuple[Spread, ...]  # of the changed parts
    replicated: Spread


class Ran(NamedTuple):
    """The outcome of one call.

    Each log has a row for each step, and then an axis of members if there is one.
    """

    arrays: list[jax.Array]
    logs: list[jax.Array]
    steps: jax.Array
    finite: jax.Array  # for each member; with the check "step", only the last step can have failed


def room_for(jaxpr: Jaxpr, changed: int, members: int, most: int) -> int:
    """How many steps' results may be logged in one call."""
    return max(
        1, min(most, _MOST_LOG_BYTES // max(1, members * sum(map(bytes_of, jaxpr.out_avals[changed:]))))
    )


def is_finite(new: Sequence[Leaf], old: Sequence[Leaf], loss: Leaf) -> jax.Array:
    """Whether the loss and the new state are finite. An infinity that was there before may stay."""
    pairs = [(on_device(a), b) for a, b in zip(new, old, strict=True) if jnp.issubdtype(a.dtype, jnp.inexact)]
    alike: dict[ArrayType, list[jax.Array]] = {}
    for a, b in pairs:
        flags = jnp.isfinite(a) | (a == on_device(b))
        alike.setdefault(jax.typeof(flags), []).append(flags)
    # XLA stores the flags that it reduces, so a parameter and its moments share theirs.
    checks = [
        functools.reduce(jnp.logical_and, group[start : start + _ARRAYS_PER_CHECK]).all()
        for group in alike.values()
        for start in range(0, len(group), _ARRAYS_PER_CHECK)
    ]
    return functools.reduce(jnp.logical_and, checks, jnp.isfinite(loss).all())


def make_runner(jaxpr: Jaxpr, options: Options) -> Any:
    """A compiled `run(changing, fixed, seeds, data, rows, span, alive)`.

    It takes the steps from `span[0]` up to `span[1]`, of which the first is the run's batch `span[2]`. Step i
    gets `data[rows[i]]`, or `data[i]` if `rows` is None.
    """
    count = len(options.changed)

    def step(
        changing: list[Leaf], fixed: list[Leaf], seed: Leaf, alive: Leaf, shared: list[Leaf]
    ) -> tuple[Any, ...]:
        state = list(fixed)
        for part, array in zip(options.changed, changing, strict=True):
            state.insert(part, array)
        inputs = [*state, seed, *shared]
        if options.check != "step":
            outputs = jaxprs.evaluate(jaxpr, inputs)
            return outputs[:count], outputs[count:], alive
        outputs, recompute = with_tail(jaxpr, inputs, count)
        keep = alive & is_finite(outputs[:count], changing, outputs[count])
        return jax.lax.cond(keep, recompute, lambda: changing), outputs[count:], keep

    def settle(new: list[Leaf], old: list[Leaf], losses: Leaf, alive: Leaf) -> tuple[list[Leaf], Any]:
        keep = alive & is_finite(new, old, losses)
        if options.members:  # One member's failure must not cost the others their steps.
            new = [jax.lax.select(keep, *pair) for pair in zip(new, old, strict=True)]
        return new, keep

    def run(
        changing: list[Leaf], fixed: list[Leaf], seeds: Leaf, data: Data, rows: Leaf, span: Leaf, alive: Leaf
    ) -> Ran:
        def body(ran: Ran) -> Ran:
            number = span[0] + ran.steps
            shared = [span[2] + ran.steps, *(_batch(leaf, rows, number) for leaf in data)]
            advance = functools.partial(step, shared=shared)
            arrays, values, finite = (_each(advance, jaxpr) if options.members else advance)(
                ran.arrays, fixed, seeds, ran.finite
            )
            logs = [
                jax.lax.dynamic_update_index_in_dim(log, value, ran.steps, 0, allow_negative_indices=False)
                for log, value in zip(ran.logs, values, strict=True)
            ]
            return Ran(arrays, logs, ran.steps + 1, finite)

        def goes_on(ran: Ran) -> jax.Array:
            more = ran.steps < span[1] - span[0]
            return more & (ran.finite == alive).all() if options.check == "step" else more

        logs = [
            jax.lax.broadcast(jnp.zeros_like(t), (options.room, *alive.shape))
            for t in jaxpr.out_avals[count:]
        ]
        ran = jax.lax.while_loop(goes_on, body, Ran(changing, logs, jnp.int32(0), alive))
        if options.check != "end":
            return ran
        finish = jax.vmap(settle, (0, 0, 1, 0)) if options.members else settle
        arrays, finite = finish(ran.arrays, changing, ran.logs[0], alive)
        return ran._replace(arrays=arrays, finite=finite)

    shardings = Ran(list(options.shardings), *[options.replicated] * 3)
    donated = 0 if options.check == "step" else ()
    return jax.jit(run, donate_argnums=donated, out_shardings=shardings, compiler_options=compiler_options())


def _batch(leaf: Leaf, rows: Leaf, number: Leaf) -> Any:
    if rows is not None:
        picked = jax.lax.dynamic_index_in_dim(rows, number, keepdims=False, allow_negative_indices=False)
        return leaf.at[picked].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return leaf[0] if len(leaf) == 1 else leaf[number]


def _each(function: Callable[..., Any], jaxpr: Jaxpr) -> Callable[..., Any]:
    """`function` for every member."""
    if jaxprs.contains(jaxpr, jaxprs.draws_from_one_key):
        return lambda *arguments: jax.lax.map(lambda own: function(*own), arguments)
    return jax.vmap(function)
