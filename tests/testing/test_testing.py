import hypothesis
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given, settings

import layerseq as ls
from layerseq import testing
from tests.helpers import Block, arrays, assert_same_bits, blocks, inputs, linear, square


def backward_rule(error):
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (error * g * jnp.cos(x),))
    return sine


def forward_rule(error):
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    sine.defjvps(lambda t, _, x: error * t * jnp.cos(x))
    return sine


@pytest.mark.parametrize("rule", [backward_rule, forward_rule])
def test_a_rule_that_is_5_percent_off_is_caught_and_named(rule):
    def model(error):
        return ls.Sequential(
            {"a": blocks(3), "b": ls.Residual(linear(), nnx.relu, rule(error)), "c": blocks(3)}
        )

    testing.check_gradients(model(1.0), inputs())
    with pytest.raises(AssertionError, match=r"layer 'b/2' \(sine\) has a wrong derivative by its input"):
        testing.check_gradients(model(1.05), inputs())


def test_a_faulty_parameter_with_little_weight_is_caught():
    class Gate(Block):
        def __init__(self):
            super().__init__(nnx.Rngs(0))
            self.gate, self.rule = nnx.Param(jnp.zeros(4)), backward_rule(1.05)

        def __call__(self, x):
            return 10 * super().__call__(x) + 1e-3 * self.rule(self.gate[...])

    with pytest.raises(AssertionError, match=r"layer '0' \(Gate\) .* by its parameter 'gate'"):
        testing.check_gradients(ls.Sequential(Gate()), inputs())


def in_float32(x):
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


QUIET = {
    "relu at its kink": lambda r: [nnx.relu, nnx.relu, nnx.Linear(4, 4, rngs=r), jnp.abs],
    "dropout": lambda r: [nnx.Dropout(0.5, rngs=r), nnx.relu, Block(r, dropout=0.5, norm=nnx.BatchNorm)],
    "depth 50": lambda r: ls.mlp([4] * 51, rngs=r),
    "own dtypes": lambda r: [nnx.Linear(4, 4, dtype=jnp.bfloat16, rngs=r), in_float32],
    "integers": lambda r: [lambda x: x.argmax(-1), nnx.Embed(4, 4, rngs=r)],
    "complex": lambda r: [jnp.fft.fft, jnp.square, jnp.imag],
}


@pytest.mark.parametrize("name", QUIET)
def test_no_false_alarm_and_no_change(name):
    model = ls.Sequential(list(QUIET[name](nnx.Rngs(0))))
    before = arrays(model)
    testing.check_gradients(model, inputs().at[0].set(0))
    assert_same_bits(model, before)


@settings(max_examples=15)
@given(testing.sequentials(widths=[3], max_layers=5))
def test_generated_models_have_right_gradients(pair):
    testing.check_gradients(*pair)


def test_a_failure_shrinks_to_the_faulty_layer():
    faulty = backward_rule(1.05)
    strategy = testing.sequentials(
        lambda width, rngs: nnx.Linear(width, width, rngs=rngs), lambda width, rngs: faulty
    )
    model, _ = hypothesis.find(strategy, lambda pair: faulty in pair[0])
    assert list(model) == [faulty]


@pytest.mark.parametrize(
    "condition",
    [
        lambda model, x: len(model) == 0,
        lambda model, x: len(model) == 40,
        lambda model, x: any(isinstance(layer, ls.Residual) for layer in model),
        lambda model, x: any(isinstance(layer, nnx.Linear) and model.count(layer) > 1 for layer in model),
        lambda model, x: any(
            isinstance(layer, ls.Parallel) and ls.grad(square)(layer, x).unused for layer in model[:2]
        ),
    ],
    ids=["empty", "deep", "nested", "tied", "unused"],
)
def test_the_strategy_reaches(condition):
    first_found = settings(phases=[hypothesis.Phase.generate], max_examples=500)
    assert condition(
        *hypothesis.find(testing.sequentials(max_layers=40), lambda p: condition(*p), settings=first_found)
    )
