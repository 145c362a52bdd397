"""Units behind a reshape are edited as whole blocks, and outputs on request. Pruning equals zeroing."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, assert_same_bits, inputs, linear, square

X = inputs(2, 5, 6)


class Attention(nnx.Module):
    """Three heads of depth 4."""

    def __init__(self, form):
        self.form = form
        self.q = linear(0, 6, 12 if form == "apart" else 36)
        if form == "apart":
            self.k, self.v = linear(1, 6, 12), linear(2, 6, 12)
        self.out = linear(3, 12, 6)

    def __call__(self, x):
        def heads(h):
            return h.reshape(*x.shape[:2], -1, 4)

        if self.form == "apart":
            q, k, v = (heads(layer(x)) for layer in (self.q, self.k, self.v))
        elif self.form == "split":
            q, k, v = map(heads, jnp.split(self.q(x), 3, -1))
        else:
            q, k, v = self.q(x).reshape(*x.shape[:2], 3, -1, 4).transpose(2, 0, 1, 3, 4)
        return self.out(jax.nn.dot_product_attention(q, k, v).reshape(*x.shape[:2], -1))


@pytest.mark.parametrize("form", ["apart", "split", "fused"])
def test_pruning_heads_equals_zeroing_them_and_growing_keeps_the_function(form):
    model, zeroed = Attention(form), Attention(form)
    optimizer = ls.Optimizer(model, optax.adam(0.01))
    zeroed.out.kernel[...] = zeroed.out.kernel[...].at[4:8].set(0)
    units = ls.units(model, "q", X)
    assert len(units) == units.blocks.size == model.q.out_features
    assert units.blocks[1, :4].tolist() == [4, 5, 6, 7]
    units.keep(units.blocks[[2, 0]])
    assert_close(model(X), zeroed(X))
    units.grow(2 * units.blocks.shape[1], rngs=nnx.Rngs(0))
    assert model.out.in_features == 16
    assert_close(model(X), zeroed(X))
    ls.fit(model, square, (X,), optimizer, steps=2)
    assert model.out.kernel[8:].all()


def test_the_strongest_units_are_whole_heads():
    model = Attention("apart")
    model.out.kernel[...] = model.out.kernel[...].at[:4].set(0)
    units, before = ls.units(model, "v", X), model(X)
    units.keep(units.norms().argsort()[-8:])
    assert_close(model(X), before)


def test_an_edit_that_cuts_a_block_changes_nothing():
    model = Attention("apart")
    units = ls.units(model, "q", X)
    with pytest.raises(ValueError, match=r"blocks of 4.*cut block 1"):
        units.keep(slice(6))
    with pytest.raises(ValueError, match="cut block 0"):
        units.reset([0], rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="multiple of 4"):
        units.grow(3, rngs=nnx.Rngs(0))
    assert_same_bits(model, Attention("apart"))


@pytest.mark.parametrize(
    "image",
    [lambda h: h.reshape(len(h), 2, 3, -1), lambda h: h.reshape(len(h), -1, 2, 3).transpose(0, 2, 3, 1)],
    ids=["channels last", "channels first"],
)
def test_a_linear_layer_that_makes_an_image_loses_whole_channels(image):
    model = ls.Sequential(linear(0, 4, 24), jnp.tanh, image, nnx.Conv(4, 2, (3, 3), rngs=nnx.Rngs(0)))
    zeroed = nnx.clone(model)
    zeroed[3].kernel[...] = zeroed[3].kernel[...].at[:, :, 1].set(0)
    units = ls.units(model, "0", inputs())
    units.keep(units.blocks[[0, 2, 3]].ravel())
    assert_close(model(inputs()), zeroed(inputs()))


def test_a_group_norm_loses_whole_groups():
    model = ls.Sequential(linear(0, 4, 12), nnx.GroupNorm(12, 3, rngs=nnx.Rngs(0)), linear(1, 12, 2))
    zeroed = nnx.clone(model)
    zeroed[2].kernel[...] = zeroed[2].kernel[...].at[:4].set(0)
    ls.units(model, "0", inputs()).keep(slice(4, None))
    assert_close(model(inputs()), zeroed(inputs()))


def test_a_classifier_gets_more_classes_or_fewer_and_keeps_the_others_state():
    model, x = ls.mlp([4, 8, 3], rngs=nnx.Rngs(0)), inputs()
    optimizer = ls.Optimizer(model, optax.adam(0.01))
    ls.fit(model, square, (x,), optimizer, steps=3)
    logits, momentum = model(x), optimizer.state_of("2/kernel")["0/mu"]
    with pytest.raises(ls.StructureError, match="outputs=True"):
        ls.units(model, "2", x)
    units = ls.units(model, "2", x, outputs=True)
    units.grow(2, rngs=nnx.Rngs(1))
    assert_close(model(x)[:, :3], logits)
    assert model(x)[:, 3:].all()
    units.keep([2, 0])
    assert_close(model(x), logits[:, [2, 0]])
    assert_same_bits(optimizer.state_of("2/kernel")["0/mu"], momentum[:, [2, 0]])
