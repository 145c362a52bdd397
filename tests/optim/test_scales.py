"""`scale` equals PyTorch's parameter groups, and closed forms."""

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
    compilations,
    inputs,
    linear,
    square,
    train_step,
)

SGD = optax.sgd(1.0)


def push(model, optimizer, steps=1):
    """Steps with a gradient of -1 everywhere."""
    for _ in range(steps):
        optimizer.update(model, {path: -jnp.ones_like(value) for path, value in ls.parameters(model).items()})


def biases(model):
    return [float(layer.bias[0]) for layer in ls.layers(model, nnx.Linear).values()]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_scales_equal_pytorchs_groups_through_an_insert_and_a_delete(name, x64):
    torch = pytest.importorskip("torch")
    tx, options = {
        "Adam": (optax.adam(0.01), {}),
        "AdamW": (optax.adamw(0.01, weight_decay=0.3), {"weight_decay": 0.3}),
        "SGD": (optax.sgd(0.01, 0.9), {"momentum": 0.9}),
    }[name]
    x = np.asarray(inputs(), float)

    def pair(seed):
        ours, theirs = (
            nnx.Linear(4, 4, param_dtype=float, rngs=nnx.Rngs(seed)),
            torch.nn.Linear(4, 4).double(),
        )
        theirs.load_state_dict({"weight": torch.tensor(np.array(ours.kernel[...]).T), "bias": torch.zeros(4)})
        return ours, theirs

    def train(steps):
        ls.fit(model, square, (x,), optimizer, steps=steps)
        for _ in range(steps):
            for group in plain.param_groups:
                group["lr"] = 0.01 * group["factor"] * min(1, group["age"] / group["warmup"])
                group["age"] += 1
            plain.zero_grad()
            (twin(torch.tensor(x)) ** 2).mean().backward()
            plain.step()

    ours, theirs = zip(*map(pair, range(5)), strict=True)
    model, twin = ls.Sequential(ours, pack=True), torch.nn.Sequential(*theirs)
    optimizer = ls.Optimizer(model, tx)
    groups = []
    for depth in range(5):
        optimizer.scale(model[depth], 0.7 ** (4 - depth))
        groups.append(
            {"params": twin[depth].parameters(), "factor": 0.7 ** (4 - depth), "age": 1, "warmup": 1}
        )
    plain = getattr(torch.optim, name)(groups, lr=0.01, **options)
    train(3)
    new, new_twin = pair(9)
    model.insert(2, new), twin.insert(2, new_twin)
    optimizer.scale(new, 2.0, warmup=3)
    plain.add_param_group({"params": new_twin.parameters(), "factor": 2.0, "age": 0, "warmup": 3})
    train(2)
    del model[1], twin[1]
    train(3)
    assert_close(
        [layer.kernel[...].T for layer in model], [layer.weight.detach().numpy() for layer in twin], 1e-9
    )


def test_where_takes_modules_variables_classes_paths_globs_and_lists():
    def moved(where):
        model = ls.Sequential({"body": blocks(2), "head": linear()})
        optimizer = ls.Optimizer(model, SGD)
        optimizer.scale(where(model), 0.5)
        push(model, optimizer)
        return [
            round(a - b, 3)
            for a, b in zip(biases(model), biases(ls.Sequential(blocks(2), linear())), strict=True)
        ]

    assert moved(lambda m: m) == moved(lambda m: nnx.Linear) == [0.5, 0.5, 0.5]
    assert moved(lambda m: ls.layers(m, "head")) == [1, 1, 0.5]
    assert moved(lambda m: m["body"][:1]) == moved(lambda m: "body/0/linear/bias") == [0.5, 1, 1]
    assert moved(lambda m: "body/*/linear") == moved(lambda m: "body/**/bias") == [0.5, 0.5, 1]
    assert moved(lambda m: [m["head"].bias, "body/1"]) == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((linear(), 1), "no parameter in this Linear"),
        (("1", 1), "no parameter in '1'"),
        (("0/kernl", 1), "Did you mean '0/kernel'"),
        ((3, 1), "where takes"),
        (("0", np.nan), "finite"),
        (("0", [1, 2]), "one number"),
        (("0", 1, -1), "at least 0"),
    ],
)
def test_a_bad_scale_is_refused_and_changes_nothing(arguments, message):
    model = ls.Sequential(linear(), nnx.relu)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    before = arrays(optimizer)
    with pytest.raises(ls.LayerseqError, match=message):
        optimizer.scale(*arguments)
    assert_same_bits(arrays(optimizer), before)


