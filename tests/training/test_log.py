"""`history.log`."""

import pickle

import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, inputs, linear, square

X = np.asarray(inputs(8, 4))
AUC = [0.5, 0.9, 0.7, 0.6, 0.95]


def fit(callbacks, model=None, **options):
    return ls.fit(
        model or linear(), square, (X,), optax.sgd(0.1), batch_size=4, callbacks=callbacks, **options
    )


def log_auc(epoch, model, history):
    history.log("val_auc", 0.0)
    history.log("val_auc", AUC[epoch])


@pytest.mark.parametrize("order", [1, -1])
def test_early_stopping_monitors_a_logged_value_in_any_order(order):
    model, twin = linear(), linear()
    history = fit([ls.EarlyStopping("val_auc", patience=2), log_auc][::order], model, epochs=5)
    assert history["val_auc"].tolist() == AUC[:4]
    assert [row.get("val_auc") for row in history.records()[:4]] == [None, 0.5, None, 0.9]
    fit([], twin, epochs=2)
    assert_same_bits(arrays(model), arrays(twin))


def test_logged_values_are_saved_and_pickled(tmp_path):
    for epochs in (2, 3):
        history = fit([log_auc], epochs=epochs, checkpoint=tmp_path / "run", validation=(X,))
    history = pickle.loads(pickle.dumps(history))
    assert (history["val_auc"].tolist(), history.logged, history.validated) == (
        AUC[:3],
        {"val_auc": [2, 4, 6]},
        [2, 4, 6],
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda history: history.__setitem__("val_auc", 0.5),
        lambda history: history.setdefault("val_auc", []).append(0.5),
        lambda history: history.update(auc=0.5),
        lambda history: history["loss"].fill(0),
        lambda history: history.log("loss", 0.5),
        lambda history: history.log("note", "text"),
    ],
)
def test_any_other_write_is_an_error(write):
    with pytest.raises((TypeError, ValueError), match=r"read-only|of the run itself|must be a number"):
        fit([lambda epoch, model, history: write(history)])


def test_a_history_that_is_kept_past_its_callback_takes_no_value():
    kept = []
    fit([lambda epoch, model, history: kept.append(history)])
    with pytest.raises(ls.UsageError, match="would be lost"):
        kept[0].log("late", 1.0)


def test_a_pause_after_skipped_batches_has_a_value_of_its_own():
    batches = [(X,), (X * np.nan,), (X,)]
    callbacks = [lambda count, model, history: history.log("count", count)]
    history = ls.fit(
        linear(), square, batches, optax.sgd(0.1), steps=3, every=1, nonfinite="skip", callbacks=callbacks
    )
    assert (history["count"].tolist(), history.logged) == ([1, 2, 3], {"count": [1, 1, 2]})


def test_a_metric_called_step_leaves_the_records_their_numbers():
    def loss(model, x):
        return square(model, x), {"step": 7}

    records = ls.fit(linear(), loss, (X,), optax.sgd(0.1), epochs=3).records()
    assert [row["step"] for row in records] == [0, 1, 2]
    assert [row["step (metric)"] for row in records] == [7, 7, 7]
