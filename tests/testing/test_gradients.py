import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import layerseq as ls
from layerseq import testing
from layerseq.testing import gradients
from tests.helpers import Block, arrays, assert_same_bits, blocks, compilations, inputs, linear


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


SEEDS = int(os.environ.get("LAYERSEQ_SEEDS", "6"))
KINKED = {
    "relu": lambda r: ls.Sequential(nnx.Linear(4, 4, rngs=r), nnx.relu),
    "max pooling": lambda r: lambda x: nnx.max_pool(x, (2,), (2,)),
    "dropout": lambda r: nnx.Dropout(0.5, rngs=r),
    "BatchNorm": lambda r: nnx.BatchNorm(4, rngs=r),
    "LayerNorm": lambda r: nnx.LayerNorm(4, rngs=r),
    "RMSNorm": lambda r: nnx.RMSNorm(4, rngs=r),
    "GroupNorm": lambda r: nnx.GroupNorm(4, 2, rngs=r),
    "InstanceNorm": lambda r: nnx.InstanceNorm(4, rngs=r),
}


@pytest.mark.parametrize("name", KINKED)
@settings(max_examples=SEEDS, phases=[Phase.generate])
@given(x=testing.inputs((2, 4, 4)), seed=st.integers(0, 2**16))
def test_no_false_alarm_on_the_inputs_that_break_layers(name, x, seed):
    testing.check_gradients(KINKED[name](nnx.Rngs(seed)), x, order=2)


def test_a_median_of_ties_is_no_false_alarm():
    testing.check_gradients(jnp.median, jnp.zeros(3))


def test_a_gradient_that_is_nan_at_the_input_names_its_layer():
    def unit(h):
        return h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6)

    model = ls.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), unit, linear())
    testing.check_gradients(model, inputs())
    with pytest.raises(
        AssertionError, match=r"layer '1' \(unit\) has a gradient by its input that is not finite"
    ):
        testing.check_gradients(model, inputs().at[1].set(0))


@pytest.mark.parametrize(
    ("wrong", "blamed"),
    [
        ("x", "its input 0"),
        ("pair", "its input 1 at 'b'"),
        ("context", "its keyword 'context'"),
        ("weight", "its parameter 'bias'"),
    ],
)
def test_any_input_of_a_function_is_checked(wrong, blamed):
    def function(x, pair, ids, layer, *, context, name):
        values = {"x": x, "pair": pair["b"], "context": context, "weight": layer.bias[...]}
        return (
            sum(forward_rule(1.01 if key == name else 1.0)(value) for key, value in values.items())[ids]
            * pair["a"]
        )

    x = np.asarray(inputs(), float)
    arguments = x, {"a": inputs(4), "b": x}, np.array([0, 2]), linear()
    testing.check_gradients(function, *arguments, context=x, name=None, order=2)
    with pytest.raises(
        AssertionError, match=rf"the function \(function\) has a wrong derivative by {blamed}"
    ):
        testing.check_gradients(function, *arguments, context=x, name=wrong)


class Recurrent(nnx.Module):
    def __init__(self, rule):
        self.linear, self.rule = linear(), rule

    def __call__(self, x):
        step = lambda h, row: (nnx.relu(self.rule(self.linear(h)) + row), h)  # noqa: E731
        return jax.lax.scan(step, jnp.zeros(4, jnp.float32), x)[0]


@pytest.mark.parametrize("rule", [backward_rule, forward_rule])
def test_a_scan_with_a_float32_carry_is_checked_as_closely_as_any_layer(rule):
    testing.check_gradients(Recurrent(rule(1.0)), inputs(), order=2)
    with pytest.raises(AssertionError, match="wrong derivative"):
        testing.check_gradients(Recurrent(rule(1.001)), inputs())


def test_a_cell_is_blamed_inside_flaxs_scan():
    cell = nnx.SimpleCell(4, 3, activation_fn=backward_rule(1.01), rngs=nnx.Rngs(0))
    with pytest.raises(AssertionError, match=r"layer 'cell' \(SimpleCell\)"):
        testing.check_gradients(nnx.RNN(cell), inputs(2, 3, 4))


def test_a_layer_that_is_wrong_on_purpose_can_be_skipped_and_hides_no_other():
    def model(error):
        through = lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x)  # noqa: E731
        inner = ls.Residual({"linear": linear(), "quantise": through})
        return ls.Sequential({"inner": inner, "rule": forward_rule(error)})

    with pytest.raises(AssertionError, match="'inner/quantise'"):
        testing.check_gradients(model(1.0), inputs())
    testing.check_gradients(model(1.0), inputs(), skip="*/quantise", order=2)
    testing.check_gradients(model(1.0), inputs(), skip=[ls.Residual])
    with pytest.raises(AssertionError, match="'rule'"):
        testing.check_gradients(model(1.01), inputs(), skip="*/quantise")


def test_a_rule_in_numpy_has_a_first_derivative_and_no_second():
    @jax.custom_vjp
    def sine(x):
        return jnp.asarray(np.sin(np.asarray(x)))

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * np.cos(np.asarray(x)),))
    testing.check_gradients(sine, inputs())
    with pytest.raises(AssertionError, match="no derivative of order 2"):
        testing.check_gradients(sine, inputs(), order=2)


GLOBAL = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def test_a_function_leaves_a_global_layer_as_it_was():
    before = arrays(GLOBAL)
    testing.check_gradients(lambda x: GLOBAL(x) ** 2, inputs())
    assert_same_bits(GLOBAL, before)


