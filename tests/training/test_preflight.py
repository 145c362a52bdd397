"""A run that would train nothing, or not as it was meant to, is refused. Innocent ones pass."""

import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, blocks, inputs, linear, square
from tests.training.totals import SGD, Total, adding, numbered

DATA = (inputs(6, 4),)


def normed(dropout=0.5):
    return ls.mlp([4, 4, 4], norm=nnx.BatchNorm, dropout=dropout, rngs=nnx.Rngs(0))


def test_a_model_in_eval_mode_is_refused_unless_that_is_meant():
    model = normed()
    model.eval()
    before = arrays(model)
    with pytest.raises(ls.UsageError, match=r"eval mode, so '1' \(BatchNorm\).*allow_eval=True"):
        ls.fit(model, square, DATA, SGD)
    assert_same_bits(arrays(model), before)
    kernel = model[0].kernel[...]
    ls.fit(model, square, DATA, SGD, allow_eval=True)
    assert (model[0].kernel[...] != kernel).any()
    assert not model[1].mean[...].any()


def test_a_callback_that_leaves_eval_mode_on_is_refused_before_the_next_step():
    callbacks = [lambda epoch, model, history: model.eval()]
    ls.fit(normed(), square, DATA, SGD, callbacks=callbacks)
    with pytest.raises(ls.UsageError, match="in a callback") as raised:
        ls.fit(normed(), square, DATA, SGD, epochs=3, callbacks=callbacks)
    assert len(raised.value.history["loss"]) == 1


def test_batch_norm_in_eval_mode_on_purpose_and_a_frozen_part_in_eval_mode_train():
    model = normed()
    model[1].eval()
    ls.fit(model, square, DATA, SGD)
    assert not model[1].mean[...].any()
    body = blocks(1, dropout=0.5)
    body.eval()
    ls.freeze(body)
    assert len(ls.fit(ls.Sequential(body, linear()), square, DATA, SGD)["loss"]) == 1


def test_a_model_without_a_parameter_to_train_is_refused():
    model = linear()
    ls.freeze(model)
    with pytest.raises(ls.UsageError, match="is frozen, so nothing would train"):
        ls.fit(model, square, DATA, SGD)
    with pytest.raises(ls.UsageError, match="no parameters"):
        ls.fit(ls.Sequential(nnx.relu), square, DATA, SGD)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"unused": "zero"}])
@pytest.mark.parametrize("kind", [list, iter])
def test_a_loss_that_uses_nothing_of_the_optimizers_is_refused(options, kind):
    model = ls.Switch({"a": linear(), "b": linear()})
    optimizer = ls.Optimizer(model["b"], optax.sgd(0.1), **options)
    by_task = lambda model, x, task: (model(x, index=task) ** 2).mean()  # noqa: E731
    before = arrays(model)
    with pytest.raises(ls.BadValueError, match="uses none of the parameters"):
        ls.fit(model, by_task, kind([(inputs(), "a")] * 2), optimizer)
    assert_same_bits(arrays(model), before)
    history = ls.fit(model, by_task, kind([(inputs(), "a"), (inputs(), "b")]), optimizer)
    assert list(history) == ["loss"]
    assert (model["b"].kernel[...] != linear().kernel[...]).any()


def test_a_constant_loss_is_refused_also_when_its_trace_is_known():
    model, constant = linear(), lambda model, x: x.sum()
    optimizer = ls.Optimizer(model, SGD)
    for _ in range(2):
        with pytest.raises(ls.BadValueError, match="uses none of the parameters") as raised:
            ls.fit(model, constant, DATA, optimizer)
        assert not len(raised.value.history["loss"])


@pytest.mark.parametrize("kind", [list, iter])
def test_fewer_batches_than_accumulate_are_refused(kind):
    model = Total()
    with pytest.raises(ls.BadValueError, match="3 batches, but accumulate=4"):
        ls.fit(model, adding, kind(numbered(range(3))), ls.Optimizer(model, SGD, accumulate=4))


def test_a_short_call_in_a_longer_training_waits_for_the_next():
    model, data = Total(), (np.ones(8),)
    optimizer = ls.Optimizer(model, SGD, accumulate=4)
    for steps, weight in [(4, 1), (1, 1), (3, 2)]:
        ls.fit(model, adding, data, optimizer, steps=steps, batch_size=1)
        assert model.weight[...] == weight


def test_dropout_after_frozen_layers_may_be_off_and_after_trained_ones_not():
    model = ls.mlp([4, 4, 4, 4], dropout=0.5, rngs=nnx.Rngs(0))
    model.eval()
    ls.freeze(model[0])
    with pytest.raises(ls.UsageError, match="eval mode, so '5'"):
        ls.fit(model, square, DATA, SGD)
    ls.freeze(model[:-1])
    assert len(ls.fit(model, square, DATA, SGD)["loss"]) == 1


def test_a_loss_that_turns_dropout_on_by_a_keyword_trains_with_it():
    def trained(is_evaluating, **keywords):
        model = blocks(1, dropout=0.5)[0]
        if is_evaluating:
            model.eval()
        loss_fn = lambda model, x: (model.dropout(model.linear(x), **keywords) ** 2).mean()  # noqa: E731
        return dict(ls.fit(model, loss_fn, DATA, optax.sgd(0.1), epochs=2))

    assert_same_bits(trained(True, deterministic=False), trained(False))


@pytest.mark.parametrize("extend", [lambda m, head: m + [head], lambda m, head: ls.Sequential(*m, head)])  # noqa: RUF005
def test_a_head_that_the_optimizer_has_never_seen_is_refused_until_sync(extend):
    old, head = blocks(2), linear(5)
    optimizer = ls.Optimizer(old, optax.sgd(0.1))
    model = extend(old, head)
    with pytest.raises(ls.StructureError, match=r"'2/bias' would never train.*optimizer\.sync\(model\)"):
        ls.fit(model, square, DATA, optimizer)
    with pytest.raises(ls.StructureError, match="would never train"):
        optimizer.update(model, ls.grad(square)(model, *DATA))
    optimizer.sync(model)
    ls.fit(model, square, DATA, optimizer)
    assert (head.kernel[...] != linear(5).kernel[...]).any()


@pytest.mark.parametrize("part", ["submodule", "slice", "own optimizer", "frozen"])
def test_an_optimizer_for_a_part_leaves_the_rest_alone(part):
    body, head = blocks(2), linear(5)
    model = ls.Sequential(body, head) if part == "submodule" else ls.Sequential(*body, head)
    optimizers = [ls.Optimizer(model[:2] if part == "slice" else body, optax.sgd(0.1))]
    if part == "own optimizer":
        optimizers.append(ls.Optimizer(head, SGD))
    if part == "frozen":
        ls.freeze(head)
    history = ls.fit(model, square, DATA, optimizers[0], epochs=2)
    assert history["loss"][1] < history["loss"][0]
    assert_same_bits(arrays(head), arrays(linear(5)))
