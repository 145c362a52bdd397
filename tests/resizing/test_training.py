"""Edits of units together with the optimizer's options, callbacks, checkpoints and meshes."""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_close, assert_same_bits, compilations, inputs
from tests.optim.test_optax import CASES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:optax")
X = inputs(8, 4)
ADAM = optax.adam(0.01)
KEPT = np.array([4, 0, 2])
SLICES = {"0/bias": KEPT, "0/kernel": (slice(None), KEPT), "2/kernel": KEPT}


def error(model, x):
    return jnp.mean((model(x) - jnp.sin(x)) ** 2)


def network(dtype=jnp.float32, width=5):
    rngs = nnx.Rngs(0)
    first, last = (nnx.Linear(a, b, param_dtype=dtype, rngs=rngs) for a, b in [(4, width), (width, 4)])
    return ls.Sequential(first, nnx.tanh, last)


def by_formula(parameters):
    hidden = jnp.tanh(X @ parameters["0/kernel"] + parameters["0/bias"])
    return jnp.mean((hidden @ parameters["2/kernel"] + parameters["2/bias"] - jnp.sin(X)) ** 2)


value_and_gradient = jax.jit(jax.value_and_grad(by_formula))


def extras(name, value, gradient):
    if name in ("lbfgs", "backtracking"):
        return {"value": value, "grad": gradient, "value_fn": by_formula}
    if name == "sophia":
        return {"obj_fn": by_formula}
    return {"value": value} if name in ("polyak_sgd", "plateau", "momo", "momo_adam") else {}


def sliced(tree):
    """Parameters or an Optax state, with the kept units of each array that has a parameter's shape."""
    shapes = {path: value.shape for path, value in ls.parameters(network()).items()}

    def of_kept(where, leaf):
        path = next((key.key for key in where if getattr(key, "key", None) in SLICES), None)
        return leaf[SLICES[path]] if path and leaf.shape == shapes[path] else leaf

    return jax.tree.map_with_path(of_kept, tree)


# Their state has no entry for each weight.
REFUSED = {"adafactor", "sm3", "galore", "lbfgs", "flatten"}
FOR_ANOTHER_MODEL = {"dict mask", "label per path", "rate per layer"}
# One of each kind of state. `make fuzz` takes them all.
SAMPLE = {"adam", "lamb", "muon", "schedule_free_adamw", "plateau", "ndim mask", "adafactor", "lbfgs"}
SWEPT = CASES.keys() - FOR_ANOTHER_MODEL if os.environ.get("LAYERSEQ_OPTAX") else SAMPLE


@pytest.mark.once
@pytest.mark.parametrize("name", sorted(SWEPT))
def test_keep_equals_slicing_plain_optaxs_state_or_is_refused(name, x64):
    @ls.jit
    def step(model, optimizer, value, gradient):
        optimizer.update(model, gradient, **extras(name, value, gradient))

    @jax.jit
    def plain_step(parameters, state):
        value, gradient = value_and_gradient(parameters)
        updates, state = tx.update(gradient, state, parameters, **extras(name, value, gradient))
        return optax.apply_updates(parameters, updates), state

    def train():
        for _ in range(2):
            step(model, optimizer, *value_and_gradient(ls.parameters(model)))

    model, tx = network(float), optax.with_extra_args_support(CASES[name]())
    optimizer, parameters = ls.Optimizer(model, CASES[name]()), ls.parameters(model)
    train()
    units = ls.units(model, "0", X)
    if name in REFUSED:
        before = arrays(model), arrays(optimizer)
        with pytest.raises(ls.StructureError, match=r"optimizer\.reset"):
            units.keep(KEPT)
        assert_same_bits((arrays(model), arrays(optimizer)), before)
        optimizer.reset(model)
        parameters = sliced(ls.parameters(model))
        both = parameters, tx.init(parameters)
    else:
        both = sliced(plain_step(*plain_step(parameters, tx.init(parameters))))
    units.keep(KEPT)
    train()
    assert_close(ls.parameters(model), plain_step(*plain_step(*both))[0], 1e-7)


