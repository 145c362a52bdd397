"""The models and data that the benchmarks train."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls

RATE = 1e-4
ADAMW = optax.adamw(RATE)


class Block(nnx.Module):
    def __init__(self, width, rngs, scale=None):
        self.norm, self.linear = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.scale = scale

    def branch(self, x):
        return jax.nn.gelu(self.linear(self.norm(x)))

    def __call__(self, x):
        return x + (self.branch(x) if self.scale is None else self.scale * self.branch(x))


class StochasticDepth(nnx.Module):
    """A model with its own loop, which drops each block at a rate that grows with depth."""

    def __init__(self, blocks):
        self.blocks, self.rngs = ls.Sequential(blocks), nnx.Rngs(1)
        self.drops = ls.Sequential([ls.DropPath(rate, rngs=self.rngs) for rate in drop_rates(len(blocks))])

    def __call__(self, x):
        for block, drop in zip(self.blocks, self.drops, strict=True):
            x = x + drop(block.branch(x))
        return x


def drop_rates(depth):
    return np.linspace(0.01, 0.2, depth).tolist()


class Workload(NamedTuple):
    sizes: tuple[int, ...]  # of an MLP, or the one width of residual blocks
    batch: int
    steps: int  # in an epoch
    epochs: int  # in a call
    depth: int = 0  # how many residual blocks
    stochastic: bool = False
    scaled: bool = False  # whether each block has a Python scale of its own

    def layers(self):
        rngs = nnx.Rngs(0)
        if not self.depth:
            return list(ls.mlp(self.sizes, rngs=rngs))
        scales = [1 / (2 + i) if self.scaled else None for i in range(self.depth)]
        return jax.block_until_ready([Block(self.sizes[0], rngs, scale) for scale in scales])

    def model(self):
        return (StochasticDepth if self.stochastic else ls.Sequential)(self.layers())

    def data(self):
        random, rows = np.random.default_rng(0), self.batch * self.steps
        return tuple(random.standard_normal((rows, self.sizes[end]), np.float32) for end in (0, -1))

    def batches(self):
        parts = (np.split(array, self.steps) for array in self.data())
        return jax.device_put(list(zip(*parts, strict=True)))


WORKLOADS = {
    "MLP 8-32-32-1": Workload((8, 32, 32, 1), 32, 128, 300),
    "MLP 784-256-256-10": Workload((784, 256, 256, 10), 128, 200, 4),
    "MLP 3072-64-10": Workload((3072, 64, 10), 64, 200, 4),
    "blocks 3 x 64": Workload((64,), 32, 100, 80, depth=3),
    "blocks 256 x 64": Workload((64,), 32, 20, 5, depth=256),
    "blocks 64 x 256": Workload((256,), 32, 20, 3, depth=64),
    "stochastic depth 32 x 128": Workload((128,), 64, 20, 4, depth=32, stochastic=True),
}
LARGE = Workload((1024,), 32, 4, 1, depth=120)  # 500 MB


def mse(model, x, y):
    return jnp.mean((model(x) - y) ** 2)
