"""`assign(layout="torch")` gives Flax's own layers PyTorch's outputs."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from torch import nn

import layerseq as ls
from tests.helpers import arrays, assert_same_bits
from tests.porting.stacks import randomize

R = {"rngs": nnx.Rngs(0)}
E = {"epsilon": 1e-5, **R}
TRANSPOSED = {"kernel_size": (3, 3), "strides": (2, 2), "padding": 2, **R}
# Every size is 3, so no shape can tell the axes apart.
PAIRS = {
    "conv1d": (lambda: nn.Conv1d(3, 3, 3), lambda: nnx.Conv(3, 3, 3, padding=0, **R), 1),
    "conv2d": (lambda: nn.Conv2d(3, 3, 3, padding=1), lambda: nnx.Conv(3, 3, (3, 3), **R), 2),
    "conv3d": (lambda: nn.Conv3d(3, 3, 3, padding=1), lambda: nnx.Conv(3, 3, (3, 3, 3), **R), 3),
    "depthwise": (
        lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3),
        lambda: nnx.Conv(3, 3, (3, 3), feature_group_count=3, **R),
        2,
    ),
    "transposed": (lambda: nn.ConvTranspose2d(3, 3, 3, 2), lambda: nnx.ConvTranspose(3, 3, **TRANSPOSED), 2),
    "transposed kernel": (
        lambda: nn.ConvTranspose2d(3, 3, 3, 2),
        lambda: nnx.ConvTranspose(3, 3, transpose_kernel=True, **TRANSPOSED),
        2,
    ),
    "linear": (lambda: nn.Linear(3, 3), lambda: nnx.Linear(3, 3, **R), 0),
    "batch norm": (lambda: nn.BatchNorm2d(3), lambda: nnx.BatchNorm(3, **E), 2),
    "layer norm": (lambda: nn.LayerNorm(3), lambda: nnx.LayerNorm(3, **E), 0),
    "rms norm": (lambda: nn.RMSNorm(3, 1e-5), lambda: nnx.RMSNorm(3, **E), 0),
    "group norm": (lambda: nn.GroupNorm(1, 3), lambda: nnx.GroupNorm(3, 1, **E), 2),
    "instance norm": (lambda: nn.InstanceNorm2d(3, affine=True), lambda: nnx.InstanceNorm(3, **E), 2),
    "prelu": (nn.PReLU, nnx.PReLU, 0),
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_class_gets_its_own_names_and_axes(name):
    make_theirs, make_ours, rank = PAIRS[name]
    module, layer = randomize(make_theirs(), 0).eval(), make_ours()
    assert not any(ls.assign(layer, module, layout="torch"))
    layer.eval()
    x = np.random.default_rng(0).normal(size=(2, 3) + (3,) * rank).astype("float32")
    actual = np.moveaxis(layer(np.moveaxis(x, 1, -1)), -1, 1)
    np.testing.assert_allclose(actual, module(torch.tensor(x)).detach(), atol=1e-5)


class Ours(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(3, 3, **R)
        self.table = nnx.Param(jnp.zeros((3, 3)))
        self.body = nnx.Sequential(nnx.Linear(3, 3, **R), nnx.relu, nnx.Linear(3, 3, **R))

    def __call__(self, ids):
        return self.embed.attend(self.body(self.embed(ids) @ self.table[...]))


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3, 3), nn.Linear(3, 3, bias=False)
        self.head.weight = self.embed.weight
        self.table = nn.Parameter(torch.zeros(3, 3))
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))

    def forward(self, ids):
        return self.head(self.body(self.embed(ids) @ self.table))


@pytest.mark.parametrize(
    "form", ["module", "state", "under", "file", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_every_form_of_source(form, tmp_path):
    module, model = randomize(Theirs(), 0), Ours()
    state = {name: tensor for name, tensor in module.state_dict().items() if name != "head.weight"}
    if "float" in form:
        state = {name: tensor.to(getattr(torch, form)) for name, tensor in state.items()}
        module.load_state_dict({name: tensor.float() for name, tensor in state.items()}, strict=False)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    sources = {"module": [module], "state": [state], "file": [tmp_path]}.get(form, [state, tmp_path])
    under = ""
    if form == "under":
        sources, under = [nn.ModuleDict({"a": nn.Sequential(module), "b": nn.Linear(1, 1)})], "a.0"
    for source in sources:
        model = Ours()
        ls.assign(model, source, under=under, layout="torch")
        np.testing.assert_allclose(model(jnp.arange(3)), module(torch.arange(3)).detach(), atol=1e-6)


def test_the_report_has_what_either_side_lacks():
    module = nn.Sequential(collections.OrderedDict(a=nn.Linear(2, 3), b=nn.BatchNorm1d(3), c=nn.Linear(3, 1)))
    layers = {
        "a": nnx.Linear(3, 2, **R),
        "b": nnx.BatchNorm(3, **R),
        "d": nnx.Linear(3, 1, use_bias=False, **R),
    }
    model = ls.Sequential(layers)
    before = arrays(model)
    with pytest.raises(ls.StructureError, match="lacks 'd/kernel'"):
        ls.assign(model, module, layout="torch")
    assert_same_bits(model, before)
    report = ls.assign(model, module, strict=False, layout="torch")
    assert report == (["d/kernel"], ["c/bias", "c/weight"], ["a/bias", "a/kernel"])


def test_the_wrong_layout_is_refused_either_way(tmp_path):
    module, model = nn.Sequential(nn.Linear(3, 3)), ls.mlp([3, 3], **R)
    for target, source in ((model, module), (model, module.state_dict()), (model[0], module[0].state_dict())):
        with pytest.raises(ls.LayerseqError, match='layout="torch"'):
            ls.assign(target, source)
    with pytest.raises(ls.BadTypeError, match="leave out layout"):
        ls.assign(model, nnx.clone(model), layout="torch")
    with pytest.raises(ls.StructureError, match="has no '0/kernel'"):
        ls.assign(model, ls.parameters(model), layout="torch")
    torch.save(module.state_dict(), tmp_path / "model.pt")
    with pytest.raises(ls.CheckpointError, match=r"torch\.load\(path, weights_only=True\)"):
        ls.assign(model, tmp_path / "model.pt", layout="torch")
