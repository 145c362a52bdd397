"""Copies of a model's arrays while they are held, and calls from other threads."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, blocks, inputs, linear, square, train_step

STEP, LOSS = ls.jit(train_step), ls.jit(square)


def pair(seed=0):
    model = blocks(5, seed)
    return model, ls.Optimizer(model, optax.sgd(0.1))


def after(steps):
    model, optimizer = pair()
    for _ in range(steps):
        train_step(model, optimizer, inputs())
    return model


@pytest.mark.parametrize("steps", [0, 1])
def test_a_target_network_never_follows_the_live_one(steps):
    (model, optimizer), target = pair(), blocks(5, 1)
    with ls.hold(model, optimizer):
        LOSS(target, inputs())
        nnx.update(target, nnx.state(model))
        for _ in range(steps):
            STEP(model, optimizer, inputs())
        with pytest.raises(ls.UsageError, match="was copied from a model"):
            LOSS(target, inputs())
    with pytest.raises(ls.UsageError, match=r"ls\.jit\(nnx\.clone\)"):
        target(inputs())
    assert_close(model, after(steps))


@pytest.mark.parametrize("is_used", [True, False])
def test_restoring_a_snapshot_is_refused_and_loses_no_weights(is_used):
    model, optimizer = pair()
    with pytest.raises(ls.UsageError, match="was copied from a model"), ls.hold(model, optimizer):
        snapshot = nnx.clone(model)
        STEP(model, optimizer, inputs())
        nnx.update(model, nnx.state(snapshot))
        if is_used:
            LOSS(model, inputs())
    assert_close(model, after(1))


def test_copies_under_jit_are_true_copies():
    (model, optimizer), target = pair(), blocks(5, 1)
    copy_into = ls.jit(lambda target, model: nnx.update(target, nnx.state(model)))
    with ls.hold(model, optimizer, target):
        STEP(model, optimizer, inputs())
        best = ls.jit(nnx.clone)(model)
        copy_into(target, model)
        STEP(model, optimizer, inputs())
    assert_close([nnx.state(m) for m in (best, target, model)], [nnx.state(after(n)) for n in (1, 1, 2)])


def finishes(*functions):
    threads = [threading.Thread(target=function, daemon=True) for function in functions]
    [thread.start() for thread in threads], [thread.join(120) for thread in threads]
    return not any(thread.is_alive() for thread in threads)


def test_a_host_callback_on_another_thread_may_call_a_compiled_function():
    total, model = nnx.Variable(jnp.zeros(())), linear()
    add = ls.jit(lambda value: total.set_value(total[...] + value))

    def report(_):  # XLA chooses the thread of a callback, so this one does not leave that to chance.
        assert finishes(lambda: ls.jit(jnp.negative)(np.float32(1)))

    @ls.jit
    def step(model, x):
        jax.debug.callback(report, x)
        model.bias[...] += 1

    assert finishes(lambda: (step(model, inputs()), add(1.0)))
    assert total[...] == 1


def test_threads_that_step_one_model_lose_no_step():
    count = nnx.Variable(jnp.zeros((), int))
    tick = ls.jit(lambda count: count.set_value(count[...] + 1))
    assert finishes(*[lambda: [tick(count) for _ in range(100)]] * 3)
    assert count[...] == 300
