"""Arithmetic on tangents equals NumPy's on dicts, and follows the rules for what is unused."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from tests.helpers import assert_close, assert_same_bits, blocks, inputs, linear, siblings, square

MODEL = ls.Parallel(*(linear(seed, 2, 2) for seed in range(3)))
PATHS = frozenset(ls.parameters(MODEL))


@st.composite
def tangents(draw):
    """A gradient through some of the branches, and the paths of the others."""
    chosen, x = draw(st.sets(st.integers(0, 2))), inputs(3, 2, seed=draw(st.integers(0, 99)))
    tangent = ls.grad(lambda model: sum((square(model[n], x) for n in chosen), 0.0))(MODEL)
    return tangent, {path for path in PATHS if int(path[0]) not in chosen}


def assert_equal(tangent, values, unused):
    assert_close(dict(tangent), {path: np.float32(value) for path, value in values.items()})
    assert tangent.unused == unused


@settings(max_examples=40)
@given(tangents(), tangents(), tangents(), st.sampled_from([-2.0, 0.0, 0.5]))
def test_the_laws_hold_with_what_is_unused(first, second, third, number):
    (t, t_unused), (u, u_unused), (v, v_unused) = first, second, third
    a, b, c = ({path: np.asarray(array) for path, array in each.items()} for each in (t, u, v))

    def each(function):
        return {path: function(a[path], b[path], c[path]) for path in a}

    for product in t * u, u * t:
        assert_equal(product, each(lambda a, b, c: a * b), t_unused | u_unused)
    for product in (t * u) * v, t * (u * v):
        assert_equal(product, each(lambda a, b, c: a * b * c), t_unused | u_unused | v_unused)
    for distributed in t * (u + v), t * u + t * v:
        assert_equal(distributed, each(lambda a, b, c: a * (b + c)), t_unused | (u_unused & v_unused))
    for squared in t * t, t**2, abs(t) ** 2, t.map(jnp.square):
        assert_equal(squared, each(lambda a, b, c: a * a), t_unused)
    assert_equal(t / (abs(u) + 1), each(lambda a, b, c: a / (abs(b) + 1)), t_unused)
    assert_equal(t / t, each(lambda a, b, c: 1.0 * (a != 0)), t_unused)
    assert_equal(t.map(jnp.maximum, u), each(lambda a, b, c: np.maximum(a, b)), t_unused & u_unused)
    assert_equal(number * t, each(lambda a, b, c: number * a), t_unused)
    assert_equal(number - t, each(lambda a, b, c: number - a), set())
    assert_equal(number / (t * t + 1), each(lambda a, b, c: number / (a * a + 1)), set())
    assert_equal(t**0, each(lambda a, b, c: np.ones_like(a)), set())
    assert_equal(t.map(jnp.exp), each(lambda a, b, c: np.exp(a)), set())
    assert_equal(b * t, each(lambda a, b, c: a * b), t_unused)
    assert_equal(t - b, each(lambda a, b, c: a - b), set())
    assert_equal(t.map(jnp.multiply, b), each(lambda a, b, c: a * b), t_unused)


def adam(model, m, v, n, x):
    g = ls.grad(square)(model, x)
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    ls.move(model, -0.01 * (m / (1 - 0.9**n)) / ((v / (1 - 0.999**n)).map(jnp.sqrt) + 1e-8))
    return m, v


@pytest.mark.parametrize("compiled", [lambda step: step, ls.jit], ids=["eager", "compiled"])
def test_adam_by_hand_equals_optax_and_leaves_a_siblings_bits(compiled, x64):
    model, x, tx = siblings(8, pack=True), inputs(), optax.adam(0.01)
    model.net_b[0].linear.bias[...] = -jnp.zeros(4, "float32")
    sibling, (graph, weights) = nnx.clone(model.net_b), nnx.split(nnx.clone(model.net_a))
    m = v = ls.zero_tangent(model)
    step, state = compiled(adam), tx.init(weights)
    for n in range(1, 5):
        m, v = step(model, m, v, jnp.asarray(n), x)
        updates, state = tx.update(jax.grad(lambda w: square(nnx.merge(graph, w), x))(weights), state)
        weights = optax.apply_updates(weights, updates)
    assert_close(model.net_a, weights)
    assert_same_bits(model.net_b, sibling)
    assert m.unused == v.unused == {path for path in m if path.startswith("net_b")}


def test_the_program_does_not_grow_with_the_depth_of_a_packed_run():
    def operations(depth):
        model = blocks(depth, pack=True)
        zero = ls.grad(square)(model, inputs())
        text = ls.jit(adam).lower(model, zero, zero, jnp.float32(1), inputs()).as_text()
        return [text.count(f"stablehlo.{name} ") for name in ("multiply", "divide", "sqrt", "dot_general")]

    assert operations(12) == operations(24)


def test_what_is_unused_can_be_read_while_tracing():
    model, seen = siblings(), []

    @ls.jit
    def step(model, x):
        g = ls.grad(square)(model, x)
        seen.append(((g * ls.parameters(model)) / (abs(g).map(jnp.sqrt) + 1e-8)).unused)

    step(model, inputs())
    assert seen == [{path for path in ls.parameters(model) if path.startswith("net_b")}]


def test_a_branch_that_a_traced_index_left_out_stays_unused():
    @ls.jit
    def normalised(model, index, exponent):
        g = ls.grad(square)(model, inputs(), index=index)
        return g / (g * g).map(jnp.sqrt), abs(g) ** exponent, g.map(jnp.cos)

    signs, powers, cosines = normalised(ls.Switch(linear(0), linear(1)), jnp.int32(1), jnp.float32(2))
    assert signs.unused == powers.unused == {"0/bias", "0/kernel"}
    assert_close([signs["0/bias"], abs(signs["1/bias"])], [jnp.zeros(4), jnp.ones(4)])
    assert not cosines.unused


def test_map_takes_each_row_of_a_pack_by_itself():
    def noisy_directions(model, key):
        g = ls.grad(square)(model, inputs())
        keys = iter(jax.random.split(key, len(g)))
        return dict(g.map(lambda a: a / jnp.linalg.norm(a) + jax.random.normal(next(keys), a.shape)))

    model, key = blocks(8, pack=True), jax.random.key(0)
    assert_close(ls.jit(noisy_directions)(model, key), noisy_directions(model, key))


def test_results_keep_the_parameters_dtypes():
    model = ls.Sequential(linear(param_dtype=jnp.bfloat16), linear(param_dtype=jnp.complex64))
    t = ls.Tangent.like(model, {path: np.ones(array.shape) for path, array in ls.parameters(model).items()})
    for result in t, abs(t), t * t, t + np.float64(1), t**0.5, t.map(lambda a: a != 0), 1 / t:
        assert [a.dtype for a in result.values()] == [a.dtype for a in ls.parameters(model).values()]


def test_moments_of_16_bit_weights_can_have_32_bits():
    g = ls.Tangent.like(linear(0, 1, 1, param_dtype=jnp.bfloat16), {"bias": [1], "kernel": [[1]]})
    zero = (0 * g).map(lambda array: array.astype(jnp.float32))
    v = jax.lax.fori_loop(0, 3000, lambda _, v: 0.999 * v + 0.001 * (g + zero) ** 2, zero)
    np.testing.assert_allclose(v["bias"], 1 - 0.999**3000, rtol=1e-4)


def test_like_takes_flaxs_gradient():
    model = siblings()
    tangent = ls.Tangent.like(model, nnx.grad(square)(model, inputs()))
    assert_close(dict(tangent), dict(ls.grad(square)(model, inputs())))
    assert not tangent.unused


@pytest.mark.parametrize("combine", [operator.mul, operator.add, lambda t, u: t.map(jnp.add, u)])
def test_a_mapping_or_a_tangent_that_does_not_fit_is_refused(combine):
    model = linear()
    tangent, weights = ls.zero_tangent(model), ls.parameters(model)
    with pytest.raises(ls.StructureError, match="'kernel'"):
        combine(tangent, {"bias": weights["bias"]})
    with pytest.raises(ls.StructureError, match="'bias' has shape"):
        combine(tangent, weights | {"bias": jnp.ones(1)})
    with pytest.raises(ls.StructureError, match="shape"):
        combine(tangent, ls.zero_tangent(linear(fan_out=3)))
    with pytest.raises(TypeError, match="a number, a Tangent, or a mapping"):
        combine(tangent, jnp.ones(4))


def test_map_refuses_another_shape_and_like_another_model():
    with pytest.raises(ValueError, match=r"shape \(\) for 'bias'"):
        ls.zero_tangent(linear()).map(jnp.sum)
    with pytest.raises(ls.StructureError, match="'kernel'"):
        ls.Tangent.like(linear(), {"bias": jnp.ones(4)})
