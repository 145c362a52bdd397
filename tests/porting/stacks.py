"""Generates PyTorch stacks of every layer that `from_torch` takes, each with an input that fits it."""

import collections
import functools

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

ACTIVATIONS = [
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.LogSigmoid, nn.SiLU, nn.Mish, nn.SELU),
    *(nn.Softsign, nn.Hardsigmoid, nn.Hardswish, nn.GELU, nn.LeakyReLU, nn.PReLU, nn.Hardtanh, nn.Softplus),
    lambda: nn.Sequential(
        nn.GELU(), nn.ReLU(inplace=True)
    ),  # PyTorch's backward forbids it after some layers.
    lambda: nn.GELU("tanh"),
    lambda: nn.ELU(0.5),
    lambda: nn.CELU(0.5),
    lambda: nn.LeakyReLU(0.25),
    lambda: nn.Hardtanh(-0.5, 2.0),
    lambda: nn.Softplus(2.0, 1.0),
    lambda: nn.Softmax(1),
    lambda: nn.LogSoftmax(-1),
]


def of_rank(name, rank):
    return getattr(nn, f"{name}{rank}d")


def each(draw, rank, least, most):
    """A setting for each spatial axis, or one for all."""
    number = st.integers(least, most)
    return draw(st.one_of(st.tuples(*[number] * rank), number))


def groups_of(draw, channels):
    return draw(st.sampled_from([groups for groups in (1, 2, 3) if channels % groups == 0]))


def linear(draw, shape):
    return nn.Linear(shape[-1], draw(st.sampled_from([shape[-1], 3])), bias=draw(st.booleans()))


def activation(draw, shape):
    return draw(st.sampled_from([*ACTIVATIONS, lambda: nn.PReLU(shape[1]), lambda: nn.GLU(1)]))()


def norm(draw, shape):
    rank, affine, eps = len(shape) - 2, draw(st.booleans()), draw(st.sampled_from([1e-5, 1e-2]))
    last = shape[-draw(st.integers(1, len(shape) - 1)) :]
    choices = [
        lambda: of_rank("BatchNorm", max(rank, 1))(shape[1], eps, draw(st.sampled_from([0.1, 0.7])), affine),
        lambda: nn.LayerNorm(last, eps, affine, bias=draw(st.booleans())),
        lambda: nn.RMSNorm(last, eps, affine),
        lambda: nn.GroupNorm(groups_of(draw, shape[1]), shape[1], eps, affine),
    ]
    if rank:
        choices.append(lambda: of_rank("InstanceNorm", rank)(shape[1], eps, affine=affine))
    return draw(st.sampled_from(choices))()


def convolution(draw, shape):
    rank, groups = len(shape) - 2, groups_of(draw, shape[1])
    sizes = shape[1], groups * draw(st.integers(1, 3)), each(draw, rank, 1, 3)
    options = {"dilation": each(draw, rank, 1, 2), "groups": groups, "bias": draw(st.booleans())}
    options["padding"] = each(draw, rank, 0, 2)
    if draw(st.booleans()):
        stride = each(draw, rank, 1, 2)
        extra = draw(st.integers(0, int(np.min(stride)) - 1))
        return of_rank("ConvTranspose", rank)(*sizes, stride, output_padding=extra, **options)
    options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    if draw(st.booleans()):
        return of_rank("Conv", rank)(*sizes, each(draw, rank, 1, 2), **options)
    return of_rank("Conv", rank)(*sizes, **options | {"padding": draw(st.sampled_from(["same", "valid"]))})


def pooling(draw, shape):
    rank = len(shape) - 2
    kind = draw(st.sampled_from(["MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"]))
    if kind.startswith("Adaptive"):
        return of_rank(kind, rank)(each(draw, rank, 1, 4))
    window = each(draw, rank, 2, 3), each(draw, rank, 1, 3), each(draw, rank, 0, 1)
    if kind == "MaxPool":
        return of_rank(kind, rank)(*window, each(draw, rank, 1, 2), ceil_mode=draw(st.booleans()))
    return of_rank(kind, rank)(*window, draw(st.booleans()), draw(st.booleans()))


