"""Other people's code, inside like layers, gives what plain NNX and Optax give.

The suite has a sample of the pieces. `make fuzz` sets LAYERSEQ_FOREIGN to run them all.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.compiler.foreign.pieces import PIECES
from tests.helpers import arrays, assert_close, inputs, linear, primitives, square, train_step

X = inputs(2, 3)
TX = optax.sgd(0.05, momentum=0.5)
STEPS = 2

ALL = [(name, mapped) for name, piece in PIECES.items() for mapped in (False, True)[: 1 + piece.can_vmap]]
SAMPLE = [
    ("jit_inside_and_outside_a_rule", False),
    ("while_loop", True),
    ("jit_with_a_token", False),
    ("jaxpr_in_a_parameter", False),
    ("one_object_in_a_parameter", False),
    ("one_function_in_a_parameter", True),
    ("equinox_checkpointed_loop", True),
    ("lineax_function", False),
    ("optimistix_fixed_point", False),
]


class Layer(nnx.Module):
    def __init__(self, seed, function):
        self.linear = linear(seed, 3, 3)
        self.function = function

    def __call__(self, x):
        return x + self.function(jnp.tanh(self.linear(x))) / 4


def on_a_batch(function, is_mapped):
    if is_mapped:
        return lambda h: jax.vmap(function)(h)
    return lambda h: function(h.reshape(-1)).reshape(h.shape)


def layers_with(function):
    return [Layer(seed, function) for seed in range(4)]


def by_plain_nnx(function):
    """The outputs before training, the losses, and the weights after."""
    model = nnx.Sequential(*layers_with(function))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradient = nnx.value_and_grad(square)(model, x)
        optimizer.update(model, gradient)
        return loss

    outputs = nnx.jit(lambda model, x: model(x))(model, X)
    losses = np.array([step(model, optimizer, X) for _ in range(STEPS)])
    return outputs, losses, arrays(model)


@pytest.mark.parametrize(
    ("name", "is_mapped"),
    ALL if os.environ.get("LAYERSEQ_FOREIGN") else SAMPLE,
    ids=lambda value: {True: "vmap", False: "plain"}.get(value, value),
)
def test_foreign_code_gives_what_it_gives_under_nnx_jit(name, is_mapped):
    all_losses = []
    for number in (0.3, 0.7):
        function = on_a_batch(PIECES[name].make(number), is_mapped)
        outputs, losses, weights = by_plain_nnx(function)
        all_losses.append(losses)

        model = ls.Sequential(layers_with(function))
        assert_close(ls.predict(model, X), outputs)
        history = ls.fit(model, square, (X,), TX, epochs=STEPS, shuffle=False)
        assert_close((history["loss"], arrays(model)), (losses, weights))

        model = ls.Sequential(layers_with(function))
        optimizer, step = ls.Optimizer(model, TX), ls.jit(train_step)
        own_losses = np.array([step(model, optimizer, X) for _ in range(STEPS)])
        assert_close((own_losses, arrays(model)), (losses, weights))
    assert not np.allclose(*all_losses, rtol=1e-4), "a stale float would go unnoticed"
    if os.environ.get("LAYERSEQ_FOREIGN"):  # Each compiled program holds memory mappings.
        jax.clear_caches()


@pytest.mark.parametrize("name", [name for name, piece in PIECES.items() if piece.primitive])
def test_each_piece_has_the_primitive_that_it_stands_for(name):
    piece = PIECES[name]
    assert piece.primitive in primitives(jax.make_jaxpr(piece.make(0.3))(jnp.ones(3)))
