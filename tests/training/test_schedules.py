"""Steps, keys, skipping and reading ahead, against closed forms."""

import itertools
import threading
import time
from unittest.mock import ANY

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_close, assert_same_bits, blocks, inputs, linear, square
from tests.training.totals import ONES, SGD, Total, adding, distance


def test_steps_repeat_arrays_and_lists_and_read_an_endless_iterator_no_further():
    numbers = itertools.count()
    endless = ((np.array([next(numbers) % 5]),) for _ in itertools.repeat(None))
    listed = [(np.array([number]),) for number in range(5)]
    for data, options in [
        ((np.arange(5),), {"batch_size": 1, "shuffle": False}),
        (listed, {}),
        (endless, {}),
    ]:
        model, counts = Total(), []
        options |= {"steps": 12, "every": 5, "callbacks": [lambda count, *_, c=counts: c.append(count)]}
        history = ls.fit(model, adding, data, SGD, validation=listed, **options)
        assert history["x"].tolist() == [number % 5 for number in range(12)]
        assert (model.weight[...], counts, history.validated) == (21, [5, 10, 12], [5, 10, 12])
    assert next(numbers) == 12


def test_without_every_a_run_of_steps_pauses_at_each_epoch_and_at_its_end():
    seen = []
    callbacks = [lambda epoch, model, history: seen.append((epoch, len(history["loss"])))]
    ls.fit(Total(), adding, (np.arange(5),), SGD, steps=7, batch_size=2, callbacks=callbacks)
    assert seen == [(0, 3), (1, 6), (2, 7)]


def noisy(model, x, *, key, step):
    noise = jax.random.normal(key)
    return square(model, x + noise), {"noise": noise, "step": step}


@pytest.mark.parametrize(
    "data", [(inputs(10, 4),), [(inputs(3, 4, seed=seed),) for seed in range(4)]], ids=["arrays", "list"]
)
def test_a_resume_in_mid_epoch_has_the_bits_and_the_noise_of_an_unbroken_run(data, tmp_path):
    def run(name, steps):
        model = blocks(4, dropout=0.2)
        optimizer, size = ls.Optimizer(model, optax.sgd(0.01), ema=0.5), 3 if type(data) is tuple else None
        options = {"every": 3, "batch_size": size, "validation": data, "checkpoint": tmp_path / name}
        history = ls.fit(model, noisy, data, optimizer, steps=steps, **options)
        return arrays(model), arrays(optimizer), dict(history), history.validated

    run("a", 6)
    assert_same_bits(run("a", 11), run("b", 11))


def test_keys_follow_the_seed_the_optimizers_count_and_the_member():
    def fit(model, optimizer, steps, **options):
        return ls.fit(model, noisy, (inputs(),), optimizer, steps=steps, **options)

    model = linear()
    whole, optimizer = (
        fit(linear(), optax.sgd(0.01), 6, every=2, validation=(inputs(),)),
        ls.Optimizer(model, optax.sgd(0.01)),
    )
    first, second = fit(model, optimizer, 2), fit(model, optimizer, 4)
    assert [*first["noise"], *second["noise"]] == list(whole["noise"])
    assert (second["step"].tolist(), len(set(whole["noise"])), len(set(whole["val_noise"]))) == (
        [2, 3, 4, 5],
        6,
        1,
    )
    assert ls.evaluate(model, noisy, (inputs(),), step=6) == {
        "loss": ANY,
        "noise": whole["val_noise"][0],
        "step": 6,
    }
    with pytest.raises(ls.BadValueError, match="Pass step="):
        ls.evaluate(model, noisy, (inputs(),))
    assert fit(linear(), optax.sgd(0.01), 1, seed=1)["noise"][0] != whole["noise"][0]
    one, other = ls.fit_ensemble([linear(), linear()], noisy, (inputs(),), optax.sgd(0.01), steps=6)
    assert_close(one["noise"], whole["noise"])
    assert set(other["noise"]).isdisjoint(one["noise"])


def test_a_copy_that_flax_made_goes_on_from_optaxs_count():
    model = linear()
    ls.fit(model, noisy, (inputs(),), optimizer := ls.Optimizer(model, optax.adam(0.01)), steps=3)
    model, optimizer = nnx.clone((model, optimizer))
    assert ls.fit(model, noisy, (inputs(),), optimizer)["step"].tolist() == [3]


