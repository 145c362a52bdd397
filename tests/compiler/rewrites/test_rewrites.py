"""Each rewrite against the operation of JAX that it replaces, and whole models with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import layerseq as ls
from layerseq.compiler.rewrites.table import REWRITES, rewritten
from layerseq.upstream import jaxprs
from tests.helpers import assert_close, assert_same_bits, inputs, primitives, square

pytestmark = pytest.mark.cpu("the rewrites are for it alone")


def both(function, *arguments):
    """The flat results with the rewrites and without them, and the primitives that are left."""
    jaxpr = rewritten(jax.make_jaxpr(function)(*arguments))
    ours = jax.jit(lambda *values: jaxprs.evaluate(jaxpr, list(values)))(*arguments)
    return ours, jax.tree.leaves(jax.jit(function)(*arguments)), primitives(jaxpr.jaxpr)


def whole_numbers(shape, seed, dtype=np.float32):
    """Their sums of products are exact in any order."""
    return jnp.asarray(np.random.default_rng(seed).integers(-2, 3, shape), dtype)


def with_gradients(function, *arguments):
    output, pull = jax.vjp(function, *arguments)
    return output, pull(whole_numbers(output.shape, 2, output.dtype))


@st.composite
def convolutions(draw):
    rank = draw(st.integers(1, 3))

    def along_axes(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    groups, fan_in, fan_out = (draw(st.integers(1, 3)) for _ in range(3))
    orders = [tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    shapes = (
        (draw(st.integers(1, 3)), groups * fan_in, *along_axes(2, 6)),
        (
            groups * fan_out,
            fan_in,
            *along_axes(1, 3),
        ),
    )
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=along_axes(1, 3),
        padding=list(zip(along_axes(-1, 2), along_axes(0, 2), strict=True)),
        lhs_dilation=along_axes(1, draw(st.sampled_from([1, 3]))),
        rhs_dilation=along_axes(1, draw(st.sampled_from([1, 2]))),
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        feature_group_count=groups,
    )
    dtype = draw(st.sampled_from([np.float32, np.float32, jnp.bfloat16]))
    operands = [
        whole_numbers(np.take(shape, np.argsort(order)), seed, dtype)
        for seed, (shape, order) in enumerate(zip(shapes, orders, strict=False))
    ]
    assume(jax.eval_shape(function, *operands).size)
    return function, operands


@settings(max_examples=120)
@given(convolutions())
def test_a_convolution_and_its_gradients_equal_those_of_jax(case):
    function, operands = case
    ours, theirs, _ = both(functools.partial(with_gradients, function), *operands)
    assert_close(ours, theirs, 0)


def test_negative_padding_crops_the_image():
    x, kernel = whole_numbers((2, 16, 4, 4), 0), whole_numbers((8, 16, 3, 3), 1)
    convolve = functools.partial(lax.conv_general_dilated, window_strides=(1, 1))
    actual = ls.jit(functools.partial(convolve, padding=[(-1, 1), (0, 0)]))(x, kernel)
    assert_close(actual, convolve(x[:, :, 1:], kernel, padding=[(0, 1), (0, 0)]), 0)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_nan_reaches_only_the_outputs_that_read_it(rank, groups):
    layer = nnx.Conv(4, 4, (3,) * rank, 2, feature_group_count=groups, rngs=nnx.Rngs(0))
    x = inputs(2, *[7] * rank, 4).at[(0,) * (rank + 2)].set(jnp.nan)
    (ours,), (theirs,), _ = both(lambda x: layer(x), x)
    assert 0 < np.isnan(theirs).sum() < theirs.size / 2
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))


@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.booleans())
def test_a_pool_gives_its_gradient_to_the_same_winner_of_each_tie(data, rank, is_maximum):
    def along_axes(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    window, strides = (1, *along_axes(1, 3), 1), (1, *along_axes(1, 3), 1)
    padding = data.draw(st.sampled_from(["VALID", "SAME"]))
    values = data.draw(
        st.sampled_from([[0.0], [0.0, -0.0, 1.0], [0.0, 1.0, np.inf, -np.inf], [0.0, 1.0, np.nan]])
    )
    x = np.random.default_rng(0).choice(np.float32(values), (2, *along_axes(3, 6), 2))
    reduction = (-np.inf, lax.max) if is_maximum else (np.inf, lax.min)

    def pool(x):
        return lax.reduce_window(x, *reduction, window, strides, padding)

    ours, theirs, left = both(functools.partial(with_gradients, pool), x)
    assert "select_and_scatter_add" not in left
    np.testing.assert_array_equal(ours[1], theirs[1])


@settings(max_examples=30)
@given(
    st.integers(0, 2**31 - 1),
    st.integers(0, 2**32 - 1),
    st.lists(st.integers(1, 5), max_size=3).map(tuple),
    st.sampled_from([np.uint8, np.uint16, np.uint32, np.uint64]),
)
def test_random_draws_keep_their_bits(seed, number, shape, dtype):
    def draw(key, number):
        keys = jax.random.split(jax.random.fold_in(key, number), (2, 3))
        bits = jax.vmap(lambda key: jax.random.bits(key, shape, dtype))(keys[0])
        return keys, bits, jax.random.bernoulli(key, 0.3, shape), jax.vmap(jax.random.split)(keys[1])

    with jax.enable_x64(dtype is np.uint64):
        ours, theirs, left = both(draw, jax.random.key(seed), np.uint32(number))
    assert not REWRITES.keys() & set(left)
    assert_same_bits(ours, theirs)


def test_other_generators_keep_their_bits_too():
    def draw(key):
        return jax.random.uniform(jax.random.split(key)[0], (5,))

    assert_same_bits(*both(draw, jax.random.key(0, impl="rbg"))[:2])
    with jax.threefry_partitionable(False):
        assert_same_bits(*both(draw, jax.random.key(0))[:2])


def cnn(remat=None):
    rngs = nnx.Rngs(0)

    def block():
        convolutions = (nnx.Conv(4, 4, (3, 3), feature_group_count=n, rngs=rngs) for n in (4, 2))
        return ls.Residual(*convolutions, nnx.tanh, nnx.Dropout(0.2, rngs=rngs))

    blocks = ls.Sequential([block() for _ in range(4)], pack=True, remat=remat)
    pool = functools.partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    return ls.Sequential(nnx.ConvTranspose(2, 4, (3, 3), 2, rngs=rngs), nnx.relu, blocks, pool)


@pytest.mark.parametrize("remat", [None, "layer"])
def test_a_packed_cnn_trains_as_in_a_plain_loop(remat):
    x, model, reference = inputs(3, 4, 4, 2), cnn(remat), cnn()
    optimizer = nnx.Optimizer(reference, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(reference, nnx.grad(square)(reference, x))
    ls.fit(model, square, (x,), optax.sgd(0.1), epochs=2, shuffle=False)
    assert_close(nnx.state(model, nnx.Param), nnx.state(reference, nnx.Param), 1e-4)
    reference.eval()
    assert_close(ls.predict(model, x), reference(x), 1e-4)


def test_a_compiled_step_has_only_the_quick_forms():
    text = ls.jit(ls.grad(square)).lower(cnn(), inputs(3, 4, 4, 2)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in convolutions)
    assert all("batch_group_count = 1 : i64, feature_group_count = 1 :" in line for line in convolutions)
    assert "select_and_scatter" not in text
    assert "threefry2x32" not in text


def test_a_derivative_around_ls_jit_is_that_of_the_function():
    layer = nnx.Conv(2, 2, (3,), feature_group_count=2, rngs=nnx.Rngs(0))

    def loss(x):
        return jnp.sum(nnx.max_pool(layer(x), (2,), (2,)) ** 2)

    x = inputs(2, 6, 2)
    assert_close(jax.hessian(ls.jit(loss))(x), jax.hessian(loss)(x))
