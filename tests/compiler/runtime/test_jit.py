import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import layerseq as ls
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    compilations,
    inputs,
    linear,
    square,
    train_step,
)


def write_numpy(model):
    model[2].linear.kernel.set_value(np.eye(4, dtype=np.float32))


CHANGES = {
    "weight": lambda m: m[2].linear.kernel.__setitem__(..., jnp.eye(4)),
    "numpy weight": write_numpy,
    "dtype of one row": lambda m: m[2].linear.bias.set_value(jnp.ones(4, jnp.float16)),
    "eval": lambda m: m.eval(),
    "attribute": lambda m: setattr(m[1], "activation", jnp.sin),
    "rate": lambda m: setattr(m[1].dropout, "rate", 0.9),
    "variable": lambda m: setattr(m[1].linear, "bias", nnx.Param(jnp.ones(4))),
    "edit": lambda m: m.insert(2, linear()),
    "freeze": lambda m: ls.freeze(m[3]),
    "nnx.update": lambda m: nnx.update(m, jax.tree.map(lambda v: v / 2, nnx.state(m, nnx.Param))),
}
STEP = ls.jit(train_step)


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_sees_what_the_user_changed(name):
    results = []
    for step in (STEP, train_step):
        model = blocks(5, dropout=0.3)
        optimizer = ls.Optimizer(model, optax.sgd(0.1))
        step(model, optimizer, inputs())
        CHANGES[name](model)
        results.append((step(model, optimizer, inputs()), nnx.state(model)))
    assert_close(*results)


def test_a_numpy_weight_changed_in_place_is_seen():
    model, loss = blocks(5), ls.jit(square)
    write_numpy(model)
    loss(model, inputs())
    model[2].linear.kernel.get_value()[0, 0] = 5
    assert_close(loss(model, inputs()), square(model, inputs()))


def test_arrays_taken_earlier_stay_readable():
    model = blocks(5)
    optimizer, taken, copies = ls.Optimizer(model, optax.adam(0.1)), [], []
    for run in (STEP, STEP, lambda m, o, x: ls.fit(m, square, (x,), o), STEP):
        taken.append(jax.tree.leaves((model, optimizer)))
        copies.append(arrays(taken[-1]))
        run(model, optimizer, inputs())
    assert_same_bits(taken, copies)


def test_the_same_architecture_with_another_seed_compiles_nothing():
    def build(seed):
        model = blocks(5, seed, activation=lambda x: 2 * jnp.tanh(x))
        model.append(lambda x: x / 2)
        return model, ls.Optimizer(model, optax.adam(0.1)), inputs()

    STEP(*build(0))
    arguments, twin = build(1), build(1)
    with compilations() as compiled:
        loss = STEP(*arguments)
    assert not compiled
    assert_close(loss, train_step(*twin))


def test_static_arguments(capsys):
    @ls.jit(static_argnames="power")
    def function(x, power, mode, flag, nothing, then, scale):
        print(type(power).__name__)
        return then(x**power) * scale if mode == "on" and flag and nothing is None else x

    assert [function(3, 2, "on", True, None, jnp.negative, scale) for scale in (1, 2)] == [-9, -18]
    assert function(3, power=2.0, mode="off", flag=True, nothing=None, then=jnp.negative, scale=1) == 3
    function(3, 2.0, "on", True, None, jnp.negative, 1)
    assert capsys.readouterr().out.split() == ["int", "float", "float"]
    with pytest.raises(ValueError, match="static_argnames has"):
        ls.jit(lambda x: x, static_argnames=["typo"])


def test_a_closed_over_model_is_current_and_trainable():
    model, twin = blocks(4), blocks(4)
    optimizer, plain = ls.Optimizer(model, optax.sgd(0.1)), ls.Optimizer(twin, optax.sgd(0.1))
    step = ls.jit(lambda x: train_step(model, optimizer, x))
    for _ in range(3):
        assert_close(step(inputs()), train_step(twin, plain, inputs()))
    assert_close(model, twin)


def test_a_changed_configuration_object_is_seen():
    @dataclasses.dataclass
    class Config:
        scale: float

    config = Config(1.0)
    model, loss = ls.Sequential(lambda x: x * config.scale), ls.jit(square)
    assert loss(model, 1.0) == 1
    config.scale = 3.0
    assert loss(model, 1.0) == 9


def test_a_changed_setting_of_a_callable_object_is_seen():
    class Scale:
        def set(self, scale):
            self.scale = scale

        def __call__(self, x):
            return x * self.scale

    model, loss = ls.Sequential(Scale()), ls.jit(square)
    for scale in (2.0, 3.0):
        model[0].set(scale)
        assert loss(model, 1.0) == scale**2


def test_modules_can_be_made_returned_and_changed():
    @ls.jit
    def function(model):
        model.extra = nnx.Param(model.bias[...] + 1)
        return model, linear(3)

    model = linear()
    same, made = function(model)
    assert same is model
    assert_close((model.extra[...], nnx.state(made)), (model.bias[...] + 1, nnx.state(linear(3))))


def test_as_a_method_and_under_other_transforms():
    class Net(nnx.Module):
        def __init__(self):
            self.body = blocks(4)

        @ls.jit
        def __call__(self, x):
            return self.body(x)

    net = Net()
    assert_close(jax.vmap(net)(inputs()), net.body(inputs()))
    assert_close(ls.jit(ls.grad(square))(net, inputs()), ls.grad(square)(net.body, inputs()))
    assert_close(nnx.grad(square)(net, inputs()), nnx.grad(square)(net.body, inputs()))


def test_a_compiled_function_does_not_keep_models_alive():
    model = blocks(5)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    STEP(model, optimizer, inputs())
    references = [weakref.ref(item) for item in (model, optimizer, model[0], model[0].linear.kernel[...])]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_an_exception_while_tracing_changes_nothing():
    def failing(model, optimizer, x):
        train_step(model, optimizer, x)
        raise KeyError("stop")

    model = blocks(5, dropout=0.5)
    before = arrays(model)
    with pytest.raises(KeyError):
        ls.jit(failing)(model, ls.Optimizer(model, optax.adam(0.1)), inputs())
    assert_same_bits(model, before)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_of_parameters_are_kept(axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    spec = PartitionSpec(None, "x") if axis_type is AxisType.Auto else PartitionSpec()
    model, twin = blocks(5), blocks(5)
    for block in model:
        block.linear.kernel.set_value(jax.device_put(block.linear.kernel[...], NamedSharding(mesh, spec)))
        block.linear.bias.set_value(
            jax.device_put(block.linear.bias[...], NamedSharding(mesh, PartitionSpec()))
        )
    optimizer, plain = ls.Optimizer(model, optax.adam(0.01)), ls.Optimizer(twin, optax.adam(0.01))
    for run in (STEP, STEP, lambda m, o, x: ls.fit(m, square, (x,), o)):
        run(model, optimizer, inputs())
        STEP(twin, plain, inputs())
        assert all(
            b.linear.kernel[...].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2) for b in model
        )
        assert all(b.linear.bias[...].sharding.is_fully_replicated for b in model)
    assert_close(model, twin)
