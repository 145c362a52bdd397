"""Each NumPy rule equals JAX's primitive, also at NaN, infinity, ties and zero; and so does control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from layerseq.testing import numpy_rules
from layerseq.testing.interpreter import Interpreter, computed
from layerseq.upstream.primitives import gate
from tests.helpers import assert_close, compilations, inputs

SHAPE = 2, 3, 2
FLOATS = [0.0, -0.0, 1.0, 1.0, -1.0, 0.5, -2.5, 3.0, 100.0, -200.0, 1e-20, np.inf, -np.inf, np.nan]
UNARY = "abs cos erf erfc exp expm1 is_finite log log1p logistic neg rsqrt sign sin sqrt square tanh"
UNARY += " stop_gradient"
BINARY = "add div eq ge gt le lt max min mul ne pow sub"
# For each primitive, functions of two arrays that have it.
USES = {
    **{name: [lambda x, y, name=name: getattr(lax, name)(x)] for name in UNARY.split()},
    **{
        name: [getattr(lax, name), lambda x, y, name=name: getattr(lax, name)(x, y[:, :1])]
        for name in BINARY.split()
    },
    "add_any": [lambda x, y: jax.vjp(lambda x: (x, x), x)[1]((x, y))],
    "and": [lambda x, y: (x > 0) & (y > 0)],
    "broadcast_in_dim": [lambda x, y: lax.broadcast_in_dim(x[:, :1], (2, 4, 5, 2), (0, 2, 3))],
    "concatenate": [lambda x, y: lax.concatenate([x, y[:, 1:], x], 1)],
    "convert_element_type": [lambda x, y: (x.astype(bool), (x > y).astype(int), (x > y).astype(x.dtype))],
    "copy": [lambda x, y: jnp.copy(x)],
    "dot_general": [
        lambda x, y: lax.dot_general(x, y, (((1,), (1,)), ((2,), (0,)))),
        lambda x, y: lax.dot_general(x, y, (((2, 0), (0, 2)), ((), ()))),
        lambda x, y: lax.dot_general(x[0], y[0, 0], (((), ()), ((), ()))),
    ],
    "integer_pow": [lambda x, y: [lax.integer_pow(x, power) for power in (-2, -1, 0, 3)]],
    "iota": [lambda x, y: lax.broadcasted_iota(x.dtype, SHAPE, 1) + x],
    "layerseq_gate": [lambda x, y: gate(x, True)],
    "name": [lambda x, y: checkpoint_name(x, "x")],
    "not": [lambda x, y: ~(x > y)],
    "one_minus_square": [lambda x, y: lax.one_minus_square(x)],
    "or": [lambda x, y: (x > 0) | (y > 0)],
    "pad": [lambda x, y: lax.pad(x, y[0, 0, 0], [(1, 2, 0), (-1, -2, 2), (-1, 1, 1)])],
    "reduce_and": [lambda x, y: (x > y).all((0, 2))],
    "reduce_max": [lambda x, y: x.max((0, 2))],
    "reduce_min": [lambda x, y: x.min(1)],
    "reduce_or": [lambda x, y: (x > y).any(1)],
    "reduce_sum": [lambda x, y: (x.sum(0), x[:0].sum(), (x > y).sum())],
    "reshape": [lambda x, y: (x.reshape(3, 4), lax.reshape(x, (4, 3), (1, 2, 0)))],
    "rev": [lambda x, y: lax.rev(x, (0, 1))],
    "select_n": [lambda x, y: (lax.select(x > 0, x, y), lax.select_n((x > y).astype("int32") * 2, x, y, -x))],
    "slice": [lambda x, y: (lax.slice(x, (1, 0, 0), (2, 3, 1), (1, 2, 1)), lax.slice(x, (0, 1, 0), SHAPE))],
    "split": [lambda x, y: (lax.split(x, (1, 0, 2), 1), lax.split(x, (2,), 2))],
    "squeeze": [lambda x, y: lax.squeeze(x[:1, :, :1], (0, 2))],
    "stack": [lambda x, y: lax.stack([x, y], 2)],
    "transpose": [lambda x, y: x.transpose(1, 2, 0)],
    "unstack": [lambda x, y: lax.unstack(x, 1)],
}
ARRAYS = st.lists(st.sampled_from(FLOATS), min_size=12, max_size=12).map(
    lambda values: np.reshape(values, SHAPE)
)


def test_every_rule_is_compared():
    assert USES.keys() == numpy_rules.NAMES


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_rule_equals_jaxs_primitive(name, dtype):
    if name in ("one_minus_square", "stack", "unstack") and not hasattr(lax, f"{name}_p"):
        pytest.skip("this JAX lacks the primitive")

    def function(x, y):
        return jax.tree.leaves([use(x, y) for use in USES[name]])

    with jax.enable_x64(dtype == "float64"), jax.default_device(jax.devices("cpu")[0]):
        jaxpr = jax.make_jaxpr(function)(*[np.zeros(SHAPE, dtype)] * 2)
        interpreter, compiled = Interpreter(jaxpr, widens=dtype == "float64"), jax.jit(function)
        own = [each for each in equations(jaxpr) if each.primitive.name == name]
        assert own
        assert all(map(numpy_rules.rule_for, own))

        @settings(max_examples=25)
        @given(ARRAYS, ARRAYS)
        def check(x, y):
            x, y = x.astype(dtype), y.astype(dtype)
            tolerance = 8 * float(jnp.finfo(dtype).eps)
            for actual, expected in zip(interpreter(x, y), compiled(x, y), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                # Terms of a sum may cancel, in another order.
                cancelled = tolerance * 200**2 if name == "dot_general" else 0
                np.testing.assert_allclose(
                    actual.astype(float), np.asarray(expected, float), tolerance, cancelled
                )

        check()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def halved_until_small(x):
    return lax.while_loop(
        lambda carry: abs(carry[0]).sum() > 0.2, lambda carry: (carry[0] / 2, carry[1] + 1), (x, 0)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.scan(lambda h, row: (jnp.tanh(h + row) * x[0], h), x[1], x, reverse=True),
        lambda x: lax.scan(lambda h, row: (h, row), x[0], x[:0]),
        lambda x: lax.scan(
            lambda h, key: (h + jax.random.normal(key), key), 0.0, jax.random.split(jax.random.key(0))
        ),
        lambda x: lax.switch((x[0, 0] > 0) + 1, [jnp.sin, jnp.cos, jnp.exp], x),
        halved_until_small,
        jax.vmap(halved_until_small),
        lambda x: (
            (10 * x).astype(int) // 3,
            (x / 0).astype(int),
            jnp.fft.fft(x),
            jnp.sort(x),
            x[0, 0] * 0 + 1,
        ),
    ],
)
def test_control_flow_and_operations_without_a_rule_equal_jax(function):
    assert_close(computed(lambda: function(inputs())), function(inputs()))


def test_code_that_needs_values_runs_plainly():
    assert computed(lambda: "large" if jnp.exp(1) > 2 else "small") == "large"


def test_common_code_compiles_nothing():
    x = jax.device_put(np.ones((7, 11), np.float32))
    with compilations() as compiled:
        result = computed(lambda: jax.grad(lambda x: jax.nn.softmax(jax.nn.gelu(x @ x.T)).std())(x))
    assert result.shape == (7, 11)
    assert not compiled
