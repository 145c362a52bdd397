"""A check that fails in compiled code raises its own error, in the call that it belongs to."""

import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

import layerseq as ls
from tests.helpers import assert_close, inputs, linear

AROUND = {
    "nothing": lambda f, x, i: f(x, i),
    "scan": lambda f, x, i: jax.lax.scan(lambda x, i: (f(x, i), None), x, jnp.array([0, i, 1]))[0],
    "while": lambda f, x, i: jax.lax.fori_loop(0, abs(i) + 1, lambda _, x: f(x, i), x),
    "cond": lambda f, x, i: jax.lax.cond(i != 0, f, lambda x, i: x, x, i),
    "jit": lambda f, x, i: jax.jit(f)(x, i),
    "vmap": lambda f, x, i: jax.vmap(f)(x, jnp.array([0, 1, i, 0, 1])),
    "remat": lambda f, x, i: jax.grad(lambda x: jax.checkpoint(f)(x, i).sum())(x),
}


@pytest.mark.parametrize("around", AROUND)
def test_a_check_at_any_depth_raises_its_own_error(around):
    def function(model, x, index):
        return AROUND[around](lambda x, i: jnp.sin(model(x, index=i)), x, index)

    model, jitted = ls.Switch(linear(0), linear(1)), ls.jit(function)
    assert_close(jitted(model, inputs(), 1), jax.jit(lambda i: function(model, inputs(), i))(1))
    with pytest.raises(IndexError, match="index -3 is out of range"):
        jitted(model, inputs(), -3)


def test_threads_that_share_a_function_each_get_their_own_error():
    model, x, jitted = (
        ls.Switch(linear(0), linear(1)),
        inputs(),
        ls.jit(lambda model, x, i: model(x, index=i)),
    )

    def outcome(index):
        try:
            return bool(jnp.isfinite(jitted(model, x, index)).all())
        except IndexError as error:
            return str(error)

    indices = [0, 5, 1, 7] * 50
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(outcome, indices))
    assert outcomes == [i < 2 or f"Switch index {i} is out of range for 2 branches." for i in indices]
