"""The layers and merges export with a symbolic batch size."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, inputs

LAYERS = {
    "flatten": ls.flatten,
    "DropPath": lambda x: ls.DropPath(0.5, rngs=nnx.Rngs(0))(x),
    "add": lambda x: ls.add((x, x)),
    "concat": lambda x: ls.concat()((x, jnp.ones(3))),
    "concat of batches": lambda x: ls.concat(0)((x, x)),
    "agree": lambda x: ls.agree()((x, None, x)),
    "flow": lambda x: ls.flows.forward(ls.Sequential(ls.flows.Affine(2), ls.flows.Cumsum()), x),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_symbolic_batch_gives_the_eager_result(name):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 2"), jnp.float32)
    exported = jax.export.export(jax.jit(LAYERS[name]))(shape)
    assert_close(exported.call(inputs(3, 2, 2)), LAYERS[name](inputs(3, 2, 2)))
