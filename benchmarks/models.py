"""Models of the kinds that people train, each in Flax and in PyTorch, with an input and a batch size."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from flax import nnx
from torch import nn

import layerseq as ls

CLASSES = 10
RNGS = nnx.Rngs(0)


class Pair(NamedTuple):
    """A layer, or a whole model, in both libraries."""

    ours: object
    theirs: nn.Module


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class LastOutput(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def chain(*pairs, skip=False):
    ours, theirs = zip(*pairs, strict=True)
    return Pair((ls.Residual if skip else ls.Sequential)(*ours), (Skip if skip else nn.Sequential)(*theirs))


def linear(fan_in, fan_out):
    return Pair(nnx.Linear(fan_in, fan_out, rngs=RNGS), nn.Linear(fan_in, fan_out))


def relu():
    return Pair(nnx.relu, nn.ReLU())


def gelu():
    return Pair(nnx.gelu, nn.GELU("tanh"))


def dropout(rate):
    return Pair(nnx.Dropout(rate, rngs=RNGS), nn.Dropout(rate))


def batch_norm(width, kind=nn.BatchNorm2d):
    return Pair(nnx.BatchNorm(width, rngs=RNGS), kind(width))


def layer_norm(width):
    return Pair(nnx.LayerNorm(width, rngs=RNGS), nn.LayerNorm(width))


def conv(fan_in, fan_out, size=3, dimensions=2, stride=1, groups=1, dilation=1):
    padding = dilation * (size // 2)
    options = {"padding": padding, "kernel_dilation": dilation, "feature_group_count": groups, "rngs": RNGS}
    theirs = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dimensions - 1]
    return Pair(
        nnx.Conv(fan_in, fan_out, (size,) * dimensions, stride, **options),
        theirs(fan_in, fan_out, size, stride, padding, dilation, groups),
    )


def upsampling(fan_in, fan_out):
    return Pair(
        nnx.ConvTranspose(fan_in, fan_out, (4, 4), 2, rngs=RNGS), nn.ConvTranspose2d(fan_in, fan_out, 4, 2, 1)
    )


def max_pool(size=2, padding=0):
    ours = functools.partial(
        nnx.max_pool, window_shape=(size, size), strides=(2, 2), padding=[(padding,) * 2] * 2
    )
    return Pair(ours, nn.MaxPool2d(size, 2, padding))


def average_pool():
    return Pair(functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2)), nn.AvgPool2d(2))


def head(features):
    return chain(Pair(ls.flatten, nn.Flatten()), linear(features, CLASSES))


def mlp(sizes, after):
    hidden = [[linear(*pair), *after(pair[1])] for pair in itertools.pairwise(sizes)]
    return chain(*itertools.chain(*hidden), linear(sizes[-1], CLASSES))


def encoder_layer():
    attention = nnx.MultiHeadAttention(4, 64, decode=False, dropout_rate=0.1, deterministic=False, rngs=RNGS)
    parts = attention, chain(linear(64, 256), gelu(), dropout(0.1), linear(256, 64)).ours
    ours = ls.Sequential(ls.Residual(layer_norm(64).ours, part, dropout(0.1).ours) for part in parts)
    return Pair(ours, nn.TransformerEncoderLayer(64, 4, 256, 0.1, "gelu", batch_first=True, norm_first=True))


def recurrent():
    cell = nnx.RNN(nnx.GRUCell(16, 64, rngs=RNGS))
    return Pair(ls.Sequential(cell, lambda states: states[:, -1]), LastOutput(16, 64, batch_first=True))


def embedding():
    return Pair(nnx.Embed(20_000, 32, rngs=RNGS), nn.Embedding(20_000, 32))


def ported(pair, shape):
    return Pair(ls.from_torch(pair.theirs, np.ones((2, *shape), np.float32)), pair.theirs)


def digits():
    return chain(conv(1, 16), relu(), max_pool(), conv(16, 32), relu(), max_pool(), head(1568))


def basic_block():
    return chain(conv(32, 32), batch_norm(32), relu(), conv(32, 32), batch_norm(32), skip=True)


def inverted_block():
    return chain(conv(24, 96, 1), relu(), conv(96, 96, groups=96), relu(), conv(96, 24, 1), skip=True)


class Model(NamedTuple):
    build: object  # gives a Pair
    shape: tuple[int, ...]  # of one example, as Flax has it
    batch: int
    steps: int  # in an epoch
    has_channels: bool = False  # which PyTorch has first
    ids: int = 0  # if the input is of integers, how many there are


def with_dropout(width):
    return [relu(), dropout(0.2)]


def with_batch_norm(width):
    return [batch_norm(width, nn.BatchNorm1d), *with_dropout(width)]


def with_layer_norm(width):
    return [layer_norm(width), gelu()]


def embedded():
    return chain(embedding(), Pair(ls.flatten, nn.Flatten()), mlp([256, 128], lambda _: [relu()]))


def resnet():
    return chain(conv(3, 32), max_pool(3, 1), *(basic_block() for _ in range(4)), average_pool(), head(2048))


def mobile():
    return chain(conv(3, 24, stride=2), *(inverted_block() for _ in range(3)), average_pool(), head(1536))


def grouped():
    return chain(conv(3, 64, stride=2), relu(), conv(64, 64, groups=8), relu(), average_pool(), head(4096))


def decoder():
    return chain(upsampling(32, 32), relu(), upsampling(32, 8), relu(), head(6272))


def dilated():
    return chain(*(chain(conv(32, 32, 3, 1, dilation=2**n), relu(), skip=True) for n in range(4)), head(4096))


def volumes():
    return chain(conv(1, 8, 3, 3), relu(), conv(8, 16, 3, 3, stride=2), relu(), head(8192))


MODELS = {
    "small MLP, dropout": Model(lambda: mlp([64, 128, 128], with_dropout), (64,), 64, 400),
    "wide MLP, dropout": Model(lambda: mlp([784, 512, 512], with_dropout), (784,), 128, 60),
    "MLP, BatchNorm": Model(lambda: mlp([54, 256, 256, 256], with_batch_norm), (54,), 256, 60),
    "MLP, LayerNorm": Model(lambda: mlp([54, 256, 256, 256], with_layer_norm), (54,), 256, 60),
    "embeddings": Model(embedded, (8,), 128, 150, ids=20_000),
    "transformer": Model(lambda: chain(*(encoder_layer() for _ in range(4)), head(2048)), (32, 64), 16, 15),
    "GRU": Model(lambda: chain(recurrent(), linear(64, CLASSES)), (48, 16), 32, 30),
    "CNN": Model(digits, (28, 28, 1), 64, 20, has_channels=True),
    "CNN from PyTorch": Model(lambda: ported(digits(), (1, 28, 28)), (1, 28, 28), 64, 20),
    "ResNet": Model(resnet, (32, 32, 3), 32, 6, has_channels=True),
    "depthwise": Model(mobile, (32, 32, 3), 32, 8, has_channels=True),
    "grouped": Model(grouped, (32, 32, 3), 32, 10, has_channels=True),
    "transposed": Model(decoder, (7, 7, 32), 32, 10, has_channels=True),
    "dilated, 1D": Model(dilated, (128, 32), 32, 15, has_channels=True),
    "3D": Model(volumes, (16, 16, 16, 1), 16, 10, has_channels=True),
}
