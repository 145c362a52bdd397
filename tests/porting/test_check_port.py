"""`check_port` names the layer with each mistake that people make by hand, and lets sound ports through."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import layerseq as ls
from layerseq import testing
from tests.helpers import arrays, assert_same_bits
from tests.porting.stacks import randomize

X = np.random.default_rng(0).normal(size=(2, 3, 6, 6))
exact_gelu = functools.partial(nnx.gelu, approximate=False)


def flatten_as_torch(x):
    return ls.flatten(jnp.moveaxis(x, -1, 1))


def pair(**mistakes):
    theirs = {
        "conv": nn.Conv2d(3, 4, 3, 2, 1),
        "bn": nn.BatchNorm2d(4),
        "flat": nn.Flatten(),
        "square": nn.Linear(36, 36),
        "norm": nn.LayerNorm(36),
        "act": nn.GELU(),
        "drop": nn.Dropout(),
        "head": nn.Linear(36, 2),
    }
    rngs = nnx.Rngs(0)
    ours = {
        "conv": nnx.Conv(3, 4, (3, 3), 2, padding=1, rngs=rngs),
        "bn": nnx.BatchNorm(4, rngs=rngs),
        "flat": flatten_as_torch,
        "square": nnx.Linear(36, 36, rngs=rngs),
        "norm": nnx.LayerNorm(36, epsilon=1e-5, rngs=rngs),
        "act": exact_gelu,
        "drop": nnx.Dropout(0.5, rngs=rngs),
        "head": nnx.Linear(36, 2, rngs=rngs),
    }
    model, module = (
        ls.Sequential(ours | mistakes),
        randomize(nn.Sequential(collections.OrderedDict(theirs)), 0),
    )
    ls.assign(model, module, layout="torch")
    return model, module


def test_a_sound_port_passes_and_both_are_left_as_they_were():
    model, module = pair()
    before, mean = arrays(model), module.bn.running_mean.clone()
    compared = testing.check_port(model, module, X, channels_last=True)
    assert compared == ["conv", "bn", "flat", "square", "norm", "act", "drop", "head"]
    assert_same_bits(model, before)
    assert not model["drop"].deterministic and module.drop.training
    assert torch.equal(mean, module.bn.running_mean)


MISTAKES = {
    "conv": (lambda: nnx.Conv(3, 4, (3, 3), 2, rngs=nnx.Rngs(0)), "SAME"),
    "flat": (lambda: ls.flatten, "channels first"),
    "norm": (lambda: nnx.LayerNorm(36, rngs=nnx.Rngs(0)), "epsilon 1e-06, and PyTorch's has 1e-05"),
    "act": (lambda: nnx.gelu, "approximate=False"),
}


@pytest.mark.parametrize("path", MISTAKES)
def test_a_default_of_flax_that_differs_is_named(path):
    make, advice = MISTAKES[path]
    with pytest.raises(AssertionError, match=f"the layer '{path}'.*{advice}"):
        testing.check_port(*pair(**{path: make()}), X, channels_last=True)


@pytest.mark.parametrize("path", ["conv", "square"])
def test_a_kernel_with_two_axes_swapped_is_named(path):
    model, module = pair()
    model[path].kernel[...] = model[path].kernel[...].swapaxes(0, 1)
    with pytest.raises(AssertionError, match=f"the layer '{path}'.*layout="):
        testing.check_port(model, module, X, channels_last=True)


def test_a_wrong_shape_is_named_where_it_arises_and_not_where_it_raises():
    model, module = pair(conv=nnx.Conv(3, 4, (3, 3), 2, padding="VALID", rngs=nnx.Rngs(0)))
    with pytest.raises(AssertionError, match=r"'conv' \(Conv\) gives float32\[2, 2, 2, 4\]"):
        testing.check_port(model, module, X, channels_last=True)


@pytest.mark.parametrize("size", [3, 6])
def test_a_forgotten_channels_last_is_suggested(size):
    with pytest.raises((AssertionError, ValueError), match="channels_last=True"):
        testing.check_port(ls.Sequential({"conv": pair()[0]["conv"]}), pair()[1][:1], X[..., :size, :size])


def test_a_flatten_that_the_next_kernel_makes_up_for_can_be_skipped():
    model, module = pair(flat=ls.flatten)
    kernel = model["square"].kernel
    kernel[...] = kernel[...].reshape(4, 9, 36).swapaxes(0, 1).reshape(36, 36)
    assert "flat" not in testing.check_port(model, module, X, channels_last=True, skip="flat")


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.relu = nn.Linear(6, 8), nn.Linear(8, 6), nn.ReLU(inplace=True)

    def forward(self, x, mask, *, gain):
        hidden = self.down(nn.functional.gelu(self.up(self.relu(x * gain))))
        return {"unported": None, "out": self.relu(hidden) * mask, "hidden": hidden}


class Ours(nnx.Module):
    def __init__(self, gelu=exact_gelu, last=nnx.relu):
        rngs = nnx.Rngs(0)
        self.up, self.down = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 6, rngs=rngs)
        self.relu = ls.Sequential(nnx.relu)
        self.gelu, self.last = gelu, last

    def __call__(self, x, mask, *, gain):
        return {"out": self.last(self.down(self.gelu(self.up(self.relu(x * gain))))) * mask}


def check(model):
    module = randomize(Theirs(), 0)
    ls.assign(model, module, layout="torch")
    return testing.check_port(model, module, X, X > 0, gain=2.0)


def test_modules_of_ones_own_with_several_inputs_and_outputs():
    assert check(Ours()) == ["up", "down"]  # PyTorch calls its `relu` twice, and the port once.
    with pytest.raises(AssertionError, match=r"'down'.*between 'up' and it"):
        check(Ours(gelu=nnx.gelu))
    with pytest.raises(AssertionError, match=r"the model \(Ours\) differs"):
        check(Ours(last=nnx.elu))
    with pytest.raises(
        AssertionError, match=r"the model \(Ours\) differs from PyTorch's Theirs by up to inf"
    ):
        check(Ours(last=lambda x: x * jnp.nan))


def test_a_layer_under_a_transform_is_compared_through_the_whole():
    class Mapped(nnx.Module):
        def __init__(self):
            self.inner = nnx.Linear(6, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.vmap(self.inner)(x)

    model, module = Mapped(), nn.Sequential(collections.OrderedDict(inner=nn.Linear(6, 2)))
    with pytest.raises(AssertionError, match="the model"):
        testing.check_port(model, module, X)
    ls.assign(model, module, layout="torch")
    assert testing.check_port(model, module, X) == []


def test_rounding_that_grows_with_depth_is_no_alarm_and_hides_no_late_mistake():
    layers = [layer for _ in range(60) for layer in (nn.Linear(64, 64), nn.Tanh())]
    module, x = randomize(nn.Sequential(*layers, nn.GELU()), 0), np.random.default_rng(0).normal(size=(8, 64))
    model = ls.from_torch(module, x)
    assert abs(model(x) - module(torch.tensor(x).float()).detach().numpy()).max() > 0.01  # It is chaotic.
    model[-1] = nnx.gelu
    with pytest.raises(AssertionError, match="the layer '120'"):
        testing.check_port(model, module, x)


@pytest.mark.parametrize("x", [X * 0, X * 0 + 1, X + 1000, X * 1e4, X * 1e-6], ids=range(5))
def test_inputs_that_cancel_or_saturate_are_no_alarm(x):
    norms = nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.BatchNorm2d(4)
    for last in (*norms, nn.GELU(), nn.Softmax(1), nn.Mish()):
        module = randomize(nn.Sequential(nn.Conv2d(3, 4, 3), last), 0)
        assert testing.check_port(ls.from_torch(module, x), module, x) == ["0", "1"]


def test_a_mistake_shows_in_tiny_values_too():
    module, model = nn.Sequential(nn.Linear(6, 6, bias=False)), ls.mlp([6, 6], rngs=nnx.Rngs(0))
    with pytest.raises(AssertionError, match="the layer '0'"):
        testing.check_port(model, module, X * 1e-9)


def test_rtol_lets_a_known_approximation_through():
    testing.check_port(*pair(act=nnx.gelu), X, channels_last=True, rtol=1e-2)


@pytest.mark.parametrize("low", [-1e4, -1e9, float(np.finfo("float32").min), -np.inf])
@pytest.mark.parametrize("masked", [1, 4])
def test_a_mask_of_large_numbers_hides_no_mistake(low, masked):
    mask = np.where(np.arange(6) < masked, low, 0).astype("float32")

    class Masked(nn.Module):
        def forward(self, x):
            return x + torch.tensor(mask)

    module = nn.Sequential(Masked(), nn.Softmax(-1))
    testing.check_port(ls.Sequential(lambda x: x + mask, nnx.softmax), module, X)
    with pytest.raises(AssertionError, match="the layer '0'"):
        testing.check_port(ls.Sequential(lambda x: 1.001 * x + mask, nnx.softmax), module, X)


def test_a_decoder_may_give_its_channels_last():
    module = nn.Sequential(nn.Unflatten(1, (3, 3, 3)), nn.ConvTranspose2d(3, 2, 4, 2, 1))
    up = nnx.ConvTranspose(3, 2, (4, 4), 2, padding=2, rngs=nnx.Rngs(0))
    model, x = ls.Sequential(lambda x: jnp.moveaxis(x.reshape(-1, 3, 3, 3), 1, -1), up), X.reshape(-1, 27)
    ls.assign(model, module, layout="torch")
    assert testing.check_port(model, module, x, channels_last=True) == ["0", "1"]
    with pytest.raises(AssertionError, match="channels_last=True"):
        testing.check_port(model, module, x)
    model[0] = lambda x: x.reshape(-1, 3, 3, 3)
    with pytest.raises(AssertionError, match="takes its channels last, but got them first"):
        testing.check_port(model, module, x, channels_last=True)


def test_an_output_that_pytorch_lacks_and_swapped_arguments_are_named():
    module = nn.Sequential(nn.Tanh())
    with pytest.raises(AssertionError, match="only arrays that it has"):
        testing.check_port(ls.Sequential(lambda x: (jnp.tanh(x), x)), module, X)
    with pytest.raises(ls.BadTypeError, match="NNX model comes first"):
        testing.check_port(module, ls.Sequential(), X)
