"""`ls.mlp` makes the layers that Flax would, with few compilations."""

import itertools

import jax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_same_bits, run_python

SIZES = [7, 33, 5]


def plain(sizes, rngs, dropout=0.0, norm=None):
    layers = []
    for pair in itertools.pairwise(sizes[:-1]):
        layers.append(nnx.Linear(*pair, rngs=rngs))
        if norm:
            layers.append(norm(pair[1], rngs=rngs))
        layers.append(nnx.relu)
        if dropout:
            layers.append(nnx.Dropout(dropout, rngs=rngs))
    return ls.Sequential(*layers, nnx.Linear(*sizes[-2:], rngs=rngs))


def assert_as_flax(make_rngs, sizes=SIZES, **options):
    ours, theirs = make_rngs(), make_rngs()
    model, expected = ls.mlp(sizes, rngs=ours, **options), plain(sizes, theirs, **options)
    assert_same_bits(model, expected)
    assert_same_bits(ours, theirs)
    assert nnx.graphdef(model[0]) == nnx.graphdef(expected[0])
    for a, b in zip(jax.tree.leaves(nnx.state(model)), jax.tree.leaves(nnx.state(expected)), strict=True):
        assert (jax.typeof(a), a.sharding, a.committed) == (jax.typeof(b), b.sharding, b.committed)


@pytest.mark.parametrize("seed", range(3))
def test_weights_and_streams_are_those_of_flax(seed):
    assert_as_flax(lambda: nnx.Rngs(seed), [7, 33, 5, 301, 70], dropout=0.1, norm=nnx.LayerNorm)
    assert_as_flax(lambda: nnx.Rngs(params=seed, dropout=9), dropout=0.1)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))),
    ],
    ids=["x64", "old threefry", "rbg", "mesh"],
)
def test_weights_are_those_of_flax_under_other_settings(setting):
    with setting():
        assert_as_flax(lambda: nnx.Rngs(0))


def test_weights_follow_a_key_that_was_placed():
    assert_as_flax(lambda: nnx.Rngs(jax.device_put(jax.random.key(0), jax.devices()[-1])))


def test_weights_are_those_of_flax_inside_transforms():
    def weights(make):
        mapped = jax.vmap(lambda key: nnx.state(make(SIZES[:2], rngs=nnx.Rngs(key))))
        return jax.jit(mapped)(jax.random.split(jax.random.key(0), 2))

    assert_same_bits(weights(ls.mlp), weights(plain))
    assert nnx.eval_shape(lambda: ls.mlp(SIZES, rngs=nnx.Rngs(0)))[0].kernel.shape == (7, 33)


@pytest.mark.cpu("elsewhere Flax draws each kernel itself")
def test_a_new_process_compiles_one_draw_for_all_shapes():
    script = """
from flax import nnx
import layerseq as ls
from tests.helpers import compilations
rngs = nnx.Rngs(0)
rngs()
with compilations() as seen:
    ls.mlp([64, 128, 96, *[8] * 100, 10], dropout=0.1, rngs=rngs)
    for width in (7, 40, 97, 180):
        ls.mlp([64, width, 2 * width, 10], rngs=rngs)
print(len(seen))
"""
    assert run_python("-c", script).split()[-1] == "1"
