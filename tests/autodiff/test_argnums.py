"""Gradients by several arguments, and gradients that leave state alone."""

import jax
import jax.numpy as jnp
import pytest

import layerseq as ls
from tests.helpers import arrays, assert_close, assert_same_bits, batch_norm, blocks, inputs, linear, square

X = inputs()


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_a_pytree_of_modules_and_arrays_equals_jax_grad(wrap):
    def loss(first, rest, x):
        return (rest["scale"] * rest["nets"][0](first(x))).sum()

    first, rest = blocks(5), {"nets": [linear(1), linear(2)], "scale": jnp.arange(4.0)}
    one, others, by_x = wrap(ls.grad(loss, argnums=(0, 1, 2)))(first, rest, X)
    expected = jax.grad(loss, (0, 1, 2))(first, rest, X)
    assert_close(dict(one), ls.parameters(expected[0]))
    assert_close(dict(others["nets"][0]), ls.parameters(expected[1]["nets"][0]))
    assert_close((others["scale"], by_x), (expected[1]["scale"], expected[2]))
    assert (others["nets"][0].unused, others["nets"][1].unused) == (set(), {"bias", "kernel"})


def test_a_layer_that_two_models_share_has_the_whole_gradient_in_both():
    shared = linear()
    a, b = ls.Sequential(shared), ls.Sequential(shared, linear(1))
    ls.freeze(b[1])
    of_a, of_b = ls.grad(lambda a, b: a(X).sum() + b[0](X).sum(), argnums=(0, 1))(a, b)
    assert of_a["0/bias"].tolist() == of_b["0/bias"].tolist() == [2 * len(X)] * 4
    assert of_b.unused == {"1/bias", "1/kernel"}


def test_vjp_gives_a_tangent_for_every_module():
    a, b = linear(0), linear(1)
    y, pullback = ls.vjp(lambda a, b, name, x: b(a(x)), a, b, "text", X)
    of_a, of_b, of_name, of_x = pullback(y)
    expected = jax.vjp(lambda a, b, x: b(a(x)), a, b, X)[1](y)
    assert_close((dict(of_a), dict(of_b), of_x), (*map(ls.parameters, expected[:2]), expected[2]))
    assert of_name is None


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit])
def test_without_update_state_nothing_moves_and_the_gradient_is_the_same(wrap):
    model = blocks(4, dropout=0.5, norm=batch_norm)
    before, direction = arrays(model), ls.parameters(model)
    gradient = ls.grad(square, update_state=False)
    tangent = wrap(gradient)(model, X)
    wrap(lambda model: ls.jvp(gradient, model, direction, X, update_state=False))(model)
    ls.vjp(square, model, X, update_state=False)
    assert_same_bits(model, before)
    assert_close(dict(tangent), dict(ls.grad(square)(model, X)), 1e-4)
    assert model[0].norm.mean[...].any()


def test_bad_argnums_are_refused():
    for argnums in (2, (0, 0), ()):
        with pytest.raises(ls.BadValueError, match="argnums"):
            ls.grad(square, argnums=argnums)(linear(), X)
    with pytest.raises(ls.BadTypeError, match="argument 1 must be"):
        ls.grad(square, argnums=1)(linear(), jnp.ones(4, int))
