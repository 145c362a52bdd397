"""Several short calls with one optimizer equal one long call."""

import itertools

import jax
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, batch_norm, blocks, inputs, square
from tests.training.totals import SGD, Loader, Stream, Total, adding, numbered

KINDS = {
    "arrays": lambda: ((np.arange(7.0),), {"batch_size": 2}),
    "unshuffled": lambda: ((np.arange(7.0),), {"batch_size": 2, "shuffle": False}),
    "list": lambda: (numbered(range(4)), {}),
    "loader": lambda: (Loader(4, seed=0), {}),
    "stream": lambda: (Stream(4, seed=0), {"prefetch": 2}),
}


def seen_in(calls, data, options, model=None, optimizer=None):
    model = model or Total()
    optimizer = optimizer or ls.Optimizer(model, SGD)
    histories = [ls.fit(model, adding, data, optimizer, **options, **call) for call in calls]
    return [value for history in histories for value in history["x"].tolist()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("unit", "lengths"), [("steps", [3, 1, 2, 7]), ("epochs", [1, 2, 1])])
def test_short_calls_take_the_batches_of_one_long_call(kind, unit, lengths):
    whole = seen_in([{unit: sum(lengths)}], *KINDS[kind]())
    assert seen_in([{unit: length} for length in lengths], *KINDS[kind]()) == whole


def test_a_list_and_a_new_loader_go_on_at_the_optimizers_count():
    model = Total()
    optimizer = ls.Optimizer(model, SGD)
    assert seen_in([{"steps": 3}], numbered(range(5)), {}, model, optimizer) == [0, 1, 2]
    assert seen_in([{"steps": 3}], Loader(5), {}, model, optimizer) == [3, 4, 0]
    assert seen_in([{"epochs": 1}], numbered(range(5)), {}, model, optimizer) == [1, 2, 3, 4, 0]


def test_an_epoch_of_other_data_is_one_whole_pass():
    model = Total()
    optimizer = ls.Optimizer(model, SGD)
    seen_in([{"steps": 3}], numbered(range(5)), {}, model, optimizer)
    assert seen_in([{}], numbered(range(4)), {}, model, optimizer) == [0, 1, 2, 3]
    assert sorted(seen_in([{}], (np.arange(9.0),), {"batch_size": 1}, model, optimizer)) == list(range(9))


def test_each_call_counts_its_own_epochs_for_callbacks():
    model, counts = Total(), []
    optimizer = ls.Optimizer(model, SGD)
    note = lambda count, model, history: counts.append((count, len(history["loss"])))  # noqa: E731
    for call in [{"steps": 4}, {"epochs": 2}, {"steps": 3}]:
        ls.fit(model, adding, numbered(range(3)), optimizer, callbacks=[note], **call)
    assert counts == [(0, 3), (1, 4), (0, 3), (1, 6), (0, 2), (1, 3)]


def test_a_generator_loses_no_batch_that_was_read_ahead():
    batches = ((np.array([number]),) for number in itertools.count())
    assert seen_in([{"steps": 2}] * 3, batches, {"prefetch": 3}) == list(range(6))


def test_skipped_batches_count_for_the_place_also_in_a_file(tmp_path):
    model, data, options = Total(), numbered([0, np.nan, 2, 3, 4]), {"nonfinite": "skip"}
    optimizer = ls.Optimizer(model, SGD)
    assert seen_in([{"steps": 3}], data, options, model, optimizer) == [0, 2]
    ls.save(tmp_path / "run", (model, optimizer))
    loaded = ls.load(tmp_path / "run", allow=[Total], tx=SGD)
    for pair in [loaded, (model, optimizer)]:
        assert seen_in([{"steps": 2}], data, options, *pair) == [3, 4]


@pytest.mark.parametrize("way", ["alone", "mesh", "vectorized"])
def test_split_equals_whole_bit_for_bit(way):
    def run(lengths):
        models = [blocks(4, seed, dropout=0.2, norm=batch_norm) for seed in range(2)]
        optimizers = [ls.Optimizer(model, optax.adam(0.01), accumulate=2, ema=0.5) for model in models]
        for steps in lengths:
            options = {"steps": steps, "batch_size": 4}
            if way == "vectorized":
                ls.fit_ensemble(models, square, (inputs(10, 4),), optimizers, **options)
                continue
            mesh = jax.make_mesh((2,), ("data",)) if way == "mesh" else None
            ls.fit(models[0], square, (inputs(10, 4),), optimizers[0], mesh=mesh, **options)
        return [arrays(item) for item in (*models, *optimizers)]

    assert_same_bits(run([2, 1, 4, 1]), run([8]))


@pytest.mark.parametrize("kind", ["arrays", "list", "stream"])
def test_calls_with_a_bare_transformation_go_on_in_the_data_and_the_keys(kind):
    def noisy(model, x, *, key):
        return adding(model, x)[0], {"x": x.sum() + jax.random.uniform(key)}

    def seen(*lengths):
        (data, options), model = (Stream(4), {}) if kind == "stream" else KINDS[kind](), Total()
        return [x for steps in lengths for x in ls.fit(model, noisy, data, SGD, steps=steps, **options)["x"]]

    assert seen(3, 2, 4) == seen(9)


def test_looking_at_a_validation_loader_moves_no_generator():
    torch = pytest.importorskip("torch")
    rows = list(zip(np.arange(6.0)))

    def seen(calls):
        torch.manual_seed(0)
        train, held_out = (torch.utils.data.DataLoader(rows, 2, shuffle=flag) for flag in (True, False))
        if calls:
            return seen_in(calls, train, {"validation": held_out})
        return [x.sum().item() for _ in range(3) for (x,) in list(train) + list(held_out)[:0]]

    assert seen([{"epochs": 1}] * 3) == seen([{"epochs": 3}]) == seen(None)
