"""What new units start from: weights of the present size or from `init`, and no new values in a mask."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.resizing.rules import _RULES
from tests.helpers import assert_close, assert_same_bits, inputs, linear, primitives, square


def siren():
    small = nnx.initializers.normal(0.003)
    return ls.Sequential(nnx.Linear(64, 64, kernel_init=small, rngs=nnx.Rngs(0)), jnp.sin, linear(1, 64, 1))


def test_fresh_weights_have_the_size_of_the_present_ones():
    model = siren()
    ls.units(model, "0", inputs(2, 64)).grow(32, rngs=nnx.Rngs(1))
    assert model[0].kernel[:, 64:].std() == pytest.approx(0.003, rel=0.1)


def test_init_gives_the_incoming_weights():
    model, x = siren(), inputs(2, 64)
    units = ls.units(model, "0", x)
    units.reset([0], rngs=nnx.Rngs(1), init=nnx.initializers.constant(2))
    before = model(x)
    units.grow(1, rngs=nnx.Rngs(1), init=nnx.initializers.ones)
    assert_close(model[0].kernel[:, [0, 64]], np.tile(np.float32([2, 1]), (64, 1)))
    assert_close(model(x), before)
    with pytest.raises(ValueError, match="init gave the shape"):
        units.grow(1, rngs=nnx.Rngs(1), init=lambda key, shape, dtype: jnp.ones(3))
    assert len(units) == 65


class Masked(nnx.Module):
    def __init__(self, seed, dtype):
        self.linear = linear(seed)
        self.mask = nnx.Variable(jnp.asarray(np.tri(4, k=-1), dtype))

    def __call__(self, x):
        return x @ (self.linear.kernel[...] * self.mask[...]) + self.linear.bias[...]


@pytest.mark.parametrize("dtype", [bool, "float32"])
def test_a_layers_own_mask_keeps_a_reset_units_entries_and_lends_a_live_ones(dtype):
    model, x = ls.Sequential(Masked(0, dtype), jnp.tanh, Masked(1, dtype)), inputs()
    units, mask = ls.units(model, "0/linear", x), model[0].mask[...]
    units.reset([1], rngs=nnx.Rngs(0))
    before = model(x)
    units.grow(3, rngs=nnx.Rngs(0))
    order = [0, 1, 2, 3, 1, 2, 1]  # Unit 0 has no outgoing weights, and unit 3 no incoming ones.
    assert_same_bits([model[0].mask[...], model[2].mask[...]], [mask[:, order], mask[jnp.array(order)]])
    assert_close(model(x), before)


def test_a_fixed_matrix_that_reads_the_units_gets_no_zeros():
    class Projection(nnx.Module):
        def __init__(self):
            self.matrix = nnx.Variable(inputs(4, 2))

        def __call__(self, x):
            return x @ self.matrix[...]

    model = ls.Sequential(linear(), Projection())
    units = ls.units(model, "0", inputs())
    with pytest.raises(ls.StructureError, match="exact=False"):
        units.grow(1, rngs=nnx.Rngs(0))
    units.grow(1, rngs=nnx.Rngs(0), exact=False)
    assert np.isin(model[1].matrix[...], inputs(4, 2)).all()


def test_reset_units_take_steps_like_the_others():
    x = np.asarray(inputs(256, 4))
    model = ls.mlp([4, 16, 16, 1], rngs=nnx.Rngs(0))
    optimizer = ls.Optimizer(model, optax.adam(1e-3))

    def train(steps):
        loss_fn = lambda model, x: square(lambda x: model(x) - jnp.sin(2 * x[:, :1]) * x[:, 1:2], x)  # noqa: E731
        ls.fit(model, loss_fn, (x,), optimizer, steps=steps, batch_size=32)
        return np.asarray(model[0].kernel[...])

    train(1500)
    ls.units(model, "0", x).reset(slice(12, 16), rngs=nnx.Rngs(1))
    squares = (train(50) - train(10)) ** 2
    assert 0.5 < np.sqrt(squares[:, 12:].mean() / squares[:, :12].mean()) < 2


def test_a_network_that_takes_its_own_gradient_can_be_reordered():
    def force(model, x):
        return jax.grad(lambda x: model(x).sum())(x)

    model = ls.Sequential(linear(0), jnp.tanh, linear(1))
    before = force(model, inputs())
    ls.units(model, "0", inputs(), call=force).keep([3, 0, 2, 1])
    assert_close(force(model, inputs()), before)


def test_each_of_jaxs_elementwise_primitives_has_a_rule():
    """One is elementwise if it keeps the shape, and an operand's entries may come in any order."""
    values, order = np.linspace(0.1, 0.9, 6), np.array([4, 2, 0, 5, 1, 3])
    found = set()
    for name in dir(jax.lax):
        function = getattr(jax.lax, name.removesuffix("_p"), None) or getattr(
            jax.lax, f"bitwise_{name[:-2]}", None
        )
        for count, scale in itertools.product((1, 2, 3), (np.float32(1), 10)) if name.endswith("_p") else ():
            operands = [(scale * np.roll(values, n)).astype(jnp.result_type(scale)) for n in range(count)]
            try:
                result, shuffled = function(*operands), function(*(each[order] for each in operands))
            except Exception:  # It takes other arguments.
                continue
            if np.shape(result) == (6,) and np.array_equal(
                np.asarray(result)[order], shuffled, equal_nan=True
            ):
                found.update(primitives(jax.make_jaxpr(function)(*operands).jaxpr))
    assert len(found) > 50
    assert not found - _RULES.keys()
