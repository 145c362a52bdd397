import io
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    batch_norm,
    blocks,
    compilations,
    inputs,
    linear,
    moments,
    square,
)

X, Y = np.asarray(inputs(10, 4), np.float64), np.asarray(inputs(10, 4, seed=1), np.float64)
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]
ADAM = optax.adam(0.01)  # nnx.jit compiles again for each new transformation.


def mse(model, x, y):
    error = model(x) - y
    return jnp.mean(error**2), {"mae": jnp.abs(error).mean()}


def make(tx=None, **options):
    model = blocks(4, **{"dropout": 0.2, "norm": batch_norm, **options})
    return model, ls.Optimizer(model, tx or optax.adam(0.01))


def by_hand(batches):
    """The same training with Flax and Optax alone."""
    model = nnx.Sequential(*make()[0])
    optimizer, losses = nnx.Optimizer(model, ADAM, wrt=nnx.Param), []
    for x, y in batches:
        losses.append(nnx_step(model, optimizer, x, y))
    return model, np.array(losses)


@nnx.jit
def nnx_step(model, optimizer, x, y):
    (loss, _), gradient = nnx.value_and_grad(mse, has_aux=True)(model, x, y)
    optimizer.update(model, gradient)
    return loss


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, Y), {"batch_size": 4, "shuffle": False}),
        ((jnp.asarray(X), Y.tolist()), {"batch_size": np.int64(4), "shuffle": False}),
        (BATCHES, {}),
    ],
    ids=["numpy", "jax and lists", "batches"],
)
def test_fit_equals_a_hand_written_loop_short_batch_included(data, options):
    model, optimizer = make()
    history = ls.fit(model, mse, data, optimizer, epochs=2, **options)
    reference, losses = by_hand(BATCHES * 2)
    assert_close(history["loss"], losses)
    assert_close(arrays(model), arrays(reference))
    assert history["mae"].shape == (6,)


def test_a_large_state_takes_the_same_steps_and_refuses_a_bad_one():
    """Past 1 MiB the update is computed twice, once to check it and once in place."""
    x = inputs(8, 192)
    model, twin = blocks(4, width=192), blocks(4, width=192)
    with pytest.raises(ls.DivergenceError):
        ls.fit(model, square, [(x,), (x,), (x * np.nan,)], optax.sgd(0.1, 0.9))
    optimizer = nnx.Optimizer(twin, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(square)(model, x)))
    for _ in range(2):
        step(twin, optimizer)
    assert_close(model, twin)


def test_a_torch_data_loader():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 4)
    assert_close(ls.fit(make()[0], mse, loader, optax.adam(0.01))["loss"], by_hand(BATCHES)[1])


@pytest.mark.parametrize("batch_size", [1, 7, 50, 1000])
def test_each_epoch_sees_each_example_once_in_a_seeded_order(batch_size):
    def loss(model, ids):
        return model.bias[0], {"ids": jnp.zeros(150, int).at[ids].add(1), "first": ids[0]}

    def seen(seed):
        return ls.fit(
            linear(),
            loss,
            (np.arange(150),),
            optax.sgd(0.1),
            epochs=3,
            batch_size=batch_size,
            seed=seed,
            last_batch="short",
        )

    history = seen(0)
    assert (history["ids"].reshape(3, -1, 150).sum(1) == 1).all()
    assert_same_bits(dict(seen(0)), dict(history))
    if batch_size < 150:
        assert not np.array_equal(seen(1)["first"], history["first"])
        assert not np.array_equal(*history["first"].reshape(3, -1)[:2])


@pytest.mark.parametrize("validation", [(X, Y), BATCHES])
def test_validation_is_in_eval_mode_and_weighs_examples_equally(validation):
    (model, optimizer), (twin, plain) = make(), make()
    history = ls.fit(model, mse, (X, Y), optimizer, epochs=2, batch_size=4, validation=validation)
    ls.fit(twin, mse, (X, Y), plain, epochs=2, batch_size=4)
    assert_same_bits(model, twin)
    assert model[0].dropout.deterministic is False
    model.eval()
    loss, metrics = mse(model, X, Y)
    assert history["val_loss"].shape == (2,)
    np.testing.assert_allclose(
        [history["val_loss"][-1], history["val_mae"][-1]], [loss, metrics["mae"]], 1e-5
    )


def test_a_callback_sees_the_current_model_and_can_stop():
    (model, optimizer), seen = make(), []

    def callback(epoch, model, history):
        seen.append((epoch, len(history["loss"]), jax.tree.leaves(model)))
        return history["loss"].size > 3

    history = ls.fit(model, mse, BATCHES, optimizer, epochs=9, callbacks=[callback])
    assert [entry[:2] for entry in seen] == [(0, 3), (1, 6)]
    assert len(history["loss"]) == 6
    assert_close(seen[0][2], arrays(by_hand(BATCHES)[0]), 1e-4)


