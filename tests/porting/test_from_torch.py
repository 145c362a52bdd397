"""`from_torch`, against PyTorch itself."""

import collections
import copy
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
from tests.porting.stacks import ACTIVATIONS, of_rank, randomize, stacks

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel lengths")
EXAMPLES = int(os.environ.get("LAYERSEQ_STACKS", 40))


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


def assert_near(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, abs(expected).max()))


def in_torch_layout(path, array):
    """Undoes the layout by PyTorch's documented shapes, apart from the code under test."""
    if path.endswith("kernel"):
        return np.moveaxis(array, (-1, -2), (0, 1))
    return np.asarray(array)


def torch_name(path):
    layer, _, name = path.rpartition("/")
    names = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
    names |= {"mean": "running_mean", "var": "running_var"}
    return f"{layer.replace('/', '.')}.{names.get(name, name)}"


def assert_trains_alike(module, x, tolerance):
    """The output, the gradients, and the state after one step of SGD with weight decay."""
    model = ls.from_torch(module, x)
    tensor = torch.tensor(x, requires_grad=x.dtype.kind == "f")
    expected = module(tensor.clone())
    target = normal(*expected.shape, dtype=expected.dtype)
    ((expected - target) ** 2).mean().backward()

    def loss_fn(model, x):
        output = model(x)
        return ((output - target.numpy()) ** 2).mean(), output

    argnums = (0, 1) if tensor.requires_grad else (0,)
    gradient = ls.grad(loss_fn, argnums=argnums, has_aux=True, update_state=False)
    (tangent, *by_input), output = ls.jit(gradient)(model, x)
    assert_near(output, expected, tolerance)
    for found in by_input:
        assert_near(found, tensor.grad, tolerance)
    theirs = module.state_dict(keep_vars=True)
    assert len(tangent) == len(list(module.parameters()))
    for path, array in tangent.items():
        grad = theirs[torch_name(path)].grad
        assert (grad is None) == (path in tangent.unused)
        if grad is not None:
            assert_near(in_torch_layout(path, array).reshape(grad.shape), grad, tolerance)
    if tangent.unused == set(tangent):
        return

    torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1).step()
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    ls.fit(model, lambda model, x: loss_fn(model, x)[0], (x,), tx, shuffle=False, allow_eval=True)
    for path, array in ls.parameters(model, (nnx.Param, nnx.BatchStat)).items():
        after = theirs[torch_name(path)]
        assert_near(in_torch_layout(path, array).reshape(after.shape), after, tolerance)
    return model


@settings(max_examples=EXAMPLES)
@given(stacks())
def test_generated_stacks_give_the_same_outputs_gradients_and_step(tmp_path_factory, stack):
    module, x = stack
    with jax.enable_x64(True):
        # PyTorch's Hardsigmoid has a float32 sixth in its derivative.
        model = assert_trains_alike(module, x, 1e-6)
        if model is not None:
            path = tmp_path_factory.mktemp("stack") / "model.safetensors"
            ls.save(path, model)
            assert_same_bits(ls.predict(ls.load(path), x), ls.predict(model, x))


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


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.Conv1d):
    def _conv_forward(self, *args):
        return super()._conv_forward(*args) + 0.01


def hooked():
    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, args, output: output + 0.01)
    return layer


def aliased():
    pair = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    pair[1].weight = nn.Parameter(pair[0].weight.T)
    return pair


REFUSED = [
    (lambda: nn.LSTM(3, 3), TypeError, r"'1/0' \(LSTM\).*layout=.torch.*check_port"),
    (lambda: nn.DataParallel(nn.Sequential()), TypeError, "'1/0'.*only wraps its Sequential 'module'"),
    (lambda: Doubled(3, 3), TypeError, r"'1/0' \(Doubled\) is not among"),
    (hooked, ValueError, r"'1/0' \(Linear\) has a hook that returns"),
    (lambda: Shifted(2, 2, 1), ValueError, r"'1/0' \(Conv\) differs.*A method that was replaced"),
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


def test_a_hook_that_only_looks_is_let_through():
    module, seen = nn.Sequential(nn.Linear(3, 3)), []
    module[0].register_forward_hook(lambda module, args, output: seen.append(output))
    assert_near(ls.from_torch(module, normal(2, 3))(normal(2, 3).numpy()), seen[0])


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
