"""How often a function is traced and compiled, and how many bytes are kept."""

import argparse
import gc
import pathlib
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import layerseq as ls
from layerseq.compiler.packs import storage
from layerseq.compiler.runtime import executor, tracing
from layerseq.upstream import flax
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    blocks,
    compilations,
    inputs,
    linear,
    moments,
    run_python,
    square,
    train_step,
)


def counting(module, name):
    return mock.patch.object(module, name, side_effect=getattr(module, name))


def pair(depth=5, **options):
    model = blocks(depth, **options)
    return model, ls.Optimizer(model, optax.adam(0.01))


def test_a_change_is_traced_and_only_another_program_is_compiled():
    settings = argparse.Namespace(scale=1.0, note="a", unread=0)
    function = ls.jit(lambda model, x: settings.scale * square(model, x) if settings.note else None)
    model, x, counts = blocks(5), inputs(), []
    function(model, x)
    for change in ({}, {"note": "b"}, {"unread": 1}, {"scale": 2.0}, {"scale": 0.0}, {"scale": 1.0}):
        vars(settings).update(change)
        with compilations() as compiled, counting(tracing, "trace") as traced:
            function(model, x)
        counts.append((traced.call_count, len(compiled)))
    assert counts == [(0, 0), (1, 0), (0, 0), (1, 0), (1, 1), (0, 0)]


def test_each_model_is_traced_once_for_each_mode_and_like_ones_compile_nothing():
    step, x = ls.jit(lambda m, o, x: (m.train(), train_step(m, o, x))), inputs()
    evaluate = ls.jit(lambda m, x: (m.eval(), square(m, x)))
    for seed in range(3):
        model, optimizer = pair(seed=seed, dropout=0.1)
        gc.collect()  # The model before it is gone, and its traces with it.
        with counting(tracing, "trace") as traced, compilations() as compiled:
            for _ in range(3):
                step(model, optimizer, x), evaluate(model, x)
        assert traced.call_count == 3
        assert not (seed and compiled)


def test_jaxs_own_options_are_part_of_the_key():
    function = ls.jit(lambda: jnp.zeros(()))
    with jax.enable_x64(True):
        wide = function()
    assert (wide.dtype, function().dtype) == (jnp.float64, jnp.float32)


def test_tracing_call_after_call_is_reported_with_its_cause():
    class Trainer:
        steps = 0

        @ls.jit
        def double(self, x):
            return 2 * x if self.steps >= 0 else x

    trainer = Trainer()
    with pytest.warns(RuntimeWarning, match=r"'double' is traced again .* 'steps' is 7 against 8") as warned:
        for trainer.steps in range(20):
            trainer.double(1.0)
    assert len(warned) == 1


def test_packs_are_stacked_once_for_all_functions():
    (model, optimizer), step, loss = pair(), ls.jit(train_step), ls.jit(square)
    step(model, optimizer, inputs())
    with counting(storage, "stack") as stacked:
        for _ in range(2):
            step(model, optimizer, inputs()), loss(model, inputs())
        assert not stacked.called
        model[2].linear.bias[...] += 1
        loss(model, inputs())
    assert stacked.call_count == 1


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.cpu("elsewhere the arrays from before a step in flight are kept too")
def test_hold_keeps_the_weights_once_and_unstacks_only_at_the_end():
    before, step = live_bytes(), ls.jit(train_step)
    (model, optimizer), x = pair(8, width=64), inputs(2, 64)
    size = sum(array.nbytes for array in ls.parameters(model).values())
    step(model, optimizer, x)
    assert (live_bytes() - before) // size == 4  # The rows, their packs and two moments.
    with ls.hold(model, optimizer), counting(storage, "unstack") as unstacked:
        step(model, optimizer, x), step(model, optimizer, x)
        assert (live_bytes() - before) // size == 3
        assert not unstacked.called
    assert (live_bytes() - before) // size == 3


