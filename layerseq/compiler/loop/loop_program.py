"""The JAX function that repeats a step's program, with a check that the state stays finite."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Spread
from layerseq.compiler.loop.finiteness import is_finite, overwritten, with_tail
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Jaxpr
from layerseq.upstream.xla import compiler_options

# When to test that the state is finite: at the end, from a state that is kept; before each step overwrites a
# donated state; or never. With "end", the state that could hide an infinity is tested after each step too.
Check = Literal["end", "step", None]


class LoopOptions(NamedTuple):
    """All that a loop depends on besides its program and the types of its arguments."""

    changed: tuple[int, ...]  # the groups of the state that a step replaces
    check: Check
    room: int  # the most steps in a call
    stride: int | None  # the fixed length of a loop without branches, of which a call launches several
    has_members: bool  # whether the state has a leading axis of members
    shardings: tuple[Spread, ...]  # of the changed groups
    replicated: Spread


# The logs, the count of steps and the flags of a `LoopState`.
LoopProgress = tuple[list[jax.Array], jax.Array, jax.Array]


class LoopState(NamedTuple):
    """What a loop carries and returns. Each log has a row for each step, and then any axis of members."""

    arrays: list[jax.Array]
    logs: list[jax.Array]
    steps: jax.Array
    finite: jax.Array  # for each member; with the check "step", only the last step can have failed

    @property
    def progress(self) -> LoopProgress:
        """All but the arrays, which alone may be donated."""
        return self.logs, self.steps, self.finite


def first_progress(jaxpr: Jaxpr, options: LoopOptions, alive: np.ndarray) -> LoopProgress:
    """The progress before a call's first launch."""
    types = jaxpr.out_avals[len(options.changed) :]
    logs = [np.zeros((options.room, *alive.shape, *kind.shape), kind.dtype) for kind in types]
    return jax.device_put((logs, np.int32(0), alive), options.replicated)


def make_loop(jaxpr: Jaxpr, options: LoopOptions) -> jax.stages.Wrapped:
    """A compiled `run(changing, progress, fixed, numbers, seeds, data, rows, span, alive)`.

    It takes the steps from `span[0]` up to `span[1]`, of which the first is the run's batch `span[2]`. Step i
    gets `data[rows[i]]`, or `data[i]` if `rows` is None. With a stride it takes at most so many of them, and
    goes on from the `progress` of the launch before.
    """
    watched = overwritten(jaxpr, options.changed) if options.check == "end" else []

    def run(
        changing: list[jax.Array],
        progress: LoopProgress | None,
        fixed: list[jax.Array],
        numbers: list[jax.Array],
        seeds: jax.Array,
        data: list[jax.Array],
        rows: jax.Array | None,
        span: jax.Array,
        alive: jax.Array,
    ) -> LoopState:
        start, stop, position = span

        def body(state: LoopState) -> LoopState:
            number = start + state.steps
            if options.stride:  # A wasted step must not read past the end.
                number = jnp.minimum(number, stop - 1)
            batch = [_batch(leaf, rows, number) for leaf in data]
            shared = [position + state.steps, *batch, *numbers]
            step = functools.partial(_step, jaxpr, options, watched, shared)
            step_all = _for_members(step, jaxpr, options)
            arrays, results, finite = step_all(state.arrays, fixed, seeds, state.finite)
            logs = [
                jax.lax.dynamic_update_index_in_dim(log, result, state.steps, 0, allow_negative_indices=False)
                for log, result in zip(state.logs, results, strict=True)
            ]
            return LoopState(arrays, logs, state.steps + 1, finite)

        def goes_on(state: LoopState) -> jax.Array:
            has_more = state.steps < stop - start
            if options.check == "step":
                return has_more & (state.finite == alive).all()
            return has_more

        def body_or_nothing(state: LoopState, _: None) -> tuple[LoopState, None]:
            is_on = goes_on(state)
            if options.check == "step":  # It keeps the old arrays of a member that is not alive.
                new = body(state._replace(finite=state.finite & is_on))
                kept = jax.tree.map(functools.partial(jax.lax.select, is_on), new.progress, state.progress)
                return LoopState(new.arrays, *kept), None
            return jax.tree.map(functools.partial(jax.lax.select, is_on), body(state), state), None

        if progress is None:
            result_types = jaxpr.out_avals[len(options.changed) :]
            shape = options.room, *alive.shape
            logs = [jax.lax.broadcast(jnp.zeros_like(kind), shape) for kind in result_types]
            last = jax.lax.while_loop(goes_on, body, LoopState(changing, logs, jnp.int32(0), alive))
        else:
            last, _ = jax.lax.scan(body_or_nothing, LoopState(changing, *progress), length=options.stride)
        if options.check == "end":
            return _checked(last, changing, options)
        return last

    replicated = options.replicated
    return jax.jit(
        run,
        donate_argnums=(0,) if options.check == "step" else (),
        out_shardings=LoopState(list(options.shardings), replicated, replicated, replicated),  # type: ignore[arg-type]
        compiler_options=compiler_options(),
    )


