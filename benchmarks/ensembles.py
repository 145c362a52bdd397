"""`WAY`: the time of one Adam step for all of 16 small MLPs, once everything is compiled."""

import functools
import json
import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import layerseq as ls
from benchmarks.cases import Shape, median_time, mse, nnx_step

MEMBERS, SIZES, BATCH, BATCHES = 16, [8, 32, 32, 8], 32, 50
X, Y = Shape(0, SIZES[0], BATCH).data(BATCHES)
TX = optax.adam(1e-3)


def models():
    return [ls.mlp(SIZES, rngs=nnx.Rngs(seed)) for seed in range(MEMBERS)]


def batches():
    return [jnp.asarray(array.reshape(BATCHES, BATCH, -1)) for array in (X, Y)]


def layerseq():
    members = models()
    optimizers = [ls.Optimizer(model, TX) for model in members]
    return lambda epochs: ls.fit_ensemble(members, mse, (X, Y), optimizers, epochs=epochs, batch_size=BATCH)


def nnx_loop():
    members, data = [nnx.Sequential(*model) for model in models()], list(zip(*batches(), strict=True))
    pairs = [(model, nnx.Optimizer(model, TX, wrt=nnx.Param)) for model in members]
    step = nnx.jit(nnx_step, donate_argnums=(0, 1))
    return lambda epochs: jax.block_until_ready(
        [step(*pair, *batch) for pair in pairs for batch in data * epochs]
    )


def hand_vmap():
    members, data = [nnx.Sequential(*model) for model in models()], batches()
    graph = nnx.graphdef(members[0])
    stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *map(nnx.state, members))
    state = stacked, jax.vmap(TX.init)(stacked)

    def step(state, batch):
        loss, gradient = jax.value_and_grad(lambda weights: mse(nnx.merge(graph, weights), *batch))(state[0])
        updates, moments = TX.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    epoch = jax.jit(jax.vmap(functools.partial(jax.lax.scan, step), (0, None)), donate_argnums=0)

    def run(epochs):
        nonlocal state
        for _ in range(epochs):
            state, losses = epoch(state, data)
        losses.block_until_ready()

    return run


if __name__ == "__main__":
    way, epochs = {"layerseq": (layerseq, 200), "nnx_loop": (nnx_loop, 2), "hand_vmap": (hand_vmap, 200)}[
        sys.argv[1]
    ]
    run = way()
    run(epochs)
    print(json.dumps({"step": median_time(run, epochs) / (epochs * BATCHES)}))
