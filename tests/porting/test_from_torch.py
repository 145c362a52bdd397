"""`from_torch`, against PyTorch itself."""

import collections
import copy
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from torch import nn

import layerseq as ls
from layerseq import testing
from tests.helpers import arrays, assert_same_bits, products, run_python
from tests.porting.compared import assert_near, assert_trains_alike, normal
from tests.porting.stacks import ACTIVATIONS, of_rank, randomize, stacks

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel lengths")
EXAMPLES = int(os.environ.get("LAYERSEQ_STACKS", 40))


@settings(max_examples=EXAMPLES)
@given(stacks())
def test_generated_stacks_give_the_same_outputs_gradients_and_step(tmp_path_factory, stack):
    module, x = stack
    assert_port_holds(tmp_path_factory, module, x, x)


@settings(max_examples=EXAMPLES)
@given(stacks(own_forward=True))
def test_generated_stacks_with_skips_and_branches_hold_in_both_modes_and_batch_sizes(tmp_path_factory, stack):
    module, x = stack
    assert_port_holds(tmp_path_factory, module, np.concatenate([x, x[::-1, ::-1]])[:5], x)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(50, 50)

    def forward(self, x):
        return self.linear(x - x.mean(1, keepdim=True))


@pytest.mark.parametrize("before", [[], [nn.ReLU()]], ids=["first", "later"])
@pytest.mark.parametrize("offset", [100, 10_000])
def test_terms_may_cancel_between_two_layers_and_a_wrong_weight_still_shows(before, offset):
    module = randomize(nn.Sequential(*before, Centred()), 0)
    x = (offset + np.random.default_rng(0).normal(size=(4, 50))).astype("float32")
    model = ls.from_torch(module, x)
    fresh = x - np.float32(offset)
    assert_near(model(fresh), module(torch.tensor(fresh)), 1e-5)

    class ByHand(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(50, 50, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.linear(x - x.mean(1, keepdims=True))

    by_hand = ByHand()
    ls.assign(by_hand, module[-1], layout="torch")
    testing.check_port(by_hand, module[-1], x)
    by_hand.linear.kernel[...] *= 1 + offset * 1e-4
    with pytest.raises(AssertionError, match="'linear'"):
        testing.check_port(by_hand, module[-1], x)


def assert_port_holds(tmp_path_factory, module, x, example):
    with jax.enable_x64(True):
        # PyTorch's Hardsigmoid has a float32 sixth in its derivative.
        model = assert_trains_alike(module, x, 1e-6, example)
        if model is not None:
            path = tmp_path_factory.mktemp("stack") / "model.safetensors"
            ls.save(path, model)
            output = ls.predict(model, x)
            assert_same_bits(ls.predict(ls.load(path), x), output)
            assert_near(output, module.eval()(torch.tensor(x)), 1e-6)


@pytest.mark.parametrize("make", ACTIVATIONS, ids=lambda make: repr(make()))
def test_activations_have_pytorchs_derivative_at_their_kinks(make):
    x = np.float32([[-30, -3, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 30]])
    assert_trains_alike(nn.Sequential(make()), x, 1e-5)


POOLS = [
    nn.MaxPool2d(2),
    nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    nn.MaxPool2d(2, 1, 1, dilation=2),
    nn.MaxPool2d(2, 3, 1, ceil_mode=True),
    nn.AdaptiveMaxPool2d((3, 2)),
    nn.AdaptiveAvgPool2d((None, 9)),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(2, divisor_override=3),
]


@pytest.mark.parametrize("pool", POOLS, ids=repr)
def test_of_equal_maxima_the_first_gets_the_gradient_and_borders_count_alike(pool):
    x = np.random.default_rng(0).integers(-2, 1, (2, 2, 8, 5)).astype("float32")
    assert_trains_alike(nn.Sequential(pool), x, 1e-5)


def convnet():
    features = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    layers = {"features": features, "flat": nn.Flatten(), "drop": nn.Dropout(0.25), "head": nn.Linear(16, 2)}
    return randomize(nn.Sequential(collections.OrderedDict(layers)), 0)


IMAGES = normal(4, 3, 8, 8)


def test_twenty_steps_of_adamw_end_at_the_same_weights_and_statistics(x64):
    module, x = convnet().double(), IMAGES.double()
    module.drop.eval()
    module.features[0].bias = None  # Before a BatchNorm its gradient is rounding, which Adam blows up.
    model = ls.from_torch(module, x)
    ls.fit(
        model, lambda model, x: (model(x) ** 2).mean(), (x,), optax.adamw(0.01, weight_decay=0.01), steps=20
    )
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        (module(x) ** 2).mean().backward()
        optimizer.step()
    assert_near(ls.predict(model, x), module.eval()(x), 1e-9)


def test_names_and_modes_are_kept_and_the_module_is_left_alone():
    module = convnet()
    module.drop.eval()
    module.features.insert(0, nn.ReLU(inplace=True))
    before, x, state = copy.deepcopy(module.state_dict()), IMAGES.clone(), torch.get_rng_state()
    model = ls.from_torch(module, x, nnx.Rngs(0))
    assert list(ls.layers(model, "*")) == ["features", "flat", "drop", "head"]
    assert model["drop"].deterministic and not model["features/2"].use_running_average
    assert module.features[2].training and not module.drop.training
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert torch.equal(x, IMAGES) and torch.equal(state, torch.get_rng_state())
    kept = arrays(model)
    randomize(module, 1)
    assert_same_bits(model, kept)


def test_a_slice_and_a_subclass_and_a_lone_layer_are_taken():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3))

    x = normal(2, 3)
    for module in (Block(), nn.Sequential(*Block())[1:], nn.Linear(3, 2), nn.Sequential()):
        assert_near(ls.from_torch(module, x)(x.numpy()), module(x))