@pytest.mark.parametrize("name", ["adam", "rmsprop", "amsgrad", "adagrad", "injected", "schedule_free_adamw"])
@pytest.mark.parametrize("edit", ["grow", "reset"])
def test_a_new_units_steps_are_no_larger_than_an_old_ones(name, edit):
    def push(steps):
        """Every weight has the same gradient, so each step is as large as the optimizer makes them."""
        largest = 0
        for _ in range(steps):
            before = model[2].kernel[...]
            step(model, optimizer)
            largest = np.maximum(largest, np.abs(model[2].kernel[...] - before).max(1))
        return largest

    step = ls.jit(lambda m, o: o.update(m, {p: jnp.ones_like(v) for p, v in ls.parameters(m).items()}))
    tx = optax.inject_hyperparams(optax.adam)(0.01) if name == "injected" else CASES[name]()
    optimizer = ls.Optimizer(model := network(), tx)
    push(300)
    units = ls.units(model, "0", X)
    units.grow(1, rngs=nnx.Rngs(1)) if edit == "grow" else units.reset([4], rngs=nnx.Rngs(1))
    *old, new = push(30)
    assert 0.3 * max(old) < new <= 1.001 * max(old)


def test_grown_units_keep_pace_with_the_old_ones_in_real_training_also_in_a_pack():
    optimizer = ls.Optimizer(model := deep(), ADAM)
    ls.units(model, "0/0/0", X).keep([0, 1, 2])  # After growing, it is one row among four that never have.
    ls.fit(model, error, (X,), optimizer, steps=500)
    ls.units(model, "0/0/0", X).grow(3, rngs=nnx.Rngs(1))
    kernels = []
    note = lambda _, model, history: kernels.append(model[0][0][0].kernel[...])  # noqa: E731
    ls.fit(model, error, (X,), optimizer, steps=30, every=1, callbacks=[note])
    steps = np.abs(np.diff(kernels, axis=0))
    old, new = steps[..., :3], steps[..., 3:]
    assert (new.max((1, 2)) <= old.max((1, 2)) + 1e-6).all()
    assert 0.5 < np.linalg.norm(new) / np.linalg.norm(old) < 1.01


def test_every_optimizer_follows_with_its_average_masters_accumulator_and_scales():
    model = network(jnp.bfloat16)
    whole = ls.Optimizer(model, ADAM, ema=0.5, accumulate=2)
    head = ls.Optimizer(model[2], ADAM)
    whole.scale(model[0], 0.5)
    for optimizer in (head, whole):
        ls.fit(model, error, (X,), optimizer, steps=3)
    before, heads = {path: whole.state_of(path) for path in SLICES}, head.state_of("kernel")
    units = ls.units(model, "0", X)
    units.keep(KEPT)
    for path, index in SLICES.items():
        expected = {slot: piece[index] if piece.ndim else piece for slot, piece in before[path].items()}
        assert_same_bits(dict(whole.state_of(path)), expected)
    assert_same_bits(head.state_of("kernel")["0/nu"], heads["0/nu"][KEPT])
    average = whole.averaged(model)(X)
    units.grow(2, rngs=nnx.Rngs(1))
    state = whole.state_of("0/kernel")
    for slot in ("ema", "master"):
        assert_same_bits(state[slot][:, 3:], model[0].kernel[:, 3:].astype(jnp.float32))
    assert not state["accumulate/sum"][:, 3:].any()
    assert_close(whole.averaged(model)(X), average)
    ls.fit(model, error, (X,), whole, steps=1)
    assert whole.state_of("0/kernel")["0/count"] == 2


def test_an_optimizer_that_was_dropped_does_not_refuse():
    model = network()
    gc.disable()
    try:
        cycle = [ls.Optimizer(model, optax.sm3(0.1))]
        cycle.append(cycle)
        ls.fit(model, error, (X,), cycle[0])
        del cycle
        ls.units(model, "0", X).keep(KEPT)
    finally:
        gc.enable()
    assert model[0].out_features == 3


def test_a_layer_that_was_frozen_from_the_start_trains_after_the_edit():
    model = network()
    ls.freeze(model[0])
    optimizer = ls.Optimizer(model, ADAM, ema=0.5)
    ls.fit(model, error, (X,), optimizer)
    ls.units(model, "0", X).grow(2, rngs=nnx.Rngs(1))
    ls.unfreeze(model[0])
    ls.fit(model, error, (X,), optimizer)
    assert [optimizer.state_of(path)["0/count"] for path in ("0/kernel", "2/kernel")] == [1, 2]


def deep():
    rngs = nnx.Rngs(0)
    return ls.Sequential([ls.Residual(ls.mlp([4, 6, 4], rngs=rngs)) for _ in range(5)], pack=True)