def _step(
    jaxpr: Jaxpr,
    options: LoopOptions,
    watched: list[int],
    shared: list[jax.Array],
    changing: list[jax.Array],
    fixed: list[jax.Array],
    seed: jax.Array,
    alive: jax.Array,
) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
    """One member's new arrays, its results, and whether it goes on."""
    state = list(fixed)
    for group, array in zip(options.changed, changing, strict=True):
        state.insert(group, array)
    inputs = [*state, seed, *shared]
    count = len(changing)
    if options.check != "step":
        outputs = jaxprs.evaluate(jaxpr, inputs)
        if watched:
            new, old = [outputs[number] for number in watched], [changing[number] for number in watched]
            alive = alive & is_finite(new, old, loss=outputs[count])
        return outputs[:count], outputs[count:], alive
    outputs, recompute = with_tail(jaxpr, inputs, count)
    is_kept = alive & is_finite(outputs[:count], changing, loss=outputs[count])
    if options.stride:
        chosen = [jax.lax.select(is_kept, new, old) for new, old in zip(recompute(), changing, strict=True)]
        return chosen, outputs[count:], is_kept
    return jax.lax.cond(is_kept, recompute, lambda: changing), outputs[count:], is_kept


def _checked(last: LoopState, first: list[jax.Array], options: LoopOptions) -> LoopState:
    """The end of a loop, with whether all of its steps were finite."""
    losses, joins = last.logs[0], options.replicated is None
    if not options.has_members:
        return last._replace(finite=last.finite & is_finite(last.arrays, first, losses, joins))

    def check(
        new: list[jax.Array], old: list[jax.Array], losses: jax.Array, alive: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        # One member's failure must not cost the others their steps.
        is_kept = alive & is_finite(new, old, losses, joins)
        return [jax.lax.select(is_kept, *pair) for pair in zip(new, old, strict=True)], is_kept

    arrays, finite = jax.vmap(check, (0, 0, 1, 0))(last.arrays, first, losses, last.finite)
    return last._replace(arrays=arrays, finite=finite)


def _batch(leaf: jax.Array, rows: jax.Array | None, number: jax.Array) -> jax.Array:
    if rows is not None:
        picked = jax.lax.dynamic_index_in_dim(rows, number, keepdims=False, allow_negative_indices=False)
        return leaf.at[picked].get(mode="promise_in_bounds", wrap_negative_indices=False)
    if len(leaf) == 1:
        return leaf[0]
    return leaf[number]


def _for_members(step: Callable[..., Any], jaxpr: Jaxpr, options: LoopOptions) -> Callable[..., Any]:
    """`step` for every member, if there are several."""
    if not options.has_members:
        return step
    if jaxprs.contains(jaxpr, jaxprs.draws_from_one_key):
        return lambda *arguments: jax.lax.map(lambda own: step(*own), arguments)
    return jax.vmap(step)
