"""A trace belongs to its function and its modules, and nothing outlives them."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import blocks, compilations, inputs, linear, square, train_step

SHARED = ls.jit(lambda function, *args: function(*args))


def gain_in(path):
    return float(path.read_text())


class Reading(nnx.Module):
    def __init__(self, path):
        self.path = path

    def __call__(self, x):
        return x * gain_in(self.path)


def scaled(path, x):
    return x * gain_in(path)


NEW = {
    "function": lambda path: ls.jit(lambda x: x * gain_in(path))(1.0),
    "wrapper": lambda path: ls.jit(scaled)(path, 1.0),
    "argument": lambda path: SHARED(lambda x: x * gain_in(path), 1.0),
    "partial": lambda path: SHARED(functools.partial(scaled, path), 1.0),
    "model": lambda path: SHARED(ls.Sequential(Reading(path)), 1.0),
    "predict": lambda path: ls.predict(Reading(path), np.ones(1))[0],
    "fit": lambda path: ls.fit(
        linear(), lambda m, x: 0 * m.bias[0] + gain_in(path), (np.ones(1),), optax.sgd(1)
    )["loss"][0],
}


@pytest.mark.parametrize("new", NEW)
def test_each_run_of_a_sweep_reads_its_own_file_and_a_repeat_compiles_nothing(new, tmp_path):
    path, results = tmp_path / "gain", []
    for gain in (2.0, 3.0, 2.0):
        path.write_text(str(gain))
        gc.collect()
        with compilations() as compiled:
            results.append(float(NEW[new](path)))
    assert results == [2, 3, 2]
    assert not compiled


def test_new_slices_and_new_random_streams_are_not_traced_again(capsys):
    model, function = blocks(3), ls.jit(lambda part, rngs: (print("traced"), part(rngs.normal((4,))))[1])
    for seed in range(3):
        function(model[1:], nnx.Rngs(seed))
    assert capsys.readouterr().out == "traced\n"


def test_a_new_function_for_each_call_is_reported():
    model, step = linear(), ls.jit(lambda model, loss: loss(model))
    with pytest.warns(RuntimeWarning, match="new function or object each time") as warned:
        for _ in range(12):
            step(model, lambda model: model.bias[0])
    assert len(warned) == 1


def test_hundreds_of_shapes_are_each_traced_once(capsys):
    function = ls.jit(lambda x: print("traced"))
    for size in [*range(300)] * 2:
        function.lower(np.ones(size, np.float32))
    assert capsys.readouterr().out.count("traced") == 300


class Noisy(nnx.Module):
    def __init__(self):
        self.linear = linear()

    def __call__(self, x):
        jax.debug.callback(lambda _: self.linear, x)
        return self.linear(x)


class Cyclic(nnx.Module):
    def __init__(self):
        self.linear = linear()
        self.apply = lambda x: self.linear(x)

    def __call__(self, x):
        return self.apply(x)


STEP = ls.jit(square)
WAYS = {
    "jit": lambda model: STEP(model, inputs()),
    "fit": lambda model: ls.fit(model, square, (inputs(),), optax.adam(0.1), validation=(inputs(),)),
    "own step": lambda model: ls.jit(train_step)(model, ls.Optimizer(model, optax.adam(0.1)), inputs()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("build", [Noisy, Cyclic])
def test_a_dropped_model_is_freed_though_its_own_code_refers_to_it(build, way):
    model = build()
    WAYS[way](model)
    jax.effects_barrier()
    kernel = weakref.ref(model.linear.kernel[...])
    del model
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize("size", [4, 1 << 16])
@pytest.mark.parametrize("way", ["jit", "argument", "callback", "fit"])
def test_what_a_dropped_function_closed_over_is_freed(way, size):
    model = linear()

    def run():
        data = jnp.arange(size, dtype=float)

        def loss(model, x):
            if way == "callback":
                jax.debug.callback(lambda _: data, x)
            return square(model, x) * data[x.argmax() % 4]

        if way == "fit":
            ls.fit(model, loss, (inputs(),), optax.sgd(0.1))
        elif way == "argument":
            SHARED(loss, model, inputs())
        else:
            ls.jit(loss)(model, inputs())
        return weakref.ref(data)

    data = run()
    gc.collect()
    assert data() is None
