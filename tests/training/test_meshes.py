import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import layerseq as ls
from tests.helpers import arrays, assert_close, batch_norm, blocks, compilations, inputs, square

X = np.asarray(inputs(23, 16))
MESHES = {
    "auto": lambda: jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,)),
    "explicit": lambda: jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2),
}


def train(pack, epochs=2, **options):
    model = blocks(3, pack=pack, width=16, dropout=0.2, norm=batch_norm)
    optimizer = ls.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01, eps=1e-3)))
    history = ls.fit(
        model, square, (X,), optimizer, epochs=epochs, batch_size=8, validation=(X[:12],), **options
    )
    return model, optimizer, history


@functools.cache
def on_one_device():
    model, _, history = train(True)
    return arrays(model), dict(history)


@pytest.mark.parametrize(
    ("mesh", "shard", "pack"),
    [
        ("auto", "data", True),
        ("explicit", "data", False),
        ("auto", "fsdp", False),
        ("explicit", "fsdp", True),
    ],
)
def test_a_mesh_gives_the_results_of_one_device(mesh, shard, pack):
    model, optimizer, history = train(pack, mesh=MESHES[mesh](), shard=shard)
    assert_close((arrays(model), dict(history)), on_one_device(), 1e-4)
    state = [*ls.parameters(model).values(), *jax.tree.leaves(optimizer)]
    assert {array.sharding.num_devices for array in state} == {4}
    share = sum(array.addressable_shards[0].data.nbytes for array in state) / sum(
        array.nbytes for array in state
    )
    assert share <= 0.3 if shard == "fsdp" else share == 1
    assert np.isfinite(square(model, X))


def test_a_second_fit_on_a_mesh_compiles_nothing():
    train(True, mesh=MESHES["auto"]())
    with compilations() as compiled:
        train(True, mesh=MESHES["auto"]())
    assert not compiled


def test_inside_the_users_own_mesh_context():
    mesh = MESHES["explicit"]()
    with jax.set_mesh(mesh):
        model, _, history = train(
            True, mesh=mesh, shard="fsdp", callbacks=[lambda _, model, __: model[0].linear(X)]
        )
    assert_close((arrays(model), dict(history)), on_one_device(), 1e-4)


def test_a_sharded_run_resumes_on_another_device_count(tmp_path):
    train(True, epochs=1, mesh=MESHES["explicit"](), shard="fsdp", checkpoint=tmp_path / "run")
    two = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    model, _, history = train(True, mesh=two, shard="fsdp", checkpoint=tmp_path / "run")
    assert_close((arrays(model), dict(history)), on_one_device(), 1e-4)
