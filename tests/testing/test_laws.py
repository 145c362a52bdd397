"""`check_layer` catches each fault under its law, and passes every layer of Flax and of layerseq."""

import inspect

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.ode import odeint

import layerseq as ls
from layerseq import flows, testing
from tests.helpers import arrays, assert_same_bits, inputs
from tests.testing import faulty

LAWS = "finite eval batch gradients second_order used dtype jit stack remat save".split()  # noqa: SIM905
X = inputs(3, 4).at[1].set(0)  # It has a padding row.
CASES = [(law, cls) for law, classes in faulty.FAULTS.items() for cls in classes]


def only(*laws):
    return [law for law in LAWS if law not in laws]


def test_a_sound_layer_passes_every_law():
    assert testing.check_layer(faulty.Layer(nnx.Rngs(0)), X) == LAWS


@pytest.mark.parametrize(("law", "cls"), CASES, ids=[cls.__name__ for _, cls in CASES])
def test_a_fault_is_caught_under_its_law_in_its_layer_and_nothing_changes(law, cls):
    model = nnx.Sequential(jnp.tanh, cls(nnx.Rngs(0)))
    before = arrays(model)
    with pytest.raises(AssertionError, match=rf"the law '{law}' fails: layer 'layers/1\S*' \(") as raised:
        testing.check_layer(model, X)
    assert f"skip=['{law}']" in str(raised.value)
    assert_same_bits(model, before)


@pytest.mark.parametrize("law", ["jit", "stack", "remat"])
def test_each_transform_notices_a_draw_in_python(law):
    with pytest.raises(AssertionError, match=f"the law '{law}' fails"):
        testing.check_layer(faulty.DrawsFromNumPy(nnx.Rngs(0)), X, skip=only(law))


SEQUENCE, IMAGE, CARRY = inputs(2, 3, 4), inputs(2, 4, 4, 2), inputs(3, 4, seed=1)


def linear(rngs):
    return nnx.Linear(4, 4, rngs=rngs)


def lstm(rngs):
    return nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs))


