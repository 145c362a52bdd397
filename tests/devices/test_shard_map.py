"""A traced Switch under `jax.shard_map`, against `jax.lax.switch`."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import layerseq as ls
from tests.helpers import assert_close, inputs, linear

pytestmark = pytest.mark.devices(4)


def mapped(function, manual, check_vma, index_spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    specs = {"in_specs": (P("a"), index_spec), "out_specs": P("a")}
    return jax.shard_map(function, mesh=mesh, axis_names=set(manual), check_vma=check_vma, **specs)


@pytest.mark.parametrize("index_spec", [P(), P("a")], ids=["one index", "an index per shard"])
@pytest.mark.parametrize(("manual", "check_vma"), [("a", True), ("a", False), ("ab", True)])
def test_values_and_gradients_are_those_of_lax_switch(manual, check_vma, index_spec):
    first, second = linear(0), linear(1)
    model = ls.Switch(first, second, jnp.sin)

    def run(function):
        inner = mapped(function, manual, check_vma, index_spec)
        return jax.jit(jax.value_and_grad(lambda x, i: inner(x, i).sum()))(inputs(4, 4), jnp.array([1, 2]))

    expected = run(lambda x, i: jax.lax.switch(i[0], [lambda x: first(x), lambda x: second(x), jnp.sin], x))
    assert_close(run(lambda x, i: model(x, index=i[0])), expected)


def test_a_bad_index_is_an_error_where_only_some_axes_are_manual():
    model = ls.Switch(jnp.tanh, jnp.sin)
    function = jax.jit(mapped(lambda x, i: model(x, index=i), "a", True, P()))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="index 5 is out of range"):
        jax.block_until_ready(function(jnp.ones(2), jnp.int32(5)))

    # That failure is none of a later call with a callback of its own.
    seen = []
    noisy = ls.jit(lambda x: (jax.debug.callback(lambda x: seen.append(float(x)), x), 2 * x)[1])
    assert (noisy(1.0), seen) == (2.0, [1.0])

    # JAX raises it again at every barrier, until each device has had another call with an effect.
    for device in jax.devices():
        jax.jit(lambda x: jax.debug.callback(lambda _: None, x))(jax.device_put(1.0, device))
    jax.effects_barrier()
