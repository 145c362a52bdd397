"""After any exception, the model and the optimizer hold a completed step, and the history says which."""

import contextlib
import gc
import itertools
import pkgutil
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.keys import Key
from layerseq.compiler.runtime import program
from layerseq.upstream.signals import while_changed
from layerseq.upstream.traces import active_trace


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
    compiled = (lambda function: function) if way == "eager" else ls.jit
    step = compiled(lambda model, optimizer, x: optimizer.update(model, ls.grad(loss)(model, x)))
    with ls.hold(model, optimizer) if way == "hold" else contextlib.nullcontext():
        for (x,) in zip(*batches, strict=True) if type(batches) is tuple else batches:
            step(model, optimizer, x)


class PreemptedError(Exception):
    pass


def preempt(*_):
    raise PreemptedError


def is_preempted(error):
    """JAX answers with an error of its own: `tree_map` chains ours to it, and a cache only quotes ours."""
    return error is not None and ("PreemptedError" in repr(error) or is_preempted(error.__context__))


def test_the_handlers_error_is_recognized_after_jax_has_replaced_it():
    class Key:
        __eq__ = preempt

        def __hash__(self):
            return 0

    function = jax.jit(lambda key: 0, static_argnums=0)
    function(Key())
    with pytest.raises(check=is_preempted):
        function(Key())
    assert not is_preempted(ValueError("another fault"))


@pytest.fixture
def _jax_put_back():
    """A handler can cut JAX's own blocks short. The tests that follow must not inherit those."""
    with jax.core.eval_context():
        yield
        gc.collect()


@pytest.mark.usefixtures("_jax_put_back")
@pytest.mark.parametrize(
    ("way", "donated"), [("fit", False), ("fit", True), ("jit", False), ("hold", False), ("hold", True)]
)
# Python drops an exception from a finalizer or a callback of the collector, so the timer repeats.
@pytest.mark.filterwarnings("ignore:(?s).*PreemptedError:pytest.PytestUnraisableExceptionWarning")
def test_a_signal_handler_that_raises_at_any_moment(way, donated, monkeypatch):
    if donated:
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    batches, previous = [(np.ones(1),)] * 10**6, signal.signal(signal.SIGALRM, preempt)
    train(way, total, batches[:2], *build())
    try:
        for delay in np.random.default_rng(0).uniform(0.001, 0.02, 25):
            run = build()
            with pytest.raises(Exception) as caught:
                signal.setitimer(signal.ITIMER_REAL, delay, 0.5)
                train(way, total, batches, *run)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if not is_preempted(caught.value):
                raise caught.value
            if way == "hold":  # A signal just as the block begins leaves it open while the exception lives.
                del caught
            done = steps_taken(*run)
            assert way != "fit" or done == len(getattr(caught.value, "history", {"loss": []})["loss"])
        assert signal.getsignal(signal.SIGALRM) is preempt
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_an_exception_while_any_key_is_hashed_comes_out_as_it_is(monkeypatch):
    monkeypatch.setattr("layerseq.compiler.runtime.program._RECENT", type(program._RECENT)())
    batches, real_hash = [(np.ones(1),)], Key.__hash__
    train("jit", total, batches, *build())
    for moment in itertools.count():
        hashes, run = itertools.count(), build()

        def interrupted_hash(key, hashes=hashes, moment=moment):
            # Python drops an exception from a weak reference's callback.
            if sys._getframe(1).f_code.co_name != "remove" and next(hashes) == moment:
                raise KeyboardInterrupt
            return real_hash(key)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(Key, "__hash__", interrupted_hash)
            train("jit", total, batches, *run)
            break
        assert steps_taken(*run) in (0, 1)
    assert 0 < next(hashes) <= moment  # The last call had no interrupt to swallow.


@pytest.mark.usefixtures("_jax_put_back")
def test_a_hold_that_is_interrupted_as_it_begins_ends_with_the_exception():
    def interrupt(frame, event, function):
        if event == "c_return" and function is next and frame.f_back is own_frame:
            raise KeyboardInterrupt

    run, own_frame = build(), sys._getframe()
    with pytest.raises(KeyboardInterrupt) as caught:
        sys.setprofile(interrupt)  # Python removes it as it raises.
        with ls.hold(*run):
            sys.setprofile(None)
    del caught
    assert steps_taken(*run) == 0


