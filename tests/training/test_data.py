"""Data as people have it, and `evaluate` and `predict`."""

import collections.abc
import contextlib
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
import scipy.sparse
from flax import nnx

import layerseq as ls
from layerseq.compiler.loop.compiled_loop import CompiledLoop
from tests.helpers import arrays, assert_close, assert_same_bits, blocks, compilations, inputs, linear, square

X = np.array([[1.0, 0], [2, 1], [3, 1]])


def echo(model, x, *rest):
    return model.bias[0], {"x": jnp.asarray(x["x"] if isinstance(x, dict) else x, float).sum(0)}


def fit(data, **options):
    return ls.fit(linear(), echo, data, optax.sgd(0.1), **options)


class Column(collections.abc.Sequence):
    """As Hugging Face's: a sequence that is neither a list nor an array."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X.tolist()[index]


def tensor(**options):
    torch = pytest.importorskip("torch")
    return torch.tensor(X, dtype=getattr(torch, options.pop("dtype", "float32")), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"x": X, "y": X[:, 0]},
        lambda: (pandas.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0}),),
        lambda: (pandas.DataFrame(X).astype("Int64"),),
        lambda: (Column(),),
        lambda: (np.ma.array(X),),
        lambda: (tensor(dtype="bfloat16"),),
        lambda: [(tensor(requires_grad=True),)],
    ],
)
def test_these_train(make):
    assert fit(make())["x"].tolist() == [[6, 2]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ma.masked_equal(X, 2), "masked array"),
        (np.zeros(3, [("a", float), ("b", int)]), "structured array"),
        (pandas.DataFrame({"a": X[:, 0], "city": list("abc")}), "column 'city'"),
        (pandas.DataFrame({"a": X[:, 0], "b": pandas.array([True, None, False])}), "'b' .* missing values"),
    ],
)
def test_these_name_their_cause(value, message):
    for data in ((value,), [(value,)]):
        with pytest.raises(ls.LayerseqError, match=message):
            fit(data)


def test_a_memmap_is_read_batch_by_batch(tmp_path):
    tokens = np.lib.format.open_memmap(
        tmp_path / "tokens.npy", "w+", np.int64, (1 << 17, 1024)
    )  # 1 GiB, sparse.
    tokens[1] = 7
    tracemalloc.start()
    history = fit((tokens,), steps=2, batch_size=4, shuffle=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert history["x"][:, 0].tolist() == [7, 0]
    assert peak < 32 << 20


def test_streamed_and_resident_arrays_give_the_same_batches(monkeypatch):
    x, options = np.arange(46.0).reshape(23, 2), {"batch_size": 4, "epochs": 3}
    resident = fit((x,), **options)
    monkeypatch.setattr("layerseq.training.data.slicing.MOST_BYTES_ON_DEVICE", 0)
    assert_same_bits(dict(fit((x,), **options)), dict(resident))


def test_a_callback_may_write_to_the_data():
    x = X.astype(np.float32)
    assert fit((x,), epochs=3, callbacks=[lambda *_: np.add(x, 1, out=x)])["x"][:, 0].tolist() == [6, 9, 12]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_generator_may_refill_one_buffer(prefetch):
    def batches():
        buffer = np.zeros((1, 2), np.float32)
        for number in range(5):
            buffer[...] = number
            yield (buffer,)

    assert fit(batches(), prefetch=prefetch)["x"][:, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_steady_epoch_moves_only_indices_and_metrics(monkeypatch):
    moved = []

    def noting(move):
        return lambda *arrays, **options: (moved.extend(jax.tree.leaves(arrays)), move(*arrays, **options))[1]

    def noting_numpy(*args, original=CompiledLoop._arguments):
        arguments = original(*args)
        moved.extend(leaf for leaf in jax.tree.leaves(arguments) if not isinstance(leaf, jax.Array))
        return arguments

    def guard(epoch, *_):
        if epoch == 0:
            monkeypatch.setattr(jax, "device_put", noting(jax.device_put))
            monkeypatch.setattr(CompiledLoop, "_arguments", noting_numpy)
            stack.enter_context(jax.transfer_guard("disallow"))

    with contextlib.ExitStack() as stack:
        ls.fit(
            blocks(4),
            square,
            (np.asarray(inputs(64, 4)),),
            optax.adam(0.1),
            epochs=3,
            batch_size=8,
            callbacks=[guard],
        )
    assert moved
    assert all(array.dtype.kind in "iub" for array in moved)


def test_names_that_the_loss_never_reads_compile_nothing():
    fit([(X, ["a", "b", "c"])])
    with compilations() as compiled:
        fit([(X, [f"{step}-{row}.png" for row in range(3)]) for step in range(5)])
    assert not compiled


def test_validation_counts_examples_in_lists_and_refuses_an_unclear_batch():
    def mean(model, batch):
        return jnp.mean(jnp.asarray(batch["x"])) + 0 * model.bias[0]

    assert ls.evaluate(linear(), mean, [{"x": [0.0] * 7}, {"x": [8.0]}]) == {"loss": 1}
    with pytest.raises(ls.BadValueError, match="unclear how many examples"):
        ls.evaluate(linear(), mean, [{"weights": np.ones(3), "x": np.zeros(size)} for size in (7, 1)])


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_predict_and_evaluate_equal_one_call_in_eval_mode_and_change_nothing(batch_size):
    model, x = blocks(4, dropout=0.5, norm=nnx.BatchNorm), np.asarray(inputs(300, 4), float)
    before, twin = jax.tree.leaves(model), nnx.clone(model)
    twin.eval()
    predicted = ls.predict(model, x, batch_size=batch_size)
    assert type(predicted) is np.ndarray
    assert_close(predicted, twin(x))
    np.testing.assert_allclose(
        ls.evaluate(model, square, (x,), batch_size=batch_size)["loss"], square(twin, x), 1e-5
    )
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))
    assert not model[0].dropout.deterministic


def test_evaluate_on_a_mesh():
    model, x, mesh = blocks(4), inputs(22, 4), jax.make_mesh((4,), ("data",))
    np.testing.assert_allclose(
        ls.evaluate(model, square, (x,), batch_size=8, mesh=mesh)["loss"], square(model, x), 1e-5
    )
    assert model[0].linear.kernel[...].sharding.num_devices == 1


def test_predict_takes_several_inputs_and_keywords_and_gives_a_pytree():
    class Pair(nnx.Module):
        def __call__(self, a, b, *, scale):
            return {"sum": scale * (a + b), "first": (a[:, 0],)}

    assert_close(
        ls.predict(Pair(), (X, 2 * X), batch_size=2, scale=2),
        jax.tree.map(np.float32, {"sum": 6 * X, "first": (X[:, 0],)}),
    )
    with pytest.raises(ls.BadValueError, match="joins outputs along their first axis"):
        ls.predict(ls.Sequential(jnp.sum), X)


@pytest.mark.filterwarnings("ignore:.*sow")
@pytest.mark.parametrize(
    "start", [None, 0.0, jnp.zeros(())], ids=["made by a call", "a Python number", "an array"]
)
def test_state_advances_from_batch_to_batch_in_a_copy(start):
    class Running(nnx.Module):
        def __init__(self):
            self.total = nnx.data(None if start is None else nnx.Variable(start))

        def __call__(self, x):
            if self.total is None:
                self.total = nnx.Variable(jnp.zeros(()))
            self.total.set_value(self.total.get_value() + x.sum())
            self.sow(nnx.Intermediate, "seen", x)
            return x * 0 + self.total.get_value()

    model = Running()
    assert ls.predict(model, np.ones(6), batch_size=2).tolist() == [2, 2, 4, 4, 6, 6]
    assert_same_bits(arrays(model), arrays(Running()))


def test_flatten_and_drop_path_load_without_allow(tmp_path):
    ls.save(tmp_path / "model", ls.Sequential(ls.DropPath(0.25, rngs=nnx.Rngs(0)), ls.flatten))
    model, x = ls.load(tmp_path / "model"), np.ones((4000, 2, 3))
    y = np.asarray(model(x))
    assert (y == y[:, :1]).all()
    np.testing.assert_allclose([*np.unique(y), y.mean()], [0, 4 / 3, 1], atol=0.03)
    np.testing.assert_array_equal(ls.predict(model, x), np.ones((4000, 6)))


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_equals_the_dense_one_and_is_never_dense_whole(form, monkeypatch):
    dense, sizes = np.maximum(np.asarray(inputs(7, 4)), 0), []
    sparse = form(dense)
    kind, toarray = type(sparse.tocsr()), type(sparse.tocsr()).toarray
    monkeypatch.setattr(kind, "toarray", lambda self: sizes.append(self.shape[0]) or toarray(self))

    def results(x):
        model, loss_fn = linear(), lambda model, x, y: ((model(x) - y) ** 2).mean()
        options = {"epochs": 2, "batch_size": 3, "validation": (x, dense)}
        history = ls.fit(model, loss_fn, (x, dense), optax.sgd(0.1), **options)
        return dict(history), ls.predict(model, x, batch_size=3)

    assert_close(results(sparse), results(dense))
    assert max(sizes) == 3


@pytest.mark.parametrize("kind", ["arrays", "bare", "tuples", "list"])
def test_predict_compiles_one_program_and_never_shows_a_model_one_row(kind):
    model, x = ls.Sequential(linear(0, 4, 1), lambda y: 3 * y.squeeze()), np.asarray(inputs(7, 4))
    parts = np.split(x, [3, 6])
    data = {"arrays": x, "bare": iter(parts), "tuples": zip(parts), "list": list(zip(parts))}[kind]
    with compilations() as names:
        y = ls.predict(model, data, batch_size=3 if kind == "arrays" else None)
    assert names.count("jit(run)") <= 1
    assert_close(y, model(x))


def test_predict_takes_a_data_loader():
    data = pytest.importorskip("torch").utils.data
    assert_close(ls.predict(linear(), data.DataLoader(np.array(inputs()), 2)), linear()(inputs()))


def test_a_thread_that_reads_ahead_sees_the_settings_of_a_with_block():
    def batches():
        yield jnp.ones(1, float), np.array([2**40])

    loss_fn = lambda model, x, big: (model.bias[0], {"x": x, "big": big})  # noqa: E731
    with jax.enable_x64(True):
        history = ls.fit(linear(), loss_fn, batches(), optax.sgd(0.1), prefetch=2)
    assert (history["x"].dtype, history["big"].item()) == (np.float64, 2**40)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("every", [2, None])
def test_persistent_workers_may_serve_another_pass_only_between_epochs(every):
    data = pytest.importorskip("torch").utils.data
    loader = data.DataLoader(list(zip(np.array(inputs(6, 4)))), 2, num_workers=1, persistent_workers=True)
    options = {
        "epochs": 2,
        "every": every,
        "callbacks": [lambda _, model, __: ls.evaluate(model, square, loader)],
    }
    if every is None:
        assert len(ls.fit(linear(), square, loader, optax.sgd(0.1), **options)["loss"]) == 6
        return
    with pytest.raises(ls.UsageError, match="persistent_workers=True, and was iterated elsewhere"):
        ls.fit(linear(), square, loader, optax.sgd(0.1), **options)
