"""Pickles of models, tangents and histories from a released version still load."""

import pickle

import jax
import pytest

import layerseq as ls
from tests.checkpoint import pickles
from tests.checkpoint.zoo import X
from tests.helpers import assert_close


@pytest.fixture(scope="module")
def loaded():
    path = pickles.fixture_of("0.3.0")
    if not path.exists() or jax.__version__.startswith("0.11."):  # The fixtures are of JAX 0.10 and 0.12.
        pytest.skip("the pickles of Flax and JAX do not pass between their versions")
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", ["containers", "flows", "ported"])
def test_a_pickled_model_gives_the_outputs_of_a_new_one(loaded, name):
    model, new = loaded[0][name], pickles.models()[name]
    assert_close(ls.jit(lambda model: model(X))(model), new(X))


def test_a_pickled_tangent_moves_its_model_and_knows_what_is_unused(loaded):
    model, tangent, history = loaded[1]
    new, new_tangent, new_history = pickles.trained()
    ls.move(model, -tangent), ls.move(new, -new_tangent)
    assert tangent.unused == {"1/bias", "1/kernel"}
    assert_close((ls.parameters(model), history["loss"]), (ls.parameters(new), new_history["loss"]))
