import functools
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.packs import storage
from layerseq.optim.update import Update
from layerseq.packing import find_runs
from tests.helpers import assert_close, blocks, inputs, linear, moments, products, square, train_step


def test_the_step_has_as_many_matrix_products_at_depth_128_as_at_16():
    def count(depth, pack="auto"):
        model = blocks(depth, pack=pack)
        return products(train_step, model, ls.Optimizer(model, optax.adamw(1e-3)), inputs())

    assert count(16) == count(128) < count(16, pack=False) / 10


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(1e-3),
        optax.contrib.muon(1e-3),
        optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(1e-3)),
    ],
    ids=["adamw", "muon", "clipped lamb"],
)
def test_the_step_does_not_grow_with_depth(tx):
    def lines(depth):
        model = blocks(depth, dropout=0.1, norm=nnx.BatchNorm)
        return ls.jit(train_step).lower(model, ls.Optimizer(model, tx), inputs()).as_text().count("\n")

    assert lines(6) == lines(20)


def test_clipped_adam_is_traced_for_two_rows_of_a_run_and_equals_the_loop():
    """The path '9/...' sorts after the rest of its run, and a frozen block parts the two runs."""

    def trained(pack):
        model = ls.Sequential([lambda x: x] * 9, pack=pack) + blocks(9)
        ls.freeze(model[13])
        optimizer, step = ls.Optimizer(model, tx), ls.jit(train_step)
        for _ in range(3):
            step(model, optimizer, inputs())
        return ls.parameters(model), moments(optimizer, model)

    def schedule(count):
        return 0.1 / (1 + count)

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(schedule))
    with mock.patch.object(Update, "_trace", autospec=True, side_effect=Update._trace) as trace:
        assert_close(trained(True), trained(False))
    assert [len(call.args[2]) for call in trace.call_args_list] == [2 * (2 + 1 + 2), 2 * 9]


def test_fit_frees_the_optimizers_rows_as_it_stacks_them():
    model = blocks(8)
    optimizer = ls.Optimizer(model, optax.adam(0.01))
    stack, stacked, kept = storage.stack, [], []

    def watched(rows):
        kept.extend(row for row in stacked if row() is not None)
        stacked.extend(weakref.ref(row) for row in rows if row.ndim)  # Not the step counts.
        return stack(rows)

    with mock.patch.object(storage, "stack", watched):
        ls.fit(model, square, (inputs(),), optimizer)
    assert len(stacked) == 8 * 2 * 3  # Per block, a kernel and a bias, each with two moments.
    assert not kept


def test_auto_leaves_few_or_wide_layers_to_the_loop():
    assert products(square, blocks(3), inputs()) == 3
    assert products(square, blocks(5, width=1024), inputs(2, 1024)) == 5


def test_no_recursion_error_at_depth_10000():
    class Gain(nnx.Module):
        def __init__(self, value):
            self.gain = nnx.Param(value)

        def __call__(self, x):
            return x * self.gain[...]

    one = jnp.ones((), jnp.float32)
    model = ls.Sequential(Gain(one) for _ in range(10_000))
    optimizer = ls.Optimizer(model, optax.sgd(1e-5))
    ls.fit(model, square, (jnp.ones(1),), optimizer)
    assert_close(model[9_999].gain[...], jnp.float32(1 - 2e-5), 1e-7)


@pytest.mark.parametrize(
    ("kinds", "runs"),
    [
        ("AAABAAA", [(0, 1, 3), (4, 1, 3)]),
        ("AAB" * 4 + "A", [(0, 3, 4)]),
        ("XABABY", [(1, 2, 2)]),
        ("ABC", []),
    ],
)
def test_find_runs(kinds, runs):
    assert find_runs(kinds) == runs


POLICIES = ["layer", "sqrt", jax.checkpoint_policies.dots_saveable]


@functools.cache
def eager(depth):
    model = blocks(depth, dropout=0.3, norm=nnx.BatchNorm)
    return model, ls.value_and_grad(square)(model, inputs())


@pytest.mark.parametrize("remat", POLICIES)
@pytest.mark.parametrize(("depth", "pack"), [(0, True), (2, True), (13, True), (7, False)])
def test_remat_gives_the_results_of_the_loop(remat, depth, pack):
    model = blocks(depth, pack=pack, remat=remat, dropout=0.3, norm=nnx.BatchNorm)
    twin, expected = eager(depth)
    assert_close(ls.jit(ls.value_and_grad(square))(model, inputs()), expected, 1e-4)
    assert_close(model, twin)


def test_remat_works_under_eager_jax_grad_of_a_closed_over_model():
    model = ls.Sequential([linear(seed) for seed in range(3)], remat="sqrt")
    plain = ls.Sequential(list(model))
    assert_close(
        jax.grad(lambda x: square(model, x))(inputs()), jax.grad(lambda x: square(plain, x))(inputs())
    )


@pytest.mark.cpu("elsewhere the temporary memory has the workspace of a library for matrix products")
def test_sqrt_remat_saves_memory():
    def temporary(remat):
        lowered = ls.jit(ls.grad(square)).lower(blocks(101, remat=remat), inputs(4096, 4))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary("sqrt") < temporary("layer") / 3