def test_a_warm_up_counts_the_parameters_own_updates():
    model = ls.Switch(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    optimizer = ls.Optimizer(model, SGD, accumulate=2)
    optimizer.scale(model, 8, warmup=4)
    by_task = lambda model, x, task: -model(x, index=task).sum()  # noqa: E731
    ls.fit(model, by_task, [(np.ones((1, 1)), task) for task in [0] * 12 + [1] * 4], optimizer)
    assert biases(model) == [0 + 2 + 4 + 6 + 8 + 8, 0 + 2]


def test_a_new_value_compiles_nothing_and_the_run_stays_packed():
    def equations(depth):
        model = blocks(depth)
        optimizer = ls.Optimizer(model, optax.adam(0.1))
        for number, block in enumerate(model):
            optimizer.scale(block, 0.9**number)
        return model, optimizer, ls.jit(train_step).lower(model, optimizer, inputs()).as_text().count("\n")

    (model, optimizer, shallow), (_, _, deep) = equations(4), equations(12)
    assert shallow == deep
    step = ls.jit(train_step)
    step(model, optimizer, inputs())
    before = model[1].linear.kernel[...]
    with compilations() as compiled:
        optimizer.scale(model[1], 0.0)
        optimizer.scale(model[2], 3.0, warmup=7)
        step(model, optimizer, inputs())
    assert not compiled
    with ls.hold(model, optimizer):
        step(model, optimizer, inputs())
        optimizer.scale(model[3], 0.5)
        step(model, optimizer, inputs())
    assert_same_bits(model[1].linear.kernel[...], before)


@pytest.mark.parametrize("into", [False, True])
def test_scales_are_saved_and_work_under_nnx_jit(into, tmp_path):
    model = ls.Sequential(linear(), linear())
    optimizer, start = ls.Optimizer(model, SGD), np.array(biases(model))
    optimizer.scale(model[1], 4, warmup=2)
    push(model, optimizer)
    ls.save(tmp_path / "run", (model, optimizer))
    fresh = ls.Sequential(linear(), linear())
    options = {"into": (fresh, ls.Optimizer(fresh, SGD))} if into else {"tx": SGD}
    model, optimizer = ls.load(tmp_path / "run", **options)
    nnx.jit(push, static_argnums=2)(model, optimizer, 2)
    assert_close(biases(model) - start, np.array([3.0, 6.0]))


def test_other_scales_are_another_run(tmp_path):
    def run(factor, epochs, **options):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        optimizer = ls.Optimizer(model, SGD)
        optimizer.scale("bias", factor)
        data = (np.ones((1, 1)),)
        ls.fit(
            model,
            lambda m, x: -m(x).sum(),
            data,
            optimizer,
            epochs=epochs,
            checkpoint=tmp_path / "r",
            **options,
        )
        return model.bias[0]

    assert (run(2, 1), run(2, 2)) == (2, 4)
    with pytest.raises(ls.CheckpointError, match="other factors"):
        run(3, 3)
    assert run(3, 3, resume="anyway") == 7


def test_a_schedule_free_optimizer_refuses_scales():
    with pytest.raises(ls.BadValueError, match="multi_transform"):
        ls.Optimizer(linear(), optax.contrib.schedule_free_sgd(0.1)).scale("bias", 0.5)


def test_scaling_a_layer_that_the_optimizer_knows_reads_no_other_layer():
    """So that one call for each layer takes time in proportion to the depth."""
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model, SGD)
    bias = model[1].bias[...]
    model[1].bias.set_raw_value({"not": bias})  # Reading this layer raises.
    optimizer.scale(model[0], 0.5)
    optimizer.scale("0/kernel", 0.5)
    model[1].bias.set_raw_value(bias)
    before = biases(model)
    push(model, optimizer)
    np.testing.assert_allclose(np.subtract(biases(model), before), [0.5, 1], rtol=1e-6)