def clean_up_at(frame):
    """The place, if layerseq begins to leave a `with` block or to undo a change with this frame."""
    caller = frame.f_back
    if caller.f_code is while_changed.__code__:
        return frame.f_code if frame.f_code is caller.f_locals["undo"].__code__ else None
    if frame.f_code.co_name != "__exit__":
        return None
    owner = caller.f_back if caller.f_globals["__name__"] == "contextlib" else caller
    is_ours = owner.f_globals["__name__"].startswith("layerseq.")
    return (owner.f_code, owner.f_lineno, frame.f_code) if is_ours else None


@pytest.mark.parametrize("way", ["fit", "resume", "hold", "eager"])
@pytest.mark.usefixtures("_jax_put_back")
def test_ctrl_c_as_a_clean_up_begins_leaves_nothing_behind(way, tmp_path):
    batches, places, errors = [(np.ones(1),)] * 2, [], []

    def interrupt_at_a_new_place(frame, event, _):
        place = clean_up_at(frame) if event == "call" else None
        if place and place not in places:
            places.append(place)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    def start(model, optimizer):
        if way == "resume":  # The first call writes the file, and the others find it finished.
            ls.fit(model, total, batches, optimizer, checkpoint=tmp_path / "run")
        else:
            train(way, total, batches, model, optimizer)

    def drop_the_error(x):
        """The collector closes unfinished generators at a moment of its own, such as in a trace."""
        errors.clear()
        gc.collect()
        return x + 1

    start(*build())
    interrupts = 0
    while True:
        run = build()
        try:
            sys.setprofile(interrupt_at_a_new_place)
            start(*run)
            break
        except KeyboardInterrupt as error:
            errors.append(error)  # A notebook keeps it too, and with it any unfinished generator.
        finally:
            sys.setprofile(None)
        done = steps_taken(*run)
        train("hold", total, batches, *run)
        assert steps_taken(*run) == done + 2, places[-1]
        assert gc.isenabled(), places[-1]
        nnx.BatchNorm(2, rngs=nnx.Rngs(0))(jnp.ones((1, 2)))  # Only `fit` refuses a single row.
        assert not (tmp_path / ".run.lock").exists(), places[-1]
        assert jax.jit(lambda x: drop_the_error(x))(1) == 2
        assert steps_taken(*run) == done + 2, places[-1]
        interrupts += 1
    assert interrupts == len(places) > 0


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


def interrupted_inside_jax(*_):
    """Leaves JAX in a trace that has ended, as a signal does just before `make_jaxpr` returns."""
    traces = []
    jax.make_jaxpr(lambda: traces.append(active_trace()))()
    jax.extend.core.set_current_trace(traces[0]).__enter__()
    raise KeyboardInterrupt


@pytest.mark.usefixtures("_jax_put_back")
@pytest.mark.parametrize("way", ["fit", "hold"])
def test_held_weights_come_back_though_jax_is_left_in_a_trace(way, monkeypatch):
    monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    run, batches = build(), [(np.ones(1),)] * 2
    train("fit", total, batches, *run)
    monkeypatch.setattr("layerseq.compiler.runtime.tracing.trace", interrupted_inside_jax)
    with jax.core.eval_context(), pytest.raises(KeyboardInterrupt):
        if way == "fit":
            train(way, lambda model, x: total(model, x), batches, *run)
        else:
            with ls.hold(*run):
                interrupted_inside_jax()
    assert steps_taken(*run) == 2


@pytest.mark.usefixtures("_jax_put_back")
def test_an_exception_that_leaves_jax_in_a_trace_does_not_spoil_the_next_jit_call(monkeypatch):
    run, batches = build(), [(np.ones(1),)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("layerseq.compiler.runtime.jit.prepare", interrupted_inside_jax)
        train("jit", total, batches, *run)
    train("hold", total, batches, *run)
    assert steps_taken(*run) == 1


def test_an_exception_that_leaves_jax_in_a_trace_does_not_spoil_the_next_fit():
    model, optimizer = build()
    with pytest.raises(KeyboardInterrupt):
        ls.fit(model, total, [(np.ones(1),)], optimizer, callbacks=[interrupted_inside_jax])
    train("fit", total, [(np.ones(1),)], model, optimizer)
    assert steps_taken(model, optimizer) == 2
