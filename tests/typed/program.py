"""A user's program, for a type checker. Each `ignore` marks a mistake that the checker must find."""

from typing import assert_type

import jax
import optax
from flax import nnx

import layerseq as ls


def loss_fn(model: ls.Sequential, x: jax.Array) -> jax.Array:
    return model(x).sum()


def with_count(model: ls.Sequential, x: jax.Array) -> tuple[jax.Array, int]:
    return model(x).sum(), len(x)


@ls.jit
def step(model: ls.Sequential, optimizer: ls.Optimizer, x: jax.Array) -> jax.Array:
    loss, tangent = ls.value_and_grad(loss_fn)(model, x)
    optimizer.update(model, tangent)
    return loss


def use(x: jax.Array) -> None:
    model = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0))
    optimizer = ls.Optimizer(model, optax.adam(1e-3))
    assert_type(model[:2], ls.Sequential)
    assert_type(step(model, optimizer, x), jax.Array)
    assert_type(ls.grad(loss_fn)(model, x), ls.Tangent)
    assert_type(ls.grad(with_count, has_aux=True)(model, x), tuple[ls.Tangent, int])
    assert_type(ls.fit(model, loss_fn, (x,), optimizer), ls.History)
    sum([ls.zero_tangent(model), ls.grad(loss_fn)(model, x)])
    model.pop("head")

    step(model, optimizer)  # type: ignore[call-arg]
    ls.grad(loss_fn)(model, "x")  # type: ignore[arg-type]
    ls.fit(model, loss_fn, (x,), optimizer, nonfinite="ignore")  # type: ignore[arg-type]
    ls.Optimizer(model, optax.adam(1e-3), unused="none")  # type: ignore[arg-type]
    ls.Sequential(pack="always")  # type: ignore[arg-type]
