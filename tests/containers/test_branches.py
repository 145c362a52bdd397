import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, inputs, linear, products, square

RUN_TIME = (ValueError, jax.errors.JaxRuntimeError)


def test_branches_equal_their_formulas():
    a, b, x = linear(0), linear(1), inputs()
    assert_close(ls.Residual(a, jnp.tanh)(x), x + jnp.tanh(a(x)))
    assert_close(ls.Parallel(a, b)(x), (a(x), b(x)))
    assert_close(ls.Parallel(a, b, merge=ls.add)(x), a(x) + b(x))
    assert_close(ls.Zip(a, b, merge=ls.concat())([x, 2 * x]), np.concatenate([a(x), b(2 * x)], -1))
    assert ls.Splat(lambda p, q, scale: (p - q) * scale)({"q": 1, "p": 5}, scale=2) == 8


@pytest.mark.parametrize("sizes", [(3,), (3, 0), (2, 0, 1, 7, 4)])
def test_zip_takes_any_number_of_sets(sizes):
    encoders = [linear(seed) for seed in range(len(sizes))]
    model = ls.Zip([ls.Sequential(encoder, lambda h: h.sum(0)) for encoder in encoders], merge=ls.concat())
    sets = [inputs(size, 4) for size in sizes]
    expected = np.concatenate([np.sum(encoder(x), 0) for encoder, x in zip(encoders, sets, strict=True)])
    assert_close(ls.jit(lambda model, sets: model(sets))(model, sets), expected)


def test_zip_names_both_counts_and_refuses_an_array():
    with pytest.raises(ls.StructureError, match="2 branches, but got 3 inputs"):
        ls.Zip(jnp.sin, jnp.cos)((1, 2, 3))
    with pytest.raises(TypeError, match="tuple or list"):
        ls.Zip(jnp.sin, jnp.cos)(inputs(2, 4))


def test_concat_broadcasts_the_other_axes():
    a, b = inputs(2, 5, 3), inputs(2, 1, 2)
    assert_close(ls.concat()((a, b)), np.concatenate([a, np.repeat(b, 5, 1)], -1))
    assert ls.concat(1)((a, inputs(4, 1))).shape == (2, 9, 3)
    with pytest.raises(ValueError, match="cannot broadcast"):
        ls.concat()((a, inputs(3, 5, 3)))


def test_a_merge_class_in_place_of_a_merge_is_explained():
    with pytest.raises(TypeError, match=r"concat\(\.\.\.\)"):
        ls.Parallel(jnp.sin, merge=ls.concat)


def agreeing(a, b):
    return ls.agree()((None, a, b)).sum()


WAYS = {
    "eager": agreeing,
    "jit": jax.jit(agreeing),
    "ls.jit": ls.jit(agreeing),
    "grad": jax.grad(agreeing),
    "jit of grad": jax.jit(jax.grad(agreeing)),
    "vmap": jax.vmap(agreeing),
    "jit of vmap of grad": jax.jit(jax.vmap(jax.grad(agreeing))),
}


@pytest.mark.parametrize("way", WAYS)
def test_agree_checks_values_on_every_call(way):
    x = inputs()
    for _ in range(2):
        assert np.isfinite(WAYS[way](x, x + 1e-7)).all()
        with pytest.raises(RUN_TIME, match="branches 1 and 2 gave different values"):
            jax.block_until_ready(WAYS[way](x, x.at[3, 1].add(1e-3)))
    jax.block_until_ready(WAYS[way](x, x))


def test_agree_on_special_values():
    special = jnp.array([np.nan, np.inf, -np.inf, 0.0])
    np.testing.assert_array_equal(jax.jit(ls.agree())((special, special)), special)
    assert ls.agree()((None, None)) is None
    assert ls.agree()(({"task": "a"}, {"task": "a"})) == {"task": "a"}
    for pair in [(special, special.at[0].set(0)), (jnp.array(2**24), jnp.array(2**24 + 1)), ("a", "b")]:
        with pytest.raises(ValueError, match="different values"):
            ls.agree()(pair)


def test_agree_checks_shapes_while_tracing():
    with pytest.raises(ValueError, match=r"float32\[2\] and float32\[1\]"):
        jax.eval_shape(ls.agree(), (jnp.ones(2), jnp.ones(1)))


def test_a_dropped_branch_is_unused():
    model = ls.Parallel({"kept": linear(0), "dropped": linear(1)}, merge=lambda outputs: outputs[0])
    assert ls.grad(square)(model, inputs()).unused == {"dropped/bias", "dropped/kernel"}


def test_a_merge_may_have_parameters():
    model = ls.Parallel(linear(0), linear(1), merge=ls.Sequential(ls.concat(), linear(2, 8, 1)))
    assert "merge/1/kernel" in ls.parameters(model)
    assert not ls.grad(square)(model, inputs()).unused


def test_blocks_made_of_branches_pack():
    def model(depth):
        rngs = nnx.Rngs(0)
        pair = lambda: [nnx.Linear(4, 2, rngs=rngs) for _ in range(2)]  # noqa: E731
        return ls.Sequential(
            [ls.Residual(ls.Parallel(pair(), merge=ls.concat()), jnp.tanh) for _ in range(depth)]
        )

    assert products(square, model(12), inputs()) == 2
    assert_close(ls.jit(square)(model(12), inputs()), square(model(12), inputs()))
