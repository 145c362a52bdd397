"""A pass that raises is left out. The step then gives the same results, with one warning about speed."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, mlir

import layerseq as ls
from tests.helpers import arrays, assert_close, blocks, inputs, linear, square, train_step

X = inputs(6, 4)
TX = optax.sgd(0.1, momentum=0.5)


def by_plain_nnx(model, loss_fn, batches):
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    for x in batches:
        optimizer.update(model, nnx.grad(loss_fn)(model, x))
    return arrays(model)


def broken(*args, **kwargs):
    raise NotImplementedError("a fault in a pass")


PASSES = {
    "rolling.planner.Planner.plan": "pack its layers",
    "rolling.remat.scan": "pack its layers",
    "runtime.numbers.lifted": "make its floats an argument",
    "runtime.program.key_for": "share its program",
}


@pytest.mark.parametrize("way", ["fit", "jit", "predict"])
@pytest.mark.parametrize("place", PASSES)
def test_a_step_runs_without_a_pass_that_raises(place, way, monkeypatch):
    model, twin = (blocks(4, dropout=0.2, remat="layer") for _ in range(2))
    optimizer, step = ls.Optimizer(model, TX), ls.jit(train_step)
    monkeypatch.setattr(f"layerseq.compiler.{place}", broken)
    with pytest.warns(RuntimeWarning, match=f"slower.*{PASSES[place]}.*a fault in a pass") as warned:
        if way == "fit":
            ls.fit(model, square, (X,), optimizer, batch_size=4, shuffle=False, validation=(X,))
        elif way == "jit":
            step(model, optimizer, X[:4]), step(model, optimizer, X[4:])
        else:
            outputs = ls.predict(model, X, batch_size=4)
    assert len(warned) == 1
    if way == "predict":
        twin.eval()
        assert_close(outputs, twin(X))
    else:
        assert_close(model, by_plain_nnx(twin, square, [X[:4], X[4:]]))


def test_effects_happen_once_when_the_backward_pass_of_a_scan_fails(monkeypatch):
    seen, log = [], []

    def loss_fn(model, x):
        log.append("traced")
        jax.debug.callback(seen.append, x.sum())
        return square(model, x)

    scan = jax.lax.scan
    without_derivative = jax.custom_vjp(lambda x: x)
    without_derivative.defvjp(lambda x: (x, None), broken)
    monkeypatch.setattr(jax.lax, "scan", lambda *args, **kwargs: without_derivative(scan(*args, **kwargs)))
    with pytest.warns(RuntimeWarning, match="pack its layers"):
        tangent = ls.jit(ls.grad(loss_fn))(blocks(4), X)
    jax.effects_barrier()
    assert (len(seen), len(log)) == (1, 1)
    assert_close(list(tangent.values()), arrays(nnx.grad(square)(blocks(4), X)))


def test_an_error_of_the_users_own_comes_with_no_warning():
    def loss_fn(model, x):
        return jax.lax.while_loop(lambda loss: loss > 1, lambda loss: loss / 2, square(model, x))

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
            ls.fit(blocks(4), loss_fn, (X,), TX)
    assert not warned


def doubling(effects):
    """A primitive with these effects, and with no rule for `vmap`."""
    primitive = Primitive("doubling")
    primitive.def_impl(lambda x: 2 * x)
    primitive.def_effectful_abstract_eval(lambda x: (x, effects))
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    ad.defjvp(primitive, lambda tangent, x: 2 * tangent)
    return primitive.bind


class OutsideLoops(Effect):
    """JAX lets a new kind of effect into no loop."""


def test_fit_takes_single_steps_with_a_primitive_that_no_loop_may_hold():
    mlir.lowerable_effects.add_type(OutsideLoops)
    double = doubling({OutsideLoops()})
    model = linear()
    with pytest.warns(RuntimeWarning, match="many steps in one call") as warned:
        history = ls.fit(
            model, lambda model, x: double(square(model, x)), (X,), TX, epochs=3, validation=(X,)
        )
    assert len(warned) == 1
    assert_close(model, by_plain_nnx(linear(), lambda model, x: 2 * square(model, x), [X] * 3))
    assert np.isclose(history["val_loss"][-1], 2 * jnp.mean(model(X) ** 2))


def test_an_ensemble_takes_single_steps_with_a_primitive_that_has_no_rule_for_vmap():
    double, models = doubling(set()), [linear(0), linear(1)]
    with pytest.warns(RuntimeWarning, match="many steps in one call"):
        ls.fit_ensemble(models, lambda model, x: double(square(model, x)), (X,), TX, epochs=2)
    assert_close(models[1], by_plain_nnx(linear(1), lambda model, x: 2 * square(model, x), [X] * 2))


@pytest.mark.parametrize("place", ["rolling.remat.scan", "runtime.numbers.lifted"])
def test_an_exception_from_a_signal_is_not_taken_for_the_fault_of_a_pass(place, monkeypatch):
    def time_out(*args):
        monkeypatch.undo()
        raise TimeoutError

    monkeypatch.setattr(f"layerseq.compiler.{place}", time_out)
    with pytest.raises(TimeoutError):
        ls.jit(ls.grad(square))(blocks(4), X)


def test_a_pass_that_changes_the_shape_of_a_result_is_left_out(monkeypatch):
    def summed(jaxpr):
        def function(*arrays):
            return [output.sum() for output in jax.extend.core.jaxpr_as_fun(jaxpr)(*arrays)]

        return jax.make_jaxpr(function)(*jaxpr.in_avals), ()

    monkeypatch.setattr("layerseq.compiler.runtime.numbers.lifted", summed)
    with pytest.warns(RuntimeWarning, match="changed the shape or dtype"):
        assert_close(ls.jit(lambda x: x * x)(X), X * X)
