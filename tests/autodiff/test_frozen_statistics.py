"""A frozen layer normalises by its running statistics, and keeps them."""

import copy

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.containers.modes import is_evaluating
from tests.helpers import arrays, assert_close, assert_same_bits, blocks, inputs, linear, square

X = inputs() + 5
BY_STATISTICS = X / np.sqrt(1 + 1e-5)  # They start at mean 0 and variance 1.
BY_BATCH = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5)


def norm(**options):
    return nnx.BatchNorm(4, use_fast_variance=False, rngs=nnx.Rngs(0), **options)


def call(model, x):
    return model(x)


def reloaded(model, path, **options):
    ls.save(path, model)
    return ls.load(path, **options)


COPIES = {
    "itself": lambda model, _: model,
    "clone": lambda model, _: nnx.clone(model),
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "view": lambda model, _: nnx.view(model, use_running_average=False),
    "load": reloaded,
    "into": lambda model, path: reloaded(model, path, into=nnx.Sequential(norm())),
}


@pytest.mark.parametrize("run", [call, ls.jit(call), nnx.jit(call)], ids=["eager", "ls.jit", "nnx.jit"])
@pytest.mark.parametrize("form", COPIES)
def test_it_holds_in_train_mode_until_unfreeze(form, run, tmp_path):
    model = nnx.Sequential(norm())
    ls.freeze(model)
    model = COPIES[form](model, tmp_path / "file")
    model.train()
    assert_close(run(model, X), BY_STATISTICS)
    assert_same_bits(arrays(model), arrays(norm()))
    assert is_evaluating(model.layers[0]) is None
    ls.unfreeze(model)
    np.testing.assert_allclose(run(model, X), BY_BATCH, atol=1e-4)


def test_a_keyword_does_not_override_it_and_eval_mode_outlasts_it():
    layer = norm()
    ls.freeze(layer)
    assert_close([layer(X, False), layer(X, use_running_average=False)], [BY_STATISTICS] * 2)
    layer.eval()
    ls.unfreeze(layer)
    assert_close(layer(X), BY_STATISTICS)


def test_freezing_the_scale_alone_leaves_the_statistics_running():
    layer = norm()
    ls.freeze(layer.scale)
    layer(X)
    assert_close(layer.mean[...], 0.01 * X.mean(0))


def test_dropout_goes_on():
    model = ls.Sequential(norm(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    ls.freeze(model)
    assert not np.array_equal(model(X), model(X))


def test_a_packed_run_that_is_frozen_in_part_trains_as_with_those_layers_in_eval_mode():
    model, twin = blocks(8, pack=True, norm=nnx.BatchNorm), blocks(8, pack=False, norm=nnx.BatchNorm)
    ls.freeze(model[:4])
    twin[:4].eval()
    for _, parameter in nnx.iter_graph(twin[:4]):
        if isinstance(parameter, nnx.Param):
            ls.freeze(parameter)
    for each in (model, twin):
        ls.fit(each, square, (inputs(16, 4),), optax.sgd(0.01), epochs=2)
    assert_close(arrays(model), arrays(twin))
    assert not model[0].norm.mean[...].any()
    assert model[4].norm.mean[...].all()


def test_spectral_norm_keeps_its_vectors():
    layer = nnx.SpectralNorm(linear(), rngs=nnx.Rngs(0))
    before = arrays(nnx.state(layer, nnx.BatchStat))
    ls.freeze(layer)
    layer(X), layer(X, update_stats=True)
    assert_same_bits(arrays(nnx.state(layer, nnx.BatchStat)), before)


@pytest.mark.parametrize("by", ["freeze", "load"])
def test_a_layer_of_ones_own_keeps_its_statistics_too(by, tmp_path):
    def define():
        class Counting(nnx.Module):
            def __init__(self):
                self.calls, self.use_running_average = nnx.BatchStat(jnp.zeros(())), False

            def __call__(self):
                self.calls[...] += not self.use_running_average

        return Counting()

    layer = define()
    ls.freeze(layer)
    if by == "load":
        with pytest.warns(UserWarning, match="into="):
            layer = reloaded(layer, tmp_path / "file", into=define())
    layer.train()
    layer()
    assert layer.calls[...] == 0
    ls.unfreeze(layer)
    layer()
    assert layer.calls[...] == 1
