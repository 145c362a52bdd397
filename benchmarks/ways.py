"""Training with layerseq, and by hand. Each way takes a workload and returns `run(epochs)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls
from benchmarks.workloads import ADAMW, drop_rates, mse
from layerseq.upstream.xla import compiler_options


def functional(workload):
    """The weights, and `network(weights, key, x)`. Deep stacks are stacked and scanned."""
    layers = workload.layers()
    if workload.depth < 8:
        graph, weights = nnx.split(nnx.Sequential(*layers))
        return weights, lambda weights, key, x: nnx.merge(graph, weights)(x)
    graph, rates = nnx.graphdef(layers[0]), np.float32(drop_rates(workload.depth))

    def plain(x, row):
        return nnx.merge(graph, row)(x), None

    def dropping(x, row):
        weights, key, rate = row
        kept = jax.random.bernoulli(key, 1 - rate, (len(x), 1))
        return x + jnp.where(kept, nnx.merge(graph, weights).branch(x) / (1 - rate), 0), None

    def network(weights, key, x):
        body, rows = plain, weights
        if workload.stochastic:
            body, rows = dropping, (weights, jax.random.split(key, workload.depth), rates)
        body = jax.checkpoint(body, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
        return jax.lax.scan(body, x, rows)[0]

    return jax.tree.map(lambda *rows: jnp.asarray(np.stack(rows)), *map(nnx.state, layers)), network


def hand_step(workload):
    """The first state, and `step(state, batch)`."""
    weights, network = functional(workload)

    def step(state, batch):
        weights, moments, key = state
        key, used = jax.random.split(key) if workload.stochastic else (key, None)
        loss, gradient = jax.value_and_grad(lambda w: mse(lambda x: network(w, used, x), *batch))(weights)
        updates, moments = ADAMW.update(gradient, moments, weights)
        return (optax.apply_updates(weights, updates), moments, key), loss

    return (weights, ADAMW.init(weights), jax.random.key(0)), step


def by_hand(workload):
    """The data stay on the device, and an epoch is one donated scan."""
    (state, step), data, random = (
        hand_step(workload),
        jax.device_put(workload.data()),
        np.random.default_rng(0),
    )

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=compiler_options())
    def epoch(state, data, order):
        return jax.lax.scan(lambda state, rows: step(state, [array[rows] for array in data]), state, order)

    def run(epochs):
        nonlocal state
        for _ in range(epochs):
            state, losses = epoch(state, data, random.permutation(len(data[0])).reshape(-1, workload.batch))
        return losses

    return run


def fit(workload, callbacks=()):
    model, data = workload.model(), workload.data()
    optimizer = ls.Optimizer(model, ADAMW)
    options = {"batch_size": workload.batch, "callbacks": callbacks, "progress": False}
    return lambda epochs: ls.fit(model, mse, data, optimizer, epochs=epochs, **options)["loss"]


def fit_with_callback(workload):
    return fit(workload, [lambda epoch, model, history: None])


def train_step(model, optimizer, x, y):
    loss, tangent = ls.value_and_grad(mse)(model, x, y)
    optimizer.update(model, tangent)
    return loss


def own_loop(workload):
    model, batches, step = workload.model(), workload.batches(), ls.jit(train_step)
    optimizer = ls.Optimizer(model, ADAMW)

    def run(epochs):
        with ls.hold(model, optimizer):
            return [step(model, optimizer, *batch) for batch in batches * epochs][-1]

    return run
