"""The first step of 256 blocks of width 64, with tracing and compiling, and each further step."""

import time

import jax
from flax import nnx

import layerseq as ls
from benchmarks.clock import timed
from benchmarks.peers import nnx_step
from benchmarks.ways import train_step
from benchmarks.workloads import ADAMW, Workload

CASES = [f"{way}, {kind} blocks" for kind in ("like", "scaled") for way in ("ls.jit", "nnx.jit")]
PROCESSES = {case: 6 if case.startswith("ls.jit") else 2 for case in CASES}


def measure(case):
    workload = Workload((64,), 32, 1, 1, depth=256, scaled="scaled" in case)
    layers, (batch,) = workload.layers(), workload.batches()
    began = time.perf_counter()
    if case.startswith("ls.jit"):
        model, step = ls.Sequential(layers), ls.jit(train_step)
        optimizer = ls.Optimizer(model, ADAMW)
    else:
        model, step = nnx.Sequential(*layers), nnx.jit(nnx_step, donate_argnums=(0, 1))
        optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    jax.block_until_ready(step(model, optimizer, *batch))
    first = time.perf_counter() - began

    def run(steps):
        return [step(model, optimizer, *batch) for _ in range(steps)], jax.tree.leaves(layers[-1])

    timed(run, 2)
    return {"first step (s)": first, "further step (ms)": 1e3 * timed(run, 10) / 10}
