"""`watch`, `layer_stats` and the learning rate in the history, against plain JAX and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.loop import compiled_loop
from tests.helpers import (
    assert_close,
    assert_same_bits,
    batch_norm,
    blocks,
    inputs,
    linear,
    primitives,
    square,
)

X = np.asarray(inputs(8, 4))


def test_layer_stats_equal_a_plain_loop():
    model, tx = blocks(5), optax.adam(0.1)
    weights = [(block.linear.kernel[...], block.linear.bias[...]) for block in model]
    history = ls.fit(model, square, (X,), tx, epochs=3, watch=ls.layer_stats)

    def loss(weights):
        x = X
        for kernel, bias in weights:
            x = x + 0.5 * jnp.tanh(x @ kernel + bias)
        return (x**2).mean()

    state, norm = tx.init(weights), optax.tree.norm
    for step in range(3):
        gradients = jax.grad(loss)(weights)
        updates, state = tx.update(gradients, state)
        for n in range(5):
            actual = [history[f"{name}/{n}/linear"][step] for name in ("grad_norm", "update_ratio")]
            np.testing.assert_allclose(
                actual, [norm(gradients[n]), norm(updates[n]) / norm(weights[n])], 1e-4
            )
        weights = optax.apply_updates(weights, updates)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_watched_run_equals_an_unwatched_one_even_if_watch_calls_the_model(accumulate):
    def watch(model, tangent, update):
        return {"again": square(model, X), "stats": ls.layer_stats(model, tangent, update)}

    def run(watch):
        model = blocks(4, dropout=0.2, norm=batch_norm)
        ls.freeze(model[0].linear)
        optimizer = ls.Optimizer(model, optax.adam(0.1), accumulate=accumulate)
        history = ls.fit(model, square, (X,), optimizer, epochs=4, shuffle=False, watch=watch)
        return (model, optimizer), history

    (watched, history), (plain, plain_history) = run(watch), run(None)
    for one, other in zip(watched, plain, strict=True):
        assert_same_bits(one, other)
    assert_same_bits(history["loss"], plain_history["loss"])
    # The model before the step has the weights and the random streams that the loss had.
    assert_close(history["again"], history["loss"])
    assert not history["stats/update_ratio/0/linear"].any()
    assert (history["stats/update_ratio/1/linear"] > 0).tolist() == [accumulate == 1, True] * 2


def test_the_program_does_not_grow_with_depth(monkeypatch):
    sizes, make_loop = [], compiled_loop.make_loop

    def noting(jaxpr, options):
        sizes.append((len(primitives(jaxpr.jaxpr)), len(jaxpr.out_avals)))
        return make_loop(jaxpr, options)

    monkeypatch.setattr(compiled_loop, "make_loop", noting)
    for depth in (9, 27):
        ls.fit(blocks(depth), square, (X,), optax.adam(0.1), watch=ls.layer_stats)
    assert len(sizes) == 2
    assert sizes[0] == sizes[1]


def test_statistics_stay_with_their_layer_through_edits_and_a_resume(tmp_path):
    def edit(epoch, model, history):
        if epoch == 1:
            seen.update(history)
            del model[1]
            model.insert(0, linear(7))
            model.insert(0, jnp.tanh)

    model, seen = ls.Sequential(linear(0), linear(1), linear(2)), {}
    optimizer = ls.Optimizer(model, optax.sgd(0.1))
    options = {"watch": ls.layer_stats, "callbacks": [edit], "checkpoint": tmp_path / "run"}
    ls.fit(model, square, (X,), optimizer, epochs=3, **options)
    history = ls.fit(model, square, (X,), optimizer, epochs=4, **options)
    norms = {name.removeprefix("grad_norm/"): rows for name, rows in history.items() if "grad_norm" in name}
    assert list(norms) == ["1", "2", "3", "1 (removed at step 2)"]
    for now, before in [("2", "0"), ("3", "2"), ("1 (removed at step 2)", "1")]:
        assert_same_bits(norms[now][:2], seen[f"grad_norm/{before}"])
    assert np.isnan(norms["1"]).tolist() == [True, True, False, False]
    assert np.isnan(norms["1 (removed at step 2)"]).tolist() == [False, False, True, True]

    figure = history.plot()
    (panel,) = (axes for axes in figure.axes if axes.get_title() == "grad_norm")
    assert [label.get_text() for label in panel.get_yticklabels()] == list(norms)
    np.testing.assert_allclose(panel.images[0].get_array().filled(np.nan), list(norms.values()), 1e-6)
    pytest.importorskip("matplotlib.pyplot").close(figure)


def test_layers_that_leave_one_path_at_one_step_each_keep_their_statistics():
    def remove_first(epoch, model, history):
        del model[0]

    def fit(callbacks):
        model = ls.Sequential(linear(0), linear(1), linear(2))
        return ls.fit(model, square, (X,), optax.sgd(0.1), watch=ls.layer_stats, callbacks=callbacks)

    unedited, edited = fit([]), fit([remove_first, remove_first])
    names = {"0 (removed at step 1)": "0", "0 (removed at step 1, 2)": "1", "0": "2"}
    for now, before in names.items():
        assert_same_bits(edited[f"grad_norm/{now}"], unedited[f"grad_norm/{before}"])


@pytest.mark.parametrize("method", ["vectorized", "sequential"])
def test_each_member_of_an_ensemble_is_watched(method):
    options = {"epochs": 2, "watch": ls.layer_stats}
    histories = ls.fit_ensemble(
        [linear(0), linear(1)], square, (X,), optax.sgd(0.1), method=method, **options
    )
    assert_close(dict(histories[1]), dict(ls.fit(linear(1), square, (X,), optax.sgd(0.1), **options)))


def test_an_injected_rate_is_logged_for_the_step_that_used_it():
    model = linear()
    start = model.bias[...]
    tx = optax.inject_hyperparams(optax.sgd)(lambda count: 1.0 / (1 + count))
    history = ls.fit(model, lambda model, x: model.bias[...].sum(), (X,), tx, epochs=3)
    np.testing.assert_allclose(history["learning_rate"], [1, 1 / 2, 1 / 3], 1e-6)
    assert_close(model.bias[...], start - history["learning_rate"].sum())


def test_nested_metrics_get_slashes_and_may_not_clash():
    def loss(model, x):
        return square(model, x), {"a": {"b": 1.0, 2: x.sum()}}

    history = ls.fit(linear(), loss, (X,), optax.sgd(0.1), validation=(X,))
    assert list(history) == ["loss", "a/2", "a/b", "val_loss", "val_a/2", "val_a/b"]
    with pytest.raises(ls.BadValueError, match="two metrics are called 'a/b'"):
        ls.fit(linear(), loss, (X,), optax.sgd(0.1), watch=lambda *_: {"a/b": 0.0})
    with pytest.raises(ls.BadTypeError, match="watch returns a dict"):
        ls.fit(
            nnx.Linear(4, 1, rngs=nnx.Rngs(0)), square, (X,), optax.sgd(0.1), watch=lambda _, t, u: t.norm()
        )
