"""What an optimizer keeps: its form, averages, masters, counters, and where it lies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import layerseq as ls
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    moments,
    siblings,
    square,
    train_step,
)

STEP = ls.jit(train_step)
WAYS = {"eager": train_step, "jit": STEP, "fit": lambda m, o, x: ls.fit(m, square, (x,), o)}


def size_of(optimizer):
    return sum(leaf.size for leaf in jax.tree.leaves(optimizer) if leaf.ndim)


@pytest.mark.parametrize("orbax", [False, True])
def test_flaxs_recipe_resumes_exactly_after_packed_steps(orbax, tmp_path):
    def build():
        model = blocks(11)
        return model, ls.Optimizer(model, optax.adam(0.01), ema=0.5)

    run, fresh = build(), build()
    STEP(*run, inputs())
    state = nnx.state(run)
    assert jax.tree.structure(state) == jax.tree.structure(nnx.state(fresh))
    if orbax:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", state)
            checkpointer.wait_until_finished()
            state = checkpointer.restore(tmp_path / "run", nnx.state(fresh))
    STEP(*fresh, inputs(seed=1))
    nnx.update(fresh, state)
    STEP(*run, inputs()), STEP(*fresh, inputs())
    assert_same_bits(nnx.state(fresh), nnx.state(run))


@pytest.mark.parametrize("way", WAYS)
def test_the_average_equals_optaxs_debiased_one(way):
    model, ema = siblings(4), optax.ema(0.8)
    optimizer, state = ls.Optimizer(model, optax.adam(0.1), ema=0.8), ema.init(ls.parameters(model))
    for seed in range(4):
        WAYS[way](model, optimizer, inputs(seed=seed))
        expected, state = ema.update(ls.parameters(model), state)
    average = optimizer.averaged(model)
    assert_close(ls.parameters(average), expected)
    assert_same_bits(average.net_b, model.net_b)


def test_the_average_moves_only_when_an_update_is_applied():
    model, ones = linear(), {"bias": jnp.ones(4), "kernel": jnp.ones((4, 4))}
    start, optimizer = model.bias[...], ls.Optimizer(model, optax.sgd(1.0), accumulate=2, ema=0.5)
    for moved in (0, 1, 1, 5 / 3):
        optimizer.update(model, ones)
        assert_close(optimizer.averaged(model).bias[...], start - moved)
    with pytest.raises(ls.LayerseqError, match="ema="):
        ls.Optimizer(model, optax.sgd(1.0)).averaged(model)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_masters_add_up_small_steps_and_a_write_resets_one(dtype, wrap, tmp_path):
    def build():
        model = ls.Sequential(
            [
                nnx.Linear(
                    2,
                    2,
                    use_bias=False,
                    kernel_init=nnx.initializers.ones,
                    param_dtype=dtype,
                    rngs=nnx.Rngs(0),
                )
                for _ in range(4)
            ]
        )
        return model, ls.Optimizer(model, optax.sgd(2.0**-13), master=True)

    (model, optimizer), step = (
        build(),
        wrap(lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, ls.parameters(m)))),
    )
    for count in range(64):
        if count == 32:
            model[1].kernel[...] = jnp.full((2, 2), 0.5, dtype)
            ls.save(tmp_path / "run", (model, optimizer))
            model, optimizer = ls.load(tmp_path / "run", into=build())
        step(model, optimizer)
    assert [float(layer.kernel[0, 0]) for layer in model] == [1 - 2**-7, 0.5 - 2**-8, 1 - 2**-7, 1 - 2**-7]
    assert model[0].kernel.dtype == dtype


@pytest.mark.parametrize("way", [*WAYS, "nnx.jit"])
def test_a_frozen_parameter_has_no_moments_until_it_trains(way, tmp_path):
    tx, step = optax.adagrad(0.1), WAYS.get(way, nnx.jit(train_step))  # Its state does not start at zero.
    model, twin = blocks(8), blocks(8)
    ls.freeze(model[:7])
    optimizer, plain = ls.Optimizer(model, tx, ema=0.5), ls.Optimizer(twin, tx, ema=0.5)
    ls.freeze(twin[:7])
    for _ in range(2):
        step(model, optimizer, inputs()), train_step(twin, plain, inputs())
        assert_close(moments(optimizer, model), moments(plain, twin))
        assert_close(optimizer.averaged(model), plain.averaged(twin))
        sizes = size_of(optimizer)
        ls.save(tmp_path / "run", (model, optimizer))
        ls.load(tmp_path / "run", into=(model, optimizer))
        ls.unfreeze(model[:4]), ls.unfreeze(twin[:4])
    assert sizes == size_of(plain) * 5 // 8
    assert_close(model, twin)


@pytest.mark.parametrize("make", [optax.adan, optax.contrib.ademamix, optax.contrib.simplified_ademamix])
def test_optimizers_with_other_counters_skip_too(make):
    model, alone = siblings(1), siblings(1).net_b
    optimizer, values = ls.Optimizer(model, make(0.01)), ls.parameters(alone)
    state = optimizer.tx.init(values)
    for both in (False, True, False, True):
        tangent = ls.grad(square)(model, inputs(), both=both)
        optimizer.update(model, tangent)
        if both:
            updates, state = optimizer.tx.update(dict(tangent.under("net_b")), state, values)
            values = optax.apply_updates(values, updates)
    assert_close(ls.parameters(model.net_b), values)


class Mine(NamedTuple):
    ticks: jax.Array


BY_TICKS = optax.GradientTransformation(
    lambda parameters: Mine(jnp.int32(1)),
    lambda g, state, _=None: (
        jax.tree.map(lambda a: state.ticks * jnp.ones_like(a), g),
        Mine(state.ticks + 1),
    ),
)


@pytest.mark.parametrize(("scope", "moved"), [("parameter", 1), ("global", 2)])
def test_a_counter_of_ones_own_is_declared_or_refused(scope, moved):
    model = siblings(1)
    start = model.net_b[0].linear.bias[...]
    with pytest.raises(ValueError, match=r'counters=\{"ticks"'):
        train_step(model, ls.Optimizer(model, BY_TICKS), inputs())
    optimizer = ls.Optimizer(model, BY_TICKS, counters={"ticks": scope})
    train_step(model, optimizer, inputs()), train_step(model, optimizer, inputs(), both=True)
    assert_close(model.net_b[0].linear.bias[...], start + moved)
    with pytest.raises(ValueError, match="the state has only"):
        ls.Optimizer(model, BY_TICKS, counters={"tick": "global"})


@pytest.mark.parametrize("way", WAYS)
def test_state_in_one_flat_array_refuses_to_follow_an_edit(way):
    model = blocks(2)
    optimizer = ls.Optimizer(model, optax.flatten(optax.sgd(0.1, 0.9)))
    train_step(model, optimizer, inputs())
    model.reverse()
    before = arrays(model)
    with pytest.raises(ValueError, match="cannot follow an edit"):
        WAYS[way](model, optimizer, inputs())
    assert_same_bits(model, before)


def test_injected_values_are_not_rounded_to_bfloat16():
    optimizer = ls.Optimizer(linear(param_dtype=jnp.bfloat16), optax.inject_hyperparams(optax.adam)(0.1))
    assert optimizer.hyperparams["b2"] == np.float32(0.999)


@pytest.mark.parametrize("way", WAYS)
def test_optimizer_sharding_is_kept_through_steps_and_a_resume(way, tmp_path):
    mesh, model = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,)), blocks(4)
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, PartitionSpec())))
    for block in model:
        block.linear.kernel.set_metadata(optimizer_sharding=("x", None))
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    for _ in range(2):
        WAYS[way](model, optimizer, inputs())
        assert optimizer.state_of("2/linear/kernel")["0/mu"].addressable_shards[0].data.shape == (1, 4)
        assert model[2].linear.kernel[...].sharding.is_fully_replicated
        ls.save(tmp_path / "run", (model, optimizer))
        ls.load(tmp_path / "run", into=(model, optimizer))


@pytest.mark.parametrize("way", WAYS)
def test_weights_in_host_memory_stay_there_with_their_moments(way):
    class Offloaded(nnx.Module):
        def __init__(self, kind):
            ones = jnp.ones(4)
            self.gain = nnx.Param(jax.device_put(ones, ones.sharding.with_memory_kind(kind)))

        def __call__(self, x):
            return x * jax.device_put(self.gain.get_value(), jax.memory.Space.Device)

    model, twin = (ls.Sequential([Offloaded(kind) for _ in range(4)]) for kind in ("pinned_host", "device"))
    optimizer, plain = ls.Optimizer(model, optax.adam(0.1)), ls.Optimizer(twin, optax.adam(0.1))
    for _ in range(2):
        WAYS[way](model, optimizer, inputs()), train_step(twin, plain, inputs())
    kept = model[2].gain.get_value(), optimizer.state_of("2/gain")["0/mu"]
    assert [array.sharding.memory_kind for array in kept] == ["pinned_host"] * 2
    assert_close(model, twin)


def test_an_eager_update_of_a_deep_model_compiles_a_program_of_one_size():
    def update(depth):
        model = ls.Sequential([nnx.clone(template) for _ in range(depth)])
        optimizer, before = ls.Optimizer(model, optax.adam(0.1)), ls.parameters(model)

        optimizer.update(model, before)
        assert_close(
            ls.parameters(model), {path: value - 0.1 * np.sign(value) for path, value in before.items()}, 1e-4
        )
        return len(optimizer._store.variables)

    template = linear()
    assert update(40) == update(80) == 5
