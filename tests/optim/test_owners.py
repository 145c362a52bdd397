"""State belongs to its Variable, and an optimizer to the module that it was built on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import Siblings, arrays, assert_close, assert_same_bits, inputs, linear, square, train_step

ADAM = optax.adam(0.05)
X = inputs()
WAYS = {
    "eager": lambda model, optimizer: train_step(model, optimizer, X),
    "jit": lambda model, optimizer: ls.jit(train_step)(model, optimizer, X),
    "fit": lambda model, optimizer: ls.fit(model, square, (X,), optimizer),
}


def trained(tx=ADAM, depth=3, **options):
    model = ls.Sequential([linear(seed) for seed in range(depth)])
    optimizer = ls.Optimizer(model, tx, **options)
    for _ in range(2):
        train_step(model, optimizer, X)
    return model, optimizer


def state(optimizer, path):
    return list(optimizer.state_of(path).values())


@pytest.mark.parametrize("way", WAYS)
def test_a_heads_optimizer_trains_the_head_whatever_it_has_stepped(way):
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model[1], ADAM)
    WAYS[way](model[1], optimizer)
    WAYS[way](model, optimizer)
    assert_same_bits(model[0], linear(0))
    assert optimizer.state_of("kernel")["0/count"] == 2
    optimizer.sync(model)
    WAYS[way](model, optimizer)
    assert [optimizer.state_of(path)["0/count"] for path in ("0/kernel", "1/kernel")] == [1, 3]


@pytest.mark.parametrize("way", WAYS)
def test_a_look_alike_or_a_new_container_of_some_layers_is_refused_until_sync(way):
    model, optimizer = trained()
    for other in (nnx.clone(model), ls.Sequential(model[:2], linear(5))):
        before = arrays(other), arrays(optimizer)
        with pytest.raises(ls.StructureError, match=r"optimizer\.sync\(model\)"):
            WAYS[way](other, optimizer)
        assert_same_bits((arrays(other), arrays(optimizer)), before)
    optimizer.sync(copy := nnx.clone(model))
    WAYS[way](copy, optimizer)
    assert optimizer.state_of("0/kernel")["0/count"] == 3


def test_saving_an_optimizer_beside_a_copy_does_not_give_it_to_the_copy(tmp_path):
    model, optimizer = trained(ema=0.5)
    ls.save(tmp_path / "run", (optimizer.averaged(model), optimizer))
    train_step(model, optimizer, X)
    train_step(*(loaded := ls.load(tmp_path / "run", tx=ADAM)), X)
    assert optimizer.state_of("0/kernel")["0/count"] == loaded[1].state_of("0/kernel")["0/count"] == 3


def test_a_part_may_be_stepped_while_the_rest_is_frozen_and_the_rest_keeps_its_state():
    model, optimizer = trained()
    before = state(optimizer, "0/kernel")
    ls.freeze(model[0])
    ls.fit(model[1:], square, (X,), optimizer)
    assert_same_bits(state(optimizer, "0/kernel"), before)
    assert optimizer.state_of("1/kernel")["0/count"] == 3


@pytest.mark.parametrize("edit", ["swap", "replace"])
def test_moments_follow_attributes_under_nnx_jit_and_jax_jit(edit):
    def step(model, optimizer):
        optimizer.update(model, ls.grad(lambda m: square(m.net_a, X) + 3 * square(m.net_b, -X))(model))
        return model, optimizer

    def run(compiled):
        model = Siblings(linear(0), linear(1))
        step(model, optimizer := ls.Optimizer(model, ADAM))
        model.net_a, model.net_b = model.net_b, model.net_a if edit == "swap" else linear(2)
        return arrays(compiled(model, optimizer)[0])

    expected = run(step)
    assert_close(run(jax.jit(step)), expected)
    assert_close(
        run(
            lambda model, optimizer: (nnx.jit(lambda *both: step(*both) and None)(model, optimizer) or model,)
        ),
        expected,
    )


def by_position(*transformations):
    named = {str(number): tx for number, tx in enumerate(transformations)}
    return optax.multi_transform(named, lambda parameters: {path: path[0] for path in parameters})


@pytest.mark.parametrize("way", WAYS)
def test_a_layer_keeps_its_moments_when_its_label_changes(way):
    rates = [0.1, 0.2, 0.3]
    model, optimizer = trained(by_position(*map(optax.adam, rates)))
    count, mu, nu = state(optimizer, "2/kernel")
    del model[1]
    kernel, gradient = model[1].kernel[...], ls.grad(square)(model, X)["1/kernel"]
    step, _ = optax.scale_by_adam().update(gradient, optax.ScaleByAdamState(count, mu, nu))
    WAYS[way](model, optimizer)
    assert_close(model[1].kernel[...], kernel - rates[1] * step)


def test_a_label_with_another_kind_of_state_is_refused_until_reset():
    model, optimizer = trained(by_position(ADAM, optax.sgd(0.1, 0.9), ADAM))
    first = state(optimizer, "0/kernel")
    del model[1]
    with pytest.raises(ls.StructureError, match=r"treats '1/bias' otherwise.*optimizer\.reset"):
        train_step(model, optimizer, X)
    optimizer.reset("1/bias")
    with pytest.raises(ls.StructureError, match="treats '1/kernel' otherwise"):
        train_step(model, optimizer, X)
    optimizer.reset(model[1])
    assert_same_bits(state(optimizer, "0/kernel"), first)
    gradient = ls.grad(square)(model, X)["1/kernel"]
    train_step(model, optimizer, X)
    assert_close(state(optimizer, "1/kernel"), [gradient])


def widen(model):
    index = np.array([0, 1, 2, 3, 0])
    model[0].kernel.set_value(model[0].kernel[...][:, index])
    model[0].bias.set_value(model[0].bias[...][index])
    model[1].kernel.set_value(model[1].kernel[...][index])
    return {"0/kernel": (slice(None), index), "0/bias": index, "1/kernel": index}


@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_that_was_resized_by_hand_is_refused_until_it_has_state(way):
    model, optimizer = trained(ema=0.5)
    for path, index in widen(model).items():
        with pytest.raises(ls.StructureError, match=r"was resized.*ls\.units.*set_state.*reset"):
            WAYS[way](model, optimizer)
        old = optimizer.state_of(path)
        with pytest.raises(ls.BadValueError, match="lacks '0/nu'"):
            optimizer.set_state(path, {"0/mu": old["0/mu"][index]})
        optimizer.set_state(path, {slot: old[slot][index] for slot in ("0/mu", "0/nu")})
        assert_same_bits(optimizer.state_of(path)["0/nu"], old["0/nu"][index])
    WAYS[way](model, optimizer)
    assert optimizer.state_of("0/kernel")["0/count"] == 3


@pytest.mark.parametrize("tx", [ADAM, optax.sgd(0.1)])
def test_resizing_loses_nothing_before_the_first_step_or_without_state(tx):
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model, tx)
    if tx is not ADAM:
        train_step(model, optimizer, X)
    widen(model)
    before = model[0].kernel[...]
    train_step(model, optimizer, X)
    assert (model[0].kernel[...] != before).all()


def test_after_reset_a_layer_steps_as_under_a_new_optimizer_and_the_others_go_on():
    (model, optimizer), (twin, twins) = trained(ema=0.5), trained(ema=0.5)
    optimizer.reset(model[1])
    gradient = ls.grad(square)(model, X)["1/kernel"]
    before = model[1].kernel[...]
    train_step(model, optimizer, X), train_step(twin, twins, X)
    expected = before + ADAM.update(gradient, ADAM.init(gradient))[0]
    assert_close([model[1].kernel[...], optimizer.state_of("1/kernel")["ema"]], [expected, expected])
    assert_same_bits(model[0], twin[0])


@pytest.mark.parametrize("tx", [optax.flatten(ADAM), optax.contrib.prodigy()], ids=["flatten", "prodigy"])
def test_a_transformation_that_ties_all_parameters_is_reset_whole(tx):
    model, optimizer = trained(tx)
    with pytest.raises(ls.BadValueError, match=r"optimizer\.reset\(model\)"):
        optimizer.reset(model[0])
    optimizer.reset(model)
    assert_same_bits(arrays(optimizer), arrays(ls.Optimizer(model, tx)))


def test_state_is_read_only_and_set_state_checks_what_it_gets():
    model, optimizer = trained()
    before = arrays(optimizer)
    with pytest.raises(TypeError, match="set_state"):
        optimizer.state_of("0/bias")["0/mu"] = jnp.zeros(4)
    for path, given, message in [
        ("0/bais", {}, "Did you mean '0/bias'"),
        ("0/bias", {"mu": np.zeros(4)}, "no state 'mu'"),
        ("0/bias", {"0/mu": np.zeros(4), "0/nu": np.zeros(3)}, r"shape \(4,\)"),
        ("0/bias", {"0/count": 1.5}, "cannot hold"),
    ]:
        with pytest.raises(ls.LayerseqError, match=message):
            optimizer.set_state(path, given)
    assert_same_bits(arrays(optimizer), before)
    optimizer.set_state("0/bias", {"0/mu": np.ones(4), "0/nu": [4.0] * 4, "0/count": 10**6})
    bias = model[0].bias[...]
    optimizer.update(model, {path: jnp.zeros_like(value) for path, value in ls.parameters(model).items()})
    assert_close(model[0].bias[...], bias - 0.05 * 0.9 / np.sqrt(4 * 0.999))


@pytest.mark.parametrize("way", [*WAYS, "nnx.jit"])
def test_the_average_is_the_weights_until_the_second_step(way):
    model = linear(0)
    optimizer = ls.Optimizer(model, ADAM, ema=0.75)
    ls.assign(model, linear(1))
    assert_same_bits(optimizer.averaged(model), linear(1))
    WAYS.get(way, lambda *both: nnx.jit(train_step)(*both, X))(model, optimizer)
    assert_close(optimizer.averaged(model).kernel[...], model.kernel[...])


@pytest.mark.parametrize(("options", "weight"), [({}, 0.9), ({"master": False}, 1.0)])
def test_16_bit_weights_add_up_small_steps_unless_that_is_switched_off(options, weight, tmp_path):
    def build(**options):
        model = nnx.Linear(
            1, 1, param_dtype=jnp.bfloat16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
        )
        return model, ls.Optimizer(model, optax.adam(1e-3), **options)

    ls.save(tmp_path / "run", build(**options))
    model, optimizer = ls.load(tmp_path / "run", into=build())  # The file decides.
    ls.fit(model, lambda model, x: model(x).sum(), (np.ones((1, 1)),), optimizer, steps=100)
    np.testing.assert_allclose(float(model.kernel[0, 0]), weight, atol=2**-8)


def test_kept_hyperparameters_set_the_rate_after_an_edit():
    model, optimizer = trained(optax.inject_hyperparams(optax.sgd)(0.1))
    hyperparams = optimizer.hyperparams
    model.append(linear(5))
    train_step(model, optimizer, X)
    hyperparams["learning_rate"] = 0.0
    before = arrays(model)
    train_step(model, optimizer, X)
    assert_same_bits(arrays(model), before)


def test_a_mask_that_is_a_dict_says_to_pass_a_function_after_an_edit():
    mask = {f"{number}/{name}": name == "kernel" for number in range(3) for name in ("bias", "kernel")}
    model, optimizer = trained(optax.adamw(0.1, mask=mask))
    del model[1]
    with pytest.raises(ls.StructureError, match="pass a function"):
        train_step(model, optimizer, X)