@pytest.mark.parametrize("way", ["alone", "donated", "vectorized"])
def test_steps_that_are_not_finite_are_skipped_until_100_in_a_row(way, monkeypatch):
    def fit(x):
        model, options = Total(), {"batch_size": 1, "shuffle": False, "nonfinite": "skip"}
        if way == "vectorized":
            return model, ls.fit_ensemble([Total(), model], adding, (x,), SGD, **options)[1]
        return model, ls.fit(model, adding, (x,), SGD, **options)

    if way == "donated":
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    x = np.arange(200.0)
    x[[0, 7]], x[50:149] = np.inf, np.nan
    model, history = fit(x)
    assert history.skipped == np.flatnonzero(~np.isfinite(x)).tolist()
    assert (history["x"].tolist(), model.weight[...]) == (x[np.isfinite(x)].tolist(), x[np.isfinite(x)].sum())
    x[149] = np.nan
    with (
        pytest.warns(RuntimeWarning)
        if way == "vectorized"
        else pytest.raises(ls.DivergenceError, match="100th")
    ):
        fit(x)


def test_an_infinite_moment_counts_as_not_finite_but_optaxs_own_infinity_does_not():
    with pytest.raises(ls.DivergenceError, match="step 1"):
        ls.fit(Total(), adding, [(ONES,), (ONES * 1e30,)], optax.adam(0.1))
    plateau = optax.chain(SGD, optax.contrib.reduce_on_plateau(accumulation_size=9))
    assert len(ls.fit(Total(), adding, (ONES,), plateau, epochs=3)["loss"]) == 3


def test_prefetch_reads_so_far_ahead_in_a_thread_and_passes_errors_on_in_their_turn():
    read, ahead, model = [], [], Total()

    def data():
        for _ in range(6):
            read.append(threading.current_thread())
            yield (ONES,)
        raise OSError("disk")

    def look(steps, *_):
        while len(read) < min(6, steps + 2):
            time.sleep(0.001)
        ahead.append(len(read) - steps)

    with pytest.raises(OSError, match="disk"):
        ls.fit(model, adding, data(), SGD, steps=9, every=1, prefetch=2, callbacks=[look])
    assert (ahead, model.weight[...]) == ([2, 2, 2, 2, 1, 0], 24)
    assert read[0] is not threading.current_thread()
    assert not read[0].is_alive()


def test_validation_uses_the_averaged_weights():
    model = Total()
    history = ls.fit(
        model, distance, (ONES,), ls.Optimizer(model, SGD, ema=0.5), epochs=2, validation=(ONES[:1],)
    )
    np.testing.assert_allclose([*history["val_loss"], model.weight[...]], [3.2 - 1, 3.2 - 5 / 3, 2], 1e-6)


def test_records_and_the_plot(tmp_path):
    loss = lambda model, x: (adding(model, x)[0], {"$a_": x.sum(), "vector": x[:2, 0]})  # noqa: E731
    history = ls.fit(Total(), loss, (ONES,), SGD, steps=3, every=2, validation=(ONES,))
    assert history.records()[0] == {"step": 0, "loss": 0, "$a_": 4, "vector": [1, 1]}
    assert [row.get("val_loss") for row in history.records()] == [None, -32, -48]
    figure = history.plot(tmp_path / "plot.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "$a_"]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[2, -32], [3, -48]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 3, "epochs": 2}, "only one of them"),
        ({"every": 0}, "at least 1"),
        ({"nonfinite": "ignore"}, "'raise', 'skip'"),
        ({"validation": (inputs(5, 3),)}, "dot_general"),
        ({"validation": iter([(inputs(),)]), "every": 1}, "spent"),
        ({"checkpoint": __file__ + "/run"}, "cannot save"),
        ({"callbacks": [ls.EarlyStopping()]}, "Pass validation="),
        ({"callbacks": [ls.EarlyStopping("val_los", mode="min")], "validation": (inputs(),)}, "'val_los'"),
    ],
)
def test_bad_input_is_found_before_the_first_step(options, message):
    model = linear()
    with pytest.raises((ls.LayerseqError, TypeError), match=message):
        ls.fit(model, square, (inputs(),), SGD, **options)
    assert_same_bits(model, linear())


def test_vectorized_members_draw_from_their_own_rbg_keys():
    def make(seed):
        return ls.Sequential(linear(), nnx.Dropout(0.5, rngs=nnx.Rngs(jax.random.key(seed, impl="rbg"))))

    histories = ls.fit_ensemble([make(0), make(1)], square, (inputs(),), optax.sgd(0.1), epochs=3)
    assert_close(dict(histories[1]), dict(ls.fit(make(1), square, (inputs(),), optax.sgd(0.1), epochs=3)))
