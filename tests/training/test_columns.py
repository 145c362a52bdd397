"""The columns of frames are matched by name."""

import gc
import weakref
from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import assert_close, assert_same_bits, inputs, linear, square

X = np.asarray(inputs(6, 4))
FRAME = pandas.DataFrame(X, columns=list("abcd"))
MIXED = FRAME[list("cadb")]
OTHER = pandas.DataFrame(X, columns=list("wxyz"))


def trained(data, loss=square, model=None, **options):
    model = model or linear()
    ls.fit(model, loss, data, optax.sgd(0.1), **options)
    return model


@pytest.mark.parametrize("frame", [FRAME, pandas.DataFrame(X)], ids=["names", "default labels"])
def test_predict_evaluate_and_a_later_fit_match_by_name(frame):
    model, mixed = trained((frame,)), frame.iloc[:, [2, 0, 3, 1]]
    assert_close(ls.predict(model, mixed), model(X))
    np.testing.assert_allclose(ls.evaluate(model, square, [(mixed,)])["loss"], square(model, X), 1e-5)
    assert_same_bits(trained((mixed,), model=model), trained((X,), epochs=2))


@pytest.mark.parametrize("train", [lambda f: (f,), lambda f: [(f,)], lambda f: iter([(f,)])])
@pytest.mark.parametrize("validation", [(MIXED,), [(MIXED,)]])
def test_validation_follows_the_training_data(train, validation):
    model = linear()
    history = ls.fit(model, square, train(FRAME), optax.sgd(0.1), validation=validation)
    assert_same_bits(model, trained([(X,)]))
    np.testing.assert_allclose(history["val_loss"], [square(model, X)], 1e-5)


def test_batches_follow_the_first_and_a_frame_may_leave_its_dict():
    model = trained([{"x": FRAME}, {"x": MIXED}], lambda model, batch: square(model, batch["x"]))
    assert_close(model, trained([(X,), (X,)]))
    assert_close(ls.predict(model, MIXED), model(X))


def test_each_member_remembers():
    models = [linear(0), linear(1)]
    ls.fit_ensemble(models, square, (FRAME,), optax.sgd(0.1))
    assert_close(ls.predict(models[1], MIXED), models[1](X))
    with pytest.raises(ls.BadValueError, match="different orders"):
        ls.fit_ensemble([models[0], trained((MIXED,))], square, (FRAME,), optax.sgd(0.1))


def test_other_columns_are_refused_but_may_be_trained_on():
    model = trained((FRAME,))
    with pytest.raises(ls.BadValueError, match=r"Missing: \['d'\]. Unknown: \['e'\]"):
        ls.predict(model, FRAME.rename(columns={"d": "e"}))
    with pytest.raises(ls.BadValueError, match=r"Unknown: \['e'\]"):
        trained((MIXED.rename(columns={"d": "e"}),), model=model)
    assert_close(ls.predict(model, pandas.DataFrame(X)), model(X))
    trained((OTHER,), model=model)
    assert_close(ls.predict(model, OTHER[list("zyxw")]), model(X))


def test_a_failed_fit_changes_nothing():
    model = trained((FRAME,))
    with pytest.raises(ls.BadValueError, match="Missing"):
        trained([(OTHER,), (FRAME,)], model=model)
    with pytest.raises(ls.DivergenceError):
        trained((OTHER * np.nan,), model=model)
    assert_close(ls.predict(model, MIXED), trained((X,))(X))


@pytest.mark.parametrize("root", [lambda layer: layer, ls.Sequential])
def test_the_names_go_into_files_and_copies(root, tmp_path):
    model = root(linear())
    optimizer = ls.Optimizer(model, optax.sgd(0.1), ema=0.0)
    ls.fit(model, square, (FRAME,), optimizer)
    ls.save(tmp_path / "model", model)
    loaded = [ls.load(tmp_path / "model", into=into) for into in (None, root(linear(1)))]
    copies = [nnx.clone(model), optimizer.averaged(model), deepcopy(model), jax.tree.map(jnp.copy, model)]
    for other in [*loaded, *copies]:
        assert_close(ls.predict(other, MIXED), model(X))
        assert_close(nnx.jit(square)(other, X), square(model, X))
    assert jax.tree.structure(loaded[0]) == jax.tree.structure(model)
    ls.save(tmp_path / "unnamed", root(linear()))
    assert_close(ls.predict(ls.load(tmp_path / "unnamed", into=model), OTHER), linear()(X))


