"""Lists of numbers, and float64."""

import datetime

import jax
import numpy as np
import optax
import pandas
import pytest

import layerseq as ls
from layerseq.training.data.conversion import batch_of
from tests.helpers import assert_same_bits, inputs, linear, square

STEPS = np.arange(8)
NOISE = np.random.default_rng(0).normal(size=1000)


def passed(data):
    return ls.predict(ls.Sequential(lambda x: x), data)


def test_lists_of_numbers_train_like_arrays():
    x, models = np.asarray(inputs()), [linear(), linear()]
    for model, batch in zip(models, (x, x.tolist()), strict=True):
        ls.fit(model, square, [(batch,)], optax.sgd(0.1))
    assert_same_bits(*models)


@pytest.mark.parametrize("value", [["a", "b"], [[1, 2], [3]], [np.ones(2), np.ones(2)], [1, None], []])
def test_other_lists_stay_lists(value):
    assert jax.tree.structure(batch_of((value,), "data")) == jax.tree.structure((value,))


@pytest.mark.parametrize(
    ("value", "place"),
    [
        (1.7e9 + STEPS, r"shape \(8,\)"),
        ((1.7e9 + STEPS).tolist(), r"shape \(8,\)"),
        (np.stack([NOISE, 1 + 1e-9 * NOISE], 1), "column 1"),
        (pandas.Series([*(1.7e9 + STEPS), np.nan], name="time"), "'time'"),
        (pandas.DataFrame({"a": NOISE[:8], "id": 10**9 + STEPS}), "'id'"),
        (pandas.DataFrame({"a": NOISE[:2], "id": 2**31 + STEPS[:2]}), "'id'"),
        (pandas.DataFrame({"a": NOISE, "id": [*range(998), 2**31 + 1, 2**31 + 2]}), "'id'"),
        (2.0**31 + STEPS[:2], r"shape \(2,\)"),
        (pandas.DataFrame({"a": NOISE[:8], "id": 2**62 + STEPS}), "'id'"),
        (pandas.DataFrame({"a": NOISE, "id": 2**25 + np.arange(1000)}).astype({"id": "Int64"}), "'id'"),
    ],
)
def test_a_column_that_float32_loses_is_refused(value, place):
    for data in ((value,), [(value,)]):
        with pytest.raises(ls.BadValueError, match=f"{place}.*jax_enable_x64"):
            ls.fit(linear(), square, data, optax.sgd(0.1))


@pytest.mark.parametrize(
    "value",
    [
        1e9 * NOISE,
        1.7e9 + 1e7 * NOISE,
        np.full(8, 1.7e9 + 1),
        (NOISE + 0.1) - NOISE,
        np.array([0.5, 0.5 + 1e-9]),
        2.0**30 + 128 * STEPS,
        np.array([np.nan, np.inf, 1, 2]),
        pandas.DataFrame({"a": NOISE, "people": (1e8 * NOISE).astype(int)}),
    ],
)
def test_ordinary_float64_passes(value):
    np.testing.assert_array_equal(passed(value), np.asarray(value, np.float32))


def test_timestamps_pass_with_x64():
    with jax.enable_x64():
        np.testing.assert_array_equal(passed(1.7e9 + STEPS) - 1.7e9, STEPS)


@pytest.mark.parametrize(
    ("library", "make"), [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")]
)
@pytest.mark.parametrize("rows", [2, 100])
def test_ids_and_dates_are_refused_by_name_in_any_librarys_frame(library, make, rows):
    frame, dose = getattr(pytest.importorskip(library), make), NOISE[:rows].tolist()
    columns = {
        "id": [2**31 + row for row in range(rows)],
        "when": [datetime.datetime(2000 + row, 1, 1) for row in range(rows)],
        "day": [datetime.date(2000 + row, 1, 1) for row in range(rows)],
    }
    for name, values in columns.items():
        with pytest.raises(ls.LayerseqError, match=f"the column '{name}' of data"):
            passed(frame({"dose": dose, name: values}))
    table = passed(frame({"dose": dose, "count": [10**8 * row for row in range(rows)]}))
    np.testing.assert_array_equal(table, np.float32([dose, 1e8 * np.arange(rows)]).T)
