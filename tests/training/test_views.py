"""The mode and the weights that a model is validated with."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.containers.modes import is_evaluating
from tests.helpers import assert_close, blocks, inputs, square


class Shift(nnx.Module):
    def __init__(self):
        self.active = True

    def set_view(self, deterministic=None):
        self.active = not deterministic

    def __call__(self, x):
        return x + self.active


class ByKeywords(Shift):
    def set_view(self, **flags):
        self.active = not flags["use_running_average"]
        self.viewed = True


class InVariable(Shift):
    def __init__(self):
        self.active = nnx.Variable(jnp.ones(()))

    def set_view(self, deterministic=None):
        self.active[...] = jnp.float32(not deterministic)


@pytest.mark.parametrize("make", [Shift, ByKeywords, InVariable])
def test_a_layer_with_set_view_is_in_eval_mode_only_for_the_time(make):
    model, x = ls.Sequential(make(), nnx.Linear(1, 1, rngs=nnx.Rngs(0))), jnp.zeros((2, 1))
    names = set(vars(model[0]))
    assert not ls.predict(model, x).any()
    assert ls.evaluate(model, square, (x,))["loss"] == 0
    history = ls.fit(model, square, (x,), optax.sgd(0.0), epochs=2, validation=(x,))
    assert list(history["val_loss"]) == [0, 0]
    assert_close(history["loss"][-1], model[1].kernel[0, 0] ** 2)
    assert set(vars(model[0])) == names


def test_the_mode_of_a_layer_with_set_view_is_known():
    class Decoding(nnx.Module):
        def set_view(self, decode=None):
            self.decode = decode

    layer = Shift()
    assert is_evaluating(nnx.view(layer, deterministic=True)) is True
    assert is_evaluating(layer) is False
    assert layer.active
    assert is_evaluating(Decoding()) is None


FREE = optax.contrib.schedule_free_sgd
SCHEDULE_FREE = {
    "plain": (FREE(0.05), lambda state: state),
    "chain": (optax.chain(optax.clip(1.0), optax.contrib.schedule_free_adamw(0.05)), lambda state: state[1]),
    "injected": (optax.inject_hyperparams(lambda rate: FREE(rate))(0.05), lambda state: state.inner_state),
}


@pytest.mark.parametrize("name", SCHEDULE_FREE)
def test_a_schedule_free_optimizer_is_validated_at_its_evaluation_point(name):
    tx, inner = SCHEDULE_FREE[name]
    model, twin, x = blocks(4, pack=True), blocks(4, pack=False), inputs()
    values = ls.parameters(twin)
    state, update = tx.init(values), jax.jit(tx.update)
    for _ in range(4):
        updates, state = update(ls.parameters(jax.grad(square)(twin, x)), state, values)
        values = optax.apply_updates(values, updates)
        ls.assign(twin, values)
    point = optax.contrib.schedule_free_eval_params(inner(state), values)
    ls.assign(twin, point)

    optimizer = ls.Optimizer(model, tx)
    history = ls.fit(model, square, (x,), optimizer, epochs=4, validation=(x,))
    assert history["val_loss"][-1] == pytest.approx(float(square(twin, x)), rel=1e-5)
    assert_close(ls.parameters(optimizer.averaged(model)), point)
    assert_close(ls.parameters(model), values)


class ByTrain(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x, train=True):
        return self.gain * x + 10 * train


class ByDeterministic(ByTrain):
    def __call__(self, x, *, deterministic=False):
        return super().__call__(x, not deterministic)


class Around(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([ByTrain()] * 2)

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


@pytest.mark.parametrize("make", [ByTrain, ByDeterministic, Around, lambda: ls.Sequential(ByTrain())])
def test_a_mode_that_a_call_leaves_out_is_eval(make):
    model, x = make(), jnp.ones((4, 1))

    def loss_fn(model, x):
        return model(x).mean()

    assert (ls.predict(model, x) == 1).all()
    assert ls.evaluate(model, loss_fn, (x,)) == {"loss": 1}
    history = ls.fit(model, loss_fn, (x,), optax.sgd(0.0), validation=(x,))
    assert history["loss"][0] >= 11
    assert history["val_loss"][0] == 1


def test_predict_supplies_a_mode_that_has_no_default():
    class Required(ByTrain):
        def __call__(self, x, *, train):
            return super().__call__(x, train)

    assert (ls.predict(Required(), jnp.ones((4, 1))) == 1).all()


def test_predict_follows_a_mode_that_it_is_given():
    assert (ls.predict(ByTrain(), jnp.ones((4, 1)), train=True) == 11).all()


@pytest.mark.parametrize("call", [lambda model, x: model(x, train=True), lambda model, x: model(x, True)])
def test_a_loss_that_always_trains_is_not_validated(call):
    model, x = ByTrain(), jnp.ones((4, 1))
    with pytest.raises(ls.UsageError, match="the model is called with train=True"):
        ls.fit(model, lambda model, x: call(model, x).mean(), (x,), optax.sgd(0.1), validation=(x,))
    assert model.gain[...] == 1


def test_a_loss_is_told_whether_it_trains():
    model, x = ByTrain(), jnp.ones((4, 1))

    def loss_fn(model, x, *, train):
        return model(x, train=train).mean()

    history = ls.fit(model, loss_fn, (x,), optax.sgd(0.0), validation=(x,))
    assert (history["loss"][0], history["val_loss"][0]) == (11, 1)
    assert ls.evaluate(model, loss_fn, (x,)) == {"loss": 1}
