"""A `DivergenceError` says where the step went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, blocks, inputs, linear, square

X = np.asarray(inputs(8, 4))


def unit(h):
    return h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6)


class Rooted(nnx.Module):
    def __init__(self):
        self.inner = linear()

    def __call__(self, x):
        return jnp.sqrt(0 * self.inner(x) ** 2)


def padded():
    first = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    return ls.Sequential({"first": first, "unit": unit, "body": blocks(4, dropout=0.1, remat="layer")})


def message_of(model, loss=square, x=X, tx=None, **options):
    before = arrays(model)
    with pytest.raises(ls.DivergenceError) as raised:
        ls.fit(model, loss, (x,), tx or optax.sgd(0.1), **options)
    assert_same_bits(model, before)
    return str(raised.value)


@pytest.mark.parametrize("has_mesh", [False, True])
def test_a_nan_gradient_names_its_layer_and_not_the_learning_rate(has_mesh):
    x = X * (np.arange(8) != 3)[:, None]
    message = message_of(padded(), x=x, mesh=jax.make_mesh((4,), ("a",)) if has_mesh else None)
    assert "gradient is first not finite in layer 'unit' (unit)" in message
    assert "that of the parameter 'first/bias'" in message
    assert "learning rate" not in message
    assert ls.first_nonfinite(padded(), x) == "unit"
    assert ls.first_nonfinite(padded(), X) is None


def test_each_other_place_is_named():
    assert "output that is not finite is that of layer '1' (log)" in message_of(
        ls.Sequential(linear(), jnp.log)
    )
    assert "not finite in layer '1' (Rooted)" in message_of(ls.Sequential(linear(), Rooted(), linear()))
    assert "that of the loss function's own code" in message_of(linear(), lambda m, x: jnp.log(-square(m, x)))
    assert "in the loss function's own code" in message_of(linear(), lambda m, x: jnp.sqrt(0 * square(m, x)))
    assert "gradients are finite. The first update" in message_of(linear(), x=1e3 * X, tx=optax.sgd(1e38))
    assert "optimizer's '0/nu' for " in message_of(
        linear(), lambda m, x: 1e25 * square(m, x), tx=optax.adam(0.1)
    )


def test_the_very_batch_is_searched():
    x = np.tile(X, (4, 1))
    x[21] = np.nan
    with pytest.raises(ls.DivergenceError, match=r"at step 5:.*The batch itself has NaN"):
        ls.fit(blocks(2), square, (x,), optax.sgd(0.01), batch_size=4, shuffle=False)


def test_a_mask_before_a_softmax_is_not_blamed():
    mask = lambda h: jnp.where(jnp.arange(4) < 3, h, -jnp.inf)  # noqa: E731
    assert "layer '4' (log)" in message_of(
        ls.Sequential(linear(), mask, jax.nn.softmax, jnp.negative, jnp.log)
    )


def cross_entropy(model, x, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(x), labels)
    return jnp.where(labels == -100, 0, losses).mean()


@pytest.mark.parametrize("label", [3, -5])
def test_a_label_that_is_out_of_range_is_named(label):
    model, x, good = linear(0, 4, 3), inputs(4, 4), np.array([0, -100, 1, 2])
    bad, message = np.array([0, -100, 1, label]), f"index {label} is out of range for an axis of size 3"
    with pytest.raises(ls.DivergenceError, match=message):
        ls.fit(model, cross_entropy, (x, bad), optax.sgd(0.1), batch_size=2, shuffle=False)
    with pytest.raises(ls.BadValueError, match=f"batch 1 of data. The {message}"):
        ls.evaluate(model, cross_entropy, (x, bad), batch_size=2)
    with pytest.raises(ls.BadValueError, match=f"batch 0 of validation. The {message}"):
        ls.fit(model, cross_entropy, (x, good), optax.sgd(0.1), validation=(x, bad))


def test_a_masked_label_is_not_blamed_for_another_nan():
    x, labels = inputs(2, 4).at[0].set(np.nan), np.array([0, -100])
    assert np.isnan(ls.evaluate(linear(0, 4, 3), cross_entropy, (x, labels))["loss"])
