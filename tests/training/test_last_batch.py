"""What becomes of the examples that do not make a whole batch."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, compilations, inputs, linear, square
from tests.training.totals import SGD, Total


def spy(model, x):
    return model.weight[...], {"x": jax.numpy.pad(x, (0, 4 - len(x)), constant_values=-1)}


def epochs_of(size=10, way="alone", **options):
    options = {"epochs": 2, "batch_size": 4, **options}
    if way == "ensemble":
        history = ls.fit_ensemble([Total(), Total()], spy, (np.arange(size),), SGD, **options)[1]
    else:
        mesh = jax.make_mesh((2,), ("data",)) if way == "mesh" else None
        history = ls.fit(Total(), spy, (np.arange(size),), SGD, mesh=mesh, **options)
    return [epoch[epoch >= 0].tolist() for epoch in history["x"].reshape(options["epochs"], -1)]


@pytest.mark.parametrize("way", ["alone", "ensemble", "mesh"])
def test_an_epoch_is_filled_with_its_first_examples_or_cut(way):
    short = epochs_of(last_batch="short")
    assert [sorted(epoch) for epoch in short] == [list(range(10))] * 2
    assert epochs_of(way=way) == [epoch + epoch[:2] for epoch in short]
    assert epochs_of(way=way, last_batch="drop") == [epoch[:8] for epoch in short]


def test_unshuffled_data_and_data_of_one_batch_are_not_filled_by_default():
    assert epochs_of(shuffle=False) == [list(range(10))] * 2
    assert epochs_of(shuffle=False, last_batch="fill") == [[*range(10), 0, 1]] * 2
    assert epochs_of(3) == epochs_of(3, last_batch="drop") == [[0, 1, 2]] * 2
    assert epochs_of(6, last_batch="drop") == [epoch[:4] for epoch in epochs_of(6)]


def test_validation_counts_each_example_once():
    data, mean = (np.arange(10.0),), lambda model, x: x.mean() + 0 * model.weight[...]
    assert ls.fit(Total(), mean, data, SGD, batch_size=4, validation=data)["val_loss"] == 4.5


def test_one_step_is_traced_and_compiled():
    shapes = []

    def loss_fn(model, x):
        shapes.append(x.shape)
        return square(model, x)

    with compilations() as names:
        ls.fit(linear(), loss_fn, (inputs(23, 4),), optax.lion(0.1), epochs=2, batch_size=13)
    assert (set(shapes), names.count("jit(run)")) == ({(13, 4)}, 1)


def test_a_resumed_run_keeps_its_rule(tmp_path):
    epochs_of(last_batch="drop", checkpoint=tmp_path / "run")
    assert epochs_of(epochs=3, checkpoint=tmp_path / "run") == epochs_of(epochs=3, last_batch="drop")


@pytest.mark.parametrize(("data", "rule"), [((np.arange(4),), "pad"), ([(np.arange(4),)], "drop")])
def test_an_unknown_rule_or_one_for_ready_batches_is_refused(data, rule):
    with pytest.raises(ls.BadValueError, match="last_batch"):
        ls.fit(Total(), spy, data, SGD, last_batch=rule)


def normed():
    return ls.Sequential(linear(), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))


def test_statistics_from_one_value_a_feature_are_refused_before_the_first_step():
    model = normed()
    with pytest.raises(
        ls.BadValueError, match=r"'1' \(BatchNorm\) got an input of shape \(1, 4\).*last_batch"
    ):
        ls.fit(model, square, (inputs(9, 4),), SGD, batch_size=4, last_batch="short")
    assert_same_bits(arrays(model), arrays(normed()))


@pytest.mark.parametrize("case", ["filled", "a sequence", "frozen", "validation"])
def test_a_batch_of_one_example_passes_where_it_spoils_no_statistics(case):
    model, x = normed(), inputs(9, 3, 4) if case == "a sequence" else inputs(9, 4)
    if case == "frozen":
        ls.freeze(model[1])
    rule = "fill" if case in ("filled", "validation") else "short"
    options = {"batch_size": 4, "last_batch": rule, "validation": (x,) if case == "validation" else None}
    assert len(ls.fit(model, square, (x,), optax.sgd(0.1), **options)["loss"]) == 3