# By class: how to make it, and its inputs.
STOCK = {
    "Linear": (linear, X),
    "LinearGeneral": (lambda r: nnx.LinearGeneral(4, (2, 2), rngs=r), X),
    "Einsum": (lambda r: nnx.Einsum("bi,io->bo", (4, 2), (2,), rngs=r), X),
    "Conv": (lambda r: nnx.Conv(2, 2, (3, 3), rngs=r), IMAGE),
    "ConvTranspose": (lambda r: nnx.ConvTranspose(2, 2, (2, 2), 2, rngs=r), IMAGE),
    "Embed": (lambda r: nnx.Embed(5, 4, rngs=r), jnp.array([[0, 1], [4, 4]])),
    "LoRA": (lambda r: nnx.LoRA(4, 2, 4, base_module=linear(r), rngs=r), X),
    "LoRALinear": (lambda r: nnx.LoRALinear(4, 4, lora_rank=2, rngs=r), X),
    "PReLU": (lambda r: nnx.PReLU(), X),
    "Dropout": (lambda r: nnx.Dropout(0.5, rngs=r), X),
    "BatchNorm": (lambda r: nnx.BatchNorm(4, rngs=r), X),
    "LayerNorm": (lambda r: nnx.LayerNorm(4, rngs=r), X),
    "RMSNorm": (lambda r: nnx.RMSNorm(4, rngs=r), X),
    "GroupNorm": (lambda r: nnx.GroupNorm(2, 1, rngs=r), IMAGE),
    "InstanceNorm": (lambda r: nnx.InstanceNorm(2, rngs=r), IMAGE),
    "WeightNorm": (lambda r: nnx.WeightNorm(linear(r), rngs=r), X),
    "SpectralNorm": (lambda r: nnx.SpectralNorm(linear(r), rngs=r), X),
    "MultiHeadAttention": (
        lambda r: nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, deterministic=False, decode=False, rngs=r),
        SEQUENCE,
    ),
    "RoPE": (lambda r: nnx.RoPE(), inputs(2, 3, 2, 4)),
    "SimpleCell": (lambda r: nnx.SimpleCell(4, 4, rngs=r), CARRY, X),
    "GRUCell": (lambda r: nnx.GRUCell(4, 4, rngs=r), CARRY, X),
    "LSTMCell": (lambda r: nnx.LSTMCell(4, 4, rngs=r), (CARRY, -CARRY), X),
    "OptimizedLSTMCell": (lambda r: nnx.OptimizedLSTMCell(4, 4, rngs=r), (CARRY, -CARRY), X),
    "RNN": (lstm, SEQUENCE),
    "Bidirectional": (
        lambda r: nnx.Bidirectional(*(nnx.RNN(nnx.SimpleCell(4, 2, rngs=r)) for _ in "ab")),
        SEQUENCE,
    ),
    "Sequential": (lambda r: nnx.Sequential(linear(r), nnx.relu), X),
    "ls.Sequential": (lambda r: ls.Sequential(linear(r), nnx.relu, ls.flatten), SEQUENCE),
    "ls.Residual": (lambda r: ls.Residual(linear(r)), X),
    "ls.Parallel": (lambda r: ls.Parallel(linear(r), jnp.tanh, merge=ls.concat()), X),
    "ls.Zip": (lambda r: ls.Zip(linear(r), jnp.tanh, merge=ls.add), (X, CARRY)),
    "ls.Splat": (lambda r: ls.Splat(nnx.GRUCell(4, 4, rngs=r)), (CARRY, X)),
    "ls.Switch": (lambda r: ls.Switch(linear(r), linear(r)), X),
    "ls.DropPath": (lambda r: ls.DropPath(0.5, rngs=r), X),
    "flows.Affine": (lambda r: flows.Affine(4), X),
    "flows.Coupling": (lambda r: flows.Coupling([1, 0, 1, 0], nnx.Linear(4, 8, rngs=r)), X),
    "flows.Cumsum": (lambda r: flows.Cumsum(), X),
    "flows.Permute": (lambda r: flows.Permute([1, 0, 3, 2]), X),
    "flows.Inverse": (lambda r: flows.Inverse(flows.Affine(4)), X),
}
KEYWORDS = {"ls.Switch": {"index": jnp.int32(1)}}
# The laws that a layer truly breaks, and why.
BROKEN = {
    "BatchNorm": {"dtype": "its float32 statistics promote the output, unless it is given a `dtype`"},
    "WeightNorm": {
        "eval": "each call overwrites the wrapped layer's kernel with the normalised one",
    },
    "SpectralNorm": {
        "eval": "each call overwrites the wrapped layer's kernel with the normalised one",
        "gradients": "it stops the gradient of its power iteration",
        "second_order": "the same",
        "dtype": "the vector of that iteration is a float32 statistic",
    },
    "RoPE": {"dtype": "its sines and cosines are float32"},
    "ls.Switch": {"used": "one call uses one branch"},
}
if flax.__version__ == "0.12.8":
    BROKEN["WeightNorm"]["dtype"] = "it normalises that kernel in float32"


def layer_classes(package):
    found = {name: getattr(package, name) for name in dir(package)}
    modules = {
        name: item for name, item in found.items() if inspect.isclass(item) and issubclass(item, nnx.Module)
    }
    return {name for name, item in modules.items() if inspect.isfunction(item.__call__)}


def test_every_layer_class_has_a_case():
    wanted = layer_classes(nnx) - {"RNNCellBase"} | {f"ls.{name}" for name in layer_classes(ls)}
    assert wanted | {f"flows.{name}" for name in layer_classes(flows)} <= STOCK.keys()


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_layer_passes_and_is_left_as_it_was(name):
    if name == "RoPE" and not hasattr(nnx, name):
        pytest.skip("this Flax has no RoPE")
    make, *args = STOCK[name]
    layer, kwargs, broken = make(nnx.Rngs(0)), KEYWORDS.get(name, {}), list(BROKEN.get(name, ()))
    before, graph = arrays(layer), nnx.graphdef(layer)
    ran = testing.check_layer(layer, *args, skip=broken, **kwargs)
    assert set(LAWS) - {"used", "stack", *broken} <= set(ran)
    for law in broken:
        with pytest.raises(AssertionError, match=f"the law '{law}' fails"):
            testing.check_layer(layer, *args, skip=only(law), **kwargs)
    assert_same_bits(layer, before)
    assert nnx.graphdef(layer) == graph


def test_a_law_that_cannot_apply_is_left_out():
    assert testing.check_layer(lambda x: x.argmax(-1), X) == [
        "finite",
        "eval",
        "batch",
        "dtype",
        "jit",
        "remat",
    ]
    assert "batch" not in testing.check_layer(jnp.cumsum, X[0], skip=only("batch"))