def test_an_embedding_that_is_tied_to_the_output_stays_tied():
    module = nn.Sequential(nn.Embedding(5, 5, padding_idx=1), nn.Tanh(), nn.Linear(5, 5))
    module[2].weight = module[0].weight
    model = assert_trains_alike(module, np.array([[0, 1, 4], [1, 2, 2]]), 1e-5)
    assert model[2].weight is model[0].embedding
    ls.assign(model, randomize(module, 1), layout="torch")
    testing.check_port(model, module, [[0, 3]])


def test_a_convolution_that_is_tied_to_its_transpose_stays_tied():
    module = nn.Sequential(nn.Conv2d(3, 4, (2, 3), 2), nn.Tanh(), nn.ConvTranspose2d(4, 3, (2, 3), 2))
    module[2].weight = module[0].weight
    model = assert_trains_alike(module, IMAGES.numpy(), 1e-5)
    assert model[2].kernel is model[0].kernel


def test_statistics_run_on_under_frozen_weights_until_the_layer_is_frozen():
    module = nn.Sequential(nn.BatchNorm2d(3).requires_grad_(False), nn.Conv2d(3, 1, 1))
    model = assert_trains_alike(module, IMAGES.numpy(), 1e-5)
    ls.freeze(model[0])
    before = arrays(model)
    assert_near(model(IMAGES.numpy(), use_running_average=False), module.eval()(IMAGES))
    assert_same_bits(model, before)


@pytest.mark.parametrize(
    ("rank", "shape"), [(1, (64, 8, 3)), (2, (64, 8, 3, 3)), (2, (64, 8, 3)), (3, (64, 8, 2, 2, 2))]
)
@pytest.mark.filterwarnings("ignore:dropout2d. Received a 3D input")
def test_channel_dropout_drops_whole_channels_at_its_rate(rank, shape):
    model = ls.from_torch(nn.Sequential(of_rank("Dropout", rank)(0.25)), torch.ones(shape))
    channels = np.asarray(model(jnp.ones(shape))).reshape(64, 8, -1)
    assert (channels == channels[..., :1]).all()
    assert (channels != channels[:, :1]).any()
    assert sorted(np.unique(channels)) == [0, pytest.approx(4 / 3)]
    assert abs((channels == 0).mean() - 0.25) < 0.06


