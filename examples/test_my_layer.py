"""How to test a layer of your own. Run it with `pytest examples/test_my_layer.py`."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given, settings

import layerseq as ls
from layerseq import testing


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def snake(error, x):
    return x + jnp.sin(x) ** 2


@snake.defjvp
def snake_derivative(error, primals, tangents):
    (x,), (dx,) = primals, tangents
    return snake(error, x), (1 + error) * (1 + jnp.sin(2 * x)) * dx


class Snake(nnx.Module):
    """A layer with a hand-written derivative, which `error` makes wrong."""

    def __init__(self, width, rngs, error=0.0):
        self.linear, self.error = nnx.Linear(width, width, rngs=rngs), error

    def __call__(self, x):
        return snake(self.error, self.linear(x))


@settings(max_examples=5, deadline=None, derandomize=True)
@given(testing.sequentials(Snake, min_layers=1, max_layers=4))
def test_gradients_are_right_in_any_model(case):
    model, x = case
    testing.check_gradients(model, x)


def test_a_wrong_rule_is_traced_to_its_layer():
    rngs = nnx.Rngs(0)
    model = ls.Sequential({"good": Snake(3, rngs), "bad": Snake(3, rngs, error=0.05)})
    with pytest.raises(AssertionError, match=r"'bad' \(Snake\)"):
        testing.check_gradients(model, jnp.ones((2, 3)))
