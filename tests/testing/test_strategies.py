import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from layerseq import testing
from tests.helpers import assert_same_bits, square


def test_a_failure_shrinks_to_the_faulty_layer():
    faulty = jnp.cosh
    strategy = testing.sequentials(
        lambda width, rngs: nnx.Linear(width, width, rngs=rngs), lambda width, rngs: faulty
    )
    model, _ = hypothesis.find(strategy, lambda pair: faulty in pair[0])
    assert list(model) == [faulty]


@pytest.mark.parametrize(
    "condition",
    [
        lambda model, x: len(model) == 0,
        lambda model, x: len(model) == 40,
        lambda model, x: any(isinstance(layer, ls.Residual) for layer in model),
        lambda model, x: any(isinstance(layer, nnx.Linear) and model.count(layer) > 1 for layer in model),
        lambda model, x: any(
            isinstance(layer, ls.Parallel) and ls.grad(square)(layer, x).unused for layer in model[:2]
        ),
    ],
    ids=["empty", "deep", "nested", "tied", "unused"],
)
def test_the_strategy_reaches(condition):
    first_found = settings(phases=[hypothesis.Phase.generate], max_examples=500)
    assert condition(
        *hypothesis.find(testing.sequentials(max_layers=40), lambda p: condition(*p), settings=first_found)
    )


def test_a_failure_prints_every_layer():
    @given(testing.sequentials(lambda width, rngs: jnp.sin, lambda width, rngs: jnp.cosh, max_layers=4))
    def fails(case):
        assert not any(isinstance(layer, ls.Residual) and jnp.cosh in layer for layer in case[0])

    with pytest.raises(AssertionError) as raised:
        fails()
    assert "model: Sequential 0: Residual 0: cosh x: float32[3, 2]" in " ".join(
        " ".join(raised.value.__notes__).split()
    )


def test_a_generated_model_comes_back_from_a_file(tmp_path):
    model, x = hypothesis.find(
        testing.sequentials(), lambda case: any(isinstance(layer, ls.Parallel) for layer in case[0])
    )
    ls.save(tmp_path / "model", model)
    assert_same_bits(ls.load(tmp_path / "model")(x), model(x))


def conv(width, rngs, *, shape, dtype):
    if len(shape) == 4:
        return nnx.Conv(width, width + 1, (2, 2), 2, param_dtype=dtype, rngs=rngs)


def dense(width, rngs, *, dtype):
    return nnx.Linear(width, 3, param_dtype=dtype, rngs=rngs)


IMAGES = st.sampled_from([(2, 4, 4, 1), (1, 3, 2, 2)])


@settings(max_examples=12)
@given(
    testing.sequentials(
        conv, dense, lambda width, rngs: ls.flatten, shape=IMAGES, dtype=jnp.bfloat16, min_layers=2
    )
)
def test_layers_that_change_the_shape_fit_together(case):
    model, x = case
    y = nnx.eval_shape(lambda model: model(x), model)
    assert (len(model) >= 2, x.ndim, y.dtype, y.shape[0]) == (True, 4, jnp.bfloat16, len(x))


def test_integers_can_be_embedded():
    def embed(width, rngs, *, dtype):
        return nnx.Embed(width, 2, rngs=rngs) if dtype == jnp.int32 else nnx.Linear(width, width, rngs=rngs)

    model, x = hypothesis.find(
        testing.sequentials(embed, shape=(2, 5), dtype=int), lambda case: len(case[0]) == 2
    )
    assert np.isfinite(model(x)).all()
    assert model(x).shape == (2, 5, 2)


def test_hypothesis_finds_the_zero_row_that_breaks_a_normalisation():
    tried = []

    @settings(max_examples=20)
    @given(testing.inputs((3, 4)))
    def holds(x):
        tried.append(x)
        testing.check_gradients(lambda h: h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6), x)

    with pytest.raises(AssertionError, match="not finite"):
        holds()
    assert (tried[-1] == 0).all(-1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: abs(x).max() > 1e3,
        lambda x: 0 < abs(x).max() < 1e-15,
        lambda x: x[0].all() and len(set(x[0].tolist())) == 3,
        lambda x: x.all() and (x[0] == x[1]).all(),
    ],
    ids=["large", "tiny", "a tie", "equal rows"],
)
def test_inputs_reach(condition):
    first_found = settings(phases=[hypothesis.Phase.generate], max_examples=500)
    assert condition(hypothesis.find(testing.inputs((2, 4)), condition, settings=first_found))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.float64, jnp.complex64, jnp.uint8, bool])
@settings(max_examples=30)
@given(data=st.data(), shape=st.sampled_from([(), (0, 2), (3,), (2, 1, 2)]))
def test_inputs_are_finite_in_any_shape_and_dtype(dtype, data, shape):
    x = data.draw(testing.inputs(shape, dtype))
    assert (x.shape, x.dtype) == (shape, jax.dtypes.canonicalize_dtype(dtype))
    assert np.isfinite(np.asarray(x).astype(complex)).all()