def test_each_dropout_has_its_own_stream_from_rngs():
    module, x = nn.Sequential(nn.Dropout(), nn.Dropout()), np.ones((1, 200), "float32")
    first, again, other = (ls.from_torch(module, x, nnx.Rngs(seed)) for seed in (0, 0, 1))
    masks = [model[position](x) for model, position in ((first, 0), (again, 0), (first, 1), (other, 0))]
    assert [bool((mask == masks[0]).all()) for mask in masks] == [True, True, False, False]


def test_two_ports_draw_other_masks_that_follow_pytorchs_seed():
    def kept(seed):
        torch.manual_seed(seed)
        ports = [ls.from_torch(nn.Dropout(), [[1.0]]) for _ in range(2)]
        return ls.Sequential(ports)(jnp.ones(4000)) != 0

    assert abs(kept(0).mean() - 0.25) < 0.03
    assert (kept(0) == kept(0)).all() and (kept(0) != kept(1)).any()


def test_a_restarted_script_resumes_its_port_whatever_pytorchs_seed(tmp_path):
    def run(seed, steps, **options):
        module = convnet()
        torch.manual_seed(seed)
        model = ls.from_torch(module, IMAGES)
        ls.fit(
            model, lambda model, x: (model(x) ** 2).mean(), (IMAGES,), optax.sgd(0.01), steps=steps, **options
        )
        return model

    run(0, 2, checkpoint=tmp_path / "run")
    assert_same_bits(run(1, 4, checkpoint=tmp_path / "run"), run(0, 4))


def test_an_id_that_pytorch_refuses_gives_nan():
    model = ls.from_torch(nn.Embedding(3, 2), [0])
    assert np.isnan(model(jnp.array([-1, 0, 2, 3]))).all(-1).tolist() == [True, False, False, True]


def test_new_units_leave_the_padding_row_zero():
    ids = np.array([[1, 0]])
    model = ls.from_torch(nn.Sequential(nn.Embedding(3, 2, padding_idx=1), nn.Linear(2, 1)), ids)
    ls.units(model, "0", ids).grow(2, rngs=nnx.Rngs(0))
    assert (model[0].embedding[...] != 0).sum(1).tolist() == [4, 0, 4]


@pytest.mark.parametrize("form", [lambda x: x.tolist(), lambda x: x.double().numpy(), jnp.asarray])
def test_the_input_may_be_a_list_or_float64(form):
    module = convnet().eval()
    assert_near(ls.from_torch(module, form(IMAGES))(IMAGES.numpy()), module(IMAGES))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_sixteen_bits(dtype):
    module = convnet().to(getattr(torch, dtype)).eval()
    model = ls.from_torch(module, IMAGES)
    output = model(jnp.asarray(IMAGES, dtype))
    assert {output.dtype, *(array.dtype for array in ls.parameters(model).values())} == {jnp.dtype(dtype)}
    assert_near(output.astype("float32"), module.float()(IMAGES), 0.03)


def test_a_deep_port_is_scanned_and_edited_like_any_model():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.1)) for _ in range(24)]
    x = normal(6, 4)
    model = ls.from_torch(nn.Sequential(*blocks), x)
    model.pack = True
    assert products(lambda model, x: model(x), model, x.numpy()) < 4
    model.eval()
    call = ls.jit(lambda model, x: model(x))
    call(model, x.numpy())
    model["23/2"].negative_slope = blocks[23][2].negative_slope = 0.9
    assert_near(call(model, x.numpy()), nn.Sequential(*blocks).eval()(x))


def test_units_grow_and_prune_a_port(tmp_path):
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.PReLU(4)),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 5, 2), nn.LeakyReLU(), nn.AdaptiveAvgPool2d(2)),
        *(nn.AvgPool2d(1), nn.Flatten(), nn.Linear(20, 2)),
    )
    model, x = ls.from_torch(randomize(module, 0).eval(), IMAGES), IMAGES.numpy()
    for path, width in (("0", 4), ("4", 5)):
        units = ls.units(model, path, x)
        assert len(units) == width and f"{path}/bias" in units.paths
        units.grow(2, rngs=nnx.Rngs(0))
        assert_near(model(x), module(IMAGES))
        units.keep(np.arange(width)[::-1])
    ls.save(tmp_path / "file", model)
    assert_near(ls.load(tmp_path / "file")(x), module(IMAGES))


