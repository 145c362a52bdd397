"""The laws of the three edits, on each kind of model."""

import jax
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.resizing.models import CASES, built, contents

every_case = pytest.mark.parametrize("name", CASES)
EXACT = [name for name, case in CASES.items() if case.is_exact]


def sizes(model):
    modules = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    return {
        (path, name): value
        for path, module in modules
        for name, value in vars(module).items()
        if type(value) in (int, tuple) and name[0] != "_"
    }


def shapes(model):
    return [np.shape(leaf) for leaf in jax.tree.leaves(model)]


@every_case
def test_a_permutation_keeps_the_function(name):
    case, model = CASES[name], built(name)
    before, old = case.output(model), jax.tree.leaves(model)
    units = case.units(model)
    units.keep([2, 0, 3, 1])
    assert len(units) == 4
    assert any(new is not leaf for new, leaf in zip(jax.tree.leaves(model), old, strict=True))
    np.testing.assert_allclose(case.output(model), before, atol=1e-5)


@every_case
def test_an_edited_model_has_the_sizes_of_a_new_one(name):
    case, model = CASES[name], built(name)
    units = case.units(model)
    units.keep([3, 1])
    assert (sizes(model), shapes(model)) == (sizes(built(name, 2)), shapes(built(name, 2)))
    units.keep([1])
    units.grow(4, rngs=nnx.Rngs(0), exact=case.is_exact)
    assert (sizes(model), shapes(model)) == (sizes(built(name, 5)), shapes(built(name, 5)))


@pytest.mark.parametrize("name", EXACT)
def test_growing_keeps_the_function_and_a_reset_equals_pruning(name):
    case, model = CASES[name], built(name)
    before, pruned = case.output(model), nnx.clone(model)
    units = case.units(model)
    units.grow(2, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(case.output(model), before, atol=1e-5)
    units.reset([0, 2], rngs=nnx.Rngs(1))
    case.units(pruned).keep([1, 3])
    assert not np.allclose(case.output(pruned), before, atol=1e-3)
    np.testing.assert_allclose(case.output(model), case.output(pruned), atol=1e-5)


@every_case
def test_new_units_get_a_gradient(name):
    case, model = CASES[name], built(name)
    units = case.units(model)
    units.grow(2, rngs=nnx.Rngs(0), exact=case.is_exact)
    assert units.norms()[4:].tolist() == [0, 0]
    gradient = nnx.jit(nnx.grad(lambda m: (m(case.input(), **dict(case.kwargs)) ** 2).mean()))(model)
    nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(model, nnx.Param), gradient))
    assert (units.norms()[4:] > 1e-7).all()


@every_case
def test_finding_units_in_training_mode_changes_nothing(name):
    model = built(name)
    paths = CASES[name].units(model).paths
    model.train()
    before = contents(model)
    assert CASES[name].units(model).paths == paths
    assert contents(model) == before


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("layer norm", r"'reduce_sum' in layer '1' \(LayerNorm\)"),
        ("rms norm", r"'reduce_sum' in layer '1' \(RMSNorm\)"),
        ("softmax", r"'reduce_max' in layer '1' \(softmax\)"),
    ],
)
def test_fresh_units_that_would_change_the_output_need_exact_false(name, operation):
    model, rngs = built(name), nnx.Rngs(0)
    units, before = CASES[name].units(model), contents(model)
    for edit in (units.grow, units.reset):
        with pytest.raises(ls.StructureError, match=f"{operation}.*exact=False"):
            edit(1, rngs=rngs)
    assert contents(model) == before
    units.reset(1, rngs=rngs, exact=False)
    assert not model[2].kernel[1].any()


@pytest.mark.parametrize("name", ["batch norm, dropout", "heads", "depthwise", "transposed", "embedding"])
def test_an_edited_model_loads_into_a_new_one(name, tmp_path):
    case, model = CASES[name], built(name)
    case.units(model).keep([3, 0, 1])
    ls.save(tmp_path / "model.safetensors", model)
    new = built(name, 3)
    ls.load(tmp_path / "model.safetensors", into=new)
    np.testing.assert_array_equal(case.output(new), case.output(model))
