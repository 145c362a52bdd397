"""Training with other libraries. Each way takes a workload and returns `run(epochs)`."""

import itertools
import os

import jax
from flax import nnx

from benchmarks.workloads import ADAMW, RATE, drop_rates, mse


def nnx_step(model, optimizer, x, y):
    loss, gradient = nnx.value_and_grad(mse)(model, x, y)
    optimizer.update(model, gradient)
    return loss


def with_nnx(workload):
    model, batches = nnx.Sequential(*workload.layers()), workload.batches()
    optimizer, step = nnx.Optimizer(model, ADAMW, wrt=nnx.Param), nnx.jit(nnx_step, donate_argnums=(0, 1))
    return lambda epochs: [step(model, optimizer, *batch) for batch in batches * epochs][-1]


def with_keras(workload):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    from keras import layers

    x = inputs = keras.Input(workload.sizes[:1])
    for _ in range(workload.depth):
        x = x + keras.ops.gelu(layers.Dense(workload.sizes[0])(layers.LayerNormalization()(x)))
    for position, width in enumerate(workload.sizes[1:], 2):
        x = layers.Dense(width, "relu" if position < len(workload.sizes) else None)(x)
    model, data = keras.Model(inputs, x), workload.data()
    model.compile(keras.optimizers.AdamW(RATE), "mse")
    return lambda epochs: model.fit(*data, batch_size=workload.batch, epochs=epochs, verbose=0).history


def with_pytorch(workload):
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, width, rate):
            super().__init__()
            self.branch = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU("tanh"))
            self.keep = 1 - rate

        def forward(self, x):
            if not workload.stochastic:
                return x + self.branch(x)
            return x + self.branch(x) * x.new_empty(len(x), 1).bernoulli_(self.keep).div_(self.keep)

    layers = [Block(workload.sizes[0], rate) for rate in drop_rates(workload.depth)]
    dense = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(workload.sizes)]
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = nn.Sequential(*layers, *list(itertools.chain(*dense))[:-1]).to(device)
    x, y = (torch.tensor(array, device=device) for array in workload.data())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def run(epochs):
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).view(-1, workload.batch):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
        return loss.item()

    return run
