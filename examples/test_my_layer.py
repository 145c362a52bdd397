"""A whole test file for a layer of your own. Run it with `pytest examples/test_my_layer.py`."""

import jax
from flax import nnx
from hypothesis import given, settings

from layerseq import testing


class Attention(nnx.Module):
    def __init__(self, width, rngs):
        self.norm, self.qkv = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, 3 * width, rngs=rngs)

    def __call__(self, x):
        q, k, v = jax.numpy.split(self.qkv(self.norm(x)), 3, axis=-1)
        return x + jax.nn.softmax(q @ k.mT * x.shape[-1] ** -0.5) @ v


def test_laws():
    testing.check_layer(Attention(4, nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (2, 3, 4)))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(testing.inputs((2, 3, 4)))
def test_hard_inputs(x):
    testing.check_gradients(Attention(4, nnx.Rngs(0)), x)
