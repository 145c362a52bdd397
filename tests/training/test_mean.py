"""Batches of an `ls.Mean` equal one large batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import assert_close, inputs, linear

X = np.asarray(inputs(16, 4))
MASK = (
    np.arange(64).reshape(16, 4) % 7 < np.repeat([0, 1, 6, 3], 4)[:, None]
)  # The first batch has no weight.
DATA = X, np.where(MASK, 1.0, 0.0).astype(np.float32), MASK


def masked(model, x, y, mask):
    error = model(x) - y
    return 2 * ls.Mean(error**2, mask) + 0.5, {"mae": ls.Mean(abs(error), mask), "plain": x.mean()}


def closed_form(weights):
    error = (X @ weights[0] + weights[1] - 1)[MASK]
    return 2 * (error**2).mean() + 0.5, abs(error).mean()


@pytest.mark.parametrize("has_mesh", [False, True])
@pytest.mark.parametrize("batch_size", [4, 7])
def test_the_batch_size_changes_no_result(batch_size, has_mesh):
    model = linear()
    loss, mae = map(float, closed_form((model.kernel[...], model.bias[...])))
    options = {"batch_size": batch_size, "mesh": jax.make_mesh((4,), ("a",)) if has_mesh else None}
    assert ls.evaluate(model, masked, DATA, **options) == pytest.approx(
        {"loss": loss, "mae": mae, "plain": X.mean()}, 1e-5
    )
    history = ls.fit(model, masked, DATA, optax.sgd(0.0), validation=DATA, **options)
    assert list(history) == ["loss", "mae", "plain", "val_loss", "val_mae", "val_plain"]
    np.testing.assert_allclose([history["val_loss"][0], history["val_mae"][0]], [loss, mae], 1e-5)


@pytest.mark.parametrize("has_mesh", [False, True])
def test_accumulated_batches_equal_one_large_batch_also_through_a_file(has_mesh, tmp_path):
    model, tx = linear(), optax.sgd(0.1)
    weights = model.kernel[...], model.bias[...]
    options = {"batch_size": 4, "shuffle": False, "mesh": jax.make_mesh((4,), ("a",)) if has_mesh else None}
    optimizer = ls.Optimizer(model, tx, accumulate=4)
    ls.fit(model, masked, DATA, optimizer, steps=6, **options)
    ls.save(tmp_path / "run", (model, optimizer))
    model, optimizer = ls.load(tmp_path / "run", tx=tx)
    ls.fit(model, masked, DATA, optimizer, steps=2, **options)
    for _ in range(2):
        gradients, _ = jax.grad(closed_form, has_aux=True)(weights)
        weights = optax.apply_updates(weights, tx.update(gradients, tx.init(weights))[0])
    assert_close((model.kernel[...], model.bias[...]), weights)


def test_a_masked_value_may_be_nan_and_unclear_weights_are_refused():
    assert ls.Mean(jnp.array([1.0, np.nan, 4.0]), jnp.array([2, 0, 1])).value == 2
    assert float(ls.Mean(jnp.array([1.0, 4.0]))) == 2.5
    with pytest.raises(ls.BadValueError, match=r"mask\[..., None\]"):
        ls.Mean(jnp.ones((3, 3)), jnp.ones(3))
    with pytest.raises(ls.BadTypeError, match="Two Means"):
        ls.Mean(X) + ls.Mean(X)


def test_a_negative_weight_gives_nan():
    assert np.isnan(ls.Mean(jnp.arange(3.0), jnp.array([1, -1, 1])).value)


def test_accumulating_refuses_weights_that_train_and_takes_those_that_only_follow_the_model():
    def run(weigh):
        model = linear()
        loss = lambda model, x: ls.Mean(model(x) ** 2, weigh(model(x)))  # noqa: E731
        return ls.fit(model, loss, (X,), ls.Optimizer(model, optax.sgd(0.1), accumulate=2), batch_size=8)

    with pytest.raises(ls.BadValueError, match="depend on 'bias'"):
        run(jnp.exp)
    assert len(run(lambda y: y > 0)["loss"]) == len(run(lambda y: jax.lax.stop_gradient(y**2))["loss"]) == 2


def test_a_penalty_counts_where_no_batch_has_any_weight():
    model = linear()
    start = model.bias[...]
    loss = lambda model, x: ls.Mean(model(x), 0) / 2 + (model.bias[...] ** 2).sum()  # noqa: E731
    ls.fit(model, loss, (X,), ls.Optimizer(model, optax.sgd(0.1), accumulate=2), batch_size=8)
    assert_close(model.bias[...], 0.8 * start)


@pytest.mark.parametrize("compile", [lambda function: function, ls.jit])
def test_grad_takes_a_mean(compile):
    model = linear(4, 4)
    weights = model.kernel[...], model.bias[...]
    (loss, _), tangent = compile(ls.value_and_grad(masked, has_aux=True))(model, *DATA)
    expected, gradients = jax.value_and_grad(lambda weights: closed_form(weights)[0])(weights)
    assert_close((loss, tangent["kernel"], tangent["bias"]), (expected, *gradients))
