"""A run is the same if it computes the same, on the same arrays. Where and how quickly does not count."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.training.run import identity
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    compilations,
    inputs,
    linear,
    run_python,
    square,
)
from tests.training.totals import interrupting

X = np.asarray(inputs(8, 4))


def fit(path, epochs, model=None, loss_fn=square, tx=None, x=X, **options):
    options = {"epochs": epochs, "batch_size": 4, "checkpoint": path, **options}
    return ls.fit(model or linear(), loss_fn, (x,), tx or optax.sgd(0.1), **options)


def penalized(weight=1e-7, start=1000, wrap=lambda value: value):
    return lambda model, x, *, step: (
        square(model, x) + jnp.where(step > start, weight, 0) * wrap(model(x)).sum()
    )


def reversing(factor):
    flip = jax.custom_vjp(lambda y: y)
    flip.defvjp(lambda y: (y, None), lambda _, cotangent: (factor * cotangent,))
    return lambda model, x: (flip(model(x)) ** 2).mean()


def weighted(weights):
    return lambda model, x: (model(x) ** 2 * weights).mean()


def with_fixed(value, hold):
    model = linear()
    model.table = hold(jnp.full(2, value))
    return model


def with_ids(seed):
    table = np.array(inputs(8, 4, seed=seed))
    table[:, 0] = 1e9 + 128 * np.arange(8)
    return {"x": table, "loss_fn": lambda model, x: square(model, x.at[:, 0].set(0))}


def stepped(at):
    return {"tx": optax.sgd(optax.piecewise_constant_schedule(0.1, {at: 0.1}))}


def noisy(model, x, *, key):
    return square(model, x + jax.random.normal(key, x.shape))


def teaching(seed):
    teacher = linear(seed)
    return {"loss_fn": lambda model, x: ((model(x) - teacher(x)) ** 2).mean()}


CHANGES = {
    "a tiny late term": (lambda v: {"loss_fn": penalized(v)}, 1e-7, 2e-7, "2e-07 where it had 1e-07"),
    "its start": (lambda v: {"loss_fn": penalized(start=v)}, 1000, 1001, "1001 where it had 1000"),
    "stop_gradient": (
        lambda v: {"loss_fn": penalized(wrap=v)},
        jnp.asarray,
        jax.lax.stop_gradient,
        "stop_gradient",
    ),
    "a derivative rule": (lambda v: {"loss_fn": reversing(v)}, 0.5, 0.25, "0.25 where it had 0.5"),
    "class weights": (
        lambda v: {"loss_fn": weighted(np.float32([1, 1, 1, v]))},
        2,
        3,
        "other values in a fixed array",
    ),
    "a teacher": (teaching, 1, 2, "other values in a fixed array"),
    "a late milestone": (stepped, 10**6, 10**6 + 1, "1000001 where it had 1000000"),
    "a Variable": (lambda v: {"model": with_fixed(v, nnx.Variable)}, 1.0, 2.0, "other weights.*'table'"),
    "a bare array": (lambda v: {"model": with_fixed(v, nnx.data)}, 1.0, 2.0, "other weights.*'table'"),
    "dropout's seed": (
        lambda v: {"model": ls.Sequential(linear(), nnx.Dropout(0.1, rngs=nnx.Rngs(v)))},
        0,
        1,
        "1/rngs/key",
    ),
    "data beside ids": (with_ids, 0, 1, "trained on other data"),
    "the key": (lambda v: {"loss_fn": noisy, "shuffle": False, "seed": v}, 0, 1, "its seed was 0"),
    "patience": (lambda v: {"callbacks": [ls.EarlyStopping("loss", v)]}, 5, 6, "early stopping was"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_no_step_has_shown_yet_is_named(change, tmp_path):
    options_for, old, new, message = CHANGES[change]
    fit(tmp_path / "run", 1, **options_for(old))
    with pytest.raises(ls.CheckpointError, match=message):
        fit(tmp_path / "run", 2, **options_for(new))
    assert len(fit(tmp_path / "run", 2, **options_for(old))["loss"]) == 4


def with_metrics(model, x):
    error = jnp.abs(x - 0.123).mean()
    jax.debug.callback(lambda _: None, error)
    return square(model, x), {"error": error}


SAME = {
    "metrics": lambda: {"loss_fn": with_metrics, "watch": ls.layer_stats},
    "unpacked": lambda: {"model": blocks(4, pack=False, dropout=0.1), "pack": False},
    "remat": lambda: {"model": blocks(4, remat="sqrt", dropout=0.1)},
    "a jitted loss": lambda: {"loss_fn": lambda model, x: jax.jit(lambda y: jnp.mean(y**2))(model(x))},
    "a mesh": lambda: {"mesh": jax.make_mesh((2,), ("data",)), "shard": "fsdp"},
    "every": lambda: {"every": 1, "callbacks": [lambda *_: None]},
}


@pytest.mark.parametrize("way", SAME)
def test_how_a_run_is_computed_and_watched_does_not_count(way, tmp_path):
    model = lambda: blocks(4, pack=True, dropout=0.1)  # noqa: E731
    fit(tmp_path / "run", 1, model())
    resumed = fit(tmp_path / "run", 2, **{"model": model(), **SAME[way]()})
    assert_close(resumed["loss"], fit(None, 2, model())["loss"])


def test_numbers_that_another_machine_has_rounded_otherwise_are_the_same(tmp_path):
    def run(epochs, nudge):
        weights, weight = nudge(np.float32([1, 2, 3, 4])), nudge(np.float32(0.3))
        return fit(
            tmp_path / "run", epochs, loss_fn=lambda m, x: weight * weighted(weights)(m, x), x=nudge(X)
        )

    run(1, lambda array: array)
    assert len(run(2, lambda array: np.nextafter(array, np.float32(9)))["loss"]) == 4


def across_processes(path, epochs, rate=0.1):
    model = ls.mlp([4, 4, 4], dropout=0.1, norm=nnx.BatchNorm, rngs=nnx.Rngs(0))
    tx = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, rate, 2, 9), mask=lambda p: {k: "k" in k for k in p}
    )
    return fit(path, epochs, model, lambda model, x, *, key: noisy(model, x, key=key), tx)


def test_another_process_has_the_same_traces(tmp_path):
    path = tmp_path / "run"
    run_python("-c", f"from tests.training.test_identity import *; across_processes({str(path)!r}, 1)")
    with pytest.raises(ls.CheckpointError, match="other settings"):
        across_processes(path, 2, rate=0.2)
    assert len(across_processes(path, 2)["loss"]) == 4


def test_under_other_versions_all_but_the_traces_is_compared(tmp_path, monkeypatch):
    fit(tmp_path / "run", 1)
    monkeypatch.setattr(optax, "__version__", "9.9")
    with pytest.raises(ls.CheckpointError, match="other data"):
        fit(tmp_path / "run", 2, x=-X)
    assert (
        len(fit(tmp_path / "run", 2, loss_fn=lambda model, x: 2 * optax.l2_loss(model(x)).mean())["loss"])
        == 4
    )


def test_a_checkpoint_calls_no_host_callback(tmp_path):
    calls = []

    def logging(model, x):
        jax.debug.callback(lambda value: calls.append(value), x.sum())
        return square(model, x)

    for epochs in (2, 3):
        fit(tmp_path / "run", epochs, loss_fn=logging)
    jax.effects_barrier()
    assert len(calls) == 6


def test_a_checkpoint_compiles_nothing_and_traces_the_loss_once(tmp_path):
    fit(None, 2, tx=optax.adam(0.1), callbacks=[lambda *_: None])
    with compilations() as names, mock.patch.object(identity, "trace_of", wraps=identity.trace_of) as traced:
        fit(tmp_path / "run", 3, tx=optax.adam(0.1))
    assert (names, traced.call_count) == ([], 1)


class Anneal:
    def __init__(self, weight=1.0):
        self.weight = weight

    def __call__(self, epoch, model, history):
        self.weight /= 2

    def loss(self, model, x):
        return self.weight * square(model, x)


class SavedAnneal(Anneal):
    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


def annealed(path, anneal, *more, model=None):
    return fit(path, 4, model, anneal.loss, callbacks=[anneal, *more])


def test_a_callback_that_anneals_the_loss_resumes_by_its_state_dict(tmp_path):
    path = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        annealed(path, SavedAnneal(), interrupting(2))
    other, model = SavedAnneal(0.75), linear()
    with pytest.raises(ls.CheckpointError, match=r"0\.75 where it had 1"):
        annealed(path, other, model=model)
    assert other.weight == 0.75
    assert_same_bits(arrays(model), arrays(linear()))
    assert_same_bits(dict(annealed(path, SavedAnneal())), dict(annealed(None, Anneal())))


def test_without_a_state_dict_the_refusal_asks_for_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        annealed(tmp_path / "run", Anneal(), interrupting(2))
    with pytest.raises(ls.CheckpointError, match=r"had changed by the last save.*state_dict"):
        annealed(tmp_path / "run", Anneal())


def test_a_stream_of_keys_outside_the_model_cannot_resume(tmp_path):
    def run(epochs):
        rngs = nnx.Rngs(0)
        fit(tmp_path / "run", epochs, loss_fn=lambda model, x: noisy(model, x, key=rngs()))

    run(1)
    with pytest.raises(ls.CheckpointError, match="saved only if it is in the model"):
        run(2)


def test_a_state_that_no_file_can_hold_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ls.BadTypeError, match="state_dict of SavedAnneal has a range") as raised:
        annealed(tmp_path / "run", SavedAnneal(range(3)))
    assert not len(raised.value.history["loss"])
