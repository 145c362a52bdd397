"""What `EarlyStopping` restores scores what it recorded."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, inputs, moments, square
from tests.training.totals import ONES, SGD, Total, distance, interrupting


def stopping(model, optimizer=SGD, **options):
    """The weight is 1, 2, 3, ... after each epoch, so the best is the third."""
    options = {"epochs": 20, "callbacks": [ls.EarlyStopping(patience=2)], **options}
    return ls.fit(model, distance, (ONES,), optimizer, validation=(ONES[:1],), **options)


def test_the_best_is_restored_after_a_stop_and_at_the_end():
    assert (len(stopping(model := Total())["val_loss"]), model.weight[...]) == (5, 3)
    assert (len(stopping(model := Total(), epochs=4)["val_loss"]), model.weight[...]) == (4, 3)
    stop = ls.EarlyStopping(patience=2, restore_best=False)
    stopping(model := Total(), callbacks=[stop])
    assert model.weight[...] == 5
    stop.restore(model)
    assert model.weight[...] == 3


def test_an_exception_leaves_the_last_step_and_restore_gives_the_best():
    model, stop = Total(), ls.EarlyStopping(patience=9)
    with pytest.raises(KeyboardInterrupt):
        stopping(model, callbacks=[stop, interrupting(5)])
    assert model.weight[...] == 6
    stop.restore(model)
    assert model.weight[...] == 3
    with pytest.raises(ls.UsageError, match="no best to restore"):
        stop.restore(Total())


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", ["loss", "val_loss", "val_dice_loss", "loss_a", "val_RMSE", "val_top5_error"]),
        ("max", ["val_accuracy", "val_acc5", "val_f1", "val_roc_auc", "val_r2", "task/recall"]),
    ],
)
def test_the_mode_follows_from_the_usual_names(mode, names):
    assert {ls.EarlyStopping(name).mode for name in names} == {mode}


@pytest.mark.parametrize("name", ["val_score", "val_elbo", "val_neg_loss", "val_acc_minus_mse", "val_gloss"])
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ls.BadValueError, match='mode="min" or mode="max"'):
        ls.EarlyStopping(name)
    assert ls.EarlyStopping(name, mode="max").mode == "max"


def test_accuracy_is_maximised():
    model, scored = Total(), lambda model, x: (distance(model, x), {"accuracy": -distance(model, x)})
    stop = ls.EarlyStopping("val_accuracy", patience=2)
    ls.fit(model, scored, (ONES,), SGD, epochs=9, validation=(ONES[:1],), callbacks=[stop])
    assert model.weight[...] == 3


@pytest.mark.parametrize("options", [{"epochs": 6}, {"steps": 12, "every": 1}])
def test_steps_that_lack_the_metric_do_not_count(options):
    def by_task(model, x, task):
        loss = (model.weight[...] - 9) ** 2
        return loss, {f"loss_{task}": loss}

    stop, data = ls.EarlyStopping("loss_a", patience=1), [(ONES, "b"), (ONES, "a")]
    assert len(ls.fit(Total(), by_task, data, optax.sgd(0.01), callbacks=[stop], **options)["loss"]) == 12
    with pytest.raises(ls.BadKeyError, match="loss_c"):
        ls.fit(Total(), by_task, data, optax.sgd(0.01), callbacks=[ls.EarlyStopping("loss_c")], **options)


def test_a_stopper_that_another_callback_calls_restores_too():
    stop = ls.EarlyStopping(patience=2)
    stopping(model := Total(), callbacks=[lambda epoch, *rest: epoch > 0 and stop(epoch, *rest)])
    assert model.weight[...] == 3


def test_a_stopper_keeps_only_the_models_of_its_last_run():
    stop, model = ls.EarlyStopping(), Total()
    stopping(model, callbacks=[stop])
    first = weakref.ref(model)
    stopping(model := Total(), callbacks=[stop])
    gc.collect()
    assert first() is None


X = inputs(8, 4)
TX = optax.adam(0.02)


def error(model, x):
    return jnp.mean((model(x) - jnp.sin(x)) ** 2)


def network():
    model = ls.mlp([4, 4, 4, 4], norm=nnx.BatchNorm, rngs=nnx.Rngs(0))
    return model, ls.Optimizer(model, TX, ema=0.5)


def spoil(epoch, model, history):
    """After the third epoch, deletes a block, and adds one that ruins the output."""
    if epoch == 2:
        del model[3:6]
        model.append(nnx.Linear(4, 4, bias_init=nnx.initializers.constant(50), rngs=nnx.Rngs(1)))
        ls.freeze(model[0])


def spoilt(model, optimizer, epochs=5, stop_first=True, **options):
    callbacks = [ls.EarlyStopping(patience=9), spoil]
    options |= {"epochs": epochs, "validation": (X,), "callbacks": callbacks[:: 1 if stop_first else -1]}
    return ls.fit(model, error, (X,), optimizer, **options)


@pytest.mark.parametrize("stop_first", [True, False])
def test_the_best_state_is_that_of_a_run_that_ended_there(stop_first, tmp_path):
    model, optimizer = network()
    layers = list(model)
    history = spoilt(model, optimizer, stop_first=stop_first, checkpoint=tmp_path / "run")
    short_model, short_optimizer = network()
    ls.fit(short_model, error, (X,), short_optimizer, epochs=3)
    assert history["val_loss"].argmin() == 2
    assert list(map(id, model)) == list(map(id, layers))
    loaded = ls.load(tmp_path / "run", tx=TX)
    for best, its_optimizer in [(model, optimizer), (loaded["model"], loaded["optimizer"])]:
        assert_same_bits(
            [arrays(best), arrays(its_optimizer)], [arrays(short_model), arrays(short_optimizer)]
        )
        score = ls.evaluate(its_optimizer.averaged(best), error, (X,))["loss"]
        np.testing.assert_allclose(score, history["val_loss"].min(), rtol=1e-6)


def test_a_finished_run_goes_on_from_its_last_layers_and_not_from_the_best(tmp_path):
    whole = spoilt(*(unbroken := network()), epochs=7)
    spoilt(*network(), checkpoint=tmp_path / "run")
    model, optimizer = network()
    first = model[0]
    assert_same_bits(dict(spoilt(model, optimizer, epochs=7, checkpoint=tmp_path / "run")), dict(whole))
    assert_same_bits([arrays(model), arrays(optimizer)], list(map(arrays, unbroken)))
    assert model[0] is first


def test_a_stopped_run_stays_stopped_with_the_same_total_and_goes_on_with_a_larger(tmp_path):
    for epochs, done in [(4, 4), (20, 5), (20, 5), (30, 7), (30, 7)]:
        history = stopping(model := Total(), epochs=epochs, checkpoint=tmp_path / "run")
        assert (len(history["loss"]), model.weight[...]) == (done, 3)
        assert ls.load(tmp_path / "run", allow=[Total], tx=SGD)["model"].weight[...] == 3
    stopping(model := Total(), epochs=31, callbacks=[], checkpoint=tmp_path / "run", resume="anyway")
    assert model.weight[...] == 31


def test_the_file_has_the_best_also_when_a_streams_end_shows_after_the_last_pause(tmp_path):
    options = {"every": 1, "validation": (ONES[:1],), "callbacks": [ls.EarlyStopping()]}
    ls.fit(Total(), distance, iter([(ONES,)] * 5), SGD, checkpoint=tmp_path / "run", **options)
    assert ls.load(tmp_path / "run", allow=[Total], tx=SGD)["model"].weight[...] == 3


def test_another_monitor_is_refused_or_starts_afresh(tmp_path):
    stopping(Total(), epochs=4, checkpoint=tmp_path / "run")
    stop = ls.EarlyStopping(patience=2, mode="max")
    options = {"epochs": 9, "callbacks": [stop], "checkpoint": tmp_path / "run"}
    with pytest.raises(ls.CheckpointError, match=r"early stopping was .*'min'.*this call's is .*'max'"):
        stopping(Total(), **options)
    history = stopping(model := Total(), resume="anyway", **options)
    assert (len(history["loss"]), model.weight[...]) == (9, 9)


@pytest.mark.parametrize("method", ["vectorized", "sequential"])
def test_each_member_stops_by_itself_and_catches_up_with_a_larger_total(method, tmp_path):
    def run(epochs, callbacks, **more):
        models = [Total(), Total(-2)]
        options = {"validation": (ONES[:1],), "callbacks": callbacks, "checkpoint": tmp_path / "run"}
        histories = ls.fit_ensemble(
            models, distance, (ONES,), SGD, epochs=epochs, method=method, **options, **more
        )
        return [(len(h["val_loss"]), m.weight[...]) for h, m in zip(histories, models, strict=True)]

    for _ in range(2):
        assert run(20, [ls.EarlyStopping(patience=2)]) == [(5, 3), (7, 3)]
    assert run(21, [], resume="anyway") == [(21, 21), (21, 19)]


@pytest.mark.parametrize("prunes_first", [True, False])
def test_a_logged_score_belongs_to_the_model_as_it_was_when_it_was_logged(prunes_first):
    def shift(epoch, model, history):
        model.weight[...] += 0.25

    def score(epoch, model, history):
        history.log("val_error", abs(model.weight[...] - 3.2))

    callbacks = [shift, score] if prunes_first else [score, shift]
    model, stop = Total(), ls.EarlyStopping("val_error", patience=1)
    history = ls.fit(model, distance, (ONES,), SGD, epochs=9, callbacks=[*callbacks, stop])
    assert model.weight[...] == (3.75 if prunes_first else 3.5)
    assert abs(model.weight[...] - 3.2) == history["val_error"].min()


def test_a_second_optimizer_goes_back_with_the_edit_that_it_followed():
    model, x = ls.mlp([4, 6, 4], rngs=nnx.Rngs(0)), inputs()
    other = ls.Optimizer(model, optax.adam(0.1))
    other.update(model, ls.grad(square)(model, x))
    before = arrays(moments(other, model))
    prune = lambda epoch, model, history: ls.units(model, "0", x).keep(range(5 - epoch))  # noqa: E731
    options = {"epochs": 2, "validation": (x,), "callbacks": [prune, ls.EarlyStopping(mode="max")]}
    ls.fit(model, square, (x,), optax.sgd(0.1), **options)
    assert model[0].kernel.shape == (4, 6)
    assert_same_bits(arrays(moments(other, model)), before)
    other.update(model, ls.grad(square)(model, x))
    assert other.state_of("0/kernel")["0/count"] == 2
