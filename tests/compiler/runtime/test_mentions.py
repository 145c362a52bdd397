"""What code names is watched, and what it does not name costs nothing."""

import dataclasses
import enum
import functools
import importlib
import operator
import pickle
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.graph.graph import Graph
from tests.helpers import assert_close, inputs, linear, square


def before_and_after(read, edit):
    function = ls.jit(lambda x: x * read())
    first = float(function(1.0))
    edit()
    return first, float(function(1.0))


@pytest.mark.parametrize(
    "holder", [types.SimpleNamespace, lambda: types.ModuleType("mine"), lambda: type("C", (), {})]
)
def test_a_new_attribute_and_one_with_a_computed_name_are_seen(holder):
    one, other, kind = holder(), holder(), "ce"
    assert before_and_after(
        lambda: one.gain if hasattr(one, "gain") else 1, lambda: setattr(one, "gain", 2)
    ) == (1, 2)
    other.ce_gain = 1
    assert before_and_after(lambda: getattr(other, f"{kind}_gain"), lambda: setattr(other, "ce_gain", 2)) == (
        1,
        2,
    )


def test_an_enums_method_a_mask_and_a_comparison_of_dataclasses_are_seen():
    class Task(enum.Enum):
        A = "a"

        def weight(self):
            return weights[self.value]

    @dataclasses.dataclass
    class Config:
        depth: int

    weights, task, masked, ours, usual = (
        {"a": 1},
        Task.A,
        np.ma.array([1.0, 4.0], mask=[0, 1]),
        Config(1),
        Config(1),
    )
    assert before_and_after(lambda: task.weight(), lambda: weights.update(a=2)) == (1, 2)
    assert before_and_after(lambda: float(masked.sum()), lambda: masked.mask.fill(False)) == (1, 5)
    assert before_and_after(lambda: float(ours == usual), lambda: setattr(ours, "depth", 2)) == (1, 0)


@pytest.mark.parametrize("name", ["colorsys", "grain"])
def test_a_users_package_with_a_famous_name_and_its_relative_imports_are_watched(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    (tmp_path / name / "values.py").write_text("GAIN = 1")
    (tmp_path / name / "__init__.py").write_text("def read():\n    from .values import GAIN\n    return GAIN")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, name, raising=False)
    try:
        read = importlib.import_module(name).read
        assert before_and_after(read, lambda: setattr(sys.modules[f"{name}.values"], "GAIN", 2)) == (1, 2)
    finally:
        del sys.modules[name], sys.modules[f"{name}.values"]


def test_an_attribute_that_only_a_framework_reads_is_watched():
    class Transformation:
        def init(self, parameters):
            return ()

        def update(self, gradients, state, parameters=None):
            return jax.tree.map(lambda gradient: -self.rate * gradient, gradients), state

    tx, model = Transformation(), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = ls.Optimizer(model, tx)
    for tx.rate in (1.0, 10.0):
        ls.fit(model, lambda model, x: model.bias[0], (np.ones(1),), optimizer)
    assert model.bias[0] == -11


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass])
def test_a_list_of_losses_and_a_count_that_the_step_never_reads_cause_no_trace(decorate, capsys):
    @decorate
    class Trainer:
        losses: list = None
        steps: int = 0

        @ls.jit
        def step(self, x):
            print("traced")
            self.last = x
            return self.gain * x

        def run(self):
            self.losses, self.gain = [], 2.0
            for self.steps in range(5):
                self.losses.append(self.double(1.0))

        @ls.jit
        def double(self, x):
            print("traced")
            return self.gain * x

    trainer = Trainer()
    trainer.run()
    assert capsys.readouterr().out == "traced\n"
    trainer.step(3.0)
    assert (trainer.last, trainer.losses, trainer.steps) == (3, [2] * 5, 4)


@pytest.mark.parametrize("container", [list, tuple, lambda pairs: dict(enumerate(pairs))])
def test_a_gradient_reads_none_of_a_dataset_and_jit_names_it_once(container):
    dataset = container((np.zeros(2), label) for label in range(20_000))

    def loss(model):
        return square(model, inputs()) / len(dataset)

    assert len(Graph(loss, skip_data=True).nodes) < 50
    model, function = linear(), ls.jit(loss)
    assert_close(ls.grad(loss)(model)["bias"], nnx.grad(loss)(model)["bias"][...])
    with pytest.warns(RuntimeWarning, match="refers to 'dataset'") as warned:
        function(model), function(linear())
    assert len(warned) == 1


