"""One AdamW training step, written in the best documented form of each library.

`python -m benchmarks.cases WAY SHAPE` measures one way in this process and prints a line of JSON.
"""

import functools
import json
import resource
import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import layerseq as ls

RATE, HEADS, TOKENS = 1e-4, 4, 32


class Shape(NamedTuple):
    depth: int
    width: int
    batch: int
    transformer: bool = False

    @classmethod
    def parse(cls, text):
        """`256x64x32`, or `T24x128x8` for transformer blocks."""
        return cls(*map(int, text.removeprefix("T").split("x")), text.startswith("T"))

    def data(self, batches=1):
        shape = (self.batch * batches, *[TOKENS] * self.transformer, self.width)
        return tuple(np.random.default_rng(seed).standard_normal(shape, np.float32) for seed in (0, 1))


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm, self.linear = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        return x + jax.nn.gelu(self.linear(self.norm(x)))


class TransformerBlock(nnx.Module):
    def __init__(self, width, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x), mask=np.tri(TOKENS, dtype=bool))
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x))))


def blocks(shape):
    rngs = nnx.Rngs(0)
    made = [(TransformerBlock if shape.transformer else Block)(shape.width, rngs) for _ in range(shape.depth)]
    return jax.block_until_ready(made)


def mse(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


# Each way builds its model, and returns `start`. That builds the optimizer, and returns `run(steps)`.


def stepping(step):
    def run(steps):
        for _ in range(steps):
            result = step()
        jax.block_until_ready(result)

    return run


def layerseq_jit(shape, x, y):
    model = ls.Sequential(blocks(shape))

    @ls.jit
    def step(model, optimizer, x, y):
        loss, tangent = ls.value_and_grad(mse)(model, x, y)
        optimizer.update(model, tangent)
        return loss

    def start():
        optimizer = ls.Optimizer(model, optax.adamw(RATE))
        run = stepping(lambda: step(model, optimizer, x, y))
        return lambda steps: (run(steps), jax.block_until_ready(jax.tree.leaves(model[-1])))

    return start


def layerseq_fit(shape, x, y):
    model, data = ls.Sequential(blocks(shape)), shape.data(4)

    def start():
        optimizer = ls.Optimizer(model, optax.adamw(RATE))

        def run(steps):  # Two batches are the fewest that compile the same program as many.
            arrays = data if steps > 1 else tuple(array[: 2 * shape.batch] for array in data)
            epochs = max(1, steps // 4)
            ls.fit(model, mse, arrays, optimizer, epochs=epochs, batch_size=shape.batch, progress=False)
            jax.block_until_ready(jax.tree.leaves(model[-1]))

        return run

    return start


def nnx_step(model, optimizer, x, y):
    loss, gradient = nnx.value_and_grad(mse)(model, x, y)
    optimizer.update(model, gradient)
    return loss


def nnx_jit(shape, x, y):
    model, step = nnx.Sequential(*blocks(shape)), nnx.jit(nnx_step, donate_argnums=(0, 1))

    def start():
        optimizer = nnx.Optimizer(model, optax.adamw(RATE), wrt=nnx.Param)
        return stepping(lambda: step(model, optimizer, x, y))

    return start


def threading(step, state, x, y):
    """`run` for a function from state to state and loss."""

    def advance():
        nonlocal state
        state, loss = step(state, x, y)
        return loss

    return stepping(advance)


def nnx_flat(shape, x, y):
    model = nnx.Sequential(*blocks(shape))

    def start():
        graph, state = nnx.split((model, nnx.Optimizer(model, optax.adamw(RATE), wrt=nnx.Param)))
        leaves, structure = jax.tree.flatten(state)

        def step(leaves, x, y):
            pair = nnx.merge(graph, structure.unflatten(leaves))
            loss = nnx_step(*pair, x, y)
            return jax.tree.leaves(nnx.state(pair)), loss

        return threading(jax.jit(step, donate_argnums=0), leaves, x, y)

    return start


def hand_scan(shape, x, y):
    layers, tx = blocks(shape), optax.adamw(RATE)
    graph = nnx.graphdef(layers[0])
    stacked = jax.tree.map(lambda *rows: jnp.asarray(np.stack(rows)), *map(nnx.state, layers))
    del layers

    def apply(stacked, x):
        return jax.lax.scan(lambda x, state: (nnx.merge(graph, state)(x), None), x, stacked)[0]

    def step(state, x, y):
        loss, gradient = jax.value_and_grad(lambda p: mse(functools.partial(apply, p), x, y))(state[0])
        updates, moments = tx.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    return lambda: threading(jax.jit(step, donate_argnums=0), (stacked, tx.init(stacked)), x, y)


def equinox(shape, x, y):
    import equinox as eqx

    class Plain(eqx.Module):
        norm: eqx.Module
        linear: eqx.Module

        def __init__(self, width, key):
            self.norm, self.linear = eqx.nn.LayerNorm(width), eqx.nn.Linear(width, width, key=key)

        def __call__(self, x, key=None):
            return x + jax.nn.gelu(self.linear(self.norm(x)))

    class Transformer(eqx.Module):
        norms: list
        attention: eqx.Module
        mlp: eqx.Module

        def __init__(self, width, key):
            self.norms = [eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)]
            self.attention = eqx.nn.MultiheadAttention(HEADS, width, key=key)
            self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=key)

        def __call__(self, x, key=None):
            h = jax.vmap(self.norms[0])(x)
            x = x + self.attention(h, h, h, np.tri(TOKENS, dtype=bool))
            return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))

    kind, tx = Transformer if shape.transformer else Plain, optax.adamw(RATE)
    model = eqx.nn.Sequential(
        [kind(shape.width, key) for key in jax.random.split(jax.random.key(0), shape.depth)]
    )

    @eqx.filter_jit(donate="all-except-first")
    def step(batch, model, moments):
        loss, gradient = eqx.filter_value_and_grad(lambda model: mse(jax.vmap(model), *batch))(model)
        updates, moments = tx.update(gradient, moments, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), moments), loss

    def start():
        state = model, tx.init(eqx.filter(model, eqx.is_array))
        return threading(lambda state, *batch: step(batch, *state), state, x, y)

    return start


