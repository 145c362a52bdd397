"""Objects that users pickle. A pickle names modules, so moving one of their classes would break it.

Run as a module, it writes the fixture of this release and this Flax version.
"""

import pickle

import flax
import jax.numpy as jnp
import optax
from flax import nnx

import layerseq as ls
from layerseq import flows
from layerseq.ported import activations, linear, norms, shapes
from tests.checkpoint.zoo import FIXTURES, X


def models():
    rngs = nnx.Rngs(0)
    dense = lambda out=2: nnx.Linear(2, out, rngs=rngs)  # noqa: E731
    frozen = nnx.BatchNorm(2, rngs=rngs)
    ls.freeze(frozen)
    return {
        "containers": ls.Sequential(
            ls.Residual({"inner": dense(), "drop": ls.DropPath(0.5, rngs=rngs)}, remat="layer"),
            frozen,
            ls.Parallel(dense(), nnx.gelu),
            ls.Zip(dense(), dense()),
            ls.Splat(max_of),
            ls.Parallel(nnx.gelu, nnx.gelu, merge=ls.agree(0.1)),
            ls.Parallel(dense(), nnx.gelu, merge=ls.add),
            ls.Parallel(dense(), nnx.gelu, merge=ls.concat(1)),
            ls.flatten,
        ),
        "flows": ls.Sequential(
            flows.Affine(2),
            flows.Coupling([True, False], dense(4)),
            flows.Permute([1, 0]),
            flows.Inverse(flows.Cumsum()),
        ),
        "ported": ls.Sequential(
            linear.Conv(3, 3, (1,), padding=((0, 0),), padding_mode="constant", rngs=rngs),
            norms.BatchNorm(3, rngs=rngs),
            activations.LeakyReLU(0.1),
            shapes.Flatten(1, -1),
        ),
    }


def max_of(a, b):
    return jnp.maximum(a, b)


def loss(model, x):
    return jnp.mean(model(x, index=0) ** 2)


def trained():
    """A Switch, a tangent in which one branch is unused, and a history."""
    model = ls.Switch(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
    history = ls.fit(model, loss, (X,), optax.sgd(0.1), epochs=2)
    return model, ls.grad(loss)(model, X), history


def fixture_of(release):
    return FIXTURES / f"pickle-{release}-flax-{flax.__version__}.pkl"


if __name__ == "__main__":
    from tests.checkpoint import pickles  # So that the pickle does not name `__main__`.

    with fixture_of(ls.__version__).open("xb") as file:
        pickle.dump((pickles.models(), pickles.trained()), file)