def test_a_dict_of_modules_gets_no_further_item():
    model = trained((FRAME,), lambda model, x: square(model["net"], x), nnx.Dict(net=linear()))
    assert list(model) == ["net"]
    assert_close(ls.predict(model["net"], MIXED), model["net"](X))


def test_a_target_of_one_column_may_have_any_name_and_an_input_may_not():
    error = lambda model, x, y: ((model(x) - y) ** 2).mean()  # noqa: E731
    model = trained((FRAME[["a"]], FRAME[["b"]]), error, linear(0, 1, 1))
    loss = ls.evaluate(model, error, (FRAME[["a"]], OTHER[["x"]]))["loss"]
    np.testing.assert_allclose(loss, error(model, X[:, :1], X[:, 1:2]), 1e-5)
    with pytest.raises(ls.BadValueError, match=r"Missing: \['a'\]"):
        ls.predict(model, FRAME[["c"]])


def test_indexes_with_the_same_labels_in_another_order_are_refused():
    error = lambda model, x, y: ((model(x)[:, 0] - y) ** 2).mean()  # noqa: E731
    for data in [(FRAME, FRAME["a"][::-1]), [(FRAME[::-1], FRAME["a"])]]:
        with pytest.raises(ls.BadValueError, match="same index labels in another order"):
            trained(data, error)
    unrelated = FRAME["a"][::-1].set_axis(range(10, 16))
    assert_same_bits(
        ls.parameters(trained((FRAME[::-1], unrelated), error)),
        ls.parameters(trained((X[::-1], X[::-1, 0]), error)),
    )


def test_the_names_keep_no_model_alive():
    model = trained((FRAME,))
    reference = weakref.ref(model)
    del model
    gc.collect()
    gc.collect()  # The first drops the caches that refer to it.
    assert reference() is None


def test_a_model_that_begins_with_the_trained_one_knows_the_names():
    model = trained((FRAME,), model=ls.mlp([4, 4, 4], rngs=nnx.Rngs(0)))
    for other in [model[:-1], model + [jnp.tanh], ls.Sequential(*model, jnp.tanh), ls.Sequential(model)]:  # noqa: RUF005
        assert_close(ls.predict(other, MIXED), other(X))
    model[0] = linear(1)
    assert_close(ls.predict(model, MIXED), model(X))


def test_a_run_does_not_go_on_with_its_columns_in_another_order(tmp_path):
    trained((FRAME,), checkpoint=tmp_path / "run")
    with pytest.raises(ls.BadValueError, match=r"in the order \['a', 'b', 'c', 'd'\]"):
        trained((MIXED,), checkpoint=tmp_path / "run", epochs=2, resume="anyway")


def test_assign_takes_the_names_with_the_weights_of_the_first_layer(tmp_path):
    def build(inputs=4, outputs=2):
        return ls.mlp([inputs, 3, outputs], rngs=nnx.Rngs(0))

    source = trained((FRAME,), model=build(), checkpoint=tmp_path / "run")
    for given, under in (source, ""), (tmp_path / "run", "model"), (nnx.Dict(net=source), "net"):
        model = trained((MIXED,), model=build())
        ls.assign(model, given, under=under)
        assert_close(ls.predict(model, MIXED), source(X))
    other_head, other_input = build(outputs=5), build(inputs=2)
    for model in other_head, other_input:
        ls.assign(model, source, strict=False)
    assert_close(ls.predict(other_head, MIXED), other_head(X))
    assert_close(ls.predict(other_input, FRAME[["b", "a"]]), other_input(X[:, [1, 0]]))


def test_predict_takes_a_list_of_frames_as_batches():
    model = trained((FRAME,))
    assert_close(ls.predict(model, [MIXED[:3], FRAME[3:]]), model(X))
