"""With everything used, an Optimizer equals plain Optax on `ls.parameters(model)`, packed or not."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import layerseq as ls
from tests.helpers import (
    assert_close,
    assert_same_bits,
    blocks,
    compilations,
    inputs,
    linear,
    square,
    train_step,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:optax")


def exported():
    """Every function of Optax that makes a whole optimizer from a learning rate."""
    for module in (optax, contrib):
        for name, factory in vars(module).items():
            is_factory = inspect.isfunction(factory) and not name.startswith(("scale_by", "_"))
            if is_factory and next(iter(inspect.signature(factory).parameters), "") == "learning_rate":
                yield name, factory


REQUIRED = {
    "noisy_sgd": {"key": 0},
    "dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 0.1, "key": 0},
    "adafactor": {"min_dim_size_to_factor": 2},
    "galore": {"rank": 2, "update_proj_gap": 2},
}
schedule = optax.cosine_decay_schedule(0.05, 4)
CASES = {name: functools.partial(factory, 0.01, **REQUIRED.get(name, {})) for name, factory in exported()}
del CASES["dpsgd"]  # It takes a gradient per example, which is not the shape of any tangent.
CASES |= {
    "polyak_sgd": optax.polyak_sgd,
    "sam": lambda: contrib.sam(optax.sgd(0.01), optax.sgd(0.001)),
    "mechanize": lambda: contrib.mechanize(optax.adam(0.1)),
    "clip, adam, clip": lambda: optax.chain(
        optax.clip_by_global_norm(0.1), optax.adam(schedule), optax.clip_by_global_norm(0.05)
    ),
    "adaptive clip": lambda: optax.chain(optax.adaptive_grad_clip(0.01), optax.sgd(0.1, 0.9), optax.ema(0.5)),
    "ndim mask": lambda: optax.adamw(
        0.01, weight_decay=1.0, mask=lambda p: {k: v.ndim > 1 for k, v in p.items()}
    ),
    "dict mask": lambda: optax.masked(
        optax.adam(0.1), {p: p[0] in "02" for p in ls.parameters(uneven(False))}
    ),
    "rate per layer": lambda: optax.multi_transform(
        {"0": optax.adam(0.1), "1": optax.sgd(0.01), "2": optax.adam(0.001), "off": optax.set_to_zero()},
        lambda parameters: {path: path[0] for path in parameters} | {"1/linear/bias": "off"},
    ),
    "label per path": lambda: optax.multi_transform(
        {path: optax.adam(0.01 * i) for i, path in enumerate(ls.parameters(uneven(False)))},
        lambda p: {k: k for k in p},
    ),
    "by position": lambda: optax.stateless(
        lambda g, _: {k: -(0.5**i) * v for i, (k, v) in enumerate(sorted(g.items()))}
    ),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(schedule, b1=0.8),
    "if finite": lambda: optax.apply_if_finite(optax.adam(schedule), 2),
    "plateau": lambda: optax.chain(optax.adam(0.5), contrib.reduce_on_plateau(patience=1, rtol=0.9)),
    "flatten": lambda: optax.flatten(optax.adam(0.01)),
    "multi steps": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "backtracking": lambda: optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
}


def uneven(pack, dtype=jnp.float32):
    """Like layers whose norms differ 100-fold."""
    model = blocks(3, pack=pack)
    for block, scale in zip(model, (0.03, 3.0, 0.5), strict=True):
        block.linear.kernel[...] *= scale
        for variable in (block.linear.kernel, block.linear.bias):
            variable.set_value(variable[...].astype(dtype))
    return model


def by_formula(parameters):
    x = inputs()
    for i in range(3):
        x = x + 0.5 * jnp.tanh(x @ parameters[f"{i}/linear/kernel"] + parameters[f"{i}/linear/bias"])
    return jnp.mean(x**2)


value_and_gradient = jax.jit(jax.value_and_grad(by_formula))


def extras(name, value, gradient):
    if name in ("lbfgs", "backtracking"):
        return {"value": value, "grad": gradient, "value_fn": by_formula}
    if name == "sophia":
        return {"obj_fn": by_formula}
    return {"value": value} if name in ("polyak_sgd", "plateau", "momo", "momo_adam") else {}


def plain_optax(name, model):
    """The parameters after three steps."""
    tx, parameters = optax.with_extra_args_support(CASES[name]()), ls.parameters(model)

    @jax.jit
    def update(parameters, state, value, gradient):
        updates, state = tx.update(gradient, state, parameters, **extras(name, value, gradient))
        return optax.apply_updates(parameters, updates), state

    state = tx.init(parameters)
    for _ in range(3):
        parameters, state = update(parameters, state, *value_and_gradient(parameters))
    return parameters


def test_the_list_of_optimizers_is_not_empty():
    assert {"adam", "lamb", "lbfgs", "muon", "adafactor", "prodigy", "sophia"} <= CASES.keys()


@pytest.mark.once
@pytest.mark.parametrize("name", CASES)
def test_equals_plain_optax(name, x64):
    @ls.jit
    def step(model, optimizer, value, gradient):
        optimizer.update(model, gradient, **extras(name, value, gradient))

    expected = plain_optax(name, uneven(False, float))
    for pack in (True, False):
        model = uneven(pack, float)
        optimizer = ls.Optimizer(model, CASES[name]())
        for _ in range(3):
            step(model, optimizer, *value_and_gradient(ls.parameters(model)))
        assert_close(ls.parameters(model), expected, 1e-7)


@pytest.mark.parametrize("name", ["lbfgs", "plateau", "polyak_sgd", "momo"])
def test_fit_supplies_extra_arguments(name):
    model = uneven(True)
    ls.fit(model, square, (inputs(),), CASES[name](), epochs=3)
    assert_close(ls.parameters(model), plain_optax(name, uneven(False)))


def test_eager_update_takes_extra_arguments_and_tangents_among_them():
    model = uneven(False)
    optimizer = ls.Optimizer(model, CASES["backtracking"]())
    for _ in range(3):
        value, tangent = ls.value_and_grad(square)(model, inputs())
        optimizer.update(model, tangent, value=value, grad=tangent, value_fn=by_formula)
    assert_close(ls.parameters(model), plain_optax("backtracking", uneven(False)), 1e-4)


def test_lookahead_is_refused_with_its_reason():
    with pytest.raises(ValueError, match="fast and a slow copy"):
        ls.Optimizer(linear(), optax.lookahead(optax.sgd(0.1), 2, 0.5))


def test_a_transformation_with_an_effect_runs_it_once_a_step():
    seen = []
    logged = optax.stateless(lambda g, _: (jax.debug.callback(seen.append, optax.tree.norm(g)), g)[1])
    model = blocks(4)
    expected = ls.grad(square)(model, inputs()).norm()
    ls.jit(train_step)(model, ls.Optimizer(model, logged), inputs())
    jax.effects_barrier()
    np.testing.assert_allclose(seen, [expected], 1e-5)


def test_setting_a_hyperparameter_compiles_nothing():
    model, step = blocks(4), ls.jit(train_step)
    optimizer = ls.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.1))
    step(model, optimizer, inputs())
    optimizer.hyperparams["learning_rate"] = 0.5
    before, gradient = ls.parameters(model), ls.grad(square)(model, inputs())
    with compilations() as compiled:
        optimizer.hyperparams["learning_rate"] = 0.25
        step(model, optimizer, inputs())
    assert not compiled
    assert optimizer.hyperparams["learning_rate"] == 0.25
    assert_close(ls.parameters(model), {path: before[path] - 0.25 * gradient[path] for path in before})


def test_hyperparameters_that_cannot_be_set_say_why():
    with pytest.raises(KeyError, match="inject_hyperparams"):
        ls.Optimizer(linear(), optax.sgd(0.1)).hyperparams["learning_rate"] = 1
    with pytest.raises(ValueError, match="follows a schedule"):
        ls.Optimizer(linear(), CASES["injected"]()).hyperparams["learning_rate"] = 1
    rates = {name: optax.inject_hyperparams(optax.sgd)(0.1) for name in "wb"}
    two = ls.Optimizer(linear(), optax.multi_transform(rates, {"kernel": "w", "bias": "b"}))
    assert set(two.hyperparams) == {"w/learning_rate", "b/learning_rate"}


@pytest.mark.parametrize("gradient", [nnx.grad, jax.grad])
def test_gradients_from_nnx_and_jax_count_as_used(gradient):
    model, reference = (ls.Sequential({"a": linear(0), "b": linear(1)}) for _ in range(2))
    loss = lambda model: square(model["a"], inputs())  # noqa: E731
    ls.Optimizer(model, optax.adamw(0.1, weight_decay=1.0)).update(model, gradient(loss)(model))
    nnx.Optimizer(reference, optax.adamw(0.1, weight_decay=1.0), wrt=nnx.Param).update(
        reference, nnx.grad(loss)(reference)
    )
    assert_close(model, reference)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("pack", [True, False])
def test_half_precision_keeps_its_dtype(dtype, pack):
    model = ls.Sequential([linear(seed, param_dtype=dtype) for seed in range(4)], pack=pack)
    optimizer, x = ls.Optimizer(model, optax.adamw(schedule), accumulate=1 + pack), inputs().astype(dtype)
    losses = [ls.jit(train_step)(model, optimizer, x)]
    losses += list(ls.fit(model, square, (x,), optimizer, epochs=4)["loss"])
    assert {value.dtype for value in ls.parameters(model).values()} == {jnp.dtype(dtype)}
    assert losses[-1] < losses[0]


def test_a_failed_update_changes_nothing():
    model = blocks(2)
    optimizer = ls.Optimizer(model, optax.polyak_sgd())
    before = nnx.clone(model), nnx.clone(optimizer)
    with pytest.raises(TypeError, match="value"):
        optimizer.update(model, ls.grad(square)(model, inputs()))
    assert_same_bits(model, before[0])
    assert_same_bits(optimizer, before[1])
