"""Whatever a compiled function can reach is read as it is now."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import importlib
import os
import random
import sys
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    ROOT,
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    run_python,
    square,
)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


class Equal:
    """Its own `==` says that nothing ever changes."""

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Settings(dict):
    pass


def attribute_of(holder):
    return lambda: holder.value, functools.partial(setattr, holder, "value")


def item_of(holder, key):
    return lambda: holder[key], functools.partial(holder.__setitem__, key)


def in_a_cell():
    value = None

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


def in_a_default():
    def read(value=None):
        return value

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_a_method():
    class Holder:
        pass

    holder = Holder()
    return lambda: holder.read(), lambda new: setattr(Holder, "read", lambda self: new)


def in_a_generator(make):
    holder = [make(0)]

    def read():
        return round(__import__("copy").deepcopy(holder[0]).random(), 3)

    def write(new):
        holder[0].random()

    return read, write


def in_the_environment():
    return lambda: float(os.environ["LAYERSEQ_TEST"]), lambda new: os.environ.update(LAYERSEQ_TEST=str(new))


def in_a_context():
    variable = contextvars.ContextVar("value")
    return lambda: variable.get(), variable.set


PLACES = {
    "argparse": lambda: attribute_of(argparse.Namespace()),
    "slots": lambda: attribute_of(Slotted(0)),
    "own ==": lambda: attribute_of(Equal()),
    "class": lambda: attribute_of(type("Holder", (), {})),
    "module": lambda: attribute_of(types.ModuleType("settings")),
    "thread": lambda: attribute_of(threading.local()),
    "function": lambda: attribute_of(lambda: None),
    "dict subclass": lambda: item_of(Settings(), "value"),
    "long list": lambda: item_of([0.0] * 1000, 999),
    "deque": lambda: item_of(collections.deque([0.0]), 0),
    "large array": lambda: item_of(np.zeros(100_000, np.float32), 54_321),
    "cell": in_a_cell,
    "default": in_a_default,
    "method": in_a_method,
    "environment": in_the_environment,
    "context": in_a_context,
    "numpy generator": lambda: in_a_generator(np.random.default_rng),
    "python generator": lambda: in_a_generator(random.Random),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_setting_is_seen_by_jit_by_fit_and_by_an_eager_update(place):
    read, write = PLACES[place]()
    function, model = ls.jit(lambda: jnp.float32(read())), linear()
    optimizer = ls.Optimizer(model, optax.sgd(lambda count: read()))
    for value in (1.0, 2.0):
        write(value)
        history = ls.fit(linear(), lambda m, x: (m.bias[0], {"value": read()}), (np.ones(1),), optax.sgd(0.1))
        model.bias[...] = jnp.zeros(4)
        optimizer.update(model, {"bias": -jnp.ones(4), "kernel": jnp.zeros((4, 4))})
        np.testing.assert_allclose([function(), history["value"][0], model.bias[0]], read(), 1e-6)


def test_a_setting_is_seen_when_a_callback_or_the_data_source_changes_it():
    settings = argparse.Namespace(value=0)

    def data():
        for settings.value in (1, 2):
            yield (np.ones(1),)

    def loss(model, x):
        return model.bias[0], {"value": settings.value}

    callback = lambda epoch, *_: setattr(settings, "value", epoch + 1)  # noqa: E731
    assert ls.fit(linear(), loss, (np.ones(1),), optax.sgd(0.1), epochs=3, callbacks=[callback])[
        "value"
    ].tolist() == [0, 1, 2]
    assert ls.fit(linear(), loss, data(), optax.sgd(0.1))["value"].tolist() == [1, 2]


class Trainer:
    def __init__(self, model):
        self.model = model

    @ls.jit
    def predict(self, x):
        return self.model(x)


def with_rule(model):
    function = jax.custom_jvp(lambda x: model(x))
    function.defjvps(lambda tangent, *_: tangent)
    return function


ROUTES = {
    "self": lambda model: Trainer(model).predict,
    "ls.jit": lambda model: ls.jit(lambda x: model(x)),
    "jax.jit": lambda model: jax.jit(lambda x: model(x)),
    "jax.checkpoint": jax.checkpoint,
    "cond": lambda model: lambda x: jax.lax.cond(x[0, 0] > -9, model, jnp.sin, x),
    "nnx.vmap": lambda model: nnx.vmap(lambda x: model(x)),
    "custom_jvp": with_rule,
    "Partial": lambda model: jax.tree_util.Partial(lambda model, x: model(x), model),
    "deque": lambda model: functools.partial(lambda queue, x: queue[0](x), collections.deque([model])),
    "weak reference": lambda model: functools.partial(lambda ref, x: ref()(x), weakref.ref(model)),
    "Variables": lambda model: functools.partial(
        lambda k, b, x: x @ k[...] + b[...], model.kernel, model.bias
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_module_is_current_however_it_is_reached(route):
    model = linear()
    inner = ROUTES[route](model)
    inner(inputs())  # Whatever cache it has now holds the first weights.
    function = ls.jit(lambda x: inner(x))
    for _ in range(2):
        model.kernel[...] += 1
        assert_close(function(inputs()), model(inputs()))


def test_variables_states_and_graph_definitions_as_arguments_and_in_closures():
    model, count = linear(), nnx.Variable(jnp.zeros(()))
    definition, state = nnx.split(model)

    @ls.jit
    def function(state, count, x):
        count[...] += 1
        return nnx.merge(definition, state)(x)

    for _ in range(2):
        assert_close(function(state, count, inputs()), model(inputs()))
    assert count[...] == 2
    assert_close(ls.jit(lambda x: nnx.merge(definition, state)(x))(inputs()), model(inputs()))


@pytest.mark.parametrize("way", ["grad", "jit", "fit"])
def test_state_that_the_loss_closes_over_advances(way):
    def build():
        rngs, critic = nnx.Rngs(0), blocks(2, dropout=0.5)
        return rngs, critic, lambda model, x: square(critic, model(x + jax.random.normal(rngs(), x.shape)))

    (rngs, critic, loss), (plain_rngs, plain_critic, plain), model = build(), build(), linear()
    if way == "fit":
        losses = ls.fit(model, loss, (inputs(),), optax.sgd(0.0), epochs=3)["loss"]
    else:
        function = ls.jit(ls.value_and_grad(loss)) if way == "jit" else ls.value_and_grad(loss)
        losses = np.array([function(model, inputs())[0] for _ in range(3)])
    assert_close(losses, np.array([plain(model, inputs()) for _ in range(3)]))
    assert_same_bits((arrays(rngs), arrays(critic)), (arrays(plain_rngs), arrays(plain_critic)))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_the_closed_over_model_is_a_constant_but_a_layer_that_ties_to_it_is_not(wrap):
    first, x = linear(), inputs()
    model = ls.Sequential(first, lambda h: h @ first.kernel[...].T)
    tangent = wrap(ls.grad(lambda m: (m(x) * model(x)).sum()))(model)
    expected = jax.grad(lambda k: ((x @ k + first.bias[...]) @ k.T * model(x)).sum())(first.kernel[...])
    assert_close(tangent["0/kernel"], expected)


def test_an_array_that_is_put_in_a_python_object_gets_its_value():
    log, keys = [], Slotted(jax.random.key(0))

    def function(x):
        keys.value, key = jax.random.split(keys.value)
        log.append(x.sum())
        return jax.random.normal(key)

    compiled = ls.jit(function)
    drawn = [compiled(inputs(seed=seed)) for seed in range(3)]
    keys.value = jax.random.key(0)
    assert_close(drawn, [function(inputs(seed=seed)) for seed in range(3)])
    assert_close(log[:3], log[3:])


@pytest.mark.parametrize("wrap", [ls.jit, nnx.jit, lambda f: ls.jit(lambda m: ls.value_and_grad(f)(m)[0])])
def test_a_dict_that_layers_add_to_survives_remat(wrap):
    def add(x, aux):
        aux["total"] += x.sum()
        return 2 * x

    def function(model):
        aux = {"total": 0.0}
        return model(jnp.ones(2), aux=aux).sum() + aux["total"]

    assert wrap(function)(ls.Sequential([add] * 5, remat="sqrt")) == 64 + 62


def test_each_call_returns_objects_of_its_own():
    function = ls.jit(lambda x: ({}, [], Slotted(x), types.SimpleNamespace(names=[])))
    first = function(1.0)
    first[0]["a"], first[3].other = 1, 1
    first[1].append(1), first[3].names.append(1)
    assert function(2.0) == ({}, [], Slotted(2.0), types.SimpleNamespace(names=[]))


def test_a_list_that_layers_share_stays_shared():
    class Noting(nnx.Module):
        def __init__(self, seen):
            self.seen = seen

        def __call__(self, x):
            self.seen.append(1)
            return x * len(self.seen)

    seen, function = [], ls.jit(lambda model: model(1.0))
    model = ls.Sequential(Noting(seen), Noting(seen))
    assert [function(model), function(model), len(seen)] == [1 * 2, 3 * 4, 4]


def test_a_like_function_calls_back_its_own_closure():
    def make():
        seen = []
        return seen, ls.jit(lambda x: jax.debug.callback(lambda x: seen.append(int(x)), x))

    (first, one), (second, other) = make(), make()
    one(1), other(2), jax.effects_barrier()
    assert (first, second) == ([1], [2])


INSTALLED = """
import dataclasses
from flax import nnx
import layerseq as ls

