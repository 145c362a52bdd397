"""The checks of a program are one of its results, so it has no callback and JAX can cache it."""

import jax
import jax.numpy as jnp
import pytest

import layerseq as ls
from tests.helpers import assert_close, inputs, linear, run_python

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
def test_a_check_at_any_depth_raises_its_own_error_without_a_callback(around):
    def function(model, x, index):
        return AROUND[around](lambda x, i: jnp.sin(model(x, index=i)), x, index)

    model, jitted = ls.Switch(linear(0), linear(1)), ls.jit(function)
    assert "_callback(" not in jitted.lower(model, inputs(), 1).as_text()
    assert_close(jitted(model, inputs(), 1), jax.jit(lambda i: function(model, inputs(), i))(1))
    with pytest.raises(IndexError, match="index -3 is out of range"):
        jitted(model, inputs(), -3)


PROGRAM = """
import sys, jax, numpy as np, optax
import layerseq as ls
from tests.helpers import inputs, linear, square, train_step

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
model = ls.Switch(linear(0), linear(1))
optimizer = ls.Optimizer(model, optax.sgd(0.1))
ls.jit(train_step)(model, optimizer, inputs(), index=1)
ls.fit(model, lambda model, x, i: square(model, x, index=i), [(inputs(), 0)], optimizer)
print(events.count("compile_requests_use_cache"), events.count("cache_hits"))
"""


def test_a_second_process_finds_every_program_in_the_compilation_cache(tmp_path):
    run_python("-c", PROGRAM, tmp_path)
    requests, hits = map(int, run_python("-c", PROGRAM, tmp_path).split()[-2:])
    assert hits == requests > 0