def test_reset_in_a_callback_of_a_packed_run_compiles_nothing():
    optimizer = ls.Optimizer(model := deep(), ADAM)
    units, rngs = ls.units(model, "2/0/0", X), nnx.Rngs(1)
    callbacks = [lambda step, *_: units.reset([step % 6], rngs=rngs)]
    ls.fit(model, error, (X,), optimizer, steps=2, every=1, callbacks=callbacks)
    with compilations() as compiled:
        ls.fit(model, error, (X,), optimizer, steps=4, every=1, callbacks=callbacks)
    assert not compiled
    assert not np.asarray(optimizer.state_of("2/0/0/kernel")["0/mu"])[:, 4].any()
    assert np.asarray(optimizer.state_of("1/0/0/kernel")["0/mu"])[:, 4].any()


@pytest.mark.parametrize("shard", [None, "fsdp"])
def test_a_permutation_in_a_callback_changes_no_later_loss(shard):
    def losses(callbacks):
        optimizer = ls.Optimizer(model := deep(), ADAM, ema=0.5, accumulate=2)
        options = {"mesh": jax.make_mesh((2,), ("data",)), "shard": shard} if shard else {}
        return dict(
            ls.fit(model, error, (X,), optimizer, epochs=7, validation=(X,), callbacks=callbacks, **options)
        )

    permute = lambda epoch, model, _: ls.units(model, f"{epoch % 5}/0/0", X).keep([3, 0, 5, 1, 2, 4])  # noqa: E731
    assert_close(losses([permute]), losses([]))


def widen_then_ruin(epoch, model, history):
    if epoch == 1:
        ls.units(model, "0", X).grow(3, rngs=nnx.Rngs(1))
    if epoch == 3:
        ls.units(model, "0", X).keep([0])


def edited_run(model, optimizer, epochs, path):
    options = {"validation": (X,), "callbacks": [ls.EarlyStopping(patience=9), widen_then_ruin]}
    return dict(ls.fit(model, error, (X,), optimizer, epochs=epochs, checkpoint=path, **options))


def test_early_stopping_restores_the_width_of_the_best_and_the_run_resumes(tmp_path):
    optimizer = ls.Optimizer(model := network(), ADAM)
    whole = edited_run(model, optimizer, 7, None)
    assert (model[0].out_features, model[2].kernel.shape, whole["val_loss"].argmin()) == (8, (8, 4), 3)
    assert_close(ls.evaluate(model, error, (X,))["loss"], whole["val_loss"].min())

    edited_run(network(), ADAM, 3, tmp_path / "run")
    for epochs in (5, 7):
        saved = ls.load(tmp_path / "run", tx=ADAM)
        history = edited_run(saved["model"], saved["optimizer"], epochs, tmp_path / "run")
    assert_same_bits(history, whole)
    assert_same_bits([arrays(saved["model"]), arrays(saved["optimizer"])], [arrays(model), arrays(optimizer)])


def test_a_trunk_that_another_trained_model_shares_is_edited_only_inside_or_with_both_heads():
    rngs = nnx.Rngs(0)
    trunk = ls.mlp([4, 5, 3], rngs=rngs)
    first, second = (ls.Sequential(trunk, nnx.Linear(3, 2, rngs=rngs)) for _ in range(2))
    optimizer, before = ls.Optimizer(second, ADAM), second(X)
    with pytest.raises(ls.StructureError, match="another model shares, and its '1/bias'"):
        ls.units(first, "0/2", X).keep([2, 0, 1])
    ls.units(first, "0/0", X).keep([4, 3, 2, 1, 0])
    ls.units(ls.Parallel(first, second), "0/0/2", X).keep(np.where([True, True, True]))
    ls.units(ls.Parallel(first, second), "0/0/2", X).grow(1, rngs=rngs)
    assert_close(second(X), before)
    assert optimizer.state_of("1/kernel")["0/mu"].shape == (4, 2)


class OutputsFirst(nnx.Module):
    def __init__(self, seed):
        self.weight = nnx.Param(jnp.asarray(inputs(4, 4, seed=seed)))

    def __call__(self, x):
        return jnp.tanh(x @ self.weight[...].T)


def test_a_kernel_with_its_outputs_first_gives_its_own_units():
    model = ls.Sequential(list(map(OutputsFirst, range(3))))
    assert [ls.units(model, path, X).paths for path in "01"] == [
        ("0/weight", "1/weight"),
        ("1/weight", "2/weight"),
    ]
    with pytest.raises(ls.StructureError, match=r"pass axis=1.*the model's output"):
        ls.units(model, "2", X)