def test_its_file_loads_without_pytorch(tmp_path):
    module = convnet().eval()
    ls.save(tmp_path / "file", ls.from_torch(module, IMAGES))
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    script = """
import sys
sys.modules["torch"] = None
import numpy as np, layerseq as ls
np.save("y.npy", ls.load("file")(np.load("x.npy")))
"""
    run_python("-c", script, cwd=tmp_path)
    assert_near(np.load(tmp_path / "y.npy"), module(IMAGES))


class Shifted(nn.Conv1d):
    def _conv_forward(self, *args):
        return super()._conv_forward(*args) + 0.01


def aliased():
    pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    pair[1].weight = nn.Parameter(pair[0].weight.T)
    return pair


REFUSED = [
    (lambda: nn.LSTM(3, 3), TypeError, r"'1/0' \(LSTM\).*layout=.torch.*check_port"),
    (lambda: nn.DataParallel(nn.Sequential()), TypeError, "'1/0'.*only wraps 'module'"),
    (lambda: Shifted(2, 2, 1), ValueError, r"'1/0' \(Conv\) differs.*A replaced method"),
    (aliased, ValueError, "'1/0/1'.*in the memory of one of '1/0/0'"),
    (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), ValueError, "'1/0'.*weight_norm"),
    (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), ValueError, "'1/0'.*'weight_orig'"),
    (lambda: nn.LazyLinear(3), ValueError, "'1/0'.*no weights yet"),
    (lambda: nn.Linear(3, 3, device="meta"), ValueError, "'1/0'.*no weights yet"),
    (lambda: nn.Linear(3, 3).double(), ValueError, "'1/0'.*float64.*jax_enable_x64"),
    (lambda: nn.BatchNorm1d(3, momentum=None), ValueError, "'1/0'.*momentum=None"),
    (lambda: nn.BatchNorm1d(3, track_running_stats=False), ValueError, "'1/0'.*no running statistics"),
    (lambda: nn.InstanceNorm1d(3, track_running_stats=True), ValueError, "'1/0'.*keeps running statistics"),
    (lambda: nn.Embedding(3, 3, max_norm=1), ValueError, "'1/0'.*max_norm"),
    (lambda: nn.MaxPool1d(2, return_indices=True), ValueError, "'1/0'.*returns indices"),
]


@pytest.mark.parametrize(("make", "kind", "message"), REFUSED)
def test_what_would_behave_otherwise_is_refused_by_path_and_draws_nothing(make, kind, message):
    rngs = nnx.Rngs(0)
    with pytest.raises(kind, match=message) as caught:
        ls.from_torch(nn.Sequential(nn.Dropout(), nn.Sequential(make())), normal(2, 3), rngs)
    assert isinstance(caught.value, ls.LayerseqError)
    assert_same_bits(rngs, nnx.Rngs(0))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(3),
        nn.GroupNorm(1, 3),
        nn.LayerNorm(8),
        nn.InstanceNorm2d(3),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
    ],
    ids=repr,
)
def test_a_norm_or_a_mean_refuses_integers_and_keeps_the_dtype_of_its_input(layer):
    model = ls.from_torch(layer, IMAGES)
    with pytest.raises(TypeError, match="takes floats"):
        model(np.ones(IMAGES.shape, np.uint8))
    expected = layer(IMAGES.bfloat16())
    actual = model(jnp.asarray(IMAGES, "bfloat16"))
    assert (actual.dtype, expected.dtype) == (jnp.bfloat16, torch.bfloat16)
    assert_near(actual.astype("float32"), expected.float(), 0.01)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, 1, 1, dilation=2)], ids=repr)
def test_a_maximum_takes_integers(pool):
    x = (10 * IMAGES).long() - 100
    assert_near(ls.from_torch(pool, IMAGES)(x.numpy()), pool(x), 0)


def test_norms_may_be_wider_than_the_other_layers():
    module = nn.Sequential(
        nn.BatchNorm2d(3), nn.Conv2d(3, 4, 1).bfloat16(), nn.LayerNorm(8), nn.Linear(8, 2).bfloat16()
    )
    output = ls.from_torch(module, IMAGES.bfloat16())(jnp.asarray(IMAGES, "bfloat16"))
    assert output.dtype == jnp.bfloat16
    assert_near(output.astype("float32"), module(IMAGES.bfloat16()).float(), 0.03)


