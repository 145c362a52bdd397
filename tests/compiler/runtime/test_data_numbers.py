"""A Python number that a module marks with `nnx.data` is an argument of the program."""

import contextlib

import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_close, compilations, inputs, linear, square, train_step

TEMPERATURES = [2.0, 1.5, 1.25, 0.5]


class Tempered(nnx.Module):
    def __init__(self, seed):
        self.linear = linear(seed)
        self.temperature = nnx.data(3.0)
        self.shift = nnx.data(0)
        self.sizes = nnx.List([-1, 4])

    def __call__(self, x):
        print("traced")
        return self.linear(x.reshape(*self.sizes)) / self.temperature + self.shift


def build(depth):
    model = ls.Sequential([Tempered(seed) for seed in range(depth)], pack=True)
    return model, ls.Optimizer(model, optax.sgd(0.01))


def anneal(model, number):
    for position, layer in enumerate(model):
        layer.temperature = TEMPERATURES[number] + position
        layer.shift = number


def weights(model):
    return arrays(dict(ls.parameters(model)))


def by_plain_steps(depth):
    model, optimizer = build(depth)
    for number in range(len(TEMPERATURES)):
        anneal(model, number)
        train_step(model, optimizer, inputs())
    return weights(model)


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("is_held", [False, True])
def test_annealing_between_steps_traces_once(is_held, depth, capsys):
    (model, optimizer), step, x = build(depth), ls.jit(train_step), inputs()
    with ls.hold(model, optimizer) if is_held else contextlib.nullcontext():
        for number in range(len(TEMPERATURES)):
            anneal(model, number)
            with compilations() as compiled:
                step(model, optimizer, x)
            assert bool(capsys.readouterr().out) == (number == 0)
            assert number == 0 or not compiled
    assert (type(model[0].temperature), type(model[0].shift)) == (float, int)
    assert_close(weights(model), by_plain_steps(depth))


@pytest.mark.parametrize("depth", [1, 4])
def test_annealing_in_a_callback_traces_once(depth, capsys):
    (model, optimizer), outputs = build(depth), []

    def callback(*_):
        outputs.append(capsys.readouterr().out)
        anneal(model, len(outputs) % len(TEMPERATURES))

    anneal(model, 0)
    ls.fit(model, square, (inputs(),), optimizer, epochs=4, callbacks=[callback])
    assert list(map(bool, outputs)) == [True, False, False, False]
    assert (type(model[0].temperature), type(model[0].shift)) == (float, int)
    assert_close(weights(model), by_plain_steps(depth))


def test_a_step_may_write_the_number():
    layer = Tempered(0)
    cool = ls.jit(lambda layer: setattr(layer, "temperature", layer.temperature / 2))
    for _ in range(3):
        cool(layer)
    assert layer.temperature == 3 / 8
    assert type(layer.shift) is int


def test_eager_steps_ensembles_and_resumed_runs_leave_it_a_number(tmp_path):
    models = [build(4)[0] for _ in range(2)]
    train_step(models[0], ls.Optimizer(models[0], optax.sgd(0.01)), inputs())
    anneal(models[1], 1)
    twin = nnx.clone(models[1])
    ls.fit_ensemble(models, square, (inputs(),), optax.sgd(0.01), epochs=2)
    for epochs in (1, 2):
        ls.fit(twin, square, (inputs(),), optax.sgd(0.01), epochs=epochs, checkpoint=tmp_path / "run")
    assert {type(layer.temperature) for model in (*models, twin) for layer in model} == {float}
    assert_close(weights(models[1]), weights(twin))
