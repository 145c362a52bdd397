"""Models whose units the tests edit. Each builder takes the number of units, and gives a model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import layerseq as ls
from tests.helpers import inputs


class Net(nnx.Module):
    """Named parts, and a function that calls them."""

    def __init__(self, function, **parts):
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, x, **kwargs):
        return self.function(self, x, **kwargs)


def _quick(key, shape, dtype=float):
    """An initializer that compiles nothing."""
    seed = np.asarray(jax.random.key_data(key)).tolist()
    return jax.device_put((0.4 * np.random.default_rng(seed).normal(size=shape)).astype(dtype))


RNGS = nnx.Rngs(0)
QUICK = {"kernel_init": _quick, "bias_init": _quick, "rngs": RNGS}
line = functools.partial(nnx.Linear, **QUICK)
conv = functools.partial(nnx.Conv, kernel_size=(2, 2), **QUICK)
attention = functools.partial(nnx.MultiHeadAttention, decode=False, **QUICK)


def varied(layer):
    """A norm whose entries all differ, so that a wrong order shows."""
    for name in ("scale", "bias", "mean", "var"):
        variable = getattr(layer, name, None)
        if variable is not None:
            variable.set_value(0.5 + abs(_quick(RNGS(), variable.shape)))
    return layer


def batch_norm(n):
    return varied(nnx.BatchNorm(n, rngs=RNGS))


def layer_norm(n):
    return varied(nnx.LayerNorm(n, rngs=RNGS))


def embed(n):
    return nnx.Embed(7, n, embedding_init=_quick, rngs=RNGS)


def between(*layers, n=4, out=None):
    return ls.Sequential(line(3, n), *layers, line(out or n, 2))


def block(n, **options):
    return ls.Residual(line(n, 5), jnp.tanh, line(5, n), **options)


def pool(x):
    return nnx.avg_pool(nnx.max_pool(x, (2, 2)), (2, 2))


def _sliced_gate(h):
    half = h.shape[-1] // 2
    return h[:, :half] * jnp.tanh(h[:, half:])


def _tied(n):
    square = line(n, n)
    return between(square, jnp.tanh, square, n=n)


def _scanned(n):
    def call(net, x):
        run = nnx.scan(lambda h, layer: h + jnp.tanh(layer(h)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return net.last(run(net.first(x), net.stack))

    stack = nnx.vmap(lambda key: nnx.Linear(n, n, rngs=nnx.Rngs(key)))(jax.random.split(RNGS(), 3))
    return Net(call, first=line(3, n), stack=stack, last=line(n, 2))


def _own_arrays(n):
    return Net(
        lambda m, x: jnp.tanh((x @ m.w[...] + m.b[...]) * m.gain + m.shift) @ (m.v[...] * m.mask[...]).T,
        w=nnx.Param(inputs(3, n)),
        b=nnx.Param(inputs(n, seed=1)),
        v=nnx.Param(inputs(2, n, seed=2)),
        mask=nnx.Variable(inputs(2, n, seed=5) > -1),
        gain=2 + inputs(n, seed=3) ** 2,
        shift=np.asarray(inputs(n, seed=4)),
    )


class Case(NamedTuple):
    build: object
    path: str = "0"
    shape: tuple = (5, 3)
    axis: int = -1
    is_exact: bool = True
    kwargs: tuple = ()

    def input(self):
        if self.shape == "tokens":
            return jnp.arange(10).reshape(2, 5) % 7
        return inputs(*self.shape)

    def units(self, model):
        return ls.units(model, self.path, self.input(), axis=self.axis, **dict(self.kwargs))

    def output(self, model):
        return np.asarray(nnx.jit(lambda model: model(self.input(), **dict(self.kwargs)))(model))


IMAGE, TEXT = (2, 4, 4, 3), (2, 5, 3)
CASES = {
    "mlp": Case(lambda n: between(jnp.tanh, n=n)),
    "incoming axis": Case(lambda n: between(jnp.tanh, n=n), "2", axis=0),
    "batch norm, dropout": Case(lambda n: between(batch_norm(n), nnx.gelu, nnx.Dropout(0.3, rngs=RNGS), n=n)),
    "layer norm": Case(lambda n: between(layer_norm(n), n=n), is_exact=False),
    "rms norm": Case(lambda n: between(varied(nnx.RMSNorm(n, rngs=RNGS)), n=n), is_exact=False),
    "bare norm": Case(
        lambda n: between(nnx.LayerNorm(n, use_scale=False, use_bias=False, rngs=RNGS), n=n), is_exact=False
    ),
    "softmax": Case(lambda n: between(nnx.softmax, n=n), is_exact=False),
    "deviation": Case(lambda n: between(lambda h: h / h.std(-1, keepdims=True), n=n), is_exact=False),
    "stream": Case(lambda n: between(block(n), block(n), n=n)),
    "remat": Case(lambda n: between(ls.Sequential(block(n), block(n), remat="layer"), n=n)),
    "square": Case(lambda n: between(ls.Residual(line(n, n), jnp.tanh), n=n)),
    "tie": Case(_tied),
    "scan": Case(_scanned, "first"),
    "gate": Case(
        lambda n: Net(lambda m, x: m.c(nnx.silu(m.a(x)) * m.b(x)), a=line(3, n), b=line(3, n), c=line(n, 2)),
        "a",
    ),
    "split gate": Case(lambda n: between(nnx.glu, n=2 * n, out=n)),
    "sliced gate": Case(lambda n: between(_sliced_gate, n=2 * n, out=n)),
    "parallel": Case(lambda n: between(ls.Parallel(line(n, 3), jnp.tanh, merge=ls.concat()), n=n, out=3 + n)),
    "twice": Case(lambda n: between(lambda h: jnp.concatenate([h, jnp.tanh(h)], -1), n=n, out=2 * n)),
    "concatenation backwards": Case(
        lambda n: Net(
            lambda m, x: m.c(jnp.tanh(jnp.concatenate([x, m.a(x), x], -1) + m.b(x))),
            a=line(3, n),
            b=line(3, n + 6),
            c=line(n + 6, 2),
        ),
        "a",
    ),
    "traced switch": Case(
        lambda n: between(ls.Switch(line(n, n), block(n), jnp.tanh), n=n), kwargs=(("index", np.array(1)),)
    ),
    "pool, flatten": Case(lambda n: ls.Sequential(conv(3, n), pool, ls.flatten, line(4 * n, 2)), shape=IMAGE),
    "channels first": Case(
        lambda n: ls.Sequential(conv(3, n), lambda h: h.transpose(0, 3, 1, 2), ls.flatten, line(16 * n, 2)),
        shape=IMAGE,
    ),
    "depthwise": Case(
        lambda n: ls.Sequential(conv(3, n), conv(n, 2 * n, feature_group_count=n), jnp.tanh, conv(2 * n, 2)),
        shape=IMAGE,
    ),
    "transposed": Case(
        lambda n: ls.Sequential(
            nnx.ConvTranspose(3, n, (2, 2), **QUICK),
            nnx.ConvTranspose(n, 2, (2, 2), transpose_kernel=True, **QUICK),
        ),
        shape=IMAGE,
    ),
    "embedding": Case(lambda n: ls.Sequential(embed(n), line(n, 2)), shape="tokens"),
    "tied head": Case(
        lambda n: Net(lambda m, x: m.table.attend(m.body(m.table(x))), table=embed(n), body=block(n)),
        "table",
        "tokens",
    ),
    "heads": Case(lambda n: ls.Sequential(attention(n, 3, 2 * n)), "0/query", TEXT, axis=1),
    "through attention": Case(lambda n: between(ls.Residual(attention(2, n, 6)), n=n), shape=TEXT),
    "recurrent": Case(lambda n: between(nnx.RNN(nnx.GRUCell(3, n, rngs=RNGS)), n=3, out=n), "2", TEXT, 0),
    "own arrays": Case(_own_arrays, "w"),
}


def built(name, n=4):
    model = CASES[name].build(n)
    model.eval()
    return model


def contents(model):
    """The identity of all that each module and Variable holds."""
    found = []
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable):
            found.append(node.get_raw_value())
        elif isinstance(node, nnx.Module):
            found.extend(vars(node).values())
    return [Same(item) for item in found]


class Same:
    def __init__(self, item):
        self.item = item

    def __eq__(self, other):
        return self.item is other.item

    __hash__ = None
