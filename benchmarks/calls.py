"""One call of each interface in milliseconds, on a small and a large MLP, beside PyTorch and plain JAX."""

import functools
import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import safetensors.flax
import torch
from flax import nnx

import layerseq as ls
from benchmarks.clock import in_turns, timed
from benchmarks.ways import train_step
from benchmarks.workloads import ADAMW, RATE, mse

SIZES = {"small": (20, 64, 64, 1), "large": (512, *[1024] * 8, 1)}
BATCH = 32


def our_calls(sizes, x, y, folder):
    model, path = ls.mlp(sizes, rngs=nnx.Rngs(0)), folder / "ours"
    optimizer, step = ls.Optimizer(model, ADAMW), ls.jit(train_step)
    ls.save(path, model)

    def stepped(function):
        return lambda: (function(model, optimizer, x, y), model[0].kernel[...])

    return {
        "eager step": stepped(train_step),
        "compiled step": stepped(step),
        "fit, one step": lambda: ls.fit(model, mse, (x, y), optimizer, steps=1, progress=False)["loss"],
        "predict, one row": lambda: ls.predict(model, x[:1]),
        "save": lambda: ls.save(path, model),
        "load": lambda: jax.tree.leaves(ls.load(path)),
        "summary": lambda: str(ls.summary(model, x)),
    }


def jax_calls(sizes, x, y, folder):
    graph, weights = nnx.split(nnx.Sequential(*ls.mlp(sizes, rngs=nnx.Rngs(0))))
    state, path = (weights, ADAMW.init(weights)), folder / "jax"
    forward = jax.jit(lambda weights, x: nnx.merge(graph, weights)(x))

    def step(state, x, y):
        gradient = jax.grad(lambda weights: mse(nnx.merge(graph, weights), x, y))(state[0])
        updates, moments = ADAMW.update(gradient, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    def stepped(function):
        nonlocal state
        state = function(state, x, y)
        return state

    def save():
        safetensors.flax.save_file({str(n): leaf for n, leaf in enumerate(jax.tree.leaves(state[0]))}, path)

    save()
    return {
        "eager step": functools.partial(stepped, step),
        "compiled step": functools.partial(stepped, jax.jit(step, donate_argnums=0)),
        "predict, one row": lambda: np.asarray(forward(state[0], x[:1])),
        "save": save,
        "load": lambda: safetensors.flax.load_file(path),
    }


def pytorch_calls(sizes, x, y, folder):
    pairs = [(torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in itertools.pairwise(sizes)]
    model, path = torch.nn.Sequential(*list(itertools.chain(*pairs))[:-1]), folder / "pytorch"
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    torch.save(model.state_dict(), path)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()

    return dict.fromkeys(["eager step", "compiled step", "fit, one step"], step) | {
        "predict, one row": torch.no_grad()(lambda: model(torch.from_numpy(x[:1])).numpy()),
        "save": lambda: torch.save(model.state_dict(), path),
        "load": lambda: model.load_state_dict(torch.load(path)),
    }


LIBRARIES = {"layerseq": our_calls, "PyTorch": pytorch_calls, "JAX": jax_calls}
CALLS = "eager step", "compiled step", "fit, one step", "predict, one row", "save", "load", "summary"
CASES = list(CALLS)


def measure(case):
    figures = {}
    for size, sizes in SIZES.items():
        x, y = (np.random.default_rng(0).standard_normal((BATCH, sizes[end]), np.float32) for end in (0, -1))
        with tempfile.TemporaryDirectory() as folder:
            for library, calls in LIBRARIES.items():
                call = calls(sizes, x, y, Path(folder)).get(case)
                if call is not None:
                    timed(call)
                    figures[f"{size}: {library}"] = 1e3 * np.median(in_turns({case: call}, seconds=1)[case])
    return figures
