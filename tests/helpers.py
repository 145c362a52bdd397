"""Models and independent references that several test files use."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import jaxprs_in_params

import layerseq as ls

ROOT = Path(__file__).parent.parent


class Block(nnx.Module):
    def __init__(self, rngs, width=4, activation=jnp.tanh, dropout=0.0, norm=None):
        self.linear = nnx.Linear(width, width, bias_init=nnx.initializers.normal(0.1), rngs=rngs)
        self.activation = activation
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.norm = norm(width, rngs=rngs) if norm else None

    def __call__(self, x):
        h = self.activation(self.linear(x))
        h = self.norm(h) if self.norm else h
        return x + 0.5 * (self.dropout(h) if self.dropout else h)


class Siblings(nnx.Module):
    def __init__(self, a, b):
        self.net_a, self.net_b = a, b

    def __call__(self, x, both=False):
        return self.net_a(x) + self.net_b(x) if both else self.net_a(x)


def batch_norm(width, rngs):
    """On a batch of two close values, Flax's default one-pass variance is mostly rounding error."""
    return nnx.BatchNorm(width, use_fast_variance=False, rngs=rngs)


def linear(seed=0, fan_in=4, fan_out=4, **options):
    return nnx.Linear(fan_in, fan_out, bias_init=nnx.initializers.normal(0.1), rngs=nnx.Rngs(seed), **options)


def blocks(depth, seed=0, pack="auto", remat=None, **options):
    rngs = nnx.Rngs(seed)
    return ls.Sequential([Block(rngs, **options) for _ in range(depth)], pack=pack, remat=remat)


def siblings(depth=2, pack="auto"):
    return Siblings(blocks(depth, 0, pack), blocks(depth, 1, pack))


def inputs(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape or (5, 4)), float)


def square(model, x, **kwargs):
    return jnp.mean(model(x, **kwargs) ** 2)


def train_step(model, optimizer, x, **kwargs):
    loss, tangent = ls.value_and_grad(square)(model, x, **kwargs)
    optimizer.update(model, tangent)
    return loss


def plain_loop(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def arrays(tree):
    """Every array of a tree or an NNX object, read without layerseq."""
    leaves = jax.tree.leaves(nnx.state(tree) if isinstance(tree, nnx.Pytree) else tree)
    is_key = lambda leaf: jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)  # noqa: E731
    return [np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf) for leaf in leaves]


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = arrays(actual), arrays(expected)
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for a, e in zip(actual, expected, strict=True):
        if jnp.issubdtype(e.dtype, jnp.inexact):
            wide = np.complex128 if np.iscomplexobj(e) else np.float64
            np.testing.assert_allclose(a.astype(wide), e.astype(wide), tolerance, tolerance, equal_nan=False)
        else:
            np.testing.assert_array_equal(a, e)


def assert_same_bits(actual, expected):
    def bits(tree):
        return [(a.shape, a.dtype, a.tobytes()) for a in arrays(tree)]

    assert bits(actual) == bits(expected)


def moments(optimizer, model):
    return {path: optimizer.state_of(path) for path in ls.parameters(model)}


def products(function, *args):
    return ls.jit(function).lower(*args).as_text().count("dot_general")


def primitives(jaxpr):
    """The name of every equation, at any depth."""
    return [
        name
        for equation in jaxpr.eqns
        for name in [
            equation.primitive.name,
            *(n for j in jaxprs_in_params(equation.params) for n in primitives(j)),
        ]
    ]


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def start_python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def run_python(*arguments, **options):
    """The output of a new Python process, which must succeed."""
    with start_python(*arguments, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
    return output
