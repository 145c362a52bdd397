"""Off the CPU, a step in `ls.hold` returns before its result is ready, and a failure loses nothing."""

import jax
import optax
import pytest

import layerseq as ls
from tests.helpers import arrays, assert_close, blocks, inputs, linear, moments, square, train_step

STEP = ls.jit(train_step)


@pytest.fixture(autouse=True)
def _off_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def pair():
    model = ls.Sequential(blocks(4), ls.Switch({"a": linear(0), "b": linear(1)}))
    return model, ls.Optimizer(model, optax.adam(0.01, eps=1e-3))


def assert_has_taken(indices, model, optimizer):
    twin, plain = pair()
    for index in indices:
        STEP(twin, plain, inputs(), index=index)
    assert_close((arrays(model), moments(optimizer, model)), (arrays(twin), moments(plain, twin)))


@pytest.fixture
def device(monkeypatch):
    """Notes which arrays were waited for, and fails the wait for those in `broken`."""

    class Device:
        waited, broken = [], []

    def wait(tree, wait=jax.block_until_ready):
        leaves = jax.tree.leaves(tree)
        Device.waited += leaves
        if any(leaf is bad for leaf in leaves for bad in Device.broken):
            raise MemoryError("on the device")
        return wait(tree)

    monkeypatch.setattr(jax, "block_until_ready", wait)
    return Device


@pytest.mark.parametrize("is_large", [False, True])
def test_just_one_call_is_in_flight(device, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    model, losses = blocks(4), []
    optimizer = ls.Optimizer(model, optax.sgd(0.1))
    waited = lambda: [any(loss is leaf for leaf in device.waited) for loss in losses]  # noqa: E731
    with ls.hold(model, optimizer):
        for count in range(3):
            losses.append(STEP(model, optimizer, inputs()))
            assert waited() == [True] * count + [False]
    assert all(waited())


LATER = {
    "the end": lambda model, optimizer: None,
    "a step": lambda model, optimizer: STEP(model, optimizer, inputs(), index="a"),
    "a reading call": lambda model, optimizer: ls.jit(square)(model, inputs(), index="a"),
    "the step count": lambda model, optimizer: optimizer.step,
    "fit": lambda model, optimizer: ls.fit(model, lambda m, x: square(m, x, index=0), (inputs(),), optimizer),
}


@pytest.mark.parametrize("later", LATER)
def test_a_failure_comes_later_and_leaves_the_last_good_step(device, later):
    (model, optimizer), reached = pair(), []
    with pytest.raises(MemoryError), ls.hold(model, optimizer):
        STEP(model, optimizer, inputs(), index="b")
        device.broken.append(STEP(model, optimizer, inputs(), index="a"))
        reached.append("the failing step")
        LATER[later](model, optimizer)
        reached.append("the end")
    assert reached == ["the failing step"] + ["the end"] * (later == "the end")
    assert_has_taken([1], model, optimizer)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_bad_index_fails_at_once_and_training_goes_on(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    model, optimizer = pair()
    with ls.hold(model, optimizer):
        STEP(model, optimizer, inputs(), index=1)
        with pytest.raises(IndexError, match="index 7"):
            STEP(model, optimizer, inputs(), index=7)
        STEP(model, optimizer, inputs(), index=0)
    assert_has_taken([1, 0], model, optimizer)


def test_training_goes_on_after_a_failure_on_the_device_is_caught(device):
    model, optimizer = pair()
    with ls.hold(model, optimizer):
        device.broken.append(STEP(model, optimizer, inputs(), index="b"))
        with pytest.raises(MemoryError):
            STEP(model, optimizer, inputs(), index="b")
        STEP(model, optimizer, inputs(), index="a")
    assert_has_taken([0], model, optimizer)


def test_a_step_that_changes_what_is_not_held_is_waited_for(device):
    model, optimizer = pair()
    with ls.hold(model):
        loss = STEP(model, optimizer, inputs(), index="a")
        assert any(loss is leaf for leaf in device.waited)