def test_innocent_programs_pass():
    class Habits(faulty.Layer):
        """It masks with -inf, keeps an intermediate, ignores a frozen part, and takes a mode keyword."""

        def __init__(self, rngs):
            super().__init__(rngs)
            self.spare, self.dropout = linear(rngs), nnx.Dropout(0.5, rngs=rngs)
            self.masked = ls.Sequential(lambda h: jnp.where(jnp.arange(4) < 3, h, -jnp.inf), jax.nn.softmax)
            ls.freeze(self.spare)

        def __call__(self, x, *, train, name):
            h = self.masked(self.linear(x))
            setattr(self, name, nnx.Intermediate(h))
            return self.dropout(h, deterministic=not train)

    assert testing.check_layer(Habits(nnx.Rngs(0)), np.asarray(X, float), train=True, name="seen") == LAWS


def test_bad_arguments_are_refused():
    with pytest.raises(ls.BadValueError, match="no law 'gradient'"):
        testing.check_layer(jnp.tanh, X, skip="gradient")
    with pytest.raises(ls.BadTypeError, match="callable NNX module"):
        testing.check_layer(nnx.Linear, X)
    with pytest.raises(TypeError, match="dot_general"):
        testing.check_layer(linear(nnx.Rngs(0)), jnp.ones((2, 5)))


@pytest.mark.parametrize(
    ("law", "cls"),
    [("used", faulty.ForgetsBias), ("eval", faulty.MovesInEval), ("batch", faulty.FAULTS["batch"][0])],
)
def test_a_layer_that_is_passed_to_a_function_is_checked_too(law, cls):
    with pytest.raises(AssertionError, match=f"the law '{law}' fails"):
        testing.check_layer(lambda layer, x: layer(x), cls(nnx.Rngs(0)), X, skip=only(law))


def test_eval_mode_reaches_the_modules_of_a_function():
    rngs, laws = nnx.Rngs(0), ["eval", "batch"]
    model = ls.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    for call in [(lambda model, x: model(x), model, X), (lambda x: model(x), X), (model.__call__, X)]:
        assert testing.check_layer(*call, skip=only(*laws)) == laws
    assert not model[1].deterministic


def test_examples_that_are_mixed_through_a_mask_are_caught():
    mask = jnp.arange(12).reshape(3, 4) % 3 > 0
    testing.check_layer(lambda x, mask: x * mask, X + 1, mask=mask, skip=only("batch"))
    with pytest.raises(AssertionError, match="mixes examples"):
        testing.check_layer(lambda x, mask: x * mask[0], X + 1, mask=mask, skip=only("batch"))


class Gated(nnx.Module):
    def __init__(self, branch, start):
        self.branch, self.gate = branch, nnx.Param(jnp.asarray(start))

    def __call__(self, x):
        return x + self.gate[...] * self.branch(x)


@pytest.mark.parametrize("start", [0.0, 1e-7])
@pytest.mark.parametrize(
    ("branch", "law"),
    [(lambda x: jax.nn.softmax(x, axis=0), "batch"), (lambda x: x * np.random.normal(), "eval")],
)
def test_a_fault_behind_a_closed_gate_is_found(branch, law, start):
    layer = Gated(branch, start)
    with pytest.raises(AssertionError, match=f"the law '{law}' fails: at other weights"):
        testing.check_layer(layer, inputs())
    assert layer.gate[...] == np.float32(start)
    testing.check_layer(Gated(jnp.tanh, start), inputs())


def test_an_adaptive_solver_passes_with_rtol():
    def solved(x):
        return odeint(lambda h, t: jnp.sin(3 * h), x, jnp.array([0.0, 1.0]), rtol=1e-4, atol=1e-4)[-1]

    with pytest.raises(AssertionError, match="the law"):
        testing.check_layer(solved, inputs(), skip=["dtype", "second_order"])
    assert "gradients" in testing.check_layer(solved, inputs(), skip=["dtype", "second_order"], rtol=2e-2)


def test_a_batch_may_be_a_dict_with_labels_and_strings():
    batch = {"label": jnp.arange(5), "name": "train", "x": inputs()}
    with pytest.raises(AssertionError, match="the law 'batch' fails"):
        testing.check_layer(lambda batch: batch["x"] - batch["x"].mean(0), batch)
    assert "batch" in testing.check_layer(nnx.Sequential(lambda batch: jnp.sin(batch["x"])), batch)
