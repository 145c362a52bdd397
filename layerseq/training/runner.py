"""Runs many steps in one compiled call, in place, and never applies one that is not finite."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from layerseq.graph.jaxprs import ELEMENTWISE, Body, bind, called_by
from layerseq.training.batches import MOST_STEPS
from layerseq.training.step import Metrics

# Above this, new state is computed twice, to check and then to keep, rather than held beside the old.
_RECOMPUTE_BYTES = 1 << 20


class Ran(NamedTuple):
    """The outcome of one call. `applied` counts each member's steps, and the metrics have that many rows."""

    arrays: dict[int, jax.Array]
    metrics: Metrics
    applied: jax.Array


def make_runner(train: Callable[..., Any], ensemble: bool, shardings: Any, replicated: Any) -> Any:
    """A compiled `run(changing, fixed, chunk, start, stop, alive)` that donates `changing`."""

    def member(
        changing: dict[int, Any], fixed: dict[int, Any], batch: list[Any], alive: Any
    ) -> tuple[Any, ...]:
        state = [array for _, array in sorted((changing | fixed).items())]
        size = sum(array.size * array.dtype.itemsize for array in changing.values())
        if ensemble or size <= _RECOMPUTE_BYTES:
            new, metrics, finite = train(state, batch)
            keep = alive & finite
            return {i: jax.lax.select(keep, new[i], old) for i, old in changing.items()}, metrics, keep
        (_, metrics, finite), recompute = _with_tail(train, state, batch, len(changing))
        keep = alive & finite
        kept = jax.lax.cond(
            keep, lambda: dict(zip(sorted(changing), recompute(), strict=True)), lambda: changing
        )
        return kept, metrics, keep

    step = jax.vmap(member, (0, 0, None, 0)) if ensemble else member

    def run(
        changing: dict[int, Any], fixed: dict[int, Any], chunk: list[Any], start: Any, stop: Any, alive: Any
    ) -> Ran:
        def batch(number: Any) -> list[Any]:
            return [leaf[0] if len(leaf) == 1 else leaf[number] for leaf in chunk]

        def body(carry: tuple[Any, Any, Ran]) -> tuple[Any, Any, Ran]:
            number, alive, ran = carry
            arrays, metrics, alive = step(ran.arrays, fixed, batch(number), alive)
            logged = {
                name: ran.metrics[name].at[number - start].set(value) for name, value in metrics.items()
            }
            return number + 1, alive, Ran(arrays, logged, ran.applied + alive.astype(jnp.int32))

        arguments = [array for _, array in sorted((changing | fixed).items())], batch(start)
        shapes = jax.eval_shape(jax.vmap(train, (0, None)) if ensemble else train, *arguments).metrics
        logs = {name: jnp.zeros((MOST_STEPS, *shape.shape), shape.dtype) for name, shape in shapes.items()}
        first = start, alive, Ran(changing, logs, jnp.zeros(alive.shape, jnp.int32))
        return jax.lax.while_loop(lambda carry: (carry[0] < stop) & carry[1].any(), body, first)[2]

    return jax.jit(run, donate_argnums=0, out_shardings=Ran(shardings, replicated, replicated))


def _with_tail(
    train: Callable[..., Any], state: list[Any], batch: list[Any], count: int
) -> tuple[Any, Callable[[], Any]]:
    """Runs a step. The function returned repeats the elementwise end that gave the first `count` outputs.

    The check then needs no array of new values, and the second pass can overwrite the old ones.
    """
    jaxpr, shape = jax.make_jaxpr(train, return_shape=True)(state, batch)
    recipes: dict[int, tuple[Any, Any, list[Any]]] = {}
    outputs = _record(jaxpr, jax.tree.leaves((state, batch)), recipes)

    def recompute() -> list[Any]:
        again: dict[int, Any] = {}
        needed, pending = set(), [id(output) for output in outputs[:count]]
        while pending:
            if (key := pending.pop()) in recipes and key not in needed:
                needed.add(key)
                pending.extend(map(id, recipes[key][2]))
        for key, (_, equation, inputs) in recipes.items():
            if key in needed:
                (again[key],) = bind(equation, [again.get(id(value), value) for value in inputs])
        return [again.get(id(output), output) for output in outputs[:count]]

    return jax.tree.unflatten(jax.tree.structure(shape), outputs), recompute


def _record(jaxpr: Any, arguments: Sequence[Any], recipes: dict[int, Any], depth: int = 0) -> list[Any]:
    """Evaluates a jaxpr, and notes how each result of a cheap operation was made."""
    body = Body.of(jaxpr)
    known = body.constants | dict(zip(body.invars, arguments, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if type(atom) is Literal else known[atom] for atom in atoms]

    for equation in body.eqns:
        inputs = read(equation.invars)
        if equation.primitive.name == "jit" and (depth == 0 or equation.params["name"] == "_where"):
            outputs = _record(called_by(equation), inputs, recipes, depth + 1)
        else:
            outputs = bind(equation, inputs)
            if equation.primitive.name in ELEMENTWISE and all(outputs[0] is not value for value in inputs):
                recipes[id(outputs[0])] = outputs[0], equation, inputs
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(body.outvars)
