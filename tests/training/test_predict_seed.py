"""What `predict` draws."""

import jax
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, compilations

X = np.ones((8, 64), np.float32)


@pytest.mark.parametrize("pack", [False, True])
def test_random_layers_draw_anew_unless_seeded(pack):
    rngs = nnx.Rngs(0)
    model = ls.Sequential([nnx.Dropout(0.2, rngs=rngs) for _ in range(4)], pack=pack)
    before = arrays(model)

    def draw(seed=None):
        return ls.predict(model, X, batch_size=3, deterministic=False, seed=seed)

    first = draw(1)
    with compilations() as compiled:
        assert len({draw(seed).tobytes() for seed in (None, None, None, 1, 2)}) == 5
    assert not compiled
    assert_same_bits(draw(1), first)
    with jax.disable_jit():
        np.testing.assert_allclose(draw(1), first, 1e-6)
    assert len(np.unique(first, axis=0)) == len(X)
    np.testing.assert_allclose((first > 0).mean(), 0.8**4, atol=0.08)
    np.testing.assert_array_equal(ls.predict(model, X), X)
    assert_same_bits(model, before)


def test_streams_that_come_as_a_keyword_draw_anew_too():
    model, rngs = nnx.Dropout(0.5), nnx.Rngs(0)
    assert len({ls.predict(model, X, deterministic=False, rngs=rngs).tobytes() for _ in range(3)}) == 3


def test_a_model_that_names_a_seed_gets_it():
    class Shift(nnx.Module):
        def __call__(self, x, *, seed=0):
            return x + seed

    for model in (Shift(), ls.Sequential(Shift())):
        np.testing.assert_array_equal(ls.predict(model, X, seed=3), X + 3)
    with pytest.raises(ls.LayerseqError, match="seed"):
        ls.predict(Shift(), X, seed=-1)