def test_one_example_may_come_without_a_batch_axis():
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm2d(4, affine=True)),
        *(nn.ConvTranspose2d(4, 4, 2), nn.ConvTranspose2d(4, 4, 2, groups=2), nn.MaxPool2d(2)),
        *(nn.PixelShuffle(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(0), nn.PReLU()),
    )
    for example in IMAGES, IMAGES[0]:
        assert_near(ls.from_torch(randomize(module, 0), example)(IMAGES[0].numpy()), module(IMAGES[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_activation_is_ported_in_16_bits(dtype):
    x = 4 * normal(16, 64)
    for make in ACTIVATIONS:
        module = nn.Sequential(nn.Linear(64, 64), make()).to(dtype)
        assert ls.predict(ls.from_torch(module, x), x.to(dtype)).itemsize == 2


RESAMPLERS = [
    nn.Upsample(scale_factor=2),
    nn.Upsample(scale_factor=(1.7, 0.6), mode="nearest-exact"),
    nn.Upsample((11, 5)),
    nn.Upsample(scale_factor=1.7, mode="bilinear"),
    nn.Upsample(scale_factor=1.05, mode="bilinear"),
    nn.Upsample(scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
    nn.UpsamplingBilinear2d((1, 13)),
    nn.Upsample(scale_factor=1.5, mode="bicubic"),
    nn.Upsample(5, mode="bicubic", align_corners=True),
    nn.Upsample(3, mode="area"),
    nn.Sequential(nn.Flatten(2), nn.Upsample(scale_factor=0.3, mode="linear")),
    nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Upsample(scale_factor=2, mode="trilinear")),
    nn.Sequential(nn.PixelUnshuffle(4), nn.PixelShuffle(2)),
    nn.ZeroPad2d((1, 2, -1, 0)),
    nn.ConstantPad3d(1, 2.5),
    nn.ReflectionPad2d((1, 2, 3, 0)),
    nn.ReplicationPad2d(2),
    nn.CircularPad2d((0, 2, 1, 1)),
]


@pytest.mark.parametrize("layer", RESAMPLERS, ids=repr)
def test_resampling_and_padding_train_alike(layer):
    assert_trains_alike(nn.Sequential(layer), IMAGES.numpy(), 1e-5)


def test_a_flax_layer_beside_a_ported_one_is_refused_unless_the_channels_are_moved():
    x, rngs = normal(2, 4, 4, 4).numpy(), nnx.Rngs(0)
    port = ls.from_torch(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(nn.GELU(), nn.Dropout(0))), x)
    conv = nnx.Conv(4, 4, (1, 1), rngs=rngs)
    skipping = ls.Sequential(ls.Residual(port), ls.Parallel(port, port, merge=ls.add))
    for layers in [port, conv], [skipping, nnx.BatchNorm(4, rngs=rngs)], [conv, nnx.relu, port]:
        for call in ls.Sequential(layers), functools.partial(ls.predict, ls.Sequential(layers)):
            with pytest.raises(ls.StructureError, match="takes its channels"):
                call(x)
    moved = ls.Sequential(port, lambda x: jnp.moveaxis(x, 1, -1), conv)
    assert_same_bits(moved(x), conv(jnp.moveaxis(port(x), 1, -1)))


def test_bad_arguments_are_named():
    module = nn.Sequential(nn.Linear(3, 3))
    with pytest.raises(ls.BadTypeError, match=r"torch\.nn\.Module.*ls\.assign"):
        ls.from_torch(module.state_dict(), normal(2, 3))
    with pytest.raises(ls.BadTypeError, match=r"nnx\.Rngs"):
        ls.from_torch(module, normal(2, 3), 0)
    with pytest.raises(RuntimeError, match="PyTorch module itself fails"):
        ls.from_torch(module, normal(2, 4))
    for useless in (torch.full((2, 3), torch.nan), normal(0, 3)):
        with pytest.raises(ls.BadValueError, match="the PyTorch module"):
            ls.from_torch(module, useless)
    assert module.training and not module[0]._forward_hooks
