"""After any exception, the model and the optimizer hold a completed step, and the history says which."""

import contextlib
import pkgutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls


class Gain(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.zeros(2))

    def __call__(self, x):
        return x + self.gain[...]


def build():
    """Each step of `total` lowers every weight by exactly 1."""
    model = ls.Sequential([Gain() for _ in range(4)])
    return model, ls.Optimizer(model, optax.chain(optax.sgd(1.0), optax.scale_by_schedule(lambda count: 1.0)))


def total(model, x):
    return model(jnp.zeros(2)).sum() + x.sum()


def steps_taken(model, optimizer):
    (count,) = jax.tree.leaves(optimizer)
    assert {float(value) for array in ls.parameters(model).values() for value in array} == {-float(count)}
    return int(count)


def train(way, loss, batches, model, optimizer):
    if way == "fit":
        return ls.fit(
            model,
            loss,
            batches,
            optimizer,
            **{"batch_size": 1, "shuffle": False} if type(batches) is tuple else {},
        )
    step = ls.jit(lambda model, optimizer, x: optimizer.update(model, ls.grad(loss)(model, x)))
    with ls.hold(model, optimizer) if way == "hold" else contextlib.nullcontext():
        for (x,) in zip(*batches, strict=True) if type(batches) is tuple else batches:
            step(model, optimizer, x)


@pytest.mark.parametrize(
    ("way", "donated"), [("fit", False), ("fit", True), ("jit", False), ("hold", False), ("hold", True)]
)
# Python drops an exception from a finalizer or a callback of the collector, so the timer repeats.
@pytest.mark.filterwarnings("ignore:(?s).*PreemptedError:pytest.PytestUnraisableExceptionWarning")
def test_a_signal_handler_that_raises_at_any_moment(way, donated, monkeypatch):
    class PreemptedError(Exception):
        pass

    def handler(*_):
        raise PreemptedError

    def is_preempted(error):
        """JAX's `tree_map` answers any exception with one of its own."""
        return error is not None and (isinstance(error, PreemptedError) or is_preempted(error.__context__))

    if donated:
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    batches, previous = [(np.ones(1),)] * 10**6, signal.signal(signal.SIGALRM, handler)
    train(way, total, batches[:2], *build())
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.02, 25):
            run = build()
            with pytest.raises(check=is_preempted) as caught:
                signal.setitimer(signal.ITIMER_REAL, delay, 0.5)
                train(way, total, batches, *run)
            signal.setitimer(signal.ITIMER_REAL, 0)
            done = steps_taken(*run)
            assert way != "fit" or done == len(getattr(caught.value, "history", {"loss": []})["loss"])
        assert signal.getsignal(signal.SIGALRM) is handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    "place", ["layerseq.compiler.runtime.hold.Holder.release", "layerseq.compiler.packs.storage.unstack"]
)
def test_ctrl_c_as_hold_ends_leaves_nothing_held(place, monkeypatch):
    original = pkgutil.resolve_name(place)

    def interrupted(*args):
        monkeypatch.setattr(place, original)
        signal.raise_signal(signal.SIGINT)
        return original(*args)

    run = build()
    with pytest.raises(KeyboardInterrupt), ls.hold(*run):
        train("jit", total, [(np.ones(1),)], *run)
        monkeypatch.setattr(place, interrupted)
    with jax.disable_jit():  # This call ends every open hold, and then begins it again.
        ls.jit(jnp.sin)(1.0)
    assert steps_taken(*run) == 1


def refuse(x):
    if np.any(x == 3):
        raise RuntimeError("refused")
    return np.float32(0)


def too_large(model, x):
    huge = (
        jnp.sort(jnp.arange(2.0**20)[:, None] * jnp.arange(2.0**20) * x[0], axis=0).sum() if len(x) > 1 else 0
    )
    return total(model, x) * (1 + huge)


FAULTS = {
    "callback": (lambda m, x: (jax.debug.callback(refuse, x), total(m, x))[1], (np.arange(9.0),)),
    "pure callback": (
        lambda m, x: total(m, x) * (1 + jax.pure_callback(refuse, jnp.float32(0), x)),
        (np.arange(9.0),),
    ),
    "out of memory": (too_large, [(np.ones(1),)] * 3 + [(np.ones(2),)]),
}


@pytest.mark.parametrize("way", ["fit", "jit", "hold"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_on_the_device_leaves_the_last_good_step(fault, way):
    run = build()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError)) as caught:
        train(way, *FAULTS[fault], *run)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    assert steps_taken(*run) == 3
    assert way != "fit" or len(caught.value.history["loss"]) == 3
    train(way, total, [(np.ones(1),)], *run)
    assert steps_taken(*run) == 4


def test_an_exception_that_leaves_jax_in_a_trace_does_not_spoil_the_next_fit():
    def interrupted_inside_jax(*_):
        jax.extend.core.take_current_trace().__enter__()
        raise KeyboardInterrupt

    model, optimizer = build()
    with pytest.raises(KeyboardInterrupt):
        ls.fit(model, total, [(np.ones(1),)], optimizer, callbacks=[interrupted_inside_jax])
    train("fit", total, [(np.ones(1),)], model, optimizer)
    assert steps_taken(model, optimizer) == 2
