"""Each of these fails when JAX keeps derivative rules, effects or references in another way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerseq.upstream import custom_rules, jaxprs

X = jnp.array([1.0, 2.0])


def first_equation(function):
    return jax.make_jaxpr(function)(X).eqns[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_the_users_rules_and_static_arguments_are_found(transform):
    box, forward, backward = object(), lambda box, x: (x, None), lambda box, _, g: (g,)
    function = jax.custom_vjp(lambda box, x: x, nondiff_argnums=(0,))
    function.defvjp(forward, backward)
    rule = custom_rules.rule_of(first_equation(transform(lambda x: function(box, x))))
    assert {forward, box} <= set(custom_rules.users_parts(rule.forward))
    assert backward in custom_rules.users_parts(rule.backward)


def test_a_rule_of_jax_has_nothing_of_the_users():
    assert custom_rules.users_parts(custom_rules.rule_of(first_equation(jax.nn.relu)).forward) == []


def test_callbacks_references_and_named_axes_are_told_apart():
    assert jaxprs.is_callback(first_equation(lambda x: jax.pure_callback(np.sin, X, x)))
    made = first_equation(lambda x: jax.new_ref(x)[...])
    assert jaxprs.has_effect(made)
    assert jaxprs.references_in(made.outvars)
    [index] = jax.make_jaxpr(lambda: jax.lax.axis_index("a"), axis_env=[("a", 2)])().eqns
    assert not jaxprs.has_effect(index)


@pytest.mark.parametrize("name", sorted(jaxprs.WITHOUT_DERIVATIVE))
def test_operations_without_a_derivative_give_symbolic_zeros(name):
    assert jax.grad(lambda x: jnp.sqrt(getattr(jax.lax, name)(jnp.sqrt(x))))(0.0) == 0


def test_small_constants_are_copied_and_references_are_not():
    small, large, reference = X + 1, jnp.ones(1 << 15), jax.new_ref(X)
    jaxpr = jaxprs.with_own_constants(jax.make_jaxpr(lambda x: x * small + large.sum() + reference[...])(X))
    small.delete()
    assert {id(large), id(reference)} <= set(map(id, jaxpr.consts))
    np.testing.assert_allclose(jaxprs.evaluate(jaxpr, [X])[0], np.array([3, 8]) + (1 << 15))