@pytest.mark.devices(2)
def test_float64_stays_on_the_cpu(monkeypatch):
    model, seen, slope = linear(), set(), gradients._slope
    nnx.update(model, jax.device_put(nnx.state(model), jax.devices()[1]))

    def noting(*arguments):
        seen.update(
            *(
                array.devices()
                for array in jax.live_arrays() + jax.live_arrays("cpu")
                if array.dtype == float and array.shape == (7, 4)
            )
        )
        return slope(*arguments)

    monkeypatch.setattr(gradients, "_slope", noting)
    testing.check_gradients(model, jax.device_put(inputs(7, 4), jax.devices()[1]))
    assert seen == {jax.devices("cpu")[0]}


@pytest.mark.parametrize("unit", [1, 3e5, 1e9])
def test_a_stopped_gradient_is_found_in_any_unit(unit):
    def function(stop, a, b):
        return 50 * jnp.sin(a) + 3e-3 * a * stop(b / unit)

    a, b = inputs(), unit * (1 + 0.003 * inputs(seed=1))
    testing.check_gradients(function, jnp.positive, a, b)
    with pytest.raises(AssertionError, match="wrong derivative by its input 2"):
        testing.check_gradients(function, jax.lax.stop_gradient, a, b)


@pytest.mark.parametrize("function", [jnp.sin, lambda x: x + jnp.sin(x) ** 2, lambda x: 2 * x - jnp.floor(x)])
@pytest.mark.parametrize("size", [3e5, 1e8])
def test_a_function_that_varies_quickly_passes_on_large_inputs(function, size):
    testing.check_gradients(function, size * inputs())


def test_rtol_allows_so_much_and_no_more():
    testing.check_gradients(backward_rule(1.001), inputs(), rtol=1e-2)
    for rule, rtol in (backward_rule(1.001), None), (backward_rule(1.1), 1e-2):
        with pytest.raises(AssertionError, match="wrong derivative"):
            testing.check_gradients(rule, inputs(), rtol=rtol)
    with pytest.raises(ValueError, match="rtol must be"):
        testing.check_gradients(jnp.sin, inputs(), rtol=-1)


def test_two_rules_for_one_of_jaxs_functions_are_told_apart():
    def with_rule(error):
        sine = jax.custom_jvp(jnp.sin)
        sine.defjvps(lambda t, _, x: error * t * jnp.cos(x))
        return sine

    testing.check_gradients(with_rule(1.0), inputs())
    with pytest.raises(AssertionError, match="wrong derivative"):
        testing.check_gradients(with_rule(1.05), inputs())


def test_a_square_that_underflows_as_in_xla_is_not_finite():
    with pytest.raises(AssertionError, match="not finite"):
        testing.check_gradients(jnp.linalg.norm, jnp.full(3, 1e-20))


def test_a_table_that_a_layer_caches_stays_usable():
    table = functools.cache(lambda width: jnp.sin(jnp.arange(width)))
    testing.check_gradients(lambda x: x * table(x.shape[-1]), inputs())
    np.testing.assert_allclose(table(4), np.sin(np.arange(4)), rtol=1e-6)


def test_a_check_of_common_layers_hardly_compiles():
    rngs = nnx.Rngs(0)
    model = ls.Sequential(nnx.Linear(13, 7, rngs=rngs), nnx.LayerNorm(7, rngs=rngs), nnx.gelu, nnx.relu)
    x = np.ones((3, 13))
    with compilations() as compiled:
        testing.check_gradients(model, x)
    assert len(compiled) < 3


def test_solvers_of_other_libraries_pass():
    diffrax, lineax = pytest.importorskip("diffrax"), pytest.importorskip("lineax")
    term, matrix = diffrax.ODETerm(lambda t, y, _: -jnp.sin(y)), inputs(4, 4)
    testing.check_gradients(
        lambda y: diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.5, y, max_steps=2).ys, inputs()
    )
    testing.check_gradients(
        lambda b: lineax.linear_solve(lineax.MatrixLinearOperator(matrix), b).value, inputs(4)
    )


def test_a_reference_keeps_its_value():
    total = jax.new_ref(jnp.float32(0))

    def counting(x):
        total[...] += 1
        return jnp.sin(x)

    testing.check_gradients(counting, inputs())
    assert total[...] == 0


def test_a_dataclass_that_is_no_pytree_is_refused_if_it_has_floats():
    batch = dataclasses.make_dataclass("Batch", ["x"])
    with pytest.raises(TypeError, match="register_dataclass"):
        testing.check_gradients(lambda batch: jnp.sin(batch.x), batch(inputs()))
    testing.check_gradients(lambda x, settings: x * settings.x, inputs(), batch(2.0))


def test_a_missing_factor_that_starts_at_one_is_found():
    @jax.custom_jvp
    def wave(x, frequency):
        return jnp.sin(frequency * x)

    wave.defjvps(lambda dx, y, x, f: jnp.cos(f * x) * dx, lambda df, y, x, f: x * jnp.cos(f * x) * df)

    class Wave(nnx.Module):
        def __init__(self):
            self.frequency = nnx.Param(jnp.ones(()))

        def __call__(self, x):
            return wave(x, self.frequency[...])

    for seed in range(5):
        with pytest.raises(AssertionError, match="wrong derivative by its input"):
            testing.check_gradients(Wave(), 4 * jax.random.normal(jax.random.key(seed), (2, 3)))
