"""Loops of every kind become scans: the program is the same size at any depth, and equals the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import Block, assert_close, blocks, inputs, linear, products, square


class Scaled(Block):
    def __init__(self, rngs, index, **options):
        super().__init__(rngs, **options)
        self.scale = (index + 1) ** -0.5

    def __call__(self, x):
        return self.scale * super().__call__(x)


class Masked(Block):
    def __call__(self, x):
        return super().__call__(np.tri(5, dtype=np.float32) @ x / 5)


class Sowing(Block):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "mean", x.mean())
        return super().__call__(x)


class Net(nnx.Module):
    def __init__(self, layers, loop):
        self.blocks, self.loop = nnx.List(layers), loop

    def __call__(self, x):
        return self.loop(list(self.blocks), x)


def chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def u_net(layers, x):
    skips = [x := layer(x) for layer in layers[: len(layers) // 2]]
    for layer in layers[len(layers) // 2 :]:
        x = layer(x - skips.pop() / 2)
    return x


def auxiliary(layers, x):
    total = jnp.zeros(())
    for layer in layers:
        total += (x := layer(x)).var()
    return x + total / len(layers)


def collecting(model, x):
    x, skips = model.differentiable_reduce((x, []), lambda c, layer: (layer(c[0]), [*c[1], c[0]]))
    return x + jnp.stack(skips).mean(0)


def plain(n, rngs):
    return [Block(rngs) for _ in range(n)]


def ours(n, rngs):
    return ls.Sequential(plain(n, rngs))


def rising_dropout(n, rngs):
    return ls.Sequential([f for i in range(n) for f in (Block(rngs), nnx.Dropout(0.1 * i / n, rngs=rngs))])


def call(model, x):
    return model(x)


MODELS = {
    "nnx.Sequential": (lambda n, r: nnx.Sequential(*plain(n, r)), call),
    "own loop": (lambda n, r: Net(plain(n, r), chain), call),
    "own loop, backwards": (lambda n, r: Net(plain(n, r), lambda layers, x: chain(layers[::-1], x)), call),
    "own loop in a loop": (lambda n, r: Net(plain(n, r), lambda ls_, x: chain(ls_ * 4, x / 8)), call),
    "a scale per layer": (
        lambda n, r: ls.Sequential([Scaled(r, i, activation=nnx.relu) for i in range(n)]),
        call,
    ),
    "a rate per layer": (rising_dropout, call),
    "a mask made by each layer": (lambda n, r: ls.Sequential([Masked(r) for _ in range(n)]), call),
    "skips": (lambda n, r: Net(plain(2 * n, r), u_net), call),
    "auxiliary loss": (lambda n, r: Net(plain(n, r), auxiliary), call),
    "activations": (ours, lambda model, x: jnp.stack(model.activations(x))),
    "a fold that collects": (ours, collecting),
    "sow": (lambda n, r: ls.Sequential([Sowing(r) for _ in range(n)]), call),
    "in a scan": (ours, lambda m, x: jax.lax.scan(lambda h, _: (m(h) / 2, None), x, length=2)[0]),
    "in a branch": (ours, lambda m, x: jax.lax.cond(x[0, 0] > 0, m, jnp.sin, x)),
    "under vmap": (ours, lambda m, x: jax.vmap(m)(x)),
    "under nnx.remat": (ours, lambda m, x: nnx.remat(call)(m, x)),
}


@pytest.mark.filterwarnings("ignore:.*sow")
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_has_as_many_products_at_any_depth_and_equals_the_loop(name):
    make, use = MODELS[name]
    gradient = ls.value_and_grad(lambda model, x: jnp.log1p(jnp.mean(use(model, x) ** 2)))
    model, twin, deep = (make(depth, nnx.Rngs(0)) for depth in (6, 6, 12))
    assert products(gradient, model, inputs()) == products(gradient, deep, inputs())
    (loss, tangent), (expected_loss, expected) = ls.jit(gradient)(model, inputs()), gradient(twin, inputs())
    assert_close((loss, dict(tangent), nnx.state(model)), (expected_loss, dict(expected), nnx.state(twin)))


def test_a_while_loop_and_both_passes_of_nnx_grad_are_rolled():
    def iterate(model, x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, model(c[1])), (0, x))[1]

    for function in (iterate, nnx.grad(square)):
        assert products(function, blocks(6), inputs()) == products(function, blocks(12), inputs())
        assert_close(ls.jit(function)(blocks(6), inputs()), function(blocks(6), inputs()))


def test_pack_applies_to_loops_outside_our_containers():
    def count(depth, pack):
        model = Net(plain(depth, nnx.Rngs(0)), chain)
        return ls.jit(square, pack=pack).lower(model, inputs()).as_text().count("dot_general")

    assert [count(3, "auto"), count(3, True), count(6, "auto"), count(6, False)] == [3, 1, 1, 6]


def test_every_layer_runs_once_in_python(capsys):
    model = ls.Sequential([f for i in range(4) for f in (linear(i), lambda x, i=i: print(i) or x)])
    assert products(ls.grad(square), model, inputs()) == 3
    assert capsys.readouterr().out.split() == list("0123")


def test_a_rule_may_refer_to_a_value_of_the_trace():
    def masked(x):
        mask = jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * mask,))
        return identity(x)

    model = ls.Sequential([f for i in range(4) for f in (linear(i), masked)])
    assert_close(dict(ls.jit(ls.grad(square))(model, inputs())), dict(ls.grad(square)(model, inputs())))


def test_rules_that_differ_only_in_their_second_derivative_are_told_apart():
    def bent(curvature):
        slope = jax.custom_jvp(lambda x: jnp.ones_like(x))
        slope.defjvps(lambda tangent, *_: curvature * tangent)
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda tangent, _, x: slope(x) * tangent)
        return identity

    model = ls.Sequential([f for i in range(4) for f in (linear(i), bent(float(i)))])
    second = ls.grad(lambda model: ls.grad(square)(model, inputs()).norm())
    assert_close(dict(ls.jit(second)(model)), dict(second(model)), 1e-4)


def test_layers_that_the_loss_does_not_reach_give_it_no_nan():
    def loss(model, x):
        outputs = model.activations(x)
        return outputs[7].sum(), outputs[-1]

    model = ls.Sequential([f for i in range(8) for f in (linear(i), lambda x: jnp.sqrt(x**2))])
    model[12].kernel[...], model[12].bias[...] = jnp.zeros((4, 4)), jnp.zeros(4)
    gradient = ls.grad(loss, has_aux=True)
    assert_close(dict(ls.jit(gradient)(model, inputs())[0]), dict(gradient(model, inputs())[0]))


@pytest.mark.cpu("elsewhere the temporary memory has the workspace of a library for matrix products")
def test_a_scan_recomputes_elementwise_operations():
    """A block keeps its input, its product and little else. Without that it keeps five arrays or more."""
    lowered = ls.jit(ls.grad(square)).lower(blocks(32, activation=nnx.gelu), inputs(4096, 4))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 3.5 * 32 * inputs(4096, 4).nbytes


def test_explain_reports_own_loops_and_its_fix_works():
    def rows(model):
        return [(r.path, r.start, r.stop, r.pattern, r.packed) for r in ls.explain(model, inputs()).rows]

    rngs = nnx.Rngs(0)
    assert rows(Net(plain(12, rngs), u_net)) == [
        ("blocks", 0, 6, ("Block",), True),
        ("blocks", 6, 12, ("Block",), True),
    ]
    assert rows(nnx.Sequential(*plain(5, rngs))) == [("layers", 0, 5, ("Block",), True)]
    model = Net(plain(3, rngs), chain)
    assert "pack=True in ls.jit" in ls.explain(model, inputs()).rows[0].fix
    assert ls.jit(square, pack=True).lower(model, inputs()).as_text().count("dot_general") == 1


def test_explain_names_the_block_that_is_apart():
    model = blocks(6, dropout=0.1)
    model[0].dropout.rate = 0.0
    apart, packed = ls.explain(model, inputs()).rows
    assert (packed.start, packed.stop, packed.packed) == (1, 6, True)
    assert apart.reason.startswith("layers 0 and 1 first differ in '1/dropout'")
