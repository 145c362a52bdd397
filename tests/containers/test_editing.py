import copy
import functools
import operator
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import layerseq as ls
from tests.helpers import assert_close, blocks, inputs, linear, plain_loop

POOL = [linear(0), linear(1), linear(2), jnp.tanh, nnx.relu]
index = st.integers(-6, 6)
slices = st.builds(slice, st.none() | index, st.none() | index, st.sampled_from([None, 1, 2, -1]))
layer = st.sampled_from(range(len(POOL))).map(POOL.__getitem__)
layers = st.lists(layer, max_size=4)
edits = st.one_of(
    st.tuples(st.sampled_from(["append", "remove"]), layer),
    st.tuples(st.sampled_from(["insert", "__setitem__"]), index, layer),
    st.tuples(st.sampled_from(["pop", "__delitem__"]), index),
    st.tuples(st.just("__delitem__"), slices),
    st.tuples(st.just("__setitem__"), slices, layers),
    st.tuples(st.sampled_from(["extend", "__iadd__"]), layers),
    st.tuples(st.sampled_from(["reverse", "clear"])),
)


@given(
    st.sampled_from([ls.Sequential, ls.Residual, ls.Parallel, ls.Zip, ls.Switch]),
    layers,
    st.lists(edits),
    slices,
)
def test_edits_match_a_python_list(kind, start, script, window):
    container, expected = kind(start), list(start)
    for name, *arguments in script:
        try:
            getattr(expected, name)(*arguments)
        except (IndexError, ValueError) as error:
            with pytest.raises(type(error)) as caught:
                getattr(container, name)(*arguments)
            assert isinstance(caught.value, ls.LayerseqError)
        else:
            getattr(container, name)(*arguments)
        assert list(container) == expected
    assert list(container[window]) == expected[window]
    assert type(container[window]) is kind
    assert bool(container) == bool(expected)
    modules = {id(item) for item in expected if isinstance(item, nnx.Module)}
    assert len(jax.tree.leaves(nnx.state(container))) == 2 * len(modules)


def test_constructor_forms_give_the_same_model():
    x = inputs()
    for model in (
        ls.Sequential(*POOL),
        ls.Sequential(POOL),
        ls.Sequential(iter(POOL)),
        ls.Sequential(nnx.List(POOL)),
    ):
        assert_close(model(x), plain_loop(POOL, x))
    assert ls.Sequential()(x) is x
    assert len(ls.Sequential(ls.Sequential(POOL))) == 1


@pytest.mark.parametrize(
    ("bad", "message"), [(3, "position 1 is not callable"), (nnx.Linear, "position 1 is the class Linear")]
)
def test_a_bad_layer_is_named_and_changes_nothing(bad, message):
    with pytest.raises(TypeError, match=message):
        ls.Sequential(jnp.tanh, bad)
    model = ls.Sequential()
    with pytest.raises(TypeError, match=message):
        model.extend([jnp.tanh, bad])
    assert not model


def test_names_belong_to_slots():
    model = ls.Sequential({"encoder": linear(0), "act": jnp.tanh, "head": linear(1)})
    model["head"] = replacement = linear(2)
    model.insert("act", linear(3))
    assert model.names == ("encoder", None, "act", "head")
    assert model[-1] is model["head"] is replacement
    assert list(ls.parameters(model))[::2] == ["encoder/bias", "1/bias", "head/bias"]
    model[0], model[3] = model[3], model[0]
    assert model["encoder"] is replacement
    del model["act"]
    assert "act" not in model
    assert model[1:].names == (None, "head")
    with pytest.raises(KeyError, match="no layer is named 'haed'"):
        model["haed"]


@pytest.mark.parametrize("name", ["a", "", "x/y", "12"])
def test_a_name_that_would_make_paths_ambiguous_is_refused(name):
    model = ls.Sequential({"a": jnp.tanh})
    with pytest.raises(ValueError, match="name"):
        model.append(jnp.tanh, name=name)
    assert model.names == ("a",)


def test_slices_and_sums_share_layers():
    model = blocks(3, remat="layer")
    assert model[1:][0] is model[1]
    assert list(model[:1] + model[2:]) == [model[0], model[2]]
    assert ([jnp.tanh] + model).remat == "layer"  # noqa: RUF005
    assert model != model[:]
    assert len({model, model[:]}) == 2


@pytest.mark.parametrize(
    "duplicate", [nnx.clone, copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_edited_apart_from_its_original(duplicate):
    model = ls.Sequential(linear(), operator.neg)
    other = duplicate(model)
    assert_close(other(inputs()), model(inputs()))
    other.pop()
    assert (len(model), len(other)) == (2, 1)


@pytest.mark.parametrize("transform", [jax.jit, nnx.jit, ls.jit])
def test_an_edit_inside_a_transform_is_refused(transform):
    model = blocks(2)
    with pytest.raises(ls.LayerseqError, match="cannot be edited inside"):
        transform(lambda model: model.append(jnp.tanh))(model)
    assert len(model) == 2


def test_a_model_can_be_built_by_appending_inside_a_transform():
    def build():
        model = ls.Sequential()
        model.append(linear())
        return model

    assert nnx.eval_shape(build)[0].kernel.shape == (4, 4)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="remat must be"):
        ls.Sequential(remat="all")
    with pytest.raises(ValueError, match="pack must be"):
        ls.Sequential().pack = "yes"


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_model_with_jaxs_own_functions_comes_back_from_a_pickle(protocol):
    model = ls.Sequential(
        ls.mlp([4, 4, 4], rngs=nnx.Rngs(0)),
        jnp.tanh,
        functools.partial(nnx.leaky_relu, negative_slope=0.2),
        blocks(1, activation=nnx.relu),
        functools.partial(jnp.add, 1.0),
    )
    loaded = pickle.loads(pickle.dumps(model, protocol))
    assert (loaded[0][1], loaded[1], loaded[3][0].activation) == (nnx.relu, jnp.tanh, nnx.relu)
    assert_close(loaded(inputs()), model(inputs()))


def test_code_for_nnx_sequential_is_told_that_the_model_is_the_list():
    class WithLayers(ls.Sequential):
        def __init__(self):
            super().__init__()
            self.layers = 3

    with pytest.raises(AttributeError, match=r"no attribute 'layers'.*model\[i\]"):
        ls.Sequential(jnp.tanh).layers.append(jnp.sin)
    assert WithLayers().layers == 3
