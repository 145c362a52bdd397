"""All tangents of one model are one pytree, and what is unused survives JAX's rebuilding them."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, PartitionSpec

import layerseq as ls
from tests.helpers import Siblings, arrays, assert_close, assert_same_bits, inputs, linear, square

IDLE = {"1/bias", "1/kernel"}


def heads():
    """The first has an entry that is used and exactly zero."""
    return ls.Switch(nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)), linear(1))


TAKEN = {
    "eager": lambda model: ls.grad(square)(model, inputs(), index=0),
    "traced index": lambda model: ls.jit(ls.grad(square))(model, inputs(), index=0),
}
REBUILT = {
    "jit": jax.jit(lambda t: t),
    "map": lambda t: jax.tree.map(lambda a: -3 * a, t),
    "sum": lambda t: jax.tree.map(jnp.add, t, t),
    "own operations in jit": jax.jit(lambda t: (t - 2 * t) / 3),
    "scan": lambda t: jax.lax.scan(lambda c, _: (c + t, None), 0 * t, length=2)[0],
    "vmap": lambda t: jax.tree.map(lambda a: a[1], jax.vmap(lambda k: k * t)(jnp.ones(2))),
    "ravel": lambda t: ravel_pytree(t)[1](ravel_pytree(t)[0]),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
}


@pytest.mark.parametrize("how", TAKEN)
@pytest.mark.parametrize("name", REBUILT)
def test_unused_stays_unused_and_a_used_zero_stays_used(how, name):
    model = heads()
    tangent = TAKEN[how](model)
    assert not np.any(tangent["0/lora/lora_a"])
    assert jax.tree.structure(tangent) == jax.tree.structure(ls.zero_tangent(model))
    assert_close(jax.tree.leaves(tangent), list(tangent.values()))
    rebuilt, idle = REBUILT[name](tangent), arrays(model[1])
    assert rebuilt.unused == IDLE
    optimizer = ls.Optimizer(model, optax.adamw(0.1, weight_decay=1.0))
    ls.jit(lambda m, o, t: o.update(m, t))(model, optimizer, rebuilt)
    assert_same_bits(model[1], idle)
    assert optimizer.state_of("0/lora/lora_a")["0/count"] == 1


@pytest.mark.parametrize(
    "fill",
    [
        lambda t: jax.tree.map(jnp.ones_like, t),
        lambda t: optax.tree.random_like(jax.random.key(0), t),
        lambda t: ravel_pytree(t)[1](jnp.arange(20.0)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, nnx.jit])
def test_a_zero_tangent_that_was_filled_is_a_step(fill, wrap):
    model = linear()
    before, tangent = ls.parameters(model), fill(ls.zero_tangent(model))
    wrap(lambda m, o, t: o.update(m, t))(model, ls.Optimizer(model, optax.sgd(1.0)), tangent)
    assert_close(ls.parameters(model), {path: before[path] - tangent[path] for path in before})


def test_plain_optax_takes_tangents_as_its_trees():
    model, tx = heads(), optax.adam(0.1)
    tangent = TAKEN["eager"](model)
    updates, _ = tx.update(tangent, tx.init(ls.zero_tangent(model)))
    assert_close(dict(updates), tx.update(dict(tangent), tx.init(dict(tangent)))[0])
    assert jax.tree.map(jnp.shape, tangent)["1/bias"] == (4,)


def test_derivatives_flow_through_a_rebuilt_entry_of_zeros():
    def slope(model, rebuild):
        return rebuild(ls.grad(square)(model, inputs()))["lora/lora_a"].sum()

    model = heads()[0]
    expected = ls.grad(slope)(model, lambda t: t)
    assert np.any(expected["lora/lora_b"])
    assert_close(dict(ls.grad(slope)(model, REBUILT["jit"])), dict(expected))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_a_coupled_transformation_takes_a_rebuilt_tangent_unless_it_has_an_idle_entry(wrap):
    def step(model, optimizer, **keywords):
        optimizer.update(model, jax.tree.map(lambda a: 1 * a, ls.grad(square)(model, inputs(), **keywords)))

    model, twin = heads()[0], heads()[0]
    wrap(step)(model, ls.Optimizer(model, optax.flatten(optax.adam(0.1))))
    step(twin, ls.Optimizer(twin, optax.adam(0.1)))
    assert_close(model, twin)
    model = heads()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match='unused="zero"'):
        wrap(step)(model, ls.Optimizer(model, optax.flatten(optax.adam(0.1))), index=0)
    assert_same_bits(model, heads())


@pytest.mark.parametrize("tasks", [[0, 0, 0, 0], [0, 0, 1, 0]])
def test_a_switch_inside_shard_map_is_used_if_any_shard_chose_it(tasks):
    mesh, spec = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,)), PartitionSpec("i")

    def loss(model, x, tasks):
        call = jax.shard_map(
            lambda x, task: model(x, index=task[0]), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        return (call(x, tasks) ** 2).sum()

    model, x = heads(), inputs(4, 4)
    tangent = ls.jit(ls.grad(loss))(model, x, jnp.array(tasks))
    expected = ls.grad(lambda m: sum((m(row, index=i) ** 2).sum() for row, i in zip(x, tasks, strict=True)))(
        model
    )
    assert tangent.unused == expected.unused
    assert_close(dict(tangent), dict(expected))


@pytest.mark.parametrize("make", [jnp.exp, jnp.cos, lambda z: z + 1, lambda z: z**0, jax.nn.sigmoid])
@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_a_gradient_that_a_rule_makes_out_of_zeros_is_used(make, wrap):
    attach = jax.custom_vjp(lambda y, aux: y)
    attach.defvjp(lambda y, aux: (y, None), lambda _, g: (g, make(jnp.zeros(()))))
    loss = lambda m, x: attach(m.net_a(x), m.net_b(x).sum()).sum()  # noqa: E731
    assert not wrap(ls.grad(loss))(Siblings(linear(0), linear(1)), inputs()).unused
