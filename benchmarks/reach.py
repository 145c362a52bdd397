"""An eager gradient of a loss that names a dataset, as a ratio to `nnx.grad`."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx

import layerseq as ls
from benchmarks.clock import in_turns, ratio

CASES = ["10 examples", "50,000 examples"]
PROCESSES = dict.fromkeys(CASES, 3)


def measure(case):
    count = int(case.split()[0].replace(",", ""))
    dataset = [(np.zeros(8, np.float32), label) for label in range(count)]
    model, x = ls.mlp([8, 32, 32, 1], rngs=nnx.Rngs(0)), jnp.ones((32, 8))

    def loss(model):
        return model(x).sum() / len(dataset)

    calls = {library: functools.partial(library.grad(loss), model) for library in (ls, nnx)}
    for call in calls.values():
        call()
    times = in_turns(calls, seconds=2)
    return {"nnx.grad (ms)": 1e3 * np.median(times[nnx]), "ls.grad": ratio(times[ls], times[nnx])}
