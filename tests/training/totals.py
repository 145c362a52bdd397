"""A model whose weight tells which batches it has had, and data of every kind."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

ONES = np.ones((4, 1), np.float32)
SGD = optax.sgd(1.0)


class Total(nnx.Module):
    """With `adding` and SGD at rate 1, its weight is the sum of the batches that it has trained on."""

    def __init__(self, start=0.0):
        self.weight = nnx.Param(jnp.full((), start, float))


def adding(model, x):
    return -model.weight[...] * x.sum(), {"x": x.sum()}


def distance(model, x):
    """On `ONES` the weight grows by 1 a step. On one row, it is how far the weight is from 3.2."""
    return jnp.abs(model.weight[...] - 3.2) if x.size == 1 else adding(model, x / x.size)[0]


def numbered(numbers):
    return [(np.array([number], np.float32),) for number in numbers]


class Stream:
    """Batches that can be iterated again, and have no length. A seed shuffles each epoch anew."""

    def __init__(self, count, seed=None):
        self.count = count
        self.generator = None if seed is None else np.random.default_rng(seed)

    def __iter__(self):
        order = range(self.count) if self.generator is None else self.generator.permutation(self.count)
        yield from numbered(order)


class Loader(Stream):
    def __len__(self):
        return self.count


def interrupting(at):
    """A callback that raises once."""
    left = [at]

    def callback(count, *_):
        if count in left:
            left.clear()
            raise KeyboardInterrupt

    return callback
