"""`predict` and `fit_ensemble`, as ratios to the same job written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls
from benchmarks.clock import in_turns, ratio, timed
from benchmarks.ways import functional
from benchmarks.workloads import ADAMW, WORKLOADS, Workload, mse
from layerseq.upstream.xla import compiler_options

CASES = ["predict, MLP 8-32-32-1", "predict, MLP 784-256-256-10", "predict, blocks 64 x 256", "16 members"]


def predicting(workload):
    workload = workload._replace(batch=256, steps=100 if len(workload.sizes) > 1 else 20)
    model, x, (weights, network) = workload.model(), workload.data()[0], functional(workload)
    forward = jax.jit(network, compiler_options=compiler_options())

    def by_hand():
        return np.concatenate([forward(weights, None, part) for part in np.split(x, workload.steps)])

    return {"hand": by_hand, "layerseq": lambda: ls.predict(model, x, batch_size=workload.batch)}


def ensemble():
    workload = Workload((8, 32, 32, 8), 32, 50, 100)
    members, data = [ls.mlp(workload.sizes, rngs=nnx.Rngs(seed)) for seed in range(16)], workload.data()
    optimizers = [ls.Optimizer(member, ADAMW) for member in members]
    plain = [nnx.Sequential(*member) for member in members]
    graph, stacked = nnx.graphdef(plain[0]), jax.tree.map(lambda *r: jnp.stack(r), *map(nnx.state, plain))
    state, arrays, random = (
        (stacked, jax.vmap(ADAMW.init)(stacked)),
        jax.device_put(data),
        np.random.default_rng(0),
    )

    def member_epoch(state, arrays, order):
        def step(state, rows):
            batch = [array[rows] for array in arrays]
            loss, gradient = jax.value_and_grad(lambda w: mse(nnx.merge(graph, w), *batch))(state[0])
            updates, moments = ADAMW.update(gradient, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), loss

        return jax.lax.scan(step, state, order)

    epoch = jax.jit(
        jax.vmap(member_epoch, (0, None, None)), donate_argnums=0, compiler_options=compiler_options()
    )

    def by_hand():
        nonlocal state
        for _ in range(workload.epochs):
            state, losses = epoch(state, arrays, random.permutation(len(data[0])).reshape(-1, workload.batch))
        return losses

    options = {"epochs": workload.epochs, "batch_size": workload.batch, "progress": False}
    return {
        "hand": by_hand,
        "layerseq": functools.partial(ls.fit_ensemble, members, mse, data, optimizers, **options),
    }


def measure(case):
    calls = predicting(WORKLOADS[case.removeprefix("predict, ")]) if "predict" in case else ensemble()
    for call in calls.values():
        timed(call)
    hand, ours = in_turns(calls, seconds=10).values()
    return {"hand (ms a call)": 1e3 * np.median(hand), "layerseq": ratio(ours, hand)}