@pytest.mark.cpu("only there do calls write into spare arrays")
def test_hold_takes_turns_between_two_arrays_and_overwrites_none_that_it_gave_out():
    def address():
        return flax.value_of(model[0].kernel).holding.array.unsafe_buffer_pointer()

    model, twin = (ls.mlp([256, 256], rngs=nnx.Rngs(0)) for _ in range(2))
    optimizer, plain = (ls.Optimizer(m, optax.adam(0.01)) for m in (model, twin))
    step, read, x = ls.jit(train_step), ls.jit(lambda model: model[0].kernel[...]), inputs(2, 256)
    seen, expected, addresses = [model[0].kernel[...]], [twin[0].kernel[...]], []
    with ls.hold(model, optimizer):
        for _ in range(6):
            step(model, optimizer, x), step(twin, plain, x)
            addresses.append(address())
            seen.append(read(model)), expected.append(twin[0].kernel[...])
    assert_close(seen, expected)
    assert addresses[2:] == addresses[:2] * 2


@pytest.mark.parametrize("limit", [None, "holding.MOST_BYTES_KEPT", "holding._FEWEST_BYTES_REUSED"])
def test_hold_equals_plain_calls_however_the_block_ends(limit, monkeypatch):
    if limit:
        monkeypatch.setattr(f"layerseq.compiler.runtime.{limit}", 0)
    (model, optimizer), (twin, plain), step = pair(dropout=0.3), pair(dropout=0.3), ls.jit(train_step)
    taken, copies = jax.tree.leaves(model), arrays(model)

    def work(model, optimizer):
        losses = [step(model, optimizer, inputs()), ls.jit(square)(model[1:3], inputs())]
        model[1].linear.bias.set_value(jnp.ones(4))
        losses.append(step(model, optimizer, inputs()))
        del model[0]
        return [*losses, step(model, optimizer, inputs())]

    with pytest.raises(KeyError), ls.hold(model, optimizer):
        losses = work(model, optimizer)
        for read in (
            lambda: model(inputs()),
            lambda: ls.parameters(model),
            lambda: np.asarray(model[0].linear.bias),
            lambda: optimizer.state_of("0/linear/bias"),
        ):
            with pytest.raises(ls.LayerseqError, match=r"ls\.hold holds"):
                read()
        raise KeyError
    assert_close(losses, work(twin, plain))
    assert_close((arrays(model), moments(optimizer, model)), (arrays(twin), moments(plain, twin)))
    assert_same_bits(taken, copies)


@pytest.mark.cpu("elsewhere the temporary memory has the workspace of a library for matrix products")
def test_a_large_state_is_updated_in_place_and_a_bad_step_refused(monkeypatch):
    """Checking the new state needs no copy of it, so the temporary memory is about that of the gradient."""
    monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    (model, optimizer), (twin, plain), x = pair(8, width=256), pair(8, width=256), inputs(2, 256)
    size, compiled, compile_ = 8 * 257 * 256 * 4, [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compiled.append(compile_(self)) or True)
    with pytest.raises(ls.DivergenceError, match="step 2"):
        ls.fit(model, square, [(x,), (x,), (x * np.nan,)], optimizer)
    (memory,) = (program.memory_analysis() for program in compiled)
    assert memory.alias_size_in_bytes >= 3 * size
    assert memory.temp_size_in_bytes < 1.6 * size
    for _ in range(2):
        ls.jit(train_step)(twin, plain, x)
    assert_close(moments(optimizer, model), moments(plain, twin))


@pytest.mark.parametrize("way", ["fit", "hold"])
def test_a_large_state_is_copied_once_and_not_for_each_call(way, monkeypatch):
    monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)

    def copied(steps):
        model, optimizer = pair()
        with counting(storage, "copy") as copy:
            if way == "fit":
                ls.fit(model, square, [(inputs(),)] * steps, optimizer)
            with ls.hold(model, optimizer):
                for _ in range(steps * (way == "hold")):
                    step(model, optimizer, inputs())
        return sum(call.args[0].nbytes for call in copy.call_args_list)

    step = ls.jit(train_step)
    assert copied(4) == copied(1) > 0


def test_nnx_jit_can_donate_a_fresh_optimizer():
    (model, optimizer), (twin, plain) = pair(2), pair(2)
    nnx.jit(train_step, donate_argnums=(0, 1))(model, optimizer, inputs())
    train_step(twin, plain, inputs())
    assert_close(moments(optimizer, model), moments(plain, twin))


