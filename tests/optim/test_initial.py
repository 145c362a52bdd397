"""A fresh state is that of plain Optax, and its constants are not compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import linear, run_python


def keeping(make):
    """A transformation whose state is `make(parameter)` for each parameter."""
    return optax.GradientTransformation(
        lambda p: {"kept": jax.tree.map(make, p)}, lambda g, s, p=None: (g, s)
    )


def described(arrays):
    return {(jax.typeof(a), a.sharding, a.committed, np.asarray(a).tobytes()) for a in arrays}


TRANSFORMATIONS = {
    "adam": optax.adamw(optax.linear_schedule(0.1, 0, 9), mu_dtype=jnp.bfloat16),
    "adagrad": optax.adagrad(0.1, initial_accumulator_value=0.3),
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "weak": keeping(lambda p: jnp.full(p.shape, 0.1)),
    "weak scalar": keeping(lambda p: jnp.asarray(2)),
    "computed": keeping(lambda p: p * 3 + jnp.ones_like(p)),
    "concrete": keeping(lambda p: jnp.full_like(p, float(p.sum()))),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("setting", ["plain", "x64", "placed"])
def test_a_fresh_state_is_that_of_optax(name, setting):
    with jax.enable_x64(setting == "x64"):
        model, tx = linear(), TRANSFORMATIONS[name]
        if setting == "placed":
            model = jax.device_put(model, jax.devices()[-1])
        expected = tx.init({"bias": model.bias[...], "kernel": model.kernel[...]})
        pieces = ls.Optimizer(model, tx)._store.arrays()
        assert described(pieces) == described(jax.tree.leaves(expected))
        assert len({piece.unsafe_buffer_pointer() for piece in pieces}) == len(pieces)


def test_a_new_process_compiles_nothing_for_an_optimizer():
    script = """
import optax
from flax import nnx
import layerseq as ls
from tests.helpers import compilations
model = ls.mlp([4, 8, 8, 2], rngs=nnx.Rngs(0))
with compilations() as seen:
    ls.Optimizer(model, optax.adamw(0.1))
    ls.Optimizer(model, optax.sgd(0.1, momentum=0.9), ema=0.9, accumulate=2)
print(seen)
"""
    assert run_python("-c", script).splitlines()[-1] == "[]"
