"""An optimizer trains exactly what it was given."""

import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    Siblings,
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    moments,
    square,
    train_step,
)

TX = optax.adam(0.05)
WAYS = {
    "eager": lambda m, o: [train_step(m, o, inputs()) for _ in range(3)],
    "jit": lambda m, o: [step(m, o, inputs()) for step in [ls.jit(train_step)] * 3],
    "closure": lambda m, o: [step(inputs()) for step in [ls.jit(lambda x: train_step(m, o, x))] * 3],
    "fit": lambda m, o: [ls.fit(m, square, (inputs(),), o, epochs=epochs) for epochs in (1, 2)],
}


def network():
    return ls.Sequential({"body": blocks(4), "head": linear()})


def head_by_optax():
    model = network()
    features, values = model["body"](inputs()), ls.parameters(model["head"])
    state = TX.init(values)
    for _ in range(3):
        gradient = nnx.grad(lambda v: jnp.mean((features @ v["kernel"] + v["bias"]) ** 2))(values)
        updates, state = TX.update(gradient, state)
        values = optax.apply_updates(values, updates)
    return values


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: ls.Optimizer(m["head"], TX),
        lambda m: ls.Optimizer(m[-1:], TX),
        lambda m: ls.Optimizer(m, TX, wrt=nnx.PathContains("head")),
    ],
    ids=["submodule", "slice", "filter"],
)
def test_only_the_part_trains(make, way):
    model = network()
    WAYS[way](model, make(model))
    assert_same_bits(model["body"], network()["body"])
    assert_close(ls.parameters(model["head"]), head_by_optax())


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("part", [lambda m: m["head"], lambda m: m[-1:]], ids=["submodule", "slice"])
def test_a_saved_optimizer_still_serves_its_part(part, into, tmp_path):
    def build():
        model = ls.Sequential({"body": linear(1), "head": linear()})
        return model, ls.Optimizer(part(model), TX)

    run = build()
    train_step(*run, inputs())
    ls.save(tmp_path / "run", run)
    loaded = ls.load(tmp_path / "run", **{"into": build()} if into else {"tx": TX})
    train_step(*run, inputs()), train_step(*loaded, inputs())
    assert_same_bits(loaded[0], run[0])


def test_two_optimizers_train_a_gan_in_one_module():
    def losses(gan, x):
        score = lambda x: gan.net_b(x).mean()  # noqa: E731
        return -score(gan.net_a(x)), score(gan.net_a(x)) - score(x)

    @ls.jit
    def step(gan, optimizers, x):
        for side, optimizer in enumerate(optimizers):
            optimizer.update(gan, ls.grad(lambda gan, side=side: losses(gan, x)[side])(gan))

    gan, twin = (Siblings(blocks(4, 0), blocks(4, 1)) for _ in range(2))
    optimizers = ls.Optimizer(gan.net_a, TX), ls.Optimizer(gan.net_b, TX)
    plain = [nnx.Optimizer(net, TX, wrt=nnx.Param) for net in (twin.net_a, twin.net_b)]
    for _ in range(2):
        step(gan, optimizers, inputs())
        for side, name in enumerate(("net_a", "net_b")):
            plain[side].update(
                getattr(twin, name), nnx.grad(lambda g, side=side: losses(g, inputs())[side])(twin)[name]
            )
    assert_close(gan, twin)


def test_a_call_that_only_reads_leaves_an_optimizers_state_alone():
    model = network()
    run = types.SimpleNamespace(optimizer=ls.Optimizer(model, TX), scale=2.0)
    train_step(model, run.optimizer, inputs())
    before = arrays(moments(run.optimizer, model))
    for other in (model["head"], ls.Sequential(model, linear(5)), nnx.clone(model)):
        ls.jit(lambda m: run.scale * square(m, inputs()))(other)
    assert_same_bits(moments(run.optimizer, model), before)


def test_training_that_can_move_nothing_is_refused_every_time():
    for _ in range(2):
        model = network()
        with pytest.raises(ValueError, match="matches no parameter"):
            train_step(model, ls.Optimizer(model, TX, wrt=nnx.LoRAParam), inputs())
        with pytest.raises(ls.UsageError, match="uses no parameter"):
            ls.fit(model, lambda _, x, model=model: square(model, x), (inputs(),), TX)
        ls.freeze(model)
        with pytest.raises(ls.UsageError, match="is frozen"):
            ls.fit(model, square, (inputs(),), TX)
        np.testing.assert_array_equal(model(inputs()), network()(inputs()))


def test_a_loss_that_calls_the_model_outside_is_refused_and_a_constant_one_is_not():
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model, TX)
    ls.freeze(model[0])
    with pytest.raises(ls.UsageError, match="closes over '1/bias'"):
        optimizer.update(model, ls.grad(lambda _: square(model, inputs()))(model))
    optimizer.update(model, ls.grad(lambda given: square(given[0], inputs()))(model))
    ls.unfreeze(model)
    optimizer.update(model, ls.grad(lambda _: inputs().sum())(model))
    assert_same_bits(model[1], linear(1))


@pytest.mark.filterwarnings("ignore:.*sow")
def test_a_model_that_sows_can_have_an_average_and_an_optimizer_for_a_part():
    class Sowing(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "mean", x.mean())
            return x

    model, x = ls.Sequential(linear(0), Sowing(), linear(1)), inputs()
    first, last = model[0].bias[...], model[2].bias[...]
    optimizer = ls.Optimizer(model[0], optax.sgd(0.1), ema=0.5)
    ls.fit(model, square, (x,), optimizer, validation=(x,))
    second = model[0].bias[...]
    ls.fit(model, square, (x,), optimizer, validation=(x,))
    assert_close(optimizer.averaged(model)[0].bias[...], (second + 2 * model[0].bias[...]) / 3)
    assert (model[0].bias[...] != first).all()
    assert (model[2].bias[...] == last).all()
