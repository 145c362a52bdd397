"""Without `axis=`, the units are the layer's outputs, wherever its kernel has them."""

import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import inputs

R = {"rngs": nnx.Rngs(0)}
LAYERS = {
    "transposed": lambda: nnx.ConvTranspose(6, 4, 2, transpose_kernel=True, **R),
    "plain transposed": lambda: nnx.ConvTranspose(6, 4, 2, **R),
    "outputs first": lambda: nnx.Einsum("bti,oi->bto", (4, 6), **R),
    "outputs last": lambda: nnx.Einsum("bti,io->bto", (6, 4), **R),
}


@pytest.mark.parametrize(("name", "path"), [*((name, "1") for name in LAYERS), ("transposed", "1/kernel")])
def test_the_layer_before_is_left_alone(name, path):
    model, x = ls.Sequential(nnx.Linear(3, 6, **R), LAYERS[name](), nnx.Linear(4, 1, **R)), inputs(2, 5, 3)
    before = model(x)
    ls.units(model, path, x).grow(3, rngs=nnx.Rngs(1))
    assert (model[0].out_features, model[2].in_features) == (6, 7)
    np.testing.assert_allclose(model(x), before, atol=1e-5)
