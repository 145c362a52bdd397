"""Weights that only a function leads to are refused wherever they would be left out."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_close, assert_same_bits, inputs, linear, square

SGD = optax.sgd(0.1)
WRAPPERS = {
    "lambda": lambda layer: lambda x: layer(x),
    "default": lambda layer: lambda x, layer=layer: layer(x),
    "partial": lambda layer: functools.partial(lambda gain, x: gain * layer(x), 2.0),
    "method": lambda layer: layer.__call__,
    "list": lambda layer: (lambda layers: lambda x: layers[0](x))([layer]),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def step(model, optimizer, loss=square):
    optimizer.update(model, ls.grad(loss)(model, inputs()))


@each_wrapper
def test_an_optimizer_refuses_a_layer_without_a_path_until_it_is_frozen(wrap):
    inner = linear(1)
    model = ls.Sequential(linear(), wrap(inner))
    with pytest.raises(ls.StructureError, match=r"'1' .* a Linear that has no path.*never train.*ls\.freeze"):
        ls.Optimizer(model, SGD)
    ls.freeze(inner)
    optimizer = ls.Optimizer(model, SGD)
    step(model, optimizer)
    ls.unfreeze(inner)
    with pytest.raises(ls.StructureError, match="no path"):
        step(model, optimizer)


@each_wrapper
@pytest.mark.filterwarnings("ignore:.*into=")
def test_save_refuses_a_layer_without_a_path_until_it_is_frozen(wrap, tmp_path):
    inner = linear(1)
    model = ls.Sequential(linear(), wrap(inner))
    with pytest.raises(ls.StructureError, match=r"'model/1' .*not be saved"):
        ls.save(tmp_path / "file", {"model": model})
    assert not list(tmp_path.iterdir())
    ls.save(tmp_path / "beside", (model, inner))
    ls.freeze(inner)
    ls.save(tmp_path / "file", model)


@pytest.mark.parametrize("run", [step, ls.jit(step), lambda m, o: ls.fit(m, square, (inputs(),), o)])
@pytest.mark.parametrize("place", ["layer", "attribute"])
def test_an_edit_that_adds_such_a_layer_is_refused_and_changes_nothing(run, place):
    model, inner = ls.Sequential(linear()), linear(1)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    run(model, optimizer)
    if place == "layer":
        model.append(lambda x: inner(x))
    else:
        model[0].dot_general = lambda x, *_, **__: inner(x)
    before = arrays(model), arrays(optimizer)
    with pytest.raises(ls.StructureError, match="no path"):
        run(model, optimizer)
    assert_same_bits((arrays(model), arrays(optimizer)), before)


@each_wrapper
def test_a_layer_that_also_has_a_path_trains_by_both_uses(wrap):
    tied, twin = linear(), linear()
    model = ls.Sequential(tied, wrap(tied))
    gradient = nnx.grad(lambda twin: square(lambda x: wrap(twin)(twin(x)), inputs()))(twin)
    step(model, ls.Optimizer(model, SGD))
    assert_close(tied.kernel[...], twin.kernel[...] - 0.1 * gradient["kernel"][...])


def test_a_part_may_read_a_setting_of_the_whole_but_not_call_its_layers():
    class Whole(nnx.Module):
        def __init__(self):
            self.gain, self.body = 2.0, linear()
            self.scaled = ls.Sequential(linear(1), lambda x: self.gain * x)
            self.calling = ls.Sequential(linear(2), lambda x: self.body(x))

    whole = Whole()
    ls.Optimizer(whole, SGD), ls.Optimizer(whole.scaled, SGD)
    with pytest.raises(ls.StructureError, match="no path"):
        ls.Optimizer(whole.calling, SGD)


def test_a_layer_that_the_filter_leaves_out_needs_no_path():
    base = linear()
    model = ls.Parallel(lambda x: base(x), nnx.LoRA(4, 2, 4, rngs=nnx.Rngs(0)), merge=ls.add)
    step(model, ls.Optimizer(model, SGD, wrt=nnx.LoRAParam))
    assert model[1].lora_b[...].any()


def test_the_data_that_a_lambda_names_is_not_read():
    class Example:
        reads = 0

        def __getattribute__(self, name):
            Example.reads += name == "__class__"
            return object.__getattribute__(self, name)

    data = [Example() for _ in range(100_000)]
    ls.Optimizer(ls.Sequential(linear(), lambda x: x * len(data)), SGD)
    assert Example.reads < 10_000


def test_a_teacher_in_the_closure_of_the_loss_is_a_constant():
    student, teacher = linear(0), linear(1)
    history = ls.fit(student, lambda m, x: jnp.mean((m(x) - teacher(x)) ** 2), (inputs(),), SGD, epochs=3)
    assert np.all(np.diff(history["loss"]) < 0)
    assert_same_bits(teacher, linear(1))


@pytest.mark.parametrize("part", [0, slice(1)], ids=["submodule", "slice"])
@pytest.mark.parametrize("way_on", ["freeze", "sync"])
def test_an_optimizer_does_not_shrink_to_the_module_that_it_is_given(part, way_on):
    both = ls.Sequential(linear(0), linear(1))
    first, second = both[part], both[1]
    optimizer = ls.Optimizer(both, optax.adam(0.1))

    def loss(model, x):
        return square(second, model(x))

    for run in (lambda: step(first, optimizer, loss), lambda: ls.fit(first, loss, (inputs(),), optimizer)):
        with pytest.raises(ls.StructureError, match=r"has '1/bias'.*never train.*sync"):
            run()
    assert optimizer.state_of("1/bias")["0/count"] == 0
    assert_same_bits(both[0], linear(0))
    if way_on == "freeze":
        ls.freeze(second)
    else:
        optimizer.sync(first)
    step(first, optimizer, loss)
    assert not np.array_equal(both[0].bias[...], linear(0).bias[...])


def test_a_new_list_without_some_layers_needs_sync():
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    step(model, optimizer)
    with pytest.raises(ls.StructureError, match="'1/bias'"):
        step(model[:1], optimizer)
    optimizer.sync(shorter := model[:1])
    step(shorter, optimizer)
    assert optimizer.state_of("0/bias")["0/count"] == 2


class Gain(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(np.ones((), "float32"))


PLANS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda pairs: dict(enumerate(pairs)).values(),
    "nested": lambda pairs: [[tuple(pairs)] * 300] * 300,
    "objects": lambda pairs: np.fromiter(pairs, object),
}


def pairs_in(plan):
    return plan[0][0] if len(plan) == 300 and isinstance(plan[0], list) else plan


def planned(gains, kind):
    """A plan in which the modules come after 300 entries of plain data, and a function that follows it."""
    plan = PLANS[kind]([(None, 0.0)] * 300 + [(gain, 1.0 + number) for number, gain in enumerate(gains)])
    return lambda: sum(scale * gain.gain[...] for gain, scale in pairs_in(plan) if gain is not None)


@pytest.mark.parametrize("kind", ["list", "tuple", "nested"])
@pytest.mark.parametrize("place", ["model", "argument"])
def test_a_long_list_that_leads_to_the_models_layers_passes_their_gradients(place, kind):
    model = nnx.Dict(gains=nnx.List([Gain(), Gain()]))
    follow = planned(model.gains, kind)
    if place == "model":
        model.gains[0].follow = follow
        tangent = ls.grad(lambda model: model.gains[0].follow())(model)
    else:
        tangent = ls.grad(lambda model, follow: follow())(model, follow)
    assert (list(tangent.values()), tangent.unused) == ([1, 2], set())


@pytest.mark.parametrize("kind", ["dict", "objects"])
def test_a_long_container_that_no_gradient_can_pass_is_refused_as_a_short_one_is(kind):
    model = nnx.Dict(gains=nnx.List([Gain(), Gain()]))
    model.gains[0].follow = planned(model.gains, kind)
    with pytest.raises(ls.UsageError, match="no gradient can pass"):
        ls.grad(lambda model: model.gains[0].follow())(model)


@pytest.mark.parametrize("kind", PLANS)
def test_a_layer_without_a_path_is_found_in_a_long_list(kind):
    follow = planned([Gain()], kind)
    with pytest.raises(ls.StructureError, match="has no path"):
        ls.Optimizer(ls.Sequential(linear(), lambda x: x * follow()), SGD)


def test_a_loss_that_reaches_the_model_only_through_a_long_list_of_its_own_is_refused():
    model = nnx.Dict(gains=nnx.List([Gain()]))
    follow = planned(model.gains, "list")
    with pytest.raises(ls.UsageError, match="closes over 'gains/0/gain'"):
        ls.Optimizer(model, SGD).update(model, ls.grad(lambda model: follow())(model))