def test_a_gradient_walks_no_plain_data_that_a_layer_names():
    dataset = [(np.zeros(2), label) for label in range(20_000)]
    assert len(Graph(ls.Sequential(lambda x: x / len(dataset)), skip_data=True).nodes) < 50


def test_an_array_that_a_loss_adds_to_a_long_log_gets_its_value():
    log, model = [0.0] * 1000, linear()
    loss, _ = ls.value_and_grad(lambda model: log.append(square(model, inputs())) or log[-1])(model)
    assert (len(log), float(log[-1])) == (1001, float(loss))


def test_a_librarys_code_is_not_walked():
    sympy = pytest.importorskip("sympy")
    expression = sympy.Rational(1, 2) * sympy.pi
    function = lambda x: x * float(sympy.N(expression))  # noqa: E731
    assert not [node for node in Graph(function).nodes if isinstance(node, type) or node is sympy.N]
    assert_close(ls.jit(function)(2.0), jnp.float32(np.pi))


class InOrder(nnx.Module):
    def __init__(self):
        self.stem, self.body, self.head = linear(0), linear(1), linear(2)

    def __call__(self, x):
        for layer in vars(self).values():
            x = layer(x) if isinstance(layer, nnx.Linear) else x
        return x


def test_a_module_that_goes_through_its_attributes_keeps_their_order(tmp_path):
    model, x, function = InOrder(), inputs(), ls.jit(square)
    ls.save(tmp_path / "model", model)
    results = [
        ls.value_and_grad(square)(model, x)[0],
        function(model, x),
        square(ls.load(tmp_path / "model", allow=[InOrder]), x),
    ]
    assert_close(results, [jnp.mean(model.head(model.body(model.stem(x))) ** 2)] * 3)
    vars(model)["stem"] = vars(model).pop("stem")
    assert_close(function(model, x), square(model, x))


DETOURS = {
    "reference": lambda layer: functools.partial(lambda weak, x: weak()(x), weakref.ref(layer)),
    "proxy": lambda layer: functools.partial(lambda weak, x: weak(x), weakref.proxy(layer)),
    "jax.jit": lambda layer: jax.jit(lambda x: layer(x)),
}


@pytest.mark.parametrize("detour", DETOURS)
def test_a_weight_that_no_gradient_can_reach_is_refused_if_it_is_used(detour):
    layer = linear()
    model, x = ls.Sequential(layer, DETOURS[detour](layer)), inputs()
    with pytest.raises(ls.UsageError, match="no gradient can pass"):
        ls.grad(square)(model, x)
    assert_close(
        ls.grad(lambda model: square(model[0], x))(model)["0/bias"], ls.grad(square)(layer, x)["bias"]
    )


def test_a_jitted_function_that_was_pickled_is_a_layer_like_any_other():
    cloudpickle = pytest.importorskip("cloudpickle")
    activation = pickle.loads(cloudpickle.dumps(jax.jit(lambda x: jnp.tanh(x))))
    model, twin = ls.Sequential(linear(), activation), ls.Sequential(linear(), jnp.tanh)
    for each in (model, twin):
        ls.fit(each, square, (inputs(),), optax.sgd(0.1))
    assert_close(ls.parameters(model), ls.parameters(twin))


@pytest.mark.parametrize("reader", [vars, dataclasses.asdict, operator.attrgetter("gain")])
def test_a_reader_of_attributes_counts_under_any_name(reader):
    config = dataclasses.make_dataclass("Config", ["gain"], namespace={"__module__": __name__})(1.0)
    read = lambda: jax.tree.leaves(reader(config))[0]  # noqa: E731
    assert before_and_after(read, lambda: setattr(config, "gain", 2.0)) == (1, 2)


def test_whether_an_attribute_exists_and_whether_namespaces_are_equal_is_seen():
    ours, usual, name = types.SimpleNamespace(a=1), types.SimpleNamespace(a=1), "b"
    assert before_and_after(lambda: float(ours == usual), lambda: setattr(ours, "a", 2)) == (1, 0)
    assert before_and_after(lambda: float(hasattr(ours, name)), lambda: setattr(ours, "b", 2)) == (0, 1)


def test_a_layer_under_a_flax_transform_trains_with_validation():
    class Recomputed(InOrder):
        @nnx.remat
        def __call__(self, x):
            return self.head(self.stem(x))

    model, twin = ls.Sequential(Recomputed()), ls.Sequential(linear(0), linear(2))
    histories = [
        ls.fit(each, square, (inputs(),), optax.sgd(0.1), epochs=3, validation=(inputs(),))
        for each in (model, twin)
    ]
    assert_close(*map(dict, histories))