def test_threads_may_share_a_model():
    model, function, results = blocks(5), ls.jit(square), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: function(model, inputs(n, 4))}))
        for n in range(1, 5)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close(results, {n: square(model, inputs(n, 4)) for n in range(1, 5)})


def test_a_variable_is_never_a_constant_of_the_program():
    teacher = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    function = ls.jit(lambda x: teacher(x))
    function(inputs())
    teacher.kernel[...] += 1
    with counting(tracing, "trace") as traced:
        assert_close(function(inputs()), teacher(inputs()))
    assert not traced.called


@pytest.mark.parametrize("is_on", [True, False])
def test_a_failed_trace_leaves_the_collector_as_it_was(is_on):
    (gc.enable if is_on else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            ls.jit(lambda model: 1 / 0)(blocks(4))
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


def test_a_bfloat16_step_is_shared_like_any_other():
    def train(seed):
        model = linear(seed, param_dtype=jnp.bfloat16)
        ls.jit(train_step)(model, ls.Optimizer(model, optax.adam(0.1)), inputs())

    train(0)
    with compilations() as compiled, counting(executor, "wait_for_callbacks") as waited:
        train(1)
    assert (compiled, waited.call_count) == ([], 0)


@pytest.mark.parametrize("way", ["fit", "hold"])
@pytest.mark.parametrize("call", [jax.debug.callback, lambda f, x: jax.pure_callback(f, x, x)])
def test_a_host_callback_that_raises_leaves_a_large_state_at_its_last_good_step(call, way, monkeypatch):
    monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    (model, optimizer), (twin, plain), x = pair(), pair(), inputs()

    def log(first):
        if first == 0:
            raise ConnectionError("logger down")
        return first

    def loss_fn(model, x):
        logged = call(log, x[0, 0])
        return square(model, x) * (1 if logged is None else logged / x[0, 0])

    step = ls.jit(lambda model, optimizer, x: optimizer.update(model, ls.grad(loss_fn)(model, x)))
    batches = [(x,), (x,), (0 * x,), (x,)]
    with pytest.raises(Exception, match="logger down"):
        if way == "fit":
            ls.fit(model, loss_fn, batches, optimizer)
        with ls.hold(model, optimizer):
            for batch in batches:
                step(model, optimizer, *batch)
    train_step(twin, plain, x), train_step(twin, plain, x)
    assert_close((arrays(model), moments(optimizer, model)), (arrays(twin), moments(plain, twin)))


def compiles_again(width):
    """Whether a new model of this width finds no program. The model is dropped."""
    model, x = linear(fan_out=width), inputs()
    with compilations() as compiled:
        ls.jit(lambda model, x: jnp.arctan(model(x)).sum())(model, x)
    del model
    gc.collect()
    return bool(compiled)


def test_the_programs_of_dropped_models_are_kept_up_to_a_total_size(monkeypatch):
    monkeypatch.setattr("layerseq.compiler.runtime.program._MOST_RECENT_EQUATIONS", 12)  # Each has 5.
    assert [compiles_again(width) for width in (11, 12, 11, 13, 11, 12)] == [1, 1, 0, 1, 0, 1]


MANY_MAPS = """
import mmap, os, pathlib, sys
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # The suite's own flags save maps.
import jax.numpy as jnp, numpy as np
import layerseq as ls

def maps():
    return pathlib.Path("/proc/self/maps").read_text().count("\\n")

def function(x):
    for power in range(2, 40):
        x = jnp.sort(x * x[::-1].max() ** power)
    return x

kept = ls.jit(function)
kept(np.ones(2, "float32"))
before = maps()
kept(np.ones(3, "float32"))
each = maps() - before
assert each > 50, each
ballast = [mmap.mmap(-1, 4096) for _ in range(int(sys.argv[1]) - maps() - 3 * each)]
print([float(kept(np.ones(size, "float32"))[0]) for size in (4, 5, 6, 7, 8, 9, 2)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory maps")
@pytest.mark.cpu("elsewhere kernels take no maps")
def test_compiled_code_makes_way_before_the_process_runs_out_of_memory_maps():
    limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 2**21:
        pytest.skip("the limit is too high to reach")
    assert run_python("-c", MANY_MAPS, limit).splitlines()[-1] == str([1.0] * 7)
