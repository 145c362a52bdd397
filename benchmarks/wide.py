"""The steady step of `fit` on many kinds of model, against eager PyTorch with its fused AdamW."""

import jax
import numpy as np
import optax
import torch

import layerseq as ls
from benchmarks.clock import in_turns, ratio, timed
from benchmarks.models import CLASSES, MODELS
from benchmarks.scripts import cross_entropy

CASES = list(MODELS)


def data_for(model):
    random, shape = np.random.default_rng(0), (model.batch * model.steps, *model.shape)
    x = random.integers(0, model.ids, shape) if model.ids else random.standard_normal(shape, np.float32)
    return x, random.integers(0, CLASSES, len(x))


def our_epoch(network, model, data):
    optimizer = ls.Optimizer(network, optax.adamw(1e-3))
    return lambda: ls.fit(network, cross_entropy, data, optimizer, batch_size=model.batch, progress=False)


def their_epoch(network, model, data):
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    x, y = (torch.tensor(array, device=device) for array in data)
    if model.has_channels:
        x = x.movedim(-1, 1).contiguous()
    optimizer = torch.optim.AdamW(network.to(device).parameters(), 1e-3, fused=True)

    def run():
        for rows in torch.randperm(len(x), device=device).split(model.batch):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
        return loss.item()

    return run


def measure(case):
    model = MODELS[case]
    pair, data = model.build(), data_for(model)
    epochs = {"ours": our_epoch(pair.ours, model, data), "theirs": their_epoch(pair.theirs, model, data)}
    first = {name: timed(epoch) for name, epoch in epochs.items()}
    times = in_turns(epochs, seconds=2)
    step = {name: np.median(seconds) / model.steps for name, seconds in times.items()}
    waits = {name: first[name] - step[name] * model.steps for name in epochs}  # for tracing and compiling
    gain = step["theirs"] - step["ours"]
    return {
        "fit (ms a step)": 1e3 * step["ours"],
        "PyTorch (ms a step)": 1e3 * step["theirs"],
        "over PyTorch": ratio(times["ours"], times["theirs"]),
        "ahead from step": max(1, (waits["ours"] - waits["theirs"]) / gain) if gain > 0 else None,
    }
