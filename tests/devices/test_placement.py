"""Arrays stay on the devices, and in the memory, where the user has put them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import layerseq as ls
from tests.helpers import arrays, assert_close, batch_norm, blocks, inputs, linear, square, train_step

pytestmark = pytest.mark.devices(4)


def moved(model, number):
    if number is not None:
        nnx.update(model, jax.device_put(nnx.state(model), jax.devices()[number]))
    return model


def test_a_tangent_on_explicit_axes_is_a_pytree_that_knows_what_is_unused():
    with jax.set_mesh(jax.make_mesh((4,), ("a",))):
        model = ls.Parallel([linear(seed) for seed in range(5)])
        for layer in model:
            layer.kernel.set_raw_value(jax.device_put(layer.kernel[...], P(None, "a")))
        loss = lambda model: (model(jnp.ones((8, 4)))[0] ** 2).mean()  # noqa: E731
        tangent = ls.grad(loss)(model)
        assert_close(optax.tree.norm(tangent), optax.tree.norm(nnx.grad(loss)(model)))
    doubled = jax.tree.map(lambda array: 2 * array, tangent)
    assert doubled.unused == {path for path in tangent if not path.startswith("0/")}
    assert doubled["0/kernel"].sharding.spec == P(None, "a")


@pytest.mark.parametrize(("shape", "shard"), [((4,), "data"), ((2, 2), "fsdp")])
def test_fit_on_a_mesh_takes_out_sharding(shape, shard):
    def train(spec, **options):
        def loss(model, x):
            return ((model[1](model[0](x, out_sharding=spec)) - x) ** 2).mean()

        model = ls.Sequential(linear(), blocks(4, norm=batch_norm))
        x = np.asarray(inputs(16, 4))
        history = ls.fit(model, loss, (x,), optax.sgd(0.1), batch_size=8, validation=(x,), **options)
        return arrays(model), dict(history)

    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)])
    assert_close(train(P("a"), mesh=mesh, shard=shard), train(None), 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_moments_stay_in_host_memory_on_a_mesh(axis_type):
    mesh, model, twin = jax.make_mesh((4,), ("a",), axis_types=(axis_type,)), linear(), linear()
    model.kernel.set_metadata(optimizer_sharding=NamedSharding(mesh, P("a"), memory_kind="pinned_host"))
    optimizer, x = ls.Optimizer(model, optax.adam(0.1)), np.asarray(inputs(8, 4))
    ls.fit(model, square, (x,), optimizer, epochs=2, mesh=mesh)
    ls.fit(twin, square, (x,), optax.adam(0.1), epochs=2)
    assert optimizer.state_of("kernel")["0/mu"].sharding.memory_kind == "pinned_host"
    assert_close(model, twin, 1e-4)


@pytest.mark.parametrize("batch_size", [7, 21])
@pytest.mark.parametrize("home", [1, 2, None])
def test_data_on_a_device_goes_only_to_the_models(home, batch_size, tmp_path):
    x, seen = jax.device_put(np.asarray(inputs(21, 4)), jax.devices()[1]), set()
    model, twin = moved(linear(), home), linear()

    def look(*_):
        seen.update(
            d.id for array in jax.live_arrays() if array.shape[-2:] == x.shape for d in array.devices()
        )

    before = [array for array in jax.live_arrays() if array.shape[-2:] == x.shape]
    known = {device.id for array in before for device in array.devices()}
    options = {"batch_size": batch_size, "validation": (x,)}
    ls.fit(model, square, (x,), optax.sgd(0.1), callbacks=[look], checkpoint=tmp_path / "run", **options)
    assert seen <= known | {home or 0}
    assert model.kernel[...].devices() == {jax.devices()[home or 0]}
    ls.fit(twin, square, (np.asarray(x),), optax.sgd(0.1), batch_size=batch_size)
    assert_close(model, twin)
    assert_close(ls.predict(model, (x,)), twin(np.asarray(x)))


@pytest.mark.parametrize(("homes", "depth"), [((1, 2), 2), ((None, 1), 2), ((1, 2), 34)])
def test_an_eager_update_leaves_layers_on_their_devices(homes, depth):
    model = ls.Sequential([moved(linear(n), homes[n % 2]) for n in range(depth)])
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))
    optimizer, places = ls.Optimizer(model, tx), {}
    weights = {path: np.asarray(array) for path, array in ls.parameters(model).items()}
    state = tx.init(weights)
    for path, array in ls.parameters(model).items():
        places[path] = array.devices(), array.committed
    for _ in range(2):
        optimizer.update(model, dict(ls.parameters(model)))
        updates, state = jax.jit(tx.update)(weights, state)
        weights = optax.apply_updates(weights, updates)
    assert_close(dict(ls.parameters(model)), weights, 1e-4)
    for path, array in ls.parameters(model).items():
        assert (array.devices(), array.committed) == places[path]
        assert optimizer.state_of(path)["1/0/mu"].devices() == array.devices()


def test_numpy_data_goes_straight_to_the_models_device():
    x, seen = np.ones((23, 4), np.float32), set()
    of_other_tests = {id(array): array for array in jax.live_arrays()}

    def look(*_):
        arrays = [array for array in jax.live_arrays() if id(array) not in of_other_tests]
        copies = [array for array in arrays if array.shape[1:] == (4,) and len(array) >= len(x)]
        seen.update(device.id for array in copies for device in array.devices())

    ls.fit(moved(linear(), 1), square, (x,), optax.sgd(0.1), batch_size=8, callbacks=[look])
    assert seen == {1}


def _fit(model, optimizer, x):
    ls.fit(model, square, (x,), optimizer)


def _synced_step(model, optimizer, x):
    optimizer.sync(model)
    ls.jit(train_step)(model, optimizer, x)


@pytest.mark.parametrize("step", [_fit, train_step, _synced_step])
@pytest.mark.parametrize("start", ["device", "mesh"])
def test_optimizer_state_follows_a_model_that_is_moved(step, start):
    model, twin, x = blocks(4), blocks(4), np.asarray(inputs(8, 4))
    optimizer, plain = ls.Optimizer(model, optax.adam(0.1)), ls.Optimizer(twin, optax.adam(0.1))
    if start == "mesh":
        ls.fit(model, square, (x,), optimizer, mesh=jax.make_mesh((4,), ("a",)), shard="fsdp")
    else:
        ls.fit(moved(model, 0), square, (x,), optimizer)
    step(moved(model, 1), optimizer, x)
    ls.fit(twin, square, (x,), plain, epochs=2)
    assert_close(model, twin, 1e-4)
    assert optimizer.state_of("0/linear/kernel")["0/mu"].devices() == {jax.devices()[1]}


def test_fsdp_does_not_split_state_along_the_parameters_that_it_stacks():
    """Four parameters have a vector of four step counts, which four devices would divide."""
    mesh, x = jax.make_mesh((4,), ("a",)), np.asarray(inputs(8, 4))
    with jax.set_mesh(mesh):
        model = ls.mlp([4, 8, 4], rngs=nnx.Rngs(0))
        optimizer = ls.Optimizer(model, optax.adam(0.01))
        ls.fit(model, square, (x,), optimizer, mesh=mesh, shard="fsdp")
        assert optimizer.state_of("0/kernel")["0/count"] == 1
        ls.units(model, "0", x).keep([0, 1, 2, 3])
        model.append(linear())
        ls.fit(model, square, (x,), optimizer, mesh=mesh, shard="fsdp")
        assert optimizer.state_of("0/kernel")["0/count"] == 2
