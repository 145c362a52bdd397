"""Seconds for the first checks of a new process, beside PyTorch's `gradcheck` of every entry."""

import itertools
import time

import hypothesis
import jax
import numpy as np
from flax import nnx

import layerseq as ls
from layerseq import testing

SIZES = 4, 8, 8, 2
X = np.random.default_rng(0).standard_normal((3, SIZES[0]), np.float32)


def our_mlp():
    rngs = nnx.Rngs(0)
    layers = [
        (nnx.Linear(a, b, rngs=rngs), nnx.LayerNorm(b, rngs=rngs), nnx.gelu)
        for a, b in itertools.pairwise(SIZES)
    ]
    model = ls.Sequential(list(itertools.chain(*layers))[:-2])
    return lambda: testing.check_gradients(model, X)


def their_mlp():
    import torch
    from torch import nn

    layers = [(nn.Linear(a, b), nn.LayerNorm(b), nn.GELU("tanh")) for a, b in itertools.pairwise(SIZES)]
    model = nn.Sequential(*list(itertools.chain(*layers))[:-2]).double()
    weights = dict(model.named_parameters())

    def call(x, *values):
        return torch.func.functional_call(model, dict(zip(weights, values, strict=True)), x)

    return lambda: torch.autograd.gradcheck(
        call, (torch.tensor(X).double().requires_grad_(), *weights.values())
    )


def generated():
    @hypothesis.settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @hypothesis.given(testing.sequentials(min_layers=1))
    def check(case):
        testing.check_gradients(*case)

    return check


def transformer():
    rngs, width = nnx.Rngs(0), 8
    attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
    parts = attention, ls.mlp([width, 2 * width, width], activation=nnx.gelu, rngs=rngs)
    block = ls.Sequential(ls.Residual(nnx.LayerNorm(width, rngs=rngs), part) for part in parts)
    x = jax.device_put(np.random.default_rng(0).standard_normal((2, 3, width), np.float32))
    return lambda: testing.check_layer(block, x)


CASES = {
    "check_gradients, an MLP with norms": our_mlp,
    "PyTorch's gradcheck, the same MLP": their_mlp,
    "20 generated models": generated,
    "check_layer, a transformer block": transformer,
}
PROCESSES = dict.fromkeys(CASES, 3)


def measure(case):
    check = CASES[case]()
    began = time.perf_counter()
    check()
    return {"seconds": time.perf_counter() - began}
