import inspect
import pydoc

import pytest
from flax import nnx

import layerseq as ls


def test_print_shows_sizes_and_rates():
    rngs = nnx.Rngs(0)
    model = ls.Sequential(
        nnx.Embed(10, 4, rngs=rngs),
        nnx.Conv(4, 8, (3, 3), 2, rngs=rngs),
        nnx.MultiHeadAttention(2, 8, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
    )
    assert [line.strip() for line in str(model).splitlines()[1:-1]] == [
        "0: Embed(10 -> 4)",
        "1: Conv(4 -> 8, 3x3, stride 2)",
        "2: MultiHeadAttention(8 -> 8, 2 heads)",
        "3: Dropout(0.25)",
    ]


@pytest.mark.parametrize(
    ("cls", "name"),
    [(ls.Optimizer, "accumulate"), (ls.Sequential, "remat"), (ls.Parallel, "merge"), (ls.DropPath, "rate")],
)
def test_a_class_shows_its_own_arguments(cls, name):
    assert name in inspect.signature(cls).parameters
    heading, _, _ = pydoc.plain(pydoc.render_doc(cls)).partition(inspect.getdoc(cls).splitlines()[0])
    assert f"{name}: " in heading


def test_a_layer_shows_those_of_its_call():
    assert list(inspect.signature(ls.Sequential()).parameters) == ["x", "kwargs"]
