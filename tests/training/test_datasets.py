"""The datasets of Hugging Face and PyTorch."""

import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import assert_close, inputs, linear, square

X = np.asarray(inputs(6, 4))


def trained(data, loss=lambda model, batch: square(model, batch["x"])):
    model = linear()
    ls.fit(model, loss, data, optax.sgd(0.1), batch_size=4)
    return model


def dataset_of(columns):
    """With a fingerprint, since `datasets` cannot compute one with every version of Arrow."""
    table = pytest.importorskip("pyarrow").table(columns)
    return pytest.importorskip("datasets").Dataset(table, fingerprint="given")


def test_a_stand_in_for_a_dataset_is_cut_into_batches():
    class Dataset:
        __module__ = "datasets.arrow_dataset"
        format = property(lambda self: {"type": "custom"})

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return {"x": X[index].tolist()}

    assert_close(trained(Dataset()), trained({"x": X}))


@pytest.mark.parametrize("form", [None, "numpy", "jax", "pandas", "arrow"])
def test_a_dataset_is_a_dict_of_arrays(form):
    data = dataset_of({"x": X.tolist(), "text": list("abcdef")})
    data = data.with_format(form, columns=["x"])
    assert_close(trained(data), trained({"x": X}))
    assert_close(ls.predict(ls.Sequential(lambda batch: batch["x"]), data, batch_size=4), X)


def test_what_cannot_be_cut_says_what_to_write():
    datasets = pytest.importorskip("datasets")
    data = dataset_of({"x": X.tolist()})
    for bad, message in [
        (dataset_of({"x": list("ab")}), "'x' of data has text.*select_columns"),
        (dataset_of({"x": [[1], [1, 2]]}), "'x' of data has rows of unequal lengths"),
        (dataset_of({"x": 1.7e9 + np.arange(8)}), "'x' of data.*float32"),
        (datasets.DatasetDict(train=data), r"data\['train'\]"),
        (data.to_iterable_dataset(), r"iter\(batch_size"),
    ]:
        with pytest.raises(ls.LayerseqError, match=message):
            trained(bad)


def test_a_tensor_dataset_is_cut_and_another_is_refused():
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.tensor(X))
    assert_close(trained(data, square), trained((X,), square))
    assert_close(ls.predict(linear(), data), linear()(X))
    with pytest.raises(ls.BadTypeError, match="DataLoader"):
        trained(torch.utils.data.Subset(data, [0, 1]), square)


def test_a_transform_runs_for_each_batch_and_columns_keep_their_dtypes():
    sizes = []

    def counting(batch):
        sizes.append(len(batch["x"]))
        return {"x": np.full(len(batch["x"]), len(sizes))}

    loss_fn = lambda model, batch: (model.bias[0], {"x": batch["x"][0]})  # noqa: E731
    data = dataset_of({"x": np.arange(6, dtype=np.uint8), "y": np.ones(6, np.float16)})
    history = ls.fit(linear(), loss_fn, data.with_transform(counting), optax.sgd(0.1), epochs=2, batch_size=4)
    assert (history["x"].tolist(), sizes) == ([1, 2, 3, 4], [4] * 4)
    passed = ls.predict(ls.Sequential(lambda batch: batch), data)
    assert (passed["x"].dtype, passed["y"].dtype) == (np.uint8, np.float16)
