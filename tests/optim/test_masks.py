"""Masked training equals PyTorch's pruning, and a mask follows its parameter."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import (
    assert_close,
    assert_same_bits,
    blocks,
    compilations,
    inputs,
    linear,
    products,
    square,
    train_step,
)

TX = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.05, weight_decay=0.3))


def half(shape=(4, 4), seed=0):
    return np.random.default_rng(seed).random(shape) < 0.5


def train(model, optimizer, steps=3, **options):
    return ls.fit(model, square, (inputs(),), optimizer, steps=steps, **options)


def assert_masked(variable, keep):
    np.testing.assert_array_equal(np.asarray(variable[...]) != 0, keep)


@pytest.mark.parametrize("pack", [False, True])
def test_masked_training_equals_pytorchs_pruning_with_adamw_and_clipping(pack, x64):
    torch = pytest.importorskip("torch")
    from torch.nn.utils import prune

    layers = [linear(seed, param_dtype=float) for seed in range(6)]
    model = ls.Sequential([ls.Residual(layer, jnp.tanh) for layer in layers], pack=pack)
    theirs = torch.nn.ModuleList(torch.nn.Linear(4, 4).double() for _ in layers)
    for layer, other in zip(layers, theirs, strict=True):
        arrays = {"weight": layer.kernel[...].T, "bias": layer.bias[...]}
        other.load_state_dict({name: torch.tensor(np.array(array)) for name, array in arrays.items()})
    optimizer, their_optimizer = (
        ls.Optimizer(model, TX),
        torch.optim.AdamW(theirs.parameters(), 0.05, weight_decay=0.3),
    )

    def their_loss():
        h = torch.tensor(np.array(inputs()))
        for other in theirs:
            h = h + torch.tanh(other(h))
        return (h**2).mean()

    for pruned in [], [0, 1, 4], [2]:  # The first round leaves momentum behind.
        for number in pruned:
            optimizer.mask({f"{number}/0/kernel": half(seed=number)})
            prune.custom_from_mask(theirs[number], "weight", torch.tensor(half(seed=number).T))
        losses = []
        for _ in range(4):
            their_optimizer.zero_grad()
            losses.append(their_loss())
            losses[-1].backward()
            norm = torch.nn.utils.get_total_norm([each.grad for each in theirs.parameters()])
            # PyTorch's own clipping adds 1e-6 to the norm.
            torch.nn.utils.clip_grads_with_norm_(theirs.parameters(), 0.1, norm - 1e-6)
            their_optimizer.step()
        np.testing.assert_allclose(train(model, optimizer, 4)["loss"], [each.item() for each in losses], 1e-9)
    their_loss()  # PyTorch applies its masks in the forward pass.
    assert_close(
        [layer.kernel[...] for layer in layers], [other.weight.detach().numpy().T for other in theirs], 1e-9
    )


def test_ten_rounds_of_pruning_compile_once_and_stay_packed():
    model = blocks(8, pack=True)
    optimizer, unmasked = (
        ls.Optimizer(model, TX),
        products(train_step, model, ls.Optimizer(model, TX), inputs()),
    )
    optimizer.mask({"0/linear/kernel": half()})
    train(model, optimizer)
    with compilations() as compiled:
        for number in range(10):
            optimizer.mask({f"{number % 8}/linear/kernel": half(seed=number), "0/linear/bias": None})
            train(model, optimizer)
    assert not compiled
    assert_masked(model[1].linear.kernel, half(seed=9))
    assert products(train_step, model, optimizer, inputs()) == unmasked


@pytest.mark.parametrize(
    ("tx", "options", "dtype"),
    [
        (TX, {"ema": 0.5, "accumulate": 2}, "float32"),
        (TX, {"ema": 0.5}, "bfloat16"),
        (optax.contrib.muon(0.05), {"ema": 0.5}, "float32"),
        (optax.contrib.schedule_free_adamw(0.05, warmup_steps=1), {}, "float32"),
    ],
)
def test_every_copy_of_the_weights_has_the_zeros(tx, options, dtype):
    model = linear(param_dtype=dtype)
    optimizer = ls.Optimizer(model, tx, **options)
    train(model, optimizer)
    optimizer.mask({"kernel": half()})
    for _ in range(2):
        assert_masked(model.kernel, half())
        assert_masked(optimizer.averaged(model).kernel, half())
        train(model, optimizer)


def test_a_lifted_mask_lets_the_entries_grow_from_zero():
    model = linear()
    optimizer = ls.Optimizer(model, optax.sgd(1.0))
    for lifted in {"kernel": None}, None:
        optimizer.mask({"kernel": half().astype(float)})
        optimizer.mask(lifted)
        optimizer.update(model, {"kernel": jnp.ones((4, 4)), "bias": jnp.ones(4)})
        assert (model.kernel[...][~half()] == -1).all()


def test_rewinding_the_weights_after_a_mask_equals_doing_so_before():
    def run(rewinds_last):
        model = blocks(2)
        optimizer, first = ls.Optimizer(model, TX), ls.parameters(model)
        optimizer.mask({"1/linear/kernel": half()})
        if rewinds_last:
            ls.assign(model, first)
        return train(model, optimizer)["loss"], nnx.state(model)

    assert_same_bits(run(True), run(False))


def test_a_mask_follows_edits_of_layers_and_units_a_reset_and_a_file(tmp_path):
    first, last = linear(0), linear(1)
    model = ls.Sequential(first, jnp.tanh, last)
    optimizer = ls.Optimizer(model, TX)
    optimizer.mask({"0/kernel": half(), "2/kernel": half(seed=1)})
    train(model, optimizer)
    units = ls.units(model, "0", inputs())
    units.keep([3, 0, 1])
    units.grow(1, rngs=nnx.Rngs(0))
    model.insert(0, linear(2))
    optimizer.reset(first)
    ls.save(tmp_path / "run", (model, optimizer))
    for each, its_optimizer in (model, optimizer), ls.load(tmp_path / "run", tx=TX):
        train(each, its_optimizer)
        assert_masked(each[0].kernel, True)
        assert_masked(each[1].kernel, np.c_[half()[:, [3, 0, 1]], np.ones(4)])
        assert_masked(each[3].kernel, np.r_[half(seed=1)[[3, 0, 1]], np.ones((1, 4))])


def test_a_block_that_joins_a_masked_pack_has_no_mask():
    model = blocks(8, pack=True)
    optimizer = ls.Optimizer(model, TX)
    optimizer.mask({f"{n}/linear/kernel": half(seed=n) for n in range(8)})
    model.insert(3, blocks(1, seed=5)[0])
    train(model, optimizer)
    for block, keep in zip(model[2:5], [half(seed=2), True, half(seed=3)], strict=True):
        assert_masked(block.linear.kernel, keep)


def test_state_of_shows_a_mask_and_set_state_copies_it():
    model = ls.Sequential(linear(0), linear(1))
    optimizer = ls.Optimizer(model, TX)
    optimizer.mask({"0/kernel": half()})
    optimizer.set_state("1/kernel", optimizer.state_of("0/kernel"))
    train(model, optimizer)
    assert_masked(model[1].kernel, half())


def test_a_masked_parameter_that_is_resized_by_hand_is_refused():
    model = linear()
    optimizer = ls.Optimizer(model, optax.sgd(0.1))
    optimizer.mask({"bias": [1, 0, 1, 1]})
    model.bias.set_raw_value(jnp.ones(1))
    with pytest.raises(ls.StructureError, match="'bias' was resized"):
        train(model, optimizer)


def test_another_mask_is_another_run(tmp_path):
    def run(keep, steps=2, **options):
        model = linear()
        model.kernel[...] *= half() & half(seed=1)
        optimizer = ls.Optimizer(model, TX)
        optimizer.mask({"kernel": keep})
        train(model, optimizer, steps, checkpoint=tmp_path / "run", **options)
        return model

    run(half())
    assert_masked(run(half(), 3).kernel, half())
    with pytest.raises(ls.CheckpointError, match="other masks"):
        run(half(seed=1), 4)
    assert_masked(run(half(seed=1), 4, resume="anyway").kernel, half(seed=1))


@pytest.mark.parametrize(
    ("masks", "error", "words"),
    [
        (
            {"bias": [1, 0, 1, 1], "kernel": np.ones((4, 1), bool)},
            ValueError,
            r"'kernel' has the shape \(4, 4\)",
        ),
        ({"kernel": half(), "kernal": half()}, KeyError, "no parameter 'kernal'.*'kernel'"),
        ({"kernel": half() / 2}, ValueError, "other values"),
        (half(), TypeError, "takes a dict"),
    ],
)
def test_a_bad_mask_changes_nothing(masks, error, words):
    model = linear()
    optimizer = ls.Optimizer(model, TX)
    before = nnx.state(nnx.clone(model)), dict(optimizer.state_of("kernel"))
    with pytest.raises(error, match=words):
        optimizer.mask(masks)
    assert_same_bits((nnx.state(model), dict(optimizer.state_of("kernel"))), before)
