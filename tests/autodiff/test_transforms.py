import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings

import layerseq as ls
from layerseq import testing
from tests.helpers import (
    Siblings,
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    plain_loop,
    siblings,
    square,
)


def by_path(model, state):
    """`nnx.grad`'s result in the order of `ls.parameters`, matched by the identity of the arrays."""
    pairs = zip(jax.tree.leaves(nnx.state(model, nnx.Param)), jax.tree.leaves(state), strict=True)
    gradients = {id(value): gradient for value, gradient in pairs}
    return {path: gradients[id(value)] for path, value in ls.parameters(model).items()}


@settings(max_examples=15)
@given(testing.sequentials(max_layers=40, widths=[3]))
def test_gradients_match_a_plain_loop_and_finite_differences(pair):
    model, x = pair
    with jax.enable_x64(True):
        for _, variable in nnx.iter_graph(model):
            if isinstance(variable, nnx.Param):
                variable.set_value(variable[...].astype(float))
        x = x.astype(float)
        tangent = ls.grad(square)(model, x)
        expected = nnx.grad(lambda model: jnp.mean(plain_loop(model, x) ** 2))(model)
        assert_close(dict(tangent), by_path(model, expected), 1e-9)
        assert not any(np.any(tangent[path]) for path in tangent.unused)

        direction = {path: inputs(*value.shape, seed=i) for i, (path, value) in enumerate(tangent.items())}
        losses, step = [], 1e-7
        for sign in (1, -1):
            moved = nnx.clone(model)
            ls.move(moved, along={path: sign * step * value for path, value in direction.items()})
            losses.append(square(moved, x))
        slope = sum(np.vdot(tangent[path], direction[path]) for path in tangent)
        np.testing.assert_allclose(slope, (losses[0] - losses[1]) / (2 * step), 1e-5, 1e-7 * (1 + losses[0]))
        np.testing.assert_allclose(ls.jvp(square, model, direction, x)[1], slope, 1e-8, 1e-10)


def test_the_founding_case():
    rngs = nnx.Rngs(0)
    model = Siblings(ls.mlp([100, 200, 10], rngs=rngs), ls.mlp([100, 200, 10], rngs=rngs))
    optimizer, idle, x, losses = (
        ls.Optimizer(model, optax.adam(1e-3)),
        arrays(model.net_b),
        inputs(50, 100),
        [],
    )
    for _ in range(40):
        loss, tangent = ls.value_and_grad(square)(model, x)
        optimizer.update(model, tangent)
        losses.append(loss)
    assert losses[-1] < losses[0] / 10
    assert tangent.unused == {"net_b/0/bias", "net_b/0/kernel", "net_b/2/bias", "net_b/2/kernel"}
    assert_same_bits(model.net_b, idle)


@jax.custom_vjp
def ignore_second(a, b):
    return a + b


@jax.custom_vjp
def penalise_second(a, b):
    return a + b


ignore_second.defvjp(lambda a, b: (a + b, b), lambda b, g: (g, jnp.zeros_like(b)))
penalise_second.defvjp(lambda a, b: (a + b, b), lambda b, g: (g, 0.1 * b))

USES = {
    "never called": (lambda a, b, x: a(x), False),
    "stop_gradient": (lambda a, b, x: a(x) + jax.lax.stop_gradient(b(x)), False),
    "only compared": (lambda a, b, x: a(x) * (b(x) > 0), False),
    "dropped by jit": (lambda a, b, x: jax.jit(lambda x: (a(x), b(x)))(x)[0], False),
    "dropped by remat": (lambda a, b, x: jax.checkpoint(lambda x: (a(x), b(x)))(x)[0], False),
    "dropped by scan": (
        lambda a, b, x: jax.lax.scan(lambda c, _: ((a(c[0]), b(c[1])), None), (x, x), length=3)[0][0],
        False,
    ),
    "dropped by a rule": (lambda a, b, x: ignore_second(a(x), b(x)), False),
    "times zero": (lambda a, b, x: a(x) + 0.0 * b(x), True),
    "dead relu": (lambda a, b, x: a(x) + nnx.relu(b(x) - 100), True),
    "a rule that ignores the cotangent": (lambda a, b, x: penalise_second(a(x), b(x)), True),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit], ids=["eager", "jit"])
def test_unused_means_structurally_unused(name, wrap):
    use, is_used = USES[name]
    tangent = wrap(ls.grad(lambda m, x: use(m.net_a, m.net_b, x).sum()))(
        Siblings(linear(0), linear(1)), inputs()
    )
    assert tangent.unused == (set() if is_used else {"net_b/bias", "net_b/kernel"})


def test_lora_with_a_zero_gradient_is_used():
    tangent = ls.grad(square)(nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)), inputs())
    assert not np.any(tangent["lora/lora_a"])
    assert not tangent.unused


