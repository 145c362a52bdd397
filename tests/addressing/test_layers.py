import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings

import layerseq as ls
from layerseq import testing
from tests.helpers import (
    Block,
    Siblings,
    assert_close,
    assert_same_bits,
    blocks,
    inputs,
    linear,
    square,
    train_step,
)


class Holder(nnx.Module):
    def __init__(self):
        self.listed, self.named = nnx.List([linear(0), jnp.tanh, linear(1)]), nnx.Dict(a=linear(2))
        self.pair = nnx.data((linear(3), linear(4)))

    def __call__(self, x):
        for layer in (*self.listed, self.named.a, *self.pair):
            x = layer(x)
        return x


def nested():
    return ls.Sequential({"body": blocks(2), "own": Holder(), "out": ls.Parallel(linear(5), merge=ls.add)})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (Block, "body/0 body/1"),
        ("*", "body own out"),
        ("own/listed/*", "own/listed/0 own/listed/1 own/listed/2"),
        ("**/linear", "body/0/linear body/1/linear"),
        ("out/**", "out/0 out/merge"),
        (["own/p*/1", Block, "body/1"], "body/0 body/1 own/pair/1"),
    ],
)
def test_where(where, expected):
    model = nested()
    assert ls.layers(model, where) == {path: model[path] for path in expected.split()}
    assert list(ls.layers(model, where)) == expected.split()


def test_layers_are_those_that_summary_prints_and_the_insides_of_flaxs():
    model = nested()
    assert list(ls.layers(model)) == [row.path for row in ls.summary(model, inputs()).rows]
    attention = ls.Sequential(nnx.MultiHeadAttention(1, 2, rngs=nnx.Rngs(0)))
    assert list(ls.layers(attention, nnx.LinearGeneral)) == ["0/key", "0/out", "0/query", "0/value"]


@pytest.mark.parametrize(
    "path",
    [
        "body/1",
        "body/0/linear",
        "body/0/activation",
        "own/listed/1",
        "own/listed/2",
        "own/named/a",
        "own/pair/0",
        "out/0",
    ],
)
@pytest.mark.parametrize("make", [lambda: linear(9), lambda: jnp.sin], ids=["module", "function"])
def test_anything_can_be_set_by_path_and_flax_still_takes_the_model(path, make):
    model, new = nested(), make()
    model[path] = new
    assert model[path] is new
    assert_close(ls.jit(square)(model, inputs()), square(model, inputs()))
    if "pair" not in path or isinstance(new, nnx.Module):  # Flax lets no function lie in a tuple of data.
        assert_close(nnx.jit(square)(model, inputs()), square(model, inputs()))


def test_deleting_by_path_keeps_the_rest_of_a_list():
    model = nested()
    first, _, last = model["own/listed"]
    del model["own/listed/1"], model["own/pair/0"]
    assert (list(model["own"].listed), len(model["own"].pair)) == ([first, last], 1)
    assert model.pop("body/0") is not model["body/0"]
    assert ("body/0/linear" in model, "body/1" in model) == (True, False)


def test_an_unknown_path_suggests_the_nearest_and_a_failed_call_changes_nothing():
    model = nested()
    before = ls.layers(model)
    for use in (
        model.__getitem__,
        lambda p: ls.layers(model, p),
        lambda p: ls.replace(model, {"out": jnp.sin, p: jnp.sin}),
    ):
        with pytest.raises(KeyError, match="Did you mean 'body/1/linear'"):
            use("body/1/liner")
    with pytest.raises(TypeError, match="'out/0' is not callable"):
        ls.replace(model, {"own/pair/0": jnp.sin, "out/0": 3})
    with pytest.raises(KeyError, match="no Conv"):
        ls.layers(model, nnx.Conv)
    assert ls.layers(model) == before


@settings(max_examples=25)
@given(testing.sequentials(min_layers=1))
def test_replace_undoes_layers(pair):
    model, x = pair
    before, expected = ls.layers(model), nnx.clone(model)(x)
    innermost = [path for path in before if not any(other.startswith(f"{path}/") for other in before)]
    ls.replace(model, dict.fromkeys(innermost, jnp.negative))
    assert all(model[path] is jnp.negative for path in innermost)
    ls.replace(model, before)
    assert ls.layers(model) == before
    assert_same_bits(model(x), expected)


def test_replacing_a_tied_layer_at_one_path_unties_it():
    shared = Block(nnx.Rngs(0))
    model = ls.Sequential(shared, shared, shared)
    ls.replace(model, {"0": jnp.sin, "1/linear": (new := linear())})
    assert (model[1] is model[2] is shared, model["2/linear"] is new) == (True, True)
    with pytest.raises(ValueError, match="one place in a tied layer"):
        ls.replace(model, {"1/linear": linear(), "2/linear": linear()})


def test_a_layer_that_is_wrapped_in_mid_training_keeps_its_moments():
    model, step = blocks(4), ls.jit(train_step)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    step(model, optimizer, inputs())
    before = optimizer.state_of("2/linear/kernel")
    wrap = lambda base: nnx.LoRA(4, 2, 4, base_module=base, rngs=nnx.Rngs(0))  # noqa: E731
    ls.replace(model, {path: wrap(layer) for path, layer in ls.layers(model, nnx.Linear).items()})
    optimizer.sync(model)
    assert_same_bits(optimizer.state_of("2/linear/base_module/kernel"), before)


def test_the_tangent_under_a_path_is_that_submodules():
    model = Siblings(blocks(2), blocks(1))
    tangent = ls.grad(square)(model, inputs())
    own = ls.grad(square)(model.net_a, inputs())
    assert_close(tangent.under("net_a") + own, 2 * own)
    assert tangent.under("net_b/0").unused == {"linear/bias", "linear/kernel"}
    with pytest.raises(KeyError, match="Did you mean 'net_b'"):
        tangent.under("ne_b")


def test_copy_and_times_share_layers_as_a_list_does():
    model = ls.Sequential({"a": linear(), "b": jnp.sin}, remat="layer")
    copy, twice = model.copy(), 2 * model
    del copy[0]
    assert (len(model), list(twice), twice.names, twice.remat) == (
        2,
        list(model) * 2,
        ("a", "b", None, None),
        "layer",
    )
    model *= 0
    assert not model


def test_summary_marks_eval_mode_takes_two_inputs_and_prints_on_any_console():
    model = Siblings(blocks(1, dropout=0.5), blocks(1, dropout=0.5))
    model.net_a.eval()
    summary = ls.summary(model, inputs(), True)
    assert [row.path for row in summary.rows if row.evaluating] == ["net_a/0/dropout"]
    assert summary.rows[-1].output
    assert b"eval" in str(summary).encode("cp1252")


def test_summary_and_first_nonfinite_on_a_linen_module():
    from flax import linen

    model = ls.Sequential(nnx.bridge.ToNNX(linen.Dense(3), rngs=nnx.Rngs(0)).lazy_init(inputs()), jnp.log)
    assert [(row.shape, row.parameters) for row in ls.summary(model, inputs()).rows] == [
        ((5, 3), 15),
        ((5, 3), 0),
    ]
    assert ls.first_nonfinite(model, inputs()) == "1"
    np.testing.assert_array_equal(ls.capture(model, "0")(inputs())[1]["0"], model[0](inputs()))
