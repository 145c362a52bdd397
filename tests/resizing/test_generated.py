"""Generated models under Adam, against the same model unedited, or against plain Optax and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from tests.helpers import inputs
from tests.resizing.models import Net, between, block, line

X, Y = inputs(8, 3), inputs(8, 2, seed=1)
WIDTH = 4
# A large epsilon keeps Adam from blowing up the rounding error in a gradient near zero.
ADAM = optax.adam(0.05, eps=1e-3)
few = settings(max_examples=5, derandomize=True, deadline=None)


def gated(net, x):
    return net.down(nnx.silu(net.gate(x)) * net.up(x)) * x


# Each kind of layer, and by hand the axes of its parameters that lie on the stream.
READS, WRITES = {"kernel": [0]}, {"kernel": [1], "bias": [0]}
LAYERS = {
    "tanh": (lambda: jnp.tanh, {}),
    "block": (lambda: block(WIDTH), {"/0": READS, "/2": WRITES}),
    "square": (lambda: ls.Residual(line(WIDTH, WIDTH)), {"/0": {"kernel": [0, 1], "bias": [0]}}),
    "gate": (
        lambda: Net(gated, gate=line(WIDTH, 3), up=line(WIDTH, 3), down=line(3, WIDTH)),
        {"/gate": READS, "/up": READS, "/down": WRITES},
    ),
}
kinds = st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3)
orders = st.permutations(range(WIDTH)).filter(lambda order: order != sorted(order))


def loss(model):
    return ((model(X) - Y) ** 2).mean()


@ls.jit
def step(model, optimizer):
    value, gradient = ls.value_and_grad(loss)(model)
    optimizer.update(model, gradient)
    return value


def train(model, optimizer):
    return [step(model, optimizer) for _ in range(3)]


def model_of(names):
    return between(*(LAYERS[name][0]() for name in names))


@few
@given(kinds, orders)
def test_a_permutation_changes_no_later_loss(names, order):
    model = model_of(names)
    twin = nnx.clone(model)
    optimizer, twins = ls.Optimizer(model, ADAM), ls.Optimizer(twin, ADAM)
    train(model, optimizer)
    train(twin, twins)
    ls.units(model, "0", X).keep(order)
    np.testing.assert_allclose(train(model, optimizer), train(twin, twins), rtol=1e-3)


@few
@given(kinds, orders, st.integers(1, WIDTH - 1))
def test_keep_equals_slicing_weights_and_plain_optax_state(names, order, count):
    model, kept = model_of(names), order[:count]
    layers = {"0": WRITES, str(len(names) + 1): READS}
    for position, name in enumerate(names, 1):
        layers |= {f"{position}{path}": arrays for path, arrays in LAYERS[name][1].items()}

    def sliced(arrays):
        arrays = dict(arrays)
        for path in arrays:
            layer, _, name = path.rpartition("/")
            for axis in layers[layer].get(name, ()):
                arrays[path] = np.take(np.asarray(arrays[path]), kept, axis)
        return arrays

    def plain_loss(weights):
        copy = nnx.clone(template)
        for path, array in weights.items():
            node = copy
            for part in path.split("/"):
                node = node[int(part)] if part.isdecimal() else getattr(node, part)
            node.set_value(array)
        return loss(copy)

    @jax.jit
    def plain_step(weights, state):
        updates, state = ADAM.update(jax.grad(plain_loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    template, weights = nnx.clone(model), dict(ls.parameters(model))
    optimizer, state = ls.Optimizer(model, ADAM), ADAM.init(weights)
    train(model, optimizer)
    ls.units(model, "0", X).keep(kept)
    train(model, optimizer)
    for number in range(6):
        if number == 3:
            weights = sliced(weights)
            state = (state[0]._replace(mu=sliced(state[0].mu), nu=sliced(state[0].nu)), state[1])
        weights, state = plain_step(weights, state)
    for path, array in ls.parameters(model).items():
        np.testing.assert_allclose(array, weights[path], atol=1e-4)


@few
@given(kinds, st.integers(1, 3))
def test_grow_keeps_the_function_and_the_new_units_learn(names, count):
    model = model_of(names)
    optimizer = ls.Optimizer(model, ADAM)
    train(model, optimizer)
    before, units = model(X), ls.units(model, "0", X)
    units.grow(count, rngs=nnx.Rngs(count))
    np.testing.assert_allclose(model(X), before, atol=1e-5)
    train(model, optimizer)
    assert (units.norms()[WIDTH:] > 0).all()