def test_a_tied_layer_has_one_summed_gradient():
    shared, x = linear(), inputs()
    tangent = ls.grad(square)(ls.Sequential(shared, jnp.tanh, shared), x)
    untied = ls.grad(square)(ls.Sequential(linear(), jnp.tanh, linear()), x)
    assert_close(
        dict(tangent), {f"0/{name}": untied[f"0/{name}"] + untied[f"2/{name}"] for name in ("bias", "kernel")}
    )


def test_integer_leaves_have_no_tangent_and_python_floats_do():
    model = linear()
    model.steps, model.flag, model.gain = nnx.Param(jnp.array(3)), nnx.Param(jnp.array(True)), nnx.Param(2.0)
    tangent = ls.grad(lambda m: m.gain.get_value() ** 2 * m.steps[...])(model)
    assert list(tangent) == ["bias", "gain", "kernel"]
    assert tangent["gain"] == 12


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: ls.grad(square)(model, x),
        lambda model, x: ls.vjp(square, model, x),
        lambda model, x: ls.jvp(square, model, ls.zero_tangent(model), x),
    ],
)
def test_state_that_the_loss_changed_is_written_back(run):
    model, reference = (blocks(2, dropout=0.5, norm=nnx.BatchNorm) for _ in range(2))
    for _ in range(2):
        run(model, inputs())
        square(reference, inputs())
    assert_close(model, reference)


def test_streams_passed_as_arguments_advance():
    model, rngs = ls.Sequential(linear(), nnx.Dropout(0.5)), nnx.Rngs(dropout=0)
    ls.grad(square)(model, inputs(), rngs=rngs)
    assert rngs.dropout.count[...] == 1


def test_complex_gradients_descend_and_vjp_follows_jax():
    model = nnx.Module()
    model.z = nnx.Param(jnp.array(3 + 4j))
    loss = lambda model: jnp.abs(model.z[...]) ** 2  # noqa: E731
    np.testing.assert_allclose(ls.grad(loss)(model)["z"], 6 + 8j, 1e-6)
    np.testing.assert_allclose(ls.vjp(loss, model)[1](1.0)[0]["z"], 6 - 8j, 1e-6)
    ls.Optimizer(model, optax.sgd(0.25)).update(model, ls.grad(loss)(model))
    np.testing.assert_allclose(loss(model), 25 / 4, 1e-6)


def test_vjp_gives_a_cotangent_per_argument():
    model, x, cotangent = linear(), inputs(), inputs(seed=1)
    _, pullback = ls.vjp(lambda model, mode, x: model(x), model, "train", x)
    tangent, none, dx = pullback(np.asarray(cotangent, np.float64))
    assert none is None
    assert_close((tangent["kernel"], dx), (x.T @ cotangent, cotangent @ model.kernel[...].T))


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit], ids=["eager", "packed"])
def test_second_order(wrap):
    model, x = blocks(4), inputs()

    def reference(model):
        return sum(jnp.sum(g**2) for g in jax.tree.leaves(nnx.grad(square)(model, x)))

    def penalty(model):
        tangent = ls.grad(square)(model, x)
        return tangent.dot(tangent)

    expected = by_path(model, nnx.grad(reference)(model))
    assert_close(dict(wrap(ls.grad(penalty))(model)), expected, 1e-4)
    product = wrap(lambda model: ls.jvp(ls.grad(square), model, ls.grad(square)(model, x), x)[1])(model)
    assert_close(dict(2 * product), expected, 1e-4)


def test_a_tangent_leaves_jaxs_own_jvp():
    model, x = siblings(1), inputs()
    zero = ls.zero_tangent(model)

    def gradient(scale):
        return ls.grad(lambda model: scale * square(model, x))(model), zero

    (value, constant), (slope, _) = jax.jvp(gradient, (2.0,), (1.0,))
    assert_close(dict(slope), dict(ls.grad(square)(model, x)))
    assert value.unused == {path for path in value if path.startswith("net_b")}
    assert constant.unused == set(zero)


def test_per_example_gradients_of_a_closed_over_model():
    model, x = blocks(2), inputs()
    each = jax.vmap(lambda row: ls.grad(square)(model, row))(x)
    assert_close(dict(jax.tree.map(lambda g: g.mean(0), each)), dict(ls.grad(square)(model, x)))


def test_wrt_and_aux():
    model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
    tangent, aux = ls.grad(
        lambda m: (square(m, inputs()), {"note": "text"}), has_aux=True, wrt=nnx.LoRAParam
    )(model)
    assert (list(tangent), aux) == (["lora/lora_a", "lora/lora_b"], {"note": "text"})
    ls.move(model, along=tangent)
    assert_close(model.lora.lora_b[...], tangent["lora/lora_b"])


@pytest.mark.parametrize(
    ("loss", "message"), [(lambda y: y, r"float32\[5, 4\]"), (lambda y: (y.sum(), 1), "has_aux")]
)
def test_a_loss_that_is_no_scalar_changes_nothing(loss, message):
    model = blocks(1, dropout=0.5)
    before = arrays(model)
    with pytest.raises(TypeError, match=message):
        ls.grad(lambda model: loss(model(inputs())))(model)
    assert_same_bits(model, before)
