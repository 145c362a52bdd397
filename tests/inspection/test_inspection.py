import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import Siblings, arrays, assert_same_bits, blocks, inputs, linear, square


def branching():
    shared = linear(0)
    branches = ls.Parallel(linear(1, 4, 2), jnp.sin, merge=ls.concat())
    return Siblings(
        ls.Sequential({"in": shared, "act": nnx.relu, "again": shared, "split": branches}), linear(2)
    )


def test_summary_lists_every_layer():
    model = branching()
    ls.freeze(model.net_a["split"])
    summary = ls.summary(model, np.ones((5, 4)))
    assert [
        (row.path, row.type, row.shape, row.parameters, row.frozen, row.tied) for row in summary.rows
    ] == [
        ("net_a", "Sequential", (5, 6), 30, False, True),
        ("net_a/in", "Linear", (5, 4), 20, False, True),
        ("net_a/act", "relu", (5, 4), 0, False, False),
        ("net_a/again", "Linear", (5, 4), 20, False, True),
        ("net_a/split", "Parallel", (5, 6), 10, True, False),
        ("net_a/split/0", "Linear", (5, 2), 10, True, False),
        ("net_a/split/1", "sin", (5, 4), 0, False, False),
        ("net_a/split/merge", "concat", (5, 6), 0, False, False),
        ("net_b", "Linear", None, 20, False, False),
    ]
    assert summary.total == 50


def test_summary_uses_shapes_only_and_changes_nothing():
    model = blocks(3, dropout=0.5, norm=nnx.BatchNorm, remat="sqrt")
    before, types = arrays(model), [type(node) for _, node in nnx.iter_graph(model)]
    assert ls.summary(model, jax.ShapeDtypeStruct((10**9, 4), jnp.float32)).rows[-1].shape == (10**9, 4)
    assert_same_bits(model, before)
    assert [type(node) for _, node in nnx.iter_graph(model)] == types


def test_summary_routes_keywords_and_sees_inside_a_switch_and_a_flow():
    chain = ls.flows.Inverse(ls.Sequential(ls.flows.Affine(4)))
    model = ls.Sequential(ls.Switch(linear(), lambda x, scale: x * scale), nnx.Dropout(0.5), chain)
    rows = ls.summary(model, inputs(), index=jnp.array(1), scale=2, deterministic=True).rows
    assert [row.path for row in rows if row.output] == ["0", "0/0", "0/1", "1", "2"]


def test_like_runs_fold_and_the_table_fits_80_columns():
    model = ls.Sequential(
        {
            "a long name " * 6: linear(),
            "body": blocks(200, dropout=0.1),
            "mlp": ls.mlp([4] * 30, rngs=nnx.Rngs(0)),
        }
    )
    text = str(ls.summary(model, inputs(), tangent=ls.zero_tangent(model)))
    assert "body/0..199" in text
    assert "Block x200" in text
    assert len(text.splitlines()) < 25
    assert max(map(len, text.splitlines())) <= 80


def test_names_stay_text():
    summary = ls.summary(ls.Sequential({"<b>[red]x\x1b:dog:": linear()}), inputs())
    assert "<b>[red]x\\x1b:dog:" in str(summary)
    assert "&lt;b&gt;[red]x" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()


def test_summary_of_a_tangent():
    model = branching()
    tangent = ls.grad(square)(model, inputs())
    rows = {row.path: row for row in ls.summary(model, inputs(), tangent=tangent).rows}
    np.testing.assert_allclose(rows["net_a"].gradient_norm, tangent.norm(), 1e-5)
    assert (rows["net_a"].unused, rows["net_b"].unused, rows["net_a/act"].unused) == (False, True, None)
    spoilt = ls.summary(model, inputs(), tangent=dict(tangent) | {"net_b/bias": np.full(4, np.nan)})
    assert [row.path for row in spoilt.rows if row.finite is False] == ["net_b"]
    assert "FINITE" in str(spoilt)


def test_first_nonfinite():
    model = Siblings(ls.Sequential({"body": blocks(6, dropout=0.1), "head": linear()}), None)
    before = arrays(model)
    assert ls.first_nonfinite(model, inputs()) is None
    assert_same_bits(model, before)
    model.net_a["body"][4].linear.bias[0] = np.inf
    assert ls.first_nonfinite(model, inputs()) == "net_a/body/4/linear"
    model.net_a["body"].insert(2, ls.Parallel(jnp.cos, jnp.log, merge=ls.add))
    assert ls.first_nonfinite(model, inputs().astype(jnp.bfloat16)) == "net_a/body/2/1"


def test_explain_lists_packed_runs_at_any_nesting():
    model = Siblings(ls.Sequential(linear(), blocks(6, remat="sqrt"), ls.Residual(list(blocks(5)))), None)
    rows = ls.explain(model, inputs()).rows
    assert [(row.path, row.start, row.stop, row.packed) for row in rows] == [
        ("net_a/1", 0, 6, True),
        ("net_a/2", 0, 5, True),
    ]
    assert "6 x (Block)" in str(ls.explain(model, inputs()))


def with_other_activation():
    model = blocks(4)
    model[1].activation, model[2].activation = jnp.sin, jnp.cos
    return model


@pytest.mark.parametrize(
    ("make", "reason", "fix"),
    [
        (lambda: blocks(3), "fewer than 4 repeats", "pack=True"),
        (lambda: blocks(8, pack=False), "pack=False", "auto"),
        (
            with_other_activation,
            "layers 0 and 1 first differ in '0': tanh of float32[5, 4] against sin",
            "numbers",
        ),
        (lambda: ls.Sequential([lambda x: jnp.tile(x, 2)] * 6), "the carry keeps changing", "fixed shape"),
    ],
)
def test_explain_gives_the_reason_and_the_fix(make, reason, fix):
    (row,) = ls.explain(make(), inputs()).rows
    assert not row.packed
    assert reason in row.reason
    assert fix in row.fix
