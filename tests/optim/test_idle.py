import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    moments,
    products,
    siblings,
    square,
    train_step,
)

TASKS = [True] * 3 + [False] * 3 + [True] * 3
RULES = {
    "Adam": (optax.adam, {}),
    "AdamW": (lambda rate: optax.adamw(rate, weight_decay=0.1), {"weight_decay": 0.1}),
    "SGD": (lambda rate: optax.sgd(rate, 0.9), {"momentum": 0.9}),
    "RMSprop": (lambda rate: optax.rmsprop(rate, 0.99, eps_in_sqrt=False), {}),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("packed", [False, True], ids=["eager", "packed"])
def test_skipping_equals_pytorch(name, packed, x64):
    torch = pytest.importorskip("torch")
    model, x = siblings(3, pack=packed), inputs()
    for _, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param):
            variable.set_value(variable[...].astype(float))
    weights = {
        path: torch.tensor(np.array(value), requires_grad=True)
        for path, value in ls.parameters(model).items()
    }
    rule, options = RULES[name]
    rate = lambda count: 0.02 * 0.9 ** jnp.asarray(count, float)  # noqa: E731
    optimizer = ls.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), rule(rate)))
    theirs = getattr(torch.optim, name)(weights.values(), lr=0.02, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.9)

    def net(which):
        h = torch.tensor(np.array(x))
        for i in range(3):
            h = h + 0.5 * torch.tanh(
                h @ weights[f"{which}/{i}/linear/kernel"] + weights[f"{which}/{i}/linear/bias"]
            )
        return h

    step, norms = ls.jit(train_step) if packed else train_step, []
    for both in TASKS:
        step(model, optimizer, x, both=both)
        theirs.zero_grad()
        ((net("net_a") + net("net_b") if both else net("net_a")) ** 2).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), 1.0))
        theirs.step()
        scheduler.step()
    assert min(norms) < 1 < max(norms)
    assert_close(
        ls.parameters(model), {path: value.detach().numpy() for path, value in weights.items()}, 1e-6
    )


SOUND = {
    "adamw": optax.adamw(0.01, weight_decay=0.1),
    "radam": optax.radam(0.01),
    "lamb": optax.lamb(0.01),
    "novograd": optax.novograd(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.01),
    "optimistic": optax.optimistic_adam_v2(0.01),
    "if finite": optax.apply_if_finite(optax.adam(0.01), 1),
    "injected": optax.inject_hyperparams(optax.adam)(0.01),
}


@pytest.mark.parametrize("name", SOUND)
def test_an_idle_sibling_pauses_like_an_optimizer_of_its_own(name):
    tx, model, step = SOUND[name], siblings(2, pack=True), ls.jit(lambda m, o, t: o.update(m, t))
    optimizer, update = ls.Optimizer(model, tx), jax.jit(tx.update)
    expected = ls.parameters(model.net_b)
    state = tx.init(expected)
    for both in (False, True, False, False, True):
        before = arrays(moments(optimizer, model)["net_b/1/linear/kernel"]), arrays(model.net_b)
        tangent = ls.grad(square)(model, inputs(), both=both)
        step(model, optimizer, tangent)
        if both:
            updates, state = update({path: tangent[f"net_b/{path}"] for path in expected}, state, expected)
            expected = optax.apply_updates(expected, updates)
        else:
            assert_same_bits((optimizer.state_of("net_b/1/linear/kernel"), arrays(model.net_b)), before)
    assert_close(ls.parameters(model.net_b), expected, 1e-4)


def test_a_clip_after_adam_leaves_idle_parameters_out_of_its_norm():
    model = siblings(4)
    optimizer = ls.Optimizer(model, optax.chain(optax.adamw(1.0), optax.clip_by_global_norm(0.5)))
    step = ls.jit(train_step)
    step(model, optimizer, inputs(), both=True)
    before = ls.parameters(model)
    step(model, optimizer, inputs(), both=False)
    moved = [np.ravel(value - before[path]) for path, value in ls.parameters(model).items()]
    np.testing.assert_allclose(np.linalg.norm(np.concatenate(moved)), 0.5, 1e-5)


def test_the_start_of_a_sum_over_parameters_survives_an_idle_first_term():
    def normalise(gradients, parameters):
        total = sum((jnp.sum(value**2) for value in parameters.values()), start=100.0)
        return {path: -gradient / total for path, gradient in gradients.items()}

    model = ls.Sequential(linear(0), linear(1))
    before, tangent = ls.parameters(model[1]), ls.grad(lambda m: square(m[1], inputs()))(model)
    ls.Optimizer(model, optax.stateless(normalise)).update(model, tangent)
    total = 100 + sum(np.sum(np.square(value)) for value in before.values())
    assert_close(
        ls.parameters(model[1]), {path: before[path] - tangent[f"1/{path}"] / total for path in before}
    )


