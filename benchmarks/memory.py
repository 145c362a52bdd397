"""Memory. `remat SETTING`: XLA's temporary bytes for a gradient. `peak WAY`: training a 500 MB model."""

import json
import sys

import jax.numpy as jnp

import layerseq as ls
from benchmarks.cases import WAYS, Shape, blocks, mse, peak_megabytes

LARGE = Shape(120, 1024, 32)
SETTINGS = {"loop": {"pack": False}, "packed": {}, "layer": {"remat": "layer"}, "sqrt": {"remat": "sqrt"}}


def remat(setting):
    shape = Shape(256, 64, 1024)
    model = ls.Sequential(blocks(shape), **SETTINGS[setting])
    compiled = ls.jit(ls.grad(mse)).lower(model, *shape.data()).compile()
    return {"temporary": compiled.memory_analysis().temp_size_in_bytes / 1e6}


def peak(way):
    WAYS[way](LARGE, *map(jnp.asarray, LARGE.data()))()(4)
    return {"memory": peak_megabytes()}


if __name__ == "__main__":
    print(json.dumps({"remat": remat, "peak": peak}[sys.argv[1]](sys.argv[2])))
