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
    compilations,
    inputs,
    linear,
    moments,
    square,
    train_step,
)


def heads():
    return ls.Sequential({"trunk": linear(9), "heads": ls.Switch(linear(0), blocks(4), linear(2))})


def test_one_compilation_serves_all_tasks_and_idle_branches_keep_their_bits():
    model, reference = heads(), heads()
    optimizer, plain = (ls.Optimizer(m, optax.adamw(0.1, weight_decay=0.1)) for m in (model, reference))
    step, x = ls.jit(train_step), inputs()
    step(model, optimizer, x, index=0)
    for index in (1, 2, 1, 0):
        idle = [branch for number, branch in enumerate(model["heads"]) if number != index]
        before = [arrays(branch) for branch in idle]
        with compilations() as compiled:
            step(model, optimizer, x, index=index)
        assert not compiled
        assert_same_bits([arrays(branch) for branch in idle], before)
    for index in (0, 1, 2, 1, 0):
        train_step(reference, plain, x, index=index)
    assert_close(model, reference, 1e-4)
    assert_close(moments(optimizer, model), moments(plain, reference), 1e-4)


def test_only_the_chosen_branch_runs():
    ran = []

    def branch(name):
        return lambda x: (jax.debug.callback(lambda: ran.append(name)), x)[1]

    ls.jit(lambda model, i: model(1.0, index=i))(ls.Switch(branch("a"), branch("b")), 1)
    jax.effects_barrier()
    assert ran == ["b"]


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, nnx.jit])
def test_under_vmap_a_branch_is_used_if_any_example_chose_it(wrap):
    def loss(model, x, index):
        return jax.vmap(lambda x, i: model(x, index=i))(x, index).sum()

    model, x, index = heads(), inputs(), [0, 2, 2, 0, 2]
    tangent = wrap(ls.grad(loss))(model, x, jnp.array(index))
    expected = ls.grad(lambda model: sum(model(row, index=i).sum() for row, i in zip(x, index, strict=True)))(
        model
    )
    assert tangent.unused == expected.unused == {path for path in tangent if path.startswith("heads/1/")}
    assert_close(dict(tangent), dict(expected))


class Routed(nnx.Module):
    """Each block picks a branch by a number of its own."""

    def __init__(self, seed):
        self.choice = nnx.Variable(jnp.array(seed % 3 % 2))
        self.switch = ls.Switch(linear(seed), ls.Sequential(linear(seed + 50), jnp.tanh))

    def __call__(self, x):
        return self.switch(x, index=self.choice[...])


@pytest.mark.parametrize("remat", [None, "layer", "sqrt"])
def test_switches_in_a_packed_run_are_tracked_row_by_row(remat):
    model = ls.Sequential([Routed(seed) for seed in range(8)], pack=True, remat=remat)
    packed, looped = ls.jit(ls.grad(square))(model, inputs()), ls.grad(square)(model, inputs())
    assert len(looped.unused) == 16
    assert packed.unused == looped.unused
    assert_close(dict(packed), dict(looped))


def test_a_weight_shared_with_a_branch_not_taken_is_used():
    shared = linear(0)
    model = ls.Sequential(shared, ls.Switch(ls.Sequential(shared, linear(1)), linear(2)))
    gradient = ls.jit(ls.grad(square))
    first, second = gradient(model, inputs(), index=0), gradient(model, inputs(), index=1)
    assert second.unused == {"1/0/1/bias", "1/0/1/kernel"}
    assert (first + second).unused == frozenset()
    assert (second - 2 * second).unused == second.unused


def test_only_the_chosen_branch_updates_its_state():
    def make():
        return ls.Switch([blocks(1, seed, dropout=0.5, norm=nnx.BatchNorm) for seed in range(2)])

    model, reference = make(), make()
    for index in (1, 1, 0):
        assert_close(ls.jit(square)(model, inputs(), index=index), square(reference, inputs(), index=index))
    assert_close(model, reference)


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_is_an_error(index):
    model = heads()
    with pytest.raises(IndexError, match=f"index {index} is out of range for 3"):
        model(inputs(), index=index)
    optimizer, before, step = ls.Optimizer(model, optax.sgd(0.1)), arrays(model), ls.jit(train_step)
    with pytest.raises(IndexError, match=f"index {index} is out of range for 3"):
        step(model, optimizer, inputs(), index=index)
    assert_same_bits(model, before)
    assert np.isfinite(step(model, optimizer, inputs(), index=0))


def test_a_failed_check_in_fit_leaves_the_last_completed_step():
    def run(indices):
        model = heads()
        batches = [(inputs(), index) for index in indices]
        return model, lambda: ls.fit(model, lambda m, x, i: square(m, x, index=i), batches, optax.adam(0.1))

    (model, failing), (reference, passing) = run([0, 1, 7, 2]), run([0, 1])
    with pytest.raises(IndexError, match="index 7 is out of range"):
        failing()
    passing()
    assert_same_bits(model, reference)


def test_names_unlike_outputs_and_bad_indices():
    model = ls.Switch({"wide": linear(0), "narrow": linear(1, 4, 2)})
    assert model(inputs(), index="narrow").shape == (5, 2)
    with pytest.raises(ls.StructureError, match=r"'wide' gives float32\[5, 4\], but branch 'narrow'"):
        ls.jit(square)(model, inputs(), index=0)
    for index in (0.0, np.array([0, 1])):
        with pytest.raises(TypeError, match="one integer index"):
            model(inputs(), index=index)


def test_a_branch_that_is_added_in_a_deep_model_can_be_chosen(caplog):
    heads, x = ls.Switch(linear(0), linear(1)), inputs()
    layer = linear()
    model = ls.Sequential(*[nnx.clone(layer) for _ in range(100)], heads)
    call = ls.jit(lambda model, x, task: model(x, index=task))
    call(model, x, 0)
    heads.append(linear(2))
    assert_close(call(model, x, 2), model(x, index=2))
    assert not caplog.records