teacher = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

@dataclasses.dataclass
class Config:
    scale: float

class Layer(nnx.Module):
    def __init__(self):
        self.config = Config(1.0)

    def __call__(self, x):
        return teacher(x) * self.config.scale
"""


def test_the_folder_that_a_package_lies_in_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "installed.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    installed = importlib.import_module("installed")
    try:
        model, function = installed.Layer(), ls.jit(square)
        for model.config.scale in (2.0, 3.0):
            installed.teacher.kernel[...] += 1
            assert_close(function(model, inputs()), square(model, inputs()))
        ls.save(tmp_path / "layer", model)
        assert ls.load(tmp_path / "layer", allow=[installed.Layer, installed.Config]).config.scale == 3
    finally:
        del sys.modules["installed"]


def test_jax_in_another_folder_is_packed(tmp_path):
    (tmp_path / "jax").symlink_to(os.path.dirname(jax.__file__))
    code = f"""
import sys
sys.path[:0] = [{str(tmp_path)!r}, {str(ROOT)!r}]
from tests.helpers import *
print("site-packages" in jax.__file__, products(square, blocks(8, activation=nnx.gelu), inputs()))
"""
    assert run_python("-c", code).split()[-2:] == ["False", "1"]


def test_weights_that_would_never_train_are_named():
    with nnx.var_defaults(hijax=True):
        model = ls.Sequential(linear())
    for use in (ls.grad(square), ls.jit(square), lambda model, x: ls.Optimizer(model, optax.sgd(0.1))):
        with pytest.raises(ls.LayerseqError, match="hijax=True"):
            use(model, inputs())
    equinox = pytest.importorskip("equinox")
    model = ls.Sequential(linear(), equinox.nn.Linear(4, 4, key=jax.random.key(0)))
    with pytest.raises(ls.LayerseqError, match=r"'1' \(Linear\) is an Equinox module"):
        ls.Optimizer(model, optax.sgd(0.1))


def test_fit_under_disable_jit_runs_python_on_values():
    seen, model, twin = [], blocks(4, dropout=0.5), blocks(4, dropout=0.5)
    with jax.disable_jit():
        ls.fit(
            model,
            lambda m, x: (seen.append(float(x[0, 0])), square(m, x))[1],
            (inputs(),),
            optax.sgd(0.1),
            epochs=2,
        )
    ls.fit(twin, square, (inputs(),), optax.sgd(0.1), epochs=2)
    assert seen == [float(inputs()[0, 0])] * 2
    assert_close(model, twin)


def test_fit_under_debug_nans_names_the_operation_and_keeps_the_last_step():
    loss = lambda model, x: jnp.log(x).sum() * square(model, x)  # noqa: E731
    model, twin, x = blocks(4), blocks(4), np.repeat([1.0, 1.1, 1.2, -1.0], 4).reshape(4, 4)
    options = {"batch_size": 1, "shuffle": False}
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        ls.fit(model, loss, (x,), optax.sgd(0.1), **options)
    ls.fit(twin, loss, (x[:3],), optax.sgd(0.1), **options)
    assert_close(model, twin)


@pytest.mark.parametrize("switch", [jax.checking_leaks, functools.partial(jax.debug_key_reuse, True)])
def test_jaxs_checks_find_nothing_in_fit(switch):
    model, twin = blocks(4, dropout=0.5), blocks(4, dropout=0.5)
    with switch():
        ls.fit(model, square, (inputs(),), optax.adam(0.1), epochs=2, validation=(inputs(),))
        losses = [ls.jit(square)(model, inputs()) for _ in range(2)]
    ls.fit(twin, square, (inputs(),), optax.adam(0.1), epochs=2)
    assert_close(losses, [square(twin, inputs()) for _ in range(2)], 1e-4)


def test_jaxs_checks_still_find_the_users_faults():
    def reusing(model, x):
        key = jax.random.key(0)
        return square(model, x + jax.random.normal(key) + jax.random.normal(key))

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        ls.fit(linear(), reusing, (inputs(),), optax.sgd(0.1))


def test_a_lowered_call_can_be_compiled_and_called_and_a_forward_pass_exported():
    model = ls.Sequential(blocks(4), ls.Switch(linear(0), linear(1)))
    function = ls.jit(lambda x, index: model(x, index=index))
    assert_close(function.lower(inputs(), 0).compile()(inputs(), 1), model(inputs(), index=1))
    exported = jax.export.export(jax.jit(function))(inputs(), 0)
    assert_close(exported.call(inputs(), 1), model(inputs(), index=1))
    assert np.isnan(exported.call(inputs(), 2)).all()