def reshaping(draw, shape):
    if len(shape) == 2:
        return nn.Unflatten(1, (1, -1))
    return nn.Flatten(*draw(st.sampled_from([(1, -1), (2, -1), (1, 2)])))


def dropout(draw, shape):
    return nn.Dropout(0.5).eval()  # Two libraries draw other masks.


def output_shape(layer, shape):
    """None if PyTorch refuses the layer for this shape."""
    try:
        output = layer(torch.rand(shape))
    except (RuntimeError, ValueError):
        return None
    return tuple(output.shape) if output.numel() and output.isfinite().all() else None


def randomize(module, seed):
    """PyTorch starts norms at ones and zeros, which would hide a weight that was left behind."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2, generator=generator)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.5, generator=generator)
    return module


class Wired(nn.Module):
    """Takes its input through some branches, and merges them."""

    def __init__(self, merge, branches):
        super().__init__()
        self.merge, self.branches = merge, nn.ModuleList(branches)

    def forward(self, x):
        return self.merge(x, *[branch(x) for branch in self.branches])


def _added_in_place(x, first, *others):
    total = first * 1
    for term in (*others, x):
        total += term
    return total.tanh_()


MERGES = [
    lambda x, *outputs: x + sum(outputs) / 2,
    lambda x, *outputs: functools.reduce(torch.mul, outputs, x.sigmoid()),
    lambda x, *outputs: torch.cat([*outputs, x], 1),
    lambda x, *outputs: x - torch.stack(outputs).mean(0).view(x.size(0), -1).reshape(x.shape),
    _added_in_place,
]


def wired(draw, shape, depth=2):
    """Its branches keep the shape."""
    branches = []
    for _ in range(draw(st.integers(1, 3))):
        kinds = [linear, activation, norm, dropout, *[convolution] * (2 < len(shape) < 6)]
        kinds += [functools.partial(wired, depth=depth - 1)] * depth
        layers = [draw(st.sampled_from(kinds))(draw, shape) for _ in range(draw(st.integers(0, 2)))]
        branches.append(nn.Sequential(*[layer for layer in layers if output_shape(layer, shape) == shape]))
    return Wired(draw(st.sampled_from(MERGES)), branches)


@st.composite
def stacks(draw, own_forward=False):
    """A float64 stack with nesting, names, repeats, frozen weights and layers in eval mode, and an input."""
    seed = draw(st.integers(0, 1000))
    generator = np.random.default_rng(seed)
    shape = (3, draw(st.integers(2, 4)), *draw(st.lists(st.integers(3, 6), max_size=3)))
    layers, x = [], generator.normal(size=shape)
    if len(shape) > 2 and draw(st.booleans()):
        layers.append(nn.Embedding(5, shape[-1], draw(st.sampled_from([None, 0, -2]))))
        x = generator.integers(0, 5, shape[:-1])
    for _ in range(draw(st.integers(2, 6))):
        kinds = [linear, activation, norm, reshaping, dropout]
        if 2 < len(shape) < 6:
            kinds = [convolution, pooling, convolution, pooling, *kinds]
        if own_forward:
            kinds = [wired] * len(kinds) + kinds
        layer = draw(st.sampled_from(kinds))(draw, shape)
        after = output_shape(layer, shape)
        if after is None:
            continue
        if draw(st.integers(0, 4)) == 4:
            layer.eval()
        for parameter in layer.parameters():
            parameter.requires_grad_(draw(st.integers(0, 4)) < 4)
        layers += [layer] * (2 if after == shape and draw(st.booleans()) else 1)
        shape = after
    layers.append(nn.Linear(shape[-1], 2))
    cut = draw(st.integers(0, len(layers)))
    body = nn.Sequential(
        collections.OrderedDict((f"layer{n}", layer) for n, layer in enumerate(layers[:cut]))
    )
    return randomize(nn.Sequential(body, *layers[cut:]).double(), seed), x