def test_a_callback_can_edit_the_model_and_set_the_rate():
    model, optimizer = make(optax.inject_hyperparams(optax.adam)(0.01))
    new, ends = linear(), []

    def callback(epoch, model, history):
        ends.append(arrays(ls.parameters(model)))
        if epoch == 0:
            model.append(new)
        else:
            optimizer.hyperparams["learning_rate"] = 0.0

    ls.fit(model, mse, (X, Y), optimizer, epochs=3, callbacks=[callback])
    np.testing.assert_allclose(np.abs(new.kernel[...] - linear().kernel[...]), 0.01, 1e-3)
    assert_same_bits(ends[2], ends[1])


def test_batches_may_name_a_task():
    model = ls.Switch({"a": linear(0), "b": linear(1)})
    idle = arrays(model["b"])
    loss = lambda m, x, task: (square(m, x, index=task), {task: 1.0})  # noqa: E731
    ls.fit(model, loss, [(X, "a"), (X, "a")], optax.adamw(0.1))
    assert_same_bits(model["b"], idle)
    history = ls.fit(model, loss, [(X, "a"), (X, "b"), (X, "a")], optax.adamw(0.1))
    np.testing.assert_array_equal([history["a"], history["b"]], [[1, np.nan, 1], [np.nan, 1, np.nan]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X, Y[:9])}, r"unequal lengths \[10, 9\]"),
        ({"data": (X[:0], Y[:0])}, "empty"),
        ({"data": ()}, "empty"),
        ({"data": []}, "empty"),
        ({"data": [(X[:0], Y[:0])]}, "empty batch"),
        ({"data": (batch for batch in BATCHES), "epochs": 2}, "spent in epoch 2"),
        ({"data": X}, "tuple of arrays"),
        ({"data": [X, Y]}, r"data=\(x, y\)"),
        ({"data": (X, np.array(["a"] * 10))}, "dtype <U1"),
        ({"data": (X, np.full(10, 2**40))}, "do not fit in int32"),
        ({"data": (X, 3.0)}, "no axis of examples"),
        ({"data": BATCHES, "batch_size": 2}, "ready batches"),
        ({"validation": (X, Y[:3])}, "validation have unequal"),
        ({"validation": []}, "validation is empty"),
        ({"batch_size": 0}, "at least 1"),
        ({"epochs": 1.5}, "whole number"),
        ({"shard": "fsdp"}, "needs a mesh"),
        ({"optimizer": optax.adam}, "Optax transformation"),
        ({"loss_fn": lambda m, x, y: (m(x) - y) ** 2}, r"real scalar, got float32\[10, 4\]"),
        ({"loss_fn": lambda m, x, y: (square(m, x), 1.0)}, "dict of metrics"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(options, message):
    model, optimizer = make()
    before = arrays(model), arrays(moments(optimizer, model))
    with pytest.raises(ls.LayerseqError, match=message):
        ls.fit(**{"model": model, "loss_fn": mse, "data": (X, Y), "optimizer": optimizer, **options})
    assert_same_bits((arrays(model), arrays(moments(optimizer, model))), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("place", ["data", "callback"])
def test_after_an_exception_training_can_go_on(error, place):
    def fail(*args):
        raise error

    def data():
        yield from BATCHES
        fail()

    (model, optimizer), (twin, plain) = make(), make()
    with pytest.raises(error):
        ls.fit(model, mse, data() if place == "data" else BATCHES, optimizer, callbacks=[fail])
    ls.fit(model, mse, BATCHES, optimizer)
    ls.fit(twin, mse, BATCHES, plain, epochs=2)
    assert_same_bits((arrays(model), arrays(optimizer)), (arrays(twin), arrays(plain)))


def test_ctrl_c_in_the_middle_of_a_compiled_call():
    def loss(model, x, number):
        jax.debug.callback(
            lambda number: os.kill(os.getpid(), signal.SIGINT) if number == 5 else None, number[0]
        )
        return square(model, x)

    (model, optimizer), (twin, plain) = make(), make()
    x = np.tile(X, (500, 1))  # Batch statistics of only two examples would magnify rounding errors.
    with pytest.raises(KeyboardInterrupt):
        ls.fit(model, loss, (x, np.arange(5000) // 10), optimizer, batch_size=10, shuffle=False)
    done = int(optimizer.state_of("0/linear/bias")["0/count"])
    assert 5 < done < 500
    ls.fit(twin, square, (x[: 10 * done],), plain, batch_size=10, shuffle=False)
    assert_close(model, twin)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y, on: y + jnp.log(on), "the loss is -inf"),
        (lambda y, on: y + jnp.sqrt(y * on), "its update is not"),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_step_that_is_not_finite_is_not_applied(spoil, cause, accumulate):
    def run(**options):
        model = make()[0]
        optimizer = ls.Optimizer(model, optax.adam(0.01), accumulate=accumulate)
        data = np.tile(X, (2, 1))[:20], np.repeat([1.0, 1, 0, 1, 1], 4)
        loss = lambda m, x, on: spoil(square(m, x), on[0])  # noqa: E731
        options |= {"batch_size": 4, "shuffle": False}
        return model, optimizer, lambda: ls.fit(model, loss, data, optimizer, **options)

    model, optimizer, failing = run()
    twin, plain, passing = run(every=2, callbacks=[lambda *_: True])
    with pytest.raises(ls.DivergenceError, match=f"at step 2: .*{cause}") as caught:
        failing()
    assert caught.value.step == 2
    assert_same_bits(dict(caught.value.history), dict(passing()))
    assert_same_bits((arrays(model), arrays(optimizer)), (arrays(twin), arrays(plain)))


def test_a_data_source_is_read_one_batch_ahead_and_never_sees_stale_weights():
    model, optimizer = make()
    teacher, read = linear(), []

    def data():
        for x in (X, X, X * np.nan, X, X):
            if read:
                for look in (
                    lambda: model(X),
                    lambda: ls.parameters(model),
                    lambda: model[0].linear.bias[...],
                ):
                    with pytest.raises(ls.LayerseqError, match="fit holds"):
                        look()
            read.append(x)
            yield x, teacher(x)

    with pytest.raises(ls.DivergenceError):
        ls.fit(model, mse, data(), optimizer)
    assert len(read) == 4


@pytest.mark.parametrize("change", [lambda m: m.eval(), lambda m: m[0].linear.bias.set_value(jnp.ones(4))])
def test_a_change_that_training_missed_is_reported(change):
    model, optimizer = make()

    def data():
        yield BATCHES[0]
        change(model)
        yield BATCHES[1]

    with pytest.raises(ls.LayerseqError, match="changed while fit held it"):
        ls.fit(model, mse, data(), optimizer)
    assert np.isfinite(square(model, X))


def test_weak_parameters_and_python_counters_train():
    class Gain(nnx.Module):
        def __init__(self):
            self.gain, self.calls = nnx.Param(jnp.full(4, 1.0)), nnx.Variable(0)

        def __call__(self, x):
            self.calls.set_value(self.calls.get_value() + 1)
            return x * self.gain[...]

    model = ls.Sequential([Gain() for _ in range(4)])
    ls.fit(model, lambda m, x: m(x).sum(), (np.ones((1, 4)),), optax.sgd(0.1), epochs=3)
    gain = 1.0
    for _ in range(3):
        gain -= 0.1 * gain**3
    assert_close((model[2].gain[...], model[2].calls[...]), (jnp.full(4, gain), jnp.int32(3)))


def test_new_data_a_new_model_and_a_new_lambda_compile_nothing():
    def run(seed, scale):
        model = blocks(4, seed)
        loss = lambda model, x: scale * square(model, x)  # noqa: E731
        data = (X + seed,)
        with compilations() as compiled:
            history = ls.fit(
                model, loss, data, optax.adam(0.01), batch_size=4, epochs=2 + seed, validation=data
            )
        return history["loss"][0], compiled

    run(0, 1.0)
    loss, compiled = run(1, 1.0)
    assert not compiled
    np.testing.assert_allclose(run(1, 2.0)[0], 2 * loss, 1e-6)


@pytest.mark.parametrize(
    ("terminal", "wanted", "shown"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_the_bar_shows_on_a_terminal_only(terminal, wanted, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    ls.fit(linear(), square, (X,), optax.sgd(0.1), epochs=2, batch_size=4, progress=wanted)
    assert ("6/6" in stream.getvalue()) if shown else not stream.getvalue()


@pytest.mark.cpu("elsewhere short calls have a loop of their own")
def test_calls_that_differ_in_a_few_examples_or_in_their_schedule_share_one_training_program():
    def fit(rows, **options):
        model = ls.mlp([4, 13, 4], dropout=0.1, rngs=nnx.Rngs(0))
        ls.fit(model, square, (np.asarray(inputs(rows, 4)),), optax.adam(0.01), batch_size=8, **options)

    held_out = (np.asarray(inputs(8, 4)),)
    fit(101, validation=held_out)
    with compilations() as compiled:
        fit(102)
        fit(113, epochs=7)
        fit(96, steps=300)
        fit(99, epochs=3, validation=held_out)
        fit(100, steps=20, every=3, callbacks=[lambda step, model, history: None])
    assert "jit(run)" not in compiled
