"""`ls.jit` in code that was written for `nnx.jit`."""

import jax.numpy as jnp
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, inputs, linear


def repeat(model, x, times=1):
    for _ in range(times):
        x = model(x)
    return x


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 2},
        {"static_argnums": [-1]},
        {"static_argnums": (2,), "static_argnames": None, "donate_argnums": 1},
        {"static_argnames": "times", "static_argnums": None, "donate_argnames": ("model", "x")},
    ],
)
def test_static_and_donated_arguments_are_taken_as_nnx_takes_them(options):
    model, x = linear(), inputs()
    for function in (ls.jit(repeat, **options), ls.jit(**options)(repeat)):
        assert_close([function(model, x, times) for times in (1, 3)], [model(x), model(model(model(x)))])


def test_an_argument_that_is_static_by_position_may_be_a_keyword_or_one_of_many():
    model, x = linear(), inputs()
    assert_close(ls.jit(repeat, static_argnums=2)(model, x, times=2), model(model(x)))
    assert ls.jit(lambda *sizes: jnp.ones(sizes[1]) * sizes[0], static_argnums=1)(2.0, 3).tolist() == [2] * 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"static_argnums": 3},
            ls.BadValueError,
            r"has \[3\], but the function takes \['model', 'x', 'times'\]",
        ),
        ({"static_argnums": "times"}, ls.BadTypeError, "takes a position"),
        ({"in_shardings": None}, ls.BadTypeError, r"no in_shardings.*jax\.device_put"),
        ({"out_shardings": None}, ls.BadTypeError, "with_sharding_constraint"),
        ({"keep_unused": True}, ls.BadTypeError, "no option keep_unused. Leave it out"),
    ],
)
def test_other_options_are_refused_with_the_way_on(options, error, message):
    with pytest.raises(error, match=message):
        ls.jit(repeat, **options)


def test_cached_partial_is_refused_before_anything_changes_and_flax_goes_on():
    def raise_bias(model):
        model.bias[...] += 1

    model = linear()
    with pytest.raises(ls.UsageError, match=r"ls\.hold"):
        nnx.cached_partial(ls.jit(raise_bias), model)()
    assert_close(model, linear())

    def prepare_and_step(model, x):
        return nnx.jit(repeat)(model, ls.jit(jnp.sin)(x))

    assert_close(nnx.cached_partial(prepare_and_step, model)(inputs()), model(jnp.sin(inputs())))


def test_a_number_that_should_be_static_is_told_the_way():
    with pytest.raises(TypeError, match="static_argnums does not list"):
        ls.jit(repeat)(linear(), inputs(), 2)
