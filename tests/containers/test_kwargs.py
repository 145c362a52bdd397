"""Layers that take `**kwargs`."""

import functools

import jax.numpy as jnp
import pytest
from flax import linen, nnx

import layerseq as ls
from tests.helpers import assert_close, inputs, linear


class Wrap(nnx.Module):
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x, **kwargs):
        return self.layer(x, **kwargs)


def dropout():
    return nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def names(x, **kwargs):
    return sorted(kwargs)


@pytest.mark.parametrize("layer", [names, Wrap(names), functools.partial(names), nnx.Sequential(names)])
@pytest.mark.parametrize(
    "holder",
    [
        ls.Sequential,
        ls.Splat,
        lambda layer: ls.Parallel(layer, merge=lambda outputs: outputs[0]),
        lambda layer: ls.Zip(abs, merge=layer),
    ],
)
def test_a_layer_with_kwargs_gets_every_keyword(holder, layer):
    assert ls.Sequential(lambda x, a: x, holder(layer))((1,), a=1, b=2) == ["a", "b"]


def test_a_keyword_does_not_collide_with_the_input():
    assert ls.Sequential(lambda h, x: h, names)(0, x=1, y=2) == ["y"]


WRAPPERS = {
    "WeightNorm": lambda layer: nnx.WeightNorm(layer, rngs=nnx.Rngs(0)),
    "LoRA": lambda layer: nnx.LoRA(4, 1, 4, base_module=layer, rngs=nnx.Rngs(0)),
    "Sequential": nnx.Sequential,
    "partial": lambda layer: functools.partial(nnx.Sequential(layer)),
    "method": lambda layer: ls.Sequential(layer).__call__,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_known_wrapper_gets_what_its_layer_takes(name):
    wrap, x = WRAPPERS[name], inputs()
    first, norm = wrap(linear()), wrap(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    model = ls.Sequential(first, norm, wrap(dropout()), lambda x, mask: x)
    assert_close(model(x, deterministic=True, mask=jnp.eye(5, 4, dtype=bool)), norm(first(x)))
    with pytest.raises(TypeError, match="Did you mean 'deterministic'"):
        model(x, determinstic=True)


def test_spectral_norm_and_linen_modules_get_what_they_take():
    spectral = nnx.SpectralNorm(linear(), rngs=nnx.Rngs(0))
    model = ls.Sequential(spectral, nnx.bridge.ToNNX(linen.Dropout(0.5)), lambda x, other: x)
    y = model(inputs(), deterministic=True, update_stats=False, other=0)
    assert_close(y, spectral.layer_instance(inputs()))


def test_flaxs_sequential_gives_no_mask_to_a_norm():
    inner = nnx.Sequential(lambda x, mask=None: x, nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    try:
        y = ls.Sequential(inner)(inputs(), mask=jnp.eye(5, 4, dtype=bool))
    except ls.BadTypeError as error:  # A Flax that hands keywords to all its layers.
        assert "in an ls.Sequential" in str(error)
    else:
        assert_close(y, inner(inputs()))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, nnx.jit])
def test_the_index_of_a_switch_goes_only_to_the_layers_in_it_that_name_it(wrap):
    nested = ls.Sequential(Wrap(dropout()), ls.Switch(jnp.sin, Wrap(dropout())), remat="layer")
    model = ls.Switch(Wrap(dropout()), nested)
    call = wrap(lambda model, index: model(inputs(), index=index, deterministic=True))
    assert_close([call(model, 0), call(model, 1)], [inputs(), inputs()])


def test_a_wrapper_around_a_switch_gets_the_index():
    assert ls.Sequential(Wrap(ls.Switch(abs, repr)))(-1, index=1) == "-1"
