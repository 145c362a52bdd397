import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import Siblings, assert_close, blocks, inputs, linear, plain_loop, square


class Masked(nnx.Module):
    def __call__(self, x, mask=1.0):
        return x * mask


def test_deterministic_reaches_each_dropout_and_no_linear():
    a, b, rngs = linear(0), linear(1), nnx.Rngs(0)
    model = ls.Sequential(a, nnx.Dropout(0.5, rngs=rngs), b, nnx.Dropout(0.5, rngs=rngs))
    assert_close(model(inputs(), deterministic=True), b(a(inputs())))


def test_keywords_reach_nested_layers_and_a_typo_is_an_error():
    inner = ls.Parallel(ls.Residual(ls.Sequential(Masked())), merge=ls.add)
    model = ls.Sequential(Masked(), nnx.relu, inner, jnp.abs, lambda x, *, mask: x * mask)
    assert model(1.0, mask=2.0) == (2 + 4) * 2
    with pytest.raises(TypeError, match=r"'maks'\. Did you mean 'mask'"):
        model(1.0, maks=2.0)


@pytest.mark.parametrize("layer", [jax.nn.softmax, functools.partial(jnp.sum), nnx.relu])
def test_jax_functions_take_no_keywords(layer):
    with pytest.raises(TypeError, match="takes the keyword 'axis'"):
        ls.Sequential(layer)(inputs(), axis=0)


def test_an_attention_mask_skips_the_norm():
    rngs = nnx.Rngs(0)
    norm, attention = nnx.LayerNorm(4, rngs=rngs), nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
    x, mask = inputs(4, 4), jnp.tril(jnp.ones((4, 4), bool))
    assert_close(ls.Sequential(norm, attention)(x, mask=mask), attention(norm(x), mask=mask))


@pytest.mark.parametrize(
    "value", [(1, 2), {"b": 1, "a": 2}, collections.namedtuple("Pair", "a b")(1, 2), None]
)
def test_a_value_passes_intact(value):
    assert ls.Sequential(lambda _: value, lambda x: x)(0) is value


def test_reduce_map_and_activations_follow_the_loop():
    model, x = blocks(3), inputs()
    assert_close(model.differentiable_reduce(x, lambda h, layer: layer(h)), plain_loop(model, x))
    assert_close(ls.differentiable_reduce(iter(model), x, lambda h, layer: layer(h)), plain_loop(model, x))
    assert_close(model.differentiable_map(lambda layer: layer(x)), [layer(x) for layer in model])
    assert_close(model.activations(x), [plain_loop(list(model)[:n], x) for n in (1, 2, 3)])


TRANSFORMS = {
    "jax.jit": lambda f, model, x: jax.jit(f)(model, x),
    "nnx.jit": lambda f, model, x: nnx.jit(f)(model, x),
    "jax.grad": lambda f, model, x: jax.tree.leaves(jax.grad(f)(model, x)),
    "nnx.grad": lambda f, model, x: nnx.grad(f)(model, x),
    "jax.jvp": lambda f, model, x: jax.jvp(f, (model, x), (model, x)),
    "jax.vmap": lambda f, model, x: jax.vmap(f, (None, 0))(model, x),
    "nnx.vmap": lambda f, model, x: nnx.vmap(f, in_axes=(None, 0))(model, x),
    "hessian": lambda f, model, x: jax.hessian(lambda x: f(model, x))(x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_see_a_plain_module(name):
    model = ls.Sequential(linear(0), jnp.tanh, ls.Sequential(), ls.Sequential(linear(1), nnx.gelu))
    reference = nnx.Sequential(linear(0), jnp.tanh, linear(1), nnx.gelu)
    assert_close(TRANSFORMS[name](square, model, inputs()), TRANSFORMS[name](square, reference, inputs()))


@pytest.mark.parametrize("run", [square, ls.jit(square), nnx.jit(square), ls.grad(square)])
@pytest.mark.parametrize("remat", [None, "sqrt"])
def test_an_error_keeps_its_type_and_names_the_layer(run, remat):
    stack = ls.Sequential([linear(0) for _ in range(40)], remat=remat)
    stack[37] = linear(0, 3, 4)
    model = Siblings(ls.Sequential({"body": Siblings(stack, None)}), None)
    with pytest.raises(TypeError, match="dot_general") as caught:
        run(model, inputs())
    notes = [note for note in caught.value.__notes__ if note.startswith("in layer")]
    assert notes == ["in layer 'net_a/body/net_a/37' (Linear), called with float32[5, 4]"]


def test_an_error_inside_a_packed_run_names_its_first_layer():
    with pytest.raises(TypeError, match=r"in layer '0' \(Block\), called with float32\[5, 3\]"):
        ls.jit(square)(blocks(8), inputs(5, 3))


def test_each_layer_runs_in_a_named_scope():
    text = (
        jax.jit(square)
        .lower(ls.Sequential({"body": ls.Sequential(linear())}), inputs())
        .as_text(debug_info=True)
    )
    assert "body_Sequential/0_Linear" in text


def test_a_packed_run_has_the_scope_of_its_first_repeat():
    text = ls.jit(square).lower(blocks(8), inputs()).as_text(debug_info=True)
    assert "0_Block" in text
    assert "5_Block" not in text


def test_mlp_layout():
    model = ls.mlp(
        np.array([3, 5, 2]), rngs=nnx.Rngs(0), norm=nnx.LayerNorm, dropout=0.1, activation=jnp.tanh
    )
    assert [type(layer) for layer in model] == [
        nnx.Linear,
        nnx.LayerNorm,
        type(jnp.tanh),
        nnx.Dropout,
        nnx.Linear,
    ]
    assert model(inputs(7, 3)).shape == (7, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [3]}, "input size and an output size"),
        ({"sizes": [3, 0]}, "at least 1"),
        ({"sizes": [3, 2.5]}, "whole number"),
        ({"dropout": 1.0}, "below 1"),
        ({"rngs": 0}, "nnx.Rngs"),
    ],
)
def test_mlp_refuses_bad_arguments(options, message):
    with pytest.raises(ls.LayerseqError, match=message):
        ls.mlp(**{"sizes": [3, 2], "rngs": nnx.Rngs(0), **options})


def test_reprs_stay_short_at_depth_1000():
    template = linear()
    model = ls.Sequential([nnx.clone(template) if i % 2 else jnp.tanh for i in range(1000)])
    assert repr(model) == "Sequential(\n  0..999: 500 x (tanh, Linear(4 -> 4))\n)"
    assert len(repr(ls.zero_tangent(model))) < 200
    order = np.random.default_rng(0).integers(4, size=1000)
    assert len(str(ls.Sequential([[jnp.sin, jnp.cos, jnp.exp, template][i] for i in order]))) < 600
