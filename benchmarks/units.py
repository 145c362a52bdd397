"""`ls.units` on residual blocks of width 32: the units of the whole stream, and those inside one block."""

import time

import jax.numpy as jnp
from flax import nnx

import layerseq as ls

WIDTH = 32
PATHS = {"stream": "0", "one block": "1/0/0"}
CASES = [f"{depth:,} blocks, {group}" for group in PATHS for depth in (100, 1000)]


def model_of(depth, rngs):
    def linear():
        return nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    blocks = [ls.Residual(linear(), nnx.relu, linear()) for _ in range(depth)]
    return ls.Sequential(linear(), ls.Sequential(blocks), linear())


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(case):
    depth, group = case.split(" blocks, ")
    rngs, x = nnx.Rngs(0), jnp.ones((8, WIDTH))
    ls.units(model_of(1, rngs), PATHS[group], x).reset([0], rngs=rngs)  # The first use pays for imports.
    model = model_of(int(depth.replace(",", "")), rngs)
    found = []
    figures = {"find (s)": seconds(lambda: found.append(ls.units(model, PATHS[group], x)))}
    (units,) = found
    return figures | {
        "arrays": len(units.paths),
        "reset (s)": seconds(lambda: units.reset([0], rngs=rngs)),
        "grow (s)": seconds(lambda: units.grow(4, rngs=rngs)),
        "keep (s)": seconds(lambda: units.keep(slice(WIDTH))),
    }
