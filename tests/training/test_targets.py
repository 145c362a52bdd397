"""Outputs and targets that broadcast into all pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.loop import all_pairs
from tests.helpers import arrays, assert_same_bits, blocks, inputs, linear

X, Y = np.asarray(inputs(8, 4)), np.asarray(inputs(8, seed=1))
REFUSAL = r"y\[:, None\].*out - y\[None, :\]"


def mse(model, x, y):
    return ((model(x) - y) ** 2).mean()


def loss_of(combine):
    return lambda model, x, y: (combine(model(x), y) ** 2).mean()


@pytest.mark.parametrize(
    "combine",
    [
        lambda out, y: jnp.exp(y) - out,
        lambda out, y: optax.sigmoid_binary_cross_entropy(out, y),
        lambda out, y: jnp.where(y > 0, out, 0),
        lambda out, y: out - (y + jax.lax.stop_gradient(out[:, 0])),
        jax.jit(lambda out, y: out - y),
        lambda out, y: jax.lax.cond(y[0] > 0, lambda: out - y, lambda: out + y),
        lambda out, y: out.reshape(8, 1) - y,
    ],
)
def test_all_pairs_by_accident_are_refused(combine):
    with pytest.raises(ls.BadValueError, match=REFUSAL):
        ls.fit(linear(fan_out=1), loss_of(combine), (X, Y), optax.sgd(0.1))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: ls.fit(model, mse, [(X[:1], Y[:1]), (X, Y)], optax.sgd(0.1)),
        lambda model: ls.fit(model, mse, (X, Y[:, None]), optax.sgd(0.1), validation=(X, Y)),
        lambda model: ls.fit(model, mse, (X, Y), optax.sgd(0.1), mesh=jax.make_mesh((4,), ("data",))),
        lambda model: ls.fit_ensemble([model, nnx.clone(model)], mse, (X, Y), optax.sgd(0.1)),
        lambda model: ls.evaluate(model, mse, (X, Y)),
    ],
    ids=["one example first", "validation", "mesh", "ensemble", "evaluate"],
)
def test_the_refusal_comes_before_the_first_step(call):
    model = ls.Sequential(blocks(4, pack=True), linear(fan_out=1))
    before = arrays(model)
    with pytest.raises(ls.BadValueError, match=REFUSAL):
        call(model)
    assert_same_bits(model, before)


def test_flat_outputs_against_a_column_are_refused():
    with pytest.raises(ls.BadValueError, match=r"y\[:, 0\]"):
        ls.evaluate(linear(fan_out=1), loss_of(lambda out, y: out[:, 0] - y), (X, Y[:, None]))


@pytest.mark.parametrize(
    "combine",
    [
        lambda out, y: out - y[None, :],
        lambda out, y: out - out.T,
        lambda out, y: out[:, 0][:, None] - out[:, 0][None, :],
        lambda out, y: (y[:, None] > y) * (out - out[:, 0]),
        lambda out, y: jnp.outer(out, y),
        lambda out, y: out**2 + y**2 - 2 * out @ y[:, None].T,
        lambda out, y: jax.vmap(lambda row: row - y)(out),
        lambda out, y: out * jnp.arange(8.0),
        lambda out, y: out * jnp.full(8, y.mean()),
    ],
)
def test_pairs_on_purpose_train(combine):
    model, loss = linear(fan_out=1), loss_of(combine)
    expected = loss(model, jnp.asarray(X), jnp.asarray(Y))
    np.testing.assert_allclose(ls.fit(model, loss, (X, Y), optax.sgd(0.1))["loss"], [expected], 1e-5)


def test_a_loss_is_not_cleared_by_another_with_the_same_program():
    model = linear(fan_out=1)
    ls.evaluate(model, loss_of(lambda out, y: out - y[None, :]), (X, Y))
    with pytest.raises(ls.BadValueError, match=REFUSAL):
        ls.evaluate(model, loss_of(lambda out, y: out - y), (X, Y))


@pytest.mark.parametrize(
    ("combine", "count"), [(lambda out, y: out - y[:, None], 0), (lambda out, y: out - y[None], 1)]
)
def test_only_a_suspect_is_traced_again_and_only_once(combine, count, monkeypatch):
    calls, traced = [], all_pairs._traced
    monkeypatch.setattr(all_pairs, "_traced", lambda *given: calls.append(1) or traced(*given))
    ls.fit(linear(fan_out=1), loss_of(combine), [(X, Y)] * 3, optax.sgd(0.1), epochs=2)
    assert len(calls) == count


def test_a_stopped_gradient_does_not_hide_all_pairs():
    x, model = inputs(6, 4), linear(0, 4, 1)
    stopped = lambda model, x, y: ((model(x) - jax.lax.stop_gradient(y)) ** 2).mean()  # noqa: E731
    with pytest.raises(ls.BadValueError, match=r"shape \(n, 1\) with a target of shape \(n,\)"):
        ls.fit(model, stopped, (x, x[:, 0]), optax.sgd(0.1))
    assert len(ls.fit(model, stopped, (x, x[:, :1]), optax.sgd(0.1))["loss"]) == 1
