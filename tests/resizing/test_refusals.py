"""Each refusal, and beside it the nearest model that is fine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import inputs
from tests.resizing.models import (
    RNGS,
    Net,
    attention,
    between,
    block,
    contents,
    conv,
    embed,
    layer_norm,
    line,
)

X = inputs(5, 3)


def assert_follows(model, path="0", x=X, run=lambda model, x: model(x), **kwargs):
    before = run(model, x)
    units = ls.units(model, path, x, **kwargs)
    units.grow(1, rngs=nnx.Rngs(0))
    units.keep(np.roll(np.arange(len(units)), 2))
    for new, old in zip(jax.tree.leaves(run(model, x)), jax.tree.leaves(before), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5)


def test_units_that_reach_the_output_or_the_input_are_refused():
    with pytest.raises(ls.StructureError, match=r"model's output, at 'add' in layer '1' \(Linear\)"):
        ls.units(between(), "1", X)
    model = ls.Sequential(block(3), line(3, 2))
    with pytest.raises(ls.StructureError, match=r"model's input, at 'dot_general' in layer '0/0'"):
        ls.units(model, "0/2", X)
    assert_follows(model, "0/0")


ALONG = {
    "cumsum": jnp.cumsum,
    "rev": jnp.flip,
    "sort": jnp.sort,
    "argmax": lambda h, axis: h * jnp.argmax(h, axis, keepdims=True),
    "iota": lambda h, axis: h * jax.lax.broadcasted_iota(float, h.shape, axis),
    "gather": lambda h, axis: jnp.take(h, jnp.array([1, 0, 3, 2]), axis),
    "pad": lambda h, axis: jax.lax.pad(h, 0.0, [(1, -1, 0) if a == axis else (0, 0, 0) for a in (0, 1)]),
    "slice": lambda h, axis: h * jax.lax.slice_in_dim(h, 0, 1, axis=axis),
    "scatter-add": lambda h, axis: h.swapaxes(0, axis).at[jnp.array([0, 1])].add(1.0).swapaxes(0, axis),
    "dynamic_slice": lambda h, axis: h * jax.lax.dynamic_slice_in_dim(h, jnp.array(1), 1, axis),
    "scan": lambda h, axis: jax.lax.map(jnp.tanh, h.swapaxes(0, axis)).swapaxes(0, axis),
}


@pytest.mark.parametrize("name", ALONG)
def test_an_operation_by_position_is_refused_along_the_units_only(name):
    with pytest.raises(ls.StructureError, match=f"'{name}' in layer '1'"):
        ls.units(between(lambda h: ALONG[name](h, 1)), "0", X)
    assert_follows(between(lambda h: ALONG[name](h, 0)))


def test_an_operation_without_a_rule_is_refused_only_on_the_units():
    model = between(lambda h: jnp.fft.fft(h).real, line(4, 4))
    with pytest.raises(ls.StructureError, match=r"'fft' in layer '1'.*no rule"):
        ls.units(model, "0", X)
    assert_follows(model, "2")


def test_units_pass_a_while_loop():
    def halve(h):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] / 2), (0, h))[1]

    assert_follows(between(halve))


def test_a_constant_is_refused_unless_it_is_broadcast():
    gains = np.arange(4.0)
    with pytest.raises(ls.StructureError, match=r"layer '1'.*constant"):
        ls.units(between(lambda h: h * gains), "0", X)
    assert_follows(between(lambda h: h * np.arange(5.0)[:, None]))


def test_groups_of_channels_are_refused():
    model = ls.Sequential(conv(3, 4), conv(4, 4, feature_group_count=2), conv(4, 2))
    for path in "01":
        with pytest.raises(ls.StructureError, match=r"'conv_general_dilated' in layer '1' \(Conv\)"):
            ls.units(model, path, inputs(1, 3, 3, 3))


def test_halves_that_never_meet_are_refused():
    def call(net, x):
        mean, spread = jnp.split(net.a(x), 2, -1)
        return net.b(mean) + net.c(spread)

    with pytest.raises(ls.StructureError, match="'split' in the model's own code"):
        ls.units(Net(call, a=line(3, 4), b=line(2, 2), c=line(2, 2)), "a", X)


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: h.reshape(5, 4),
        lambda h: h + jnp.zeros(4),
        lambda h: h[:, :4],
        lambda h: jnp.tanh(h) if h.shape[-1] == 4 else jnp.sin(h),
    ],
)
def test_a_fixed_size_is_refused_and_nothing_changes(layer):
    model, rngs = between(layer), nnx.Rngs(0)
    optimizer = ls.Optimizer(model, optax.adam(0.1))
    units, before = ls.units(model, "0", X), contents((model, optimizer, rngs))
    with pytest.raises(ls.StructureError, match=r"with 8 units.*layer '[12]'.*size that the code has fixed"):
        units.grow(4, rngs=rngs, exact=False)
    assert contents((model, optimizer, rngs)) == before
    assert len(units) == 4


def test_a_size_from_the_array_is_followed():
    assert_follows(between(lambda h: h.reshape(5, 1, -1)[:, 0] + jnp.zeros(h.shape[-1])))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [lambda h: h / np.sqrt(h.shape[-1])],
        lambda: [lambda h: h / h.shape[-1]],
        lambda: [lambda h: h ** h.shape[-1]],
        lambda: [lambda h: h * np.full((5, 1), h.shape[-1])],
        lambda: [lambda h: h / h.shape[-1], layer_norm(4)],
        lambda: [lambda h: h / jnp.sqrt(h.shape[-1]), layer_norm(4)],
    ],
)
def test_a_number_from_the_width_needs_exact_false(layers):
    units = ls.units(between(*layers()), "0", X)
    with pytest.raises(ls.StructureError, match=r"layer '1'.*computes from the width.*exact=False"):
        units.keep([0, 1])
    units.keep([0, 1, 2], exact=False)
    with pytest.raises(ls.StructureError, match="exact=False"):
        units.grow(1, rngs=nnx.Rngs(0))
    assert len(units) == 3


def test_the_depth_of_attention_heads_needs_exact_false():
    model = ls.Sequential(attention(2, 3, 8))
    units = ls.units(model, "0/query", inputs(2, 5, 3))
    with pytest.raises(ls.StructureError, match="exact=False"):
        units.grow(1, rngs=nnx.Rngs(0))


def test_a_weighted_sum_keeps_the_function():
    net = Net(lambda m, x: (jnp.tanh(m.a(x)) * m.w[...]).sum(-1), a=line(3, 4), w=nnx.Param(inputs(4)))
    assert_follows(net, "a")


def test_a_tie_that_leaves_no_incoming_weights_needs_exact_false():
    model = Net(lambda m, x: m.table.attend(m.table(x)), table=embed(4))
    units = ls.units(model, "table", jnp.arange(3))
    with pytest.raises(ls.StructureError, match="could not learn"):
        units.grow(1, rngs=nnx.Rngs(0))
    units.grow(1, rngs=nnx.Rngs(0), exact=False)
    assert model.table.embedding[:, 4].all()


def both_branches(model, x):
    return model(x, index=0), model(x, index=1)


def test_a_branch_that_is_not_reached_is_refused():
    model = ls.Sequential(line(3, 4), ls.Switch(line(4, 2), line(4, 2)))
    with pytest.raises(ls.StructureError, match=r"does not reach '1/1/kernel'.*call="):
        ls.units(model, "0", X, index=0)
    assert_follows(model, run=both_branches, call=both_branches)
    assert_follows(model, run=both_branches, index=jnp.array(0))


def test_a_branch_without_arrays_that_is_not_reached_is_refused():
    model = between(ls.Switch(line(4, 4), lambda h: h))
    with pytest.raises(ls.StructureError, match="does not reach '1/1', which may pass them on"):
        ls.units(model, "0", X, index=0)
    assert_follows(model, run=both_branches, call=both_branches)


def test_a_branch_that_cannot_get_the_units_is_no_obstacle():
    model = ls.Sequential(line(3, 4), line(4, 3), ls.Switch(between(), between()))
    assert_follows(model, "0", run=both_branches, index=0)
    assert_follows(model, "2/0/0", run=both_branches, index=0)
    with pytest.raises(ls.StructureError, match="does not reach that layer"):
        ls.units(model, "2/1/0", X, index=0)


def test_a_tie_leads_the_units_into_a_branch_that_is_not_reached():
    first = line(3, 4)
    model = ls.Switch(ls.Sequential(first, line(4, 2)), ls.Sequential(first, line(4, 2)))
    with pytest.raises(ls.StructureError, match="does not reach '1/1/kernel'"):
        ls.units(model, "0/0", X, index=0)


def test_a_second_head_is_refused_unless_the_call_reaches_it():
    def both(net, x):
        return net(x), net.extra(net.body[0](x))

    model = Net(lambda m, x: m.body(x), body=between(), extra=line(4, 3), unrelated=line(2, 3))
    with pytest.raises(ls.StructureError, match="does not reach 'extra/kernel'"):
        ls.units(model, "body/0", X)
    assert_follows(model, "body/0", run=both, call=both)


def test_units_are_refused_in_a_transform_and_in_hold():
    model = between()
    units = ls.units(model, "0", X)
    for use in (lambda: ls.units(model, "0", X), lambda: units.keep([0, 1])):
        with pytest.raises(ls.UsageError, match="transform"):
            jax.jit(use)()
        with ls.hold(model), pytest.raises(ls.UsageError, match=r"ls\.hold"):
            use()
    assert len(units) == 4


@pytest.mark.parametrize(
    ("index", "error"),
    [
        ([0, 0], ls.BadValueError),
        ([3, -1], ls.BadValueError),
        ([], ls.BadValueError),
        (slice(0), ls.BadValueError),
        ([False] * 4, ls.BadValueError),
        ([True] * 3, ls.BadValueError),
        ([4], ls.BadIndexError),
        ([-5], ls.BadIndexError),
        ([0.0], ls.BadTypeError),
        ([[[0, 1]]], ls.BadTypeError),
        ([[0], 1], ls.BadTypeError),
        (None, ls.BadTypeError),
    ],
)
def test_a_bad_index_is_refused(index, error):
    with pytest.raises(error):
        ls.units(between(), "0", X).keep(index)


def test_bad_arguments_are_refused():
    model = between(block(4), jnp.tanh)
    with pytest.raises(ls.BadKeyError, match="Did you mean"):
        ls.units(model, "1/7", X)
    with pytest.raises(ls.BadValueError, match="such as '1/0/kernel'"):
        ls.units(model, "1", X)
    with pytest.raises(ls.BadValueError, match="no one kernel"):
        ls.units(model, "2", X)
    with pytest.raises(ls.BadIndexError, match="axis 2"):
        ls.units(model, "0", X, axis=2)
    with pytest.raises(ls.StructureError, match="only one"):
        ls.units(between(n=1), "0", X)
    with pytest.raises(ls.BadTypeError, match="rngs"):
        ls.units(model, "0", X).grow(1, rngs=0)
    with pytest.raises(ls.BadValueError, match="at least 0"):
        ls.units(model, "0", X).grow(-1, rngs=RNGS)