def test_zero_equals_plain_optax():
    model, tx = siblings(4), optax.adamw(0.01, weight_decay=0.1)
    optimizer, expected, step = (
        ls.Optimizer(model, tx, unused="zero"),
        ls.parameters(model),
        ls.jit(train_step),
    )
    state = tx.init(expected)
    for both in (True, False, False, True):
        updates, state = tx.update(dict(ls.grad(square)(model, inputs(), both=both)), state, expected)
        expected = optax.apply_updates(expected, updates)
        step(model, optimizer, inputs(), both=both)
    assert_close(ls.parameters(model), expected)


COUPLED = {
    "flatten": optax.flatten(optax.adam(0.01)),
    "prodigy": optax.contrib.prodigy(),
    "schedule free": optax.contrib.schedule_free_adamw(0.01),
    "multi steps": optax.MultiSteps(optax.adam(0.01), 2),
    "lbfgs": optax.lbfgs(0.01, linesearch=None),
}


@pytest.mark.parametrize("name", COUPLED)
def test_skipping_without_a_sound_meaning_raises(name):
    model = siblings(1)
    optimizer, before = ls.Optimizer(model, COUPLED[name]), arrays(model)
    with pytest.raises(ValueError, match=r"'net_b/0/linear/bias' is unused.*unused=\"zero\""):
        train_step(model, optimizer, inputs())
    assert_same_bits(model, before)
    optimizer = ls.Optimizer(model, COUPLED[name], unused="zero")
    train_step(model, optimizer, inputs())
    model.net_a.append(linear())
    with pytest.raises(ValueError, match="new Optimizer"):
        train_step(model, optimizer, inputs())


@pytest.mark.parametrize(
    "step", [train_step, ls.jit(train_step), nnx.jit(train_step, static_argnames="both")]
)
def test_accumulate_applies_the_mean_and_is_idle_only_if_always_idle(step):
    model, reference, tx = (
        siblings(4),
        siblings(4),
        optax.adamw(optax.linear_schedule(0.1, 0.0, 4), weight_decay=0.1),
    )
    optimizer, plain = ls.Optimizer(model, tx, accumulate=3), ls.Optimizer(reference, tx)
    for tasks in ([False, True, False], [False, False, False], [True, True, False]):
        before, idle = arrays(model), arrays(model.net_b)
        for seed, both in enumerate(tasks):
            assert_same_bits(model, before)
            step(model, optimizer, inputs(seed=seed), both=both)
        if not any(tasks):
            assert_same_bits(model.net_b, idle)
        tangents = [
            ls.grad(square)(reference, inputs(seed=seed), both=both) for seed, both in enumerate(tasks)
        ]
        plain.update(reference, sum(tangents) / 3)
    assert_close(model, reference, 1e-4)


@pytest.mark.parametrize("unused", ["skip", "zero"])
@pytest.mark.parametrize("step", [train_step, ls.jit(train_step)])
def test_frozen_layers_keep_their_bits_inside_a_run(unused, step):
    model = blocks(6, pack=True)
    optimizer = ls.Optimizer(model, optax.adamw(0.1, weight_decay=0.1), unused=unused)
    step(model, optimizer, inputs())
    ls.freeze(model[2:4])
    frozen, rest, state = arrays(model[2:4]), arrays(model[:2]), optimizer.state_of("2/linear/kernel")
    step(model, optimizer, inputs())
    assert_same_bits((arrays(model[2:4]), optimizer.state_of("2/linear/kernel")), (frozen, state))
    assert not any(np.array_equal(a, b) for a, b in zip(arrays(model[:2]), rest, strict=True))
    ls.unfreeze(model)
    step(model, optimizer, inputs())
    assert [int(optimizer.state_of(f"{i}/linear/bias")["0/count"]) for i in range(6)] == [3, 3, 2, 2, 3, 3]


def test_a_frozen_prefix_costs_no_backward_pass():
    model = blocks(6, pack=False)
    ls.freeze(model[:5])
    assert products(train_step, model, ls.Optimizer(model, optax.adam(0.1)), inputs()) == 6 + 1
    model = blocks(16, pack=True)
    whole = products(train_step, model, ls.Optimizer(model, optax.adam(0.1)), inputs())
    ls.freeze(model[:8])
    assert products(train_step, model, ls.Optimizer(model, optax.adam(0.1)), inputs()) == whole + 1