def pytorch(shape, x, y):
    import torch
    from torch import nn

    class Plain(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Transformer(nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x, mask, is_causal=True)

    width, device = shape.width, "cuda" if jax.default_backend() == "gpu" else "cpu"
    mask = nn.Transformer.generate_square_subsequent_mask(TOKENS, device)

    def block():
        if shape.transformer:
            return Transformer(width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        return Plain(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU("tanh"))

    model = nn.Sequential(*[block() for _ in range(shape.depth)]).to(device)
    x, y = (torch.tensor(np.array(array), device=device) for array in (x, y))

    def start():
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

        def run(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
            loss.item()

        return run

    return start


WAYS = {
    way.__name__: way for way in (layerseq_fit, layerseq_jit, nnx_jit, nnx_flat, equinox, pytorch, hand_scan)
}


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def median_time(run, count):
    return statistics.median(timed(run, count) for _ in range(3))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def step_and_call(run):
    """What one more step adds to a call of `run`, and what the call costs besides its steps."""
    short, more = median_time(run, 4), 4
    while (added := timed(run, 4 + more) - short) < max(short / 2, 0.25):
        more *= 4
    more = max(4, int(more * max(2 * short, 1.5) / added) // 4 * 4)
    step = (median_time(run, 4 + more) - short) / more
    return step, max(0, short - 4 * step)


def measure(way, shape):
    start = WAYS[way](shape, *map(jnp.asarray, shape.data()))
    began = time.perf_counter()
    run = start()
    run(1)
    first = time.perf_counter() - began
    step, call = step_and_call(run)
    return {"first": first, "step": step, "memory": peak_megabytes(), "call": call}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Shape.parse(sys.argv[2]))))
