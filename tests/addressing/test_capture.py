import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from layerseq import testing
from tests.helpers import Block, Siblings, assert_close, assert_same_bits, blocks, inputs, linear, plain_loop


@settings(max_examples=10)
@given(testing.sequentials(min_layers=1), st.integers(0, 99), st.sampled_from([lambda f: f, ls.jit]))
def test_capture_equals_a_model_that_is_split_by_hand_gradients_included(pair, choice, wrap):
    (model, x), twin = pair, nnx.clone(pair[0])
    cut = choice % len(model)
    path = model.names[cut] or str(cut)

    def captured(model):
        y, seen = ls.capture(model, path, patch={path: jnp.tanh})(x)
        return jnp.sin(y).sum() + seen[path].sum(), seen[path]

    def by_hand(model):
        h = jnp.tanh(plain_loop(list(model)[: cut + 1], x))
        return jnp.sin(plain_loop(list(model)[cut + 1 :], h)).sum() + h.sum(), h

    actual, expected = (
        wrap(ls.value_and_grad(captured, has_aux=True))(model),
        ls.value_and_grad(by_hand, has_aux=True)(twin),
    )
    assert_close(
        (actual[0], dict(actual[1]), nnx.state(model)),
        (expected[0], dict(expected[1]), nnx.state(twin)),
        1e-4,
    )


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, nnx.jit])
@pytest.mark.parametrize("remat", [None, "sqrt"])
def test_inside_the_users_modules_and_a_zero_patch_gives_the_activations_gradient(wrap, remat):
    model, x = Siblings(blocks(5, remat=remat), None), inputs()

    def loss(model, zero):
        y, seen = ls.capture(model, "**/linear", patch={"net_a/4/linear": lambda h: h + zero})(x)
        return y.sum(), seen

    gradient, seen = wrap(lambda model: nnx.grad(loss, argnums=1, has_aux=True)(model, jnp.zeros((5, 4))))(
        model
    )
    expected = {f"net_a/{i}/linear": model.net_a[i].linear(model.net_a[:i](x)) for i in range(5)}
    assert_close((seen, gradient), (expected, 0.5 / jnp.cosh(expected["net_a/4/linear"]) ** 2))


@pytest.mark.parametrize("make", [ls.Sequential, lambda layers: nnx.Sequential(*layers)])
def test_capturing_every_block_is_one_scan_and_patching_one_makes_two(make):
    def scans(patch):
        model, function = make(list(blocks(12))), ls.jit(lambda m: ls.capture(m, Block, patch)(inputs()))
        text = function.lower(model).as_text()
        return text.count("stablehlo.while"), text.count("dot_general")

    assert scans(None) == (1, 1)
    assert scans({"**/5": jnp.sin}) in [(2, 2), (2, 3)]  # The patched block may stand apart.


def test_a_tied_layer_is_captured_by_path_and_each_call_is_patched_and_recorded():
    class Twice(nnx.Module):
        def __init__(self):
            self.inner = ls.Sequential(lambda x: x + 1)

        def __call__(self, x):
            return self.inner(self.inner(x))

    model = ls.Sequential([Twice()] * 2)
    assert ls.capture(model, "*/inner", {"1/inner/0": lambda h: 10 * h}, every_call=True)(0) == (
        310,
        {"0/inner": [1, 2], "1/inner": [30, 310]},
    )


@pytest.mark.filterwarnings("ignore:.*sow")
def test_the_model_changes_only_as_a_plain_call_changes_it_also_in_fit():
    class Sowing(Block):
        def __call__(self, x, gain=1.0):
            self.sow(nnx.Intermediate, "seen", x.mean())
            return gain * super().__call__(x)

    model, twin = (ls.Sequential(Sowing(nnx.Rngs(0), dropout=0.5, norm=nnx.BatchNorm)) for _ in range(2))
    before = ls.layers(model)
    assert_same_bits(ls.capture(model, "**")(inputs(), gain=2.0)[0], twin(inputs(), gain=2.0))
    assert_same_bits(model, twin)
    assert (ls.layers(model), vars(model[0]).keys()) == (before, vars(twin[0]).keys())

    model, twin = blocks(5), blocks(5)
    ls.fit(model, lambda m, x: ls.capture(m, "3")(x)[1]["3"].sum(), (inputs(),), optax.sgd(0.01), epochs=2)
    ls.fit(twin, lambda m, x: m[:4](x).sum(), (inputs(),), optax.sgd(0.01), epochs=2)
    assert_close(model, twin)


def test_what_cannot_be_captured_says_so():
    class Mapping(nnx.Module):
        def __init__(self):
            self.inner, self.idle = linear(), linear(1)

        def __call__(self, x):
            return nnx.vmap(lambda layer, row: layer(row), in_axes=(None, 0))(self.inner, x)

    with pytest.raises(ls.UsageError, match="'inner' runs inside a transform"):
        ls.capture(Mapping(), "inner")(inputs())
    assert ls.capture(Mapping(), "idle")(inputs())[1] == {}
    with pytest.raises(KeyError, match="Did you mean 'inner'"):
        ls.capture(Mapping(), "idle", {"iner": jnp.sin})


class Siamese(nnx.Module):
    def __init__(self, encoder):
        self.encoder = encoder

    def __call__(self, x):
        return self.encoder(x) - self.encoder(-x)


@pytest.mark.parametrize("wrap", [lambda f: f, ls.jit, nnx.jit])
@pytest.mark.parametrize("remat", [None, "sqrt"])
def test_a_layer_that_is_called_twice_gives_a_list_or_is_refused(wrap, remat):
    model, x = Siamese(blocks(2, remat=remat)), inputs()
    seen = wrap(lambda model: ls.capture(model, "encoder/0", every_call=True)(x)[1])(model)
    assert_close(seen, {"encoder/0": [model.encoder[0](x), model.encoder[0](-x)]})
    with pytest.raises(ls.UsageError, match=r"'encoder/0' \(Block\) was called 2 times.*every_call=True"):
        wrap(lambda model: ls.capture(model, "encoder/0")(x))(model)


def test_a_layer_that_is_only_patched_may_be_called_twice():
    model = ls.Sequential(Siamese(ls.Sequential(lambda x: x + 1)))
    assert ls.capture(model, "0", {"0/encoder": lambda h: 10 * h})(2) == (40, {"0": 40})


@pytest.mark.parametrize("wrap", [ls.jit, nnx.jit])
def test_tracing_by_a_switch_or_by_remat_is_no_second_call(wrap):
    shared, x = linear(), inputs()
    model = ls.Sequential(shared, ls.Switch(shared, shared), remat="layer")

    def loss(model, index):
        y, seen = ls.capture(model, ["0", "1"], {"1/*": jnp.sin})(x, index=index)
        return y.sum(), seen

    seen = wrap(nnx.grad(loss, has_aux=True))(model, jnp.array(1))[1]
    assert_close(seen, {"0": shared(x), "1": jnp.sin(shared(shared(x)))})


def test_a_patch_without_effect_is_refused_and_changes_nothing():
    model = ls.Switch({"a": nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "b": jnp.sin})
    with pytest.raises(ls.UsageError, match="the patch of 'b' had no effect"):
        ls.capture(model, "a", {"b": jnp.zeros_like})(inputs(), index="a")
    assert not model["a"].mean[...].any()
    assert not ls.capture(model, "a", {"*": jnp.zeros_like})(inputs(), index="a")[0].any()
