import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    Siblings,
    arrays,
    assert_close,
    assert_same_bits,
    batch_norm,
    blocks,
    compilations,
    inputs,
    linear,
    square,
)

METHODS = ["sequential", "vectorized", "parallel"]
# The batches have 16, 16 and 8 examples. BatchNorm on very few would magnify the rounding that vmap changes.
X = np.asarray(inputs(40, 4))
OPTIONS = {"epochs": 2, "batch_size": 16, "seed": 3, "validation": (X[:24],)}


def member(seed, rate=None):
    model = Siblings(blocks(4, seed, dropout=0.2, norm=batch_norm), linear(seed))
    sgd = optax.inject_hyperparams(optax.sgd)(rate or 0.01 * (1 + seed), momentum=0.9)
    return model, ls.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1), sgd)
    )


def members(count):
    return zip(*map(member, range(count)), strict=True)


@functools.cache
def alone(seed):
    model, optimizer = member(seed)
    return model, optimizer, ls.fit(model, square, (X,), optimizer, **OPTIONS)


def assert_as_if_alone(seed, model, optimizer, history):
    expected = alone(seed)
    assert_close(
        (arrays(model), arrays(optimizer), dict(history)), (*map(arrays, expected[:2]), dict(expected[2]))
    )
    assert_same_bits(model.net_b, linear(seed))


@pytest.mark.parametrize("method", METHODS)
def test_each_member_ends_as_if_trained_alone(method):
    models, optimizers = members(5)
    histories = ls.fit_ensemble(models, square, (X,), optimizers, method=method, **OPTIONS)
    for seed, results in enumerate(zip(models, optimizers, histories, strict=True)):
        assert_as_if_alone(seed, *results)
    assert np.isfinite(square(models[4], X) + square(models[0], X))


@pytest.mark.parametrize("method", METHODS)
def test_new_data_compiles_nothing(method):
    for shift in (0, 1):
        models, optimizers = members(5)
        with compilations() as compiled:
            ls.fit_ensemble(models, square, (X + shift,), optimizers, method=method, **OPTIONS)
    assert not compiled


def test_sequential_compiles_once_for_all_members():
    models = [linear(seed) for seed in range(3)]
    with compilations() as compiled:
        ls.fit_ensemble(models, lambda m, x: jnp.cos(m(x)).sum(), (X,), optax.sgd(0.1), method="sequential")
    assert compiled.count("jit(run)") == 1


@pytest.mark.parametrize("method", METHODS)
def test_one_members_divergence_spoils_no_other(method):
    models, optimizers = members(5)
    optimizers[1].hyperparams["learning_rate"] = np.inf
    before = arrays(models[1])
    with pytest.warns(RuntimeWarning, match="member 1 stopped: training diverged at step 0"):
        histories = ls.fit_ensemble(models, square, (X,), optimizers, method=method, **OPTIONS)
    assert [history.error and history.error.step for history in histories] == [None, 0, None, None, None]
    assert_same_bits(models[1], before)
    assert_as_if_alone(2, models[2], optimizers[2], histories[2])


@pytest.mark.parametrize("method", METHODS)
def test_a_callback_stops_one_member_and_a_checkpoint_resumes_the_rest(method, tmp_path):
    def run(epochs):
        models, optimizers = members(5)
        options = {**OPTIONS, "epochs": epochs, "checkpoint": tmp_path / "run", "method": method}
        stop = lambda epoch, model, history: epoch == 1 and model is models[0]  # noqa: E731
        return (
            models,
            optimizers,
            ls.fit_ensemble(models, square, (X,), optimizers, callbacks=[stop], **options),
        )

    run(1)
    models, optimizers, histories = run(3)
    assert [len(history["val_loss"]) for history in histories] == [2, 3, 3, 3, 3]
    assert_as_if_alone(0, models[0], optimizers[0], histories[0])
    model, optimizer = member(1)
    ls.fit(model, square, (X,), optimizer, **{**OPTIONS, "epochs": 3})
    assert_close(models[1], model)


def test_sequential_members_share_the_batches_of_a_generator():
    models = [linear(0), linear(0), blocks(1)]
    ls.fit_ensemble(models, square, ((X * k,) for k in range(3)), optax.sgd(0.01), method="sequential")
    assert_same_bits(models[0], models[1])
    assert not np.allclose(models[0].kernel[...], linear(0).kernel[...])


@pytest.mark.parametrize("method", METHODS[1:])
def test_members_with_weak_parameters(method):
    def make(seed):
        return ls.Sequential(
            linear(seed),
            nnx.PReLU(),
            nnx.Linear(4, 4, bias_init=lambda k, s, d: jnp.full(s, 0.1), rngs=nnx.Rngs(0)),
        )

    models, twin = [make(0), make(1)], make(1)
    ls.fit_ensemble(models, square, (X,), optax.sgd(0.1), method=method, epochs=3)
    ls.fit(twin, square, (X,), optax.sgd(0.1), epochs=3)
    assert_close(models[1], twin)


@pytest.mark.parametrize(
    ("other", "tx", "message"),
    [
        (lambda: blocks(3), optax.sgd(0.1), "2 layers against 3"),
        (lambda: blocks(2, activation=jnp.sin), optax.sgd(0.1), "'0/activation' is tanh against sin"),
        (lambda: blocks(2, width=5), optax.sgd(0.1), "'0/linear/in_features' is 4 against 5"),
        (lambda: blocks(2), optax.sgd(0.2), "optimizers differ"),
    ],
)
def test_unlike_members_are_named(other, tx, message):
    with pytest.raises(ls.StructureError, match=f"members 0 and 1 .*{message}.*sequential"):
        ls.fit_ensemble([blocks(2), other()], square, (X,), [optax.sgd(0.1), tx])


def test_members_that_share_state_are_refused():
    shared = linear()
    with pytest.raises(ValueError, match="share '0/bias'"):
        ls.fit_ensemble([ls.Sequential(shared), ls.Sequential(shared)], square, (X,), optax.sgd(0.1))
    with pytest.raises(ValueError, match="2 models, but 1 optimizers"):
        ls.fit_ensemble([linear(), linear()], square, (X,), [optax.sgd(0.1)])


@pytest.mark.parametrize("method", ["vectorized", "parallel"])
def test_the_others_may_be_edited_once_a_member_has_stopped(method):
    def run(method):
        models = [blocks(2, seed) for seed in range(3)]

        def edit(epoch, model, history):
            if epoch == 1:
                ls.freeze(model[0])
            return model is models[0]

        options = {"method": method, "validation": (inputs(),), "callbacks": [edit], "epochs": 4}
        return [
            dict(h) for h in ls.fit_ensemble(models, square, (inputs(),), optax.sgd(0.1), **options)
        ], models

    assert_close(run(method), run("sequential"))
