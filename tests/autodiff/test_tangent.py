import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import layerseq as ls
from layerseq import testing
from tests.helpers import arrays, assert_close, assert_same_bits, blocks, inputs, linear, siblings, square

scalars = st.floats(-3, 3, width=32, allow_subnormal=False)


@settings(max_examples=12)
@given(testing.sequentials(max_layers=40, widths=[3]), scalars, scalars)
def test_tangents_form_a_vector_space(pair, a, b):
    model, x = pair
    with jax.enable_x64(True):
        for _, variable in nnx.iter_graph(model):
            if isinstance(variable, nnx.Param):
                variable.set_value(variable[...].astype(float))
        depths = (len(model), len(model) // 2, 1)
        u, v, w = (ls.grad(lambda m, n=n: jnp.sin(m[:n](x.astype(float))).sum())(model) for n in depths)
        zero = ls.zero_tangent(model)
        for left, right in [
            ((u + v) + w, u + (v + w)),
            (u + v, v + u),
            (u + zero, u),
            (u - u, zero),
            (-u, -1 * u),
            (a * (u + v), u * a + v * a),
            ((a + b) * u, a * u + b * u),
            (u / 4, 0.25 * u),
            (sum([u, v, w]), u + v + w),
        ]:
            assert_close(dict(left), dict(right), 1e-9)
        assert_close(dict(u + v), {path: np.asarray(u[path]) + np.asarray(v[path]) for path in u})
        np.testing.assert_allclose(u.dot(v), sum(np.vdot(u[path], v[path]) for path in u), 1e-9, 1e-12)
        assert (v + w).unused == v.unused & w.unused
        assert (u + zero).unused == u.unused

        add = jax.jit(lambda *terms: jax.tree.map(jnp.add, *terms))
        stacked = jax.tree.map(lambda *rows: jnp.stack(rows), u, v, w)
        flat, unravel = ravel_pytree(u)
        for left, right in [
            (add(add(u, v), w), u + (v + w)),
            (add(zero, v), v),
            (jax.lax.scan(lambda total, term: (total + term, None), zero, stacked, length=3)[0], u + v + w),
            (jax.lax.cond(a > b, lambda: u, lambda: w), u if a > b else w),
            (optax.tree.scale(-2.0, v), -2 * v),
            (unravel(flat / 4), u / 4),
        ]:
            assert_close(dict(left), dict(right), 1e-9)
            assert left.unused == right.unused


def test_a_tangent_is_a_mapping_and_a_pytree():
    model = siblings()
    tangent = ls.grad(square)(model, inputs())
    assert {p: a.shape for p, a in tangent.items()} == {p: a.shape for p, a in ls.parameters(model).items()}
    assert tangent.unused == {path for path in tangent if path.startswith("net_b/")}
    assert not any(np.any(tangent[path]) for path in tangent.unused)
    assert jax.jit(lambda t: t)(tangent).unused == jax.tree.map(jnp.abs, tangent).unused == tangent.unused
    np.testing.assert_allclose(optax.tree.norm(tangent), tangent.norm(), 1e-6)
    assert tangent != 1 * tangent
    with pytest.raises(TypeError):
        tangent["net_a/0/linear/bias"] = 0


@pytest.mark.parametrize("scalar", [2, np.float64(2), np.array(2.0), jnp.float32(2)])
def test_scalars_keep_the_dtype(scalar):
    tangent = ls.grad(square)(linear(param_dtype=jnp.bfloat16), inputs())
    assert_same_bits(dict(scalar * tangent), dict(tangent + tangent))


def test_unused_zeros_survive_division_by_zero():
    zero = ls.zero_tangent(linear())
    assert_same_bits(dict(zero / zero.norm()), dict(zero))


def test_a_complex_number_cannot_scale_real_parameters():
    with pytest.raises(TypeError, match="complex"):
        1j * ls.zero_tangent(linear())


def swap(model):
    model.net_b[0], model.net_b[1] = model.net_b[1], model.net_b[0]


def swap_attributes(model):
    model.net_a, model.net_b = model.net_b, model.net_a


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.net_b.append(linear()), "2 layers under 'net_b', but the .* has 3"),
        (swap, "different layers at position 0 under 'net_b'"),
        (swap_attributes, "no longer the same parameter"),
        (
            lambda m: setattr(m.net_a[0], "linear", linear(0, 4, 5)),
            r"'net_a/0/linear/bias' has shape \(4,\).*\(5,\)",
        ),
    ],
)
def test_a_tangent_from_before_an_edit_is_refused(edit, message):
    model = siblings()
    optimizer, tangent = ls.Optimizer(model, optax.sgd(0.1)), ls.grad(square)(model, inputs())
    edit(model)
    before = arrays(model)
    for use in (
        lambda: ls.move(model, along=tangent),
        lambda: optimizer.update(model, tangent),
        lambda: tangent + ls.zero_tangent(model),
        lambda: ls.jvp(square, model, tangent, inputs()),
    ):
        with pytest.raises(ls.StructureError, match=message):
            use()
    assert_same_bits(model, before)


def test_move_takes_any_mapping_and_is_all_or_nothing():
    model = blocks(2)
    before = ls.parameters(model)
    steps = {path: np.ones(value.shape) for path, value in before.items()}
    with pytest.raises(ls.StructureError, match="1/linear/kernel"):
        ls.move(model, along=steps | {"1/linear/kernel": np.ones(3)})
    with pytest.raises(ls.StructureError, match="0/linear/bias"):
        ls.move(model, along=dict(list(steps.items())[1:]))
    ls.move(model, along=steps)
    assert_close(ls.parameters(model), {path: value + 1 for path, value in before.items()})


def test_parameters_come_in_layer_order():
    assert [int(path.split("/")[0]) for path in ls.parameters(blocks(12))][::2] == list(range(12))
