"""What the edits write, and how a `Units` lives beside other changes of its model."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import layerseq as ls
from tests.helpers import compilations, inputs
from tests.resizing.models import Net, batch_norm, between, block, built, contents, line

X, Y = inputs(8, 3), inputs(8, 2, seed=1)


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


def test_paths_name_each_array_with_the_units():
    units = ls.units(between(batch_norm(4), line(4, 4)), "0", X)
    assert units.paths == ("0/bias", "0/kernel", "1/bias", "1/mean", "1/scale", "1/var", "2/kernel")


@pytest.mark.parametrize(
    ("index", "kept"),
    [
        ([3, 0], [3, 0]),
        ((-1, 1), [3, 1]),
        (np.array([2, 1], np.uint8), [2, 1]),
        (jnp.array([2, 1]), [2, 1]),
        (jnp.array([True, False, False, True]), [0, 3]),
        (slice(None, None, -2), [3, 1]),
        (2, [2]),
    ],
)
def test_keep_takes_any_index(index, kept):
    model = between()
    first, second = np.asarray(model[0].kernel[...]), np.asarray(model[1].kernel[...])
    ls.units(model, "0", X).keep(index)
    np.testing.assert_array_equal(model[0].kernel[...], first[:, kept])
    np.testing.assert_array_equal(model[1].kernel[...], second[kept])


def test_norms_multiply_the_incoming_and_the_outgoing_norm():
    model = built("twice")
    incoming = np.linalg.norm(model[0].kernel[...], axis=0)
    outgoing = np.linalg.norm(np.hstack(np.split(model[2].kernel[...], 2)), axis=1)
    np.testing.assert_allclose(ls.units(model, "0", X).norms(), incoming * outgoing, rtol=1e-5)


def test_new_entries_start_as_those_of_a_new_layer():
    rngs = nnx.Rngs(0)
    model = ls.Sequential(nnx.Linear(100, 4, rngs=rngs), batch_norm(4), line(4, 2))
    ls.units(model, "0", inputs(2, 100)).grow(200, rngs=rngs)
    new = ls.Sequential(nnx.Linear(100, 200, rngs=rngs), nnx.BatchNorm(200, rngs=rngs))
    for name in ("bias", "scale", "mean", "var"):
        np.testing.assert_array_equal(getattr(model[1], name)[4:], getattr(new[1], name)[...])
    np.testing.assert_array_equal(model[0].bias[4:], new[0].bias[...])
    drawn, expected = np.asarray(model[0].kernel[:, 4:]), np.asarray(new[0].kernel[...])
    np.testing.assert_allclose([drawn.std(), drawn.max()], [expected.std(), expected.max()], rtol=0.03)


def test_a_users_bias_starts_at_zero_and_plain_arrays_keep_their_kind():
    model = built("own arrays")
    gain = np.asarray(model.gain)
    ls.units(model, "w", X).grow(1, rngs=nnx.Rngs(0))
    assert model.b[4] == 0
    assert model.mask[:, 4].all()
    np.testing.assert_array_equal(model.gain, [*gain, gain[0]])
    assert type(model.shift) is np.ndarray


def test_draws_follow_the_random_stream():
    first = between()
    second, rngs = nnx.clone(first), nnx.Rngs(1)
    ls.units(second, "0", X).grow(1, rngs=nnx.Rngs(1))
    for _ in range(2):
        ls.units(first, "0", X).grow(1, rngs=rngs)
    np.testing.assert_array_equal(first[0].kernel[:, 4], second[0].kernel[:, 4])
    ls.units(second, "0", X).grow(1, rngs=nnx.Rngs(1))
    assert (first[0].kernel[:, 5] != second[0].kernel[:, 5]).all()


def test_variables_keep_their_identity_dtype_and_metadata():
    model = ls.Sequential(line(3, 4, param_dtype=jnp.bfloat16), line(4, 2))
    kernel = model[0].kernel
    kernel.set_metadata(note="mine")
    ls.freeze(model[0])
    metadata = dict(kernel.get_metadata())
    ls.units(model, "0", X).grow(2, rngs=nnx.Rngs(0))
    assert model[0].kernel is kernel
    assert (kernel.shape, kernel.dtype, kernel.get_metadata()) == ((3, 6), jnp.bfloat16, metadata)


@pytest.mark.devices(2)
def test_a_sharding_is_kept_and_a_size_that_it_cannot_divide_is_refused():
    model = between()
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("a",)), PartitionSpec("a", None))
    model[1].kernel.set_value(jax.device_put(model[1].kernel[...], sharding))
    units, before = ls.units(model, "0", X), contents(model)
    with pytest.raises(ls.StructureError, match=r"'1/kernel'.*sharding cannot divide"):
        units.keep([0, 1, 2])
    assert contents(model) == before
    units.grow(2, rngs=nnx.Rngs(0))
    assert model[1].kernel[...].sharding == sharding


def test_sown_values_and_streams_among_the_keywords_do_not_move():
    def call(net, x, rngs):
        h = net.drop(net.a(x), rngs=rngs)
        net.h = nnx.Intermediate((h,))
        return net.b(h)

    model, rngs = Net(call, a=line(3, 4), drop=nnx.Dropout(0.5), b=line(4, 2)), nnx.Rngs(0)
    model(X, rngs=rngs)
    before = contents((model, rngs))
    units = ls.units(model, "a", X, rngs=rngs)
    assert contents((model, rngs)) == before
    units.keep([0, 1])
    assert [h.shape for h in model.h.get_value()] == [(8, 4)]


def test_a_statistic_that_the_call_only_writes_follows():
    def call(net, x):
        net.seen.set_value(net.a(x).mean(0))
        return net.b(net.a(x))

    model = Net(call, a=line(3, 4), b=line(4, 2), seen=nnx.BatchStat(jnp.arange(4.0)))
    ls.units(model, "a", X).keep([3, 1])
    assert model.seen[...].tolist() == [3, 1]


def test_reset_compiles_and_traces_nothing_after_the_first(capsys):
    def announce(h):
        print("traced")
        return h

    model, rngs = between(announce), nnx.Rngs(0)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    step = ls.jit(lambda model, optimizer: optimizer.update(model, ls.grad(loss)(model, X, Y)))
    step(model, optimizer)
    units = ls.units(model, "0", X)
    units.reset([0], rngs=rngs)
    step(model, optimizer)
    assert "traced" in capsys.readouterr().out
    with compilations() as seen:
        for index in ([1], [0, 2, 3]):
            units.reset(index, rngs=rngs)
            assert not np.asarray(model[2].kernel.get_value())[index].any()
            step(model, optimizer)
    assert (seen, capsys.readouterr().out) == ([], "")


def test_units_stay_with_their_layer_through_other_edits():
    model = between(jnp.tanh)
    units, first = ls.units(model, "0", X), model[0]
    model.insert(0, line(3, 3))
    model.insert(2, block(4))
    ls.units(model, "1", X).grow(2, rngs=nnx.Rngs(0))
    before = model(X)
    units.keep([5, 4, 3, 2, 1, 0])
    assert "2/0/kernel" in units.paths
    assert model[1] is first
    np.testing.assert_allclose(model(X), before, atol=1e-5)
    model[1] = line(3, 6)
    with pytest.raises(ls.StructureError, match="no longer has"):
        units.keep([0])


def test_two_groups_that_share_an_axis_never_use_stale_positions():
    model = ls.Sequential(ls.Parallel(line(3, 4), line(3, 4), merge=ls.concat()), line(8, 2))
    left, right = ls.units(model, "0/0", X), ls.units(model, "0/1", X)
    kernel = np.asarray(model[1].kernel[...])
    left.keep([0, 3])
    right.keep([1, 2])
    np.testing.assert_array_equal(model[1].kernel[...], kernel[[0, 3, 5, 6]])


def test_a_packed_model_is_edited_in_a_callback_and_after_fit():
    model = between(ls.Sequential([block(4) for _ in range(4)], pack=True))
    units, optimizer = ls.units(model, "0", X), ls.Optimizer(model, optax.adam(0.01))

    def grow(*_):
        before = model(X)
        units.grow(1, rngs=nnx.Rngs(0))
        np.testing.assert_allclose(model(X), before, atol=1e-5)

    ls.fit(model, loss, (X, Y), optimizer, epochs=2, batch_size=4, callbacks=[grow])
    assert units.norms()[4] > 0
    units.keep([4, 0])
    assert model[1][3][2].kernel.shape == (5, 2)


def test_units_keep_no_old_weights_alive():
    model = between()
    units = ls.units(model, "0", X)
    for edit in (lambda: units.keep([1, 0]), lambda: model[0].kernel.set_value(inputs(3, 2))):
        old = weakref.ref(model[0].kernel.get_raw_value())
        edit()
        gc.collect()
        assert old() is None
