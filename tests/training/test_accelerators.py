"""What an accelerator needs of `fit`, as far as a CPU can show it."""

import signal
import threading

import jax
import numpy as np
import optax
import pytest

import layerseq as ls
from layerseq.compiler.loop import compiled_loop
from tests.helpers import arrays, assert_close, batch_norm, blocks, inputs, linear, square
from tests.training.totals import SGD, Total, adding, numbered


@pytest.fixture
def programs(monkeypatch):
    """The lowered loops of a test."""
    lowered, start = [], compiled_loop.Compilation
    monkeypatch.setattr(compiled_loop, "Compilation", lambda one: (lowered.append(one), start(one))[1])
    return lowered


def pretend_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize("is_donated", [False, True])
def test_off_the_cpu_the_loop_has_a_known_length_and_no_branch(is_donated, programs, monkeypatch):
    pretend_gpu(monkeypatch)
    if is_donated:
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    ls.fit(linear(), square, (inputs(7 + is_donated, 4),), optax.adam(0.1), steps=100)
    (text,) = [one.compile().as_text() for one in programs]
    (loop,) = [line for line in text.splitlines() if " while(" in line]
    assert '"known_trip_count":{"n":"16"}' in loop
    assert " conditional(" not in text


@pytest.mark.parametrize("way", ["kept", "donated", "vectorized", "mesh"])
def test_off_the_cpu_a_run_has_the_same_steps_and_skips(way, monkeypatch):
    x = inputs(150, 4).copy()
    x = np.where(np.isin(np.arange(150), [3, 100])[:, None], np.nan, x)

    def run():
        models = [blocks(1, seed, dropout=0.2, norm=batch_norm) for seed in range(2)]
        options = {"batch_size": 2, "shuffle": False, "nonfinite": "skip", "validation": (inputs(149, 4),)}
        if way == "vectorized":
            history = ls.fit_ensemble(models, square, (x,), optax.sgd(0.01), **options)[1]
        else:
            mesh = jax.make_mesh((2,), ("data",)) if way == "mesh" else None
            history = ls.fit(models[1], square, (x,), optax.sgd(0.01), mesh=mesh, **options)
        assert history.skipped == [1, 50]
        return dict(history), arrays(models[1])

    expected = run()
    pretend_gpu(monkeypatch)
    if way == "donated":
        monkeypatch.setattr("layerseq.compiler.runtime.holding.MOST_BYTES_KEPT", 0)
    assert_close(run(), expected, 1e-4)


@pytest.fixture
def events(monkeypatch):
    """Notes each time that the host waits for a call."""
    seen, finish = [], compiled_loop.CompiledLoop.finish
    monkeypatch.setattr(
        compiled_loop.CompiledLoop, "finish", lambda *both: (seen.append("wait"), finish(*both))[1]
    )
    return seen


def test_the_next_batch_is_read_before_the_host_waits_but_not_past_a_pause(events):
    def batches():
        refilled = np.zeros(1, np.float32)
        for number in range(9):
            events.append(number)
            refilled[0] = number
            yield (refilled,)

    history = ls.fit(Total(), adding, batches(), SGD, steps=4, every=2, callbacks=[lambda *_: None])
    assert events == [0, 1, "wait", "wait", 2, 3, "wait", "wait"]
    assert history["x"].tolist() == [0, 1, 2, 3]


def test_the_next_chunk_of_a_file_is_gathered_before_the_host_waits(events, tmp_path):
    class Watched(np.memmap):
        def __getitem__(self, index):
            events.append("read")
            return np.asarray(self)[index]

    data = Watched(tmp_path / "data", np.float32, "w+", shape=(3, 1))
    ls.fit(Total(), adding, (data,), SGD, batch_size=2)
    assert events[-3:] == ["read", "wait", "wait"]


def test_ctrl_c_reaches_a_source_that_is_read_ahead_and_the_step_in_flight_is_kept():
    def batches():
        yield from numbered([1, 2])
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The signal was held back.")

    with pytest.raises(KeyboardInterrupt) as raised:
        ls.fit(model := Total(), adding, batches(), SGD)
    assert (raised.value.history["x"].tolist(), model.weight[...]) == ([1, 2], 3)


def test_a_runs_programs_compile_side_by_side_and_the_bar_says_so(monkeypatch, capsys):
    together, work = threading.Barrier(3, timeout=60), compiled_loop.Compilation._compile

    def compile_when_all_have_begun(self, lowered):
        try:
            together.wait()
        finally:
            work(self, lowered)

    monkeypatch.setattr(compiled_loop.Compilation, "_compile", compile_when_all_have_begun)
    monkeypatch.setattr(compiled_loop, "_SECONDS_BETWEEN_REPORTS", 1e-3)
    monkeypatch.setattr("tqdm.std.time", iter(range(10**9)).__next__)  # Each update is due to be drawn.
    data = (inputs(18, 4),)
    ls.fit(linear(), square, data, optax.lion(0.1), batch_size=11, validation=data, progress=True)
    assert not together.broken
    assert "compiling" in capsys.readouterr().err


@pytest.mark.parametrize("call", ["evaluate", "fit"])
def test_off_the_cpu_a_streamed_chunk_goes_to_the_device_once(call, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr("layerseq.training.data.slicing.MOST_BYTES_ON_DEVICE", 0)
    x, sent, make_loop = np.ones((4096, 4), np.float32), [], compiled_loop.make_loop

    def counting(*settings):
        function = make_loop(*settings)

        def launch(*arguments):
            leaves = jax.tree.leaves(arguments)
            sent.append(sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray)))
            return function(*arguments)

        launch.lower = function.lower
        return launch

    monkeypatch.setattr(compiled_loop, "make_loop", counting)
    optimizer = [optax.sgd(0.1)] * (call == "fit")
    getattr(ls, call)(linear(fan_out=11), square, (x,), *optimizer, batch_size=16)
    assert len(sent) >= 16
    assert sum(sent) < x.nbytes
