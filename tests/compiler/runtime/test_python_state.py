"""A compiled function that writes to Python objects, or draws from Python's generators."""

import collections
import dataclasses
import itertools
import queue
import random
import threading
import time
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import assert_same_bits, compilations, linear

X = np.ones((4, 1))


def results_of(way, function, calls):
    """`function()` in each of some steps."""
    if way == "fit":
        loss = lambda model, x: (model.bias[0], {"value": function()})  # noqa: E731
        return ls.fit(linear(), loss, (X,), optax.sgd(0.1), epochs=calls)["value"].tolist()
    compiled = ls.jit(function)
    return [float(compiled()) for _ in range(calls)]


@pytest.mark.parametrize("way", ["jit", "fit"])
def test_a_flag_for_the_first_call_and_a_toggle_act_as_in_eager_code(way):
    flags = types.SimpleNamespace(first=True, odd=False)

    def first():
        was_first, flags.first = flags.first, False
        return 5.0 if was_first else 1.0

    def toggle():
        flags.odd = not flags.odd
        return float(flags.odd)

    assert results_of(way, first, 4) == [5, 1, 1, 1]
    flags.first = True
    assert results_of(way, first, 2) == [5, 1]
    assert results_of(way, toggle, 5) == [1, 0, 1, 0, 1]


def test_a_trace_that_is_not_run_leaves_the_flag_for_the_first_call():
    flags = {"first": True}

    def loss(model, x):
        was_first, flags["first"] = flags["first"], False
        return model.bias[0], {"first": was_first * 1.0}

    ls.jit(loss).lower(linear(), X)
    history = ls.fit(linear(), loss, (X,), optax.sgd(0.1), epochs=2, validation=(X,))
    assert history["first"].tolist() == [1, 0]


@pytest.mark.parametrize("way", ["jit", "fit"])
def test_a_log_that_the_function_writes_settles_after_two_traces(way):
    log = []
    results_of(way, lambda: log.append("traced") or 1.0, 12)
    assert log == ["traced"] * 2


@pytest.mark.parametrize("way", ["jit", "fit"])
def test_what_a_host_callback_writes_is_no_reason_to_trace_again(way, capsys):
    seen, counts = [], {"calls": 0}

    def note(value):
        seen.append(float(value))
        counts["calls"] += 1

    def function():
        print("traced")
        jax.debug.callback(note, jnp.ones(()))
        return 1.0

    results_of(way, function, 12)
    assert (len(seen), counts["calls"]) == (12, 12)
    assert capsys.readouterr().out.count("traced") == 2


def drawing_from(generator):
    return lambda: generator.random()


DRAWS = {
    "np.random": lambda: np.random.normal(),
    "random": lambda: random.gauss(0, 1),
    "Generator": drawing_from(np.random.default_rng(0)),
    "RandomState": drawing_from(np.random.RandomState(0)),
    "Random": drawing_from(random.Random(0)),
    "unseeded": lambda: np.random.default_rng().normal(),
}


@pytest.mark.parametrize("way", ["jit", "fit"])
@pytest.mark.parametrize("draw", DRAWS)
def test_noise_that_would_be_frozen_is_refused(draw, way):
    with pytest.raises(ls.UsageError, match=r"`key`.*nnx\.Rngs"):
        results_of(way, DRAWS[draw], 2)


@pytest.mark.parametrize("way", ["jit", "fit"])
@pytest.mark.parametrize("draw", ["np.random", "random", "Generator", "RandomState", "Random"])
def test_a_draw_is_refused_even_if_no_trace_shows_it(draw, way):
    with pytest.raises(ls.UsageError, match=r"draws from .*`key`"):
        results_of(way, lambda: 2.0 if DRAWS[draw]() > 1e9 else 1.0, 2)


def test_a_rare_draw_from_pytorchs_generators_is_refused():
    torch = pytest.importorskip("torch")
    own = torch.Generator()
    with pytest.raises(ls.UsageError, match="PyTorch's generator"):
        ls.jit(lambda x: -x if torch.rand(()) < 1e-9 else x)(1.0)
    with pytest.raises(ls.UsageError, match="the generator 'own'"):
        ls.jit(lambda x: -x if torch.rand((), generator=own) < 1e-9 else x)(1.0)


def test_a_draw_beside_an_iterator_is_made_anew_for_each_call():
    generator, twin, ticks = random.Random(7), random.Random(7), iter(range(100))

    def function():
        next(ticks)
        return float(generator.random() < 0.5)  # The first two draws are below a half, and the third is not.

    assert results_of("jit", function, 4) == [float(twin.random() < 0.5) for _ in range(4)]


def test_a_generator_that_is_seeded_inside_is_fine():
    def seeding_the_global_one():
        np.random.seed(3)
        return np.random.normal()

    expected = np.float32(np.random.default_rng(3).normal())
    assert results_of("jit", lambda: np.random.default_rng(3).normal(), 2) == [expected] * 2
    assert results_of("fit", seeding_the_global_one, 2) == [np.float32(seeding_the_global_one())] * 2


@pytest.mark.parametrize("way", ["jit", "fit"])
def test_a_generator_that_a_loaders_thread_moves_is_fine(way):
    done, drawn = threading.Event(), threading.Semaphore(0)

    def load():
        while not done.wait(0.001):
            np.random.normal()
            drawn.release()

    def function():
        while drawn.acquire(blocking=False):
            pass
        drawn.acquire(), drawn.acquire()  # So each trace is sure to see a draw.
        return 2.0

    loader = threading.Thread(target=load)
    loader.start()
    try:
        assert results_of(way, function, 2) == [2, 2]
    finally:
        done.set()
        loader.join()


def test_a_draw_is_refused_also_beside_data_that_draws():
    batches = ((X + np.random.normal(),) for _ in range(50))
    loss = lambda model, x: model.bias[0] * (np.random.rand() > 1e-9)  # noqa: E731
    with pytest.raises(ls.UsageError, match=r"draws from np\.random"):
        ls.fit(linear(), loss, batches, optax.sgd(0.1))


@dataclasses.dataclass(frozen=True)
class Progress:
    calls: int


def counters():
    """Functions that give how often they were called before, each with a count of another kind."""
    cell, table, listed = 0, collections.Counter(), [0.0]
    holder = types.SimpleNamespace(calls=np.int64(0), pair=("warm", 0), progress=Progress(0))

    def in_a_closure():
        nonlocal cell
        cell += 1
        return cell - 1

    def under_a_new_key():
        table["calls"] += 1
        return table["calls"] - 1

    def in_a_list():
        listed[0] += 1
        return listed[0] - 1

    def in_an_attribute():
        holder.calls += 1
        return holder.calls - 1

    def in_a_tuple():
        holder.pair = ("warm", holder.pair[1] + 1)
        return holder.pair[1] - 1

    def in_a_new_object():
        holder.progress = Progress(holder.progress.calls + 1)
        return holder.progress.calls - 1

    functions = in_a_closure, under_a_new_key, in_a_list, in_an_attribute, in_a_tuple, in_a_new_object
    return {function.__name__: function for function in functions}


@pytest.mark.parametrize("kind", counters())
def test_fit_refuses_a_counter_before_any_step_and_leaves_it_as_it_was(kind):
    count, model = counters()[kind], linear()
    with pytest.raises(ls.UsageError, match=r"advances '.*(cell|calls|listed|pair).*`step`"):
        ls.fit(model, lambda model, x: model.bias[0] * (1 + (count() > 10)), (X,), optax.sgd(0.1), epochs=20)
    assert count() == 0
    assert_same_bits(model, linear())


def test_jit_lets_a_counter_count_its_traces():
    count = counters()["in_a_closure"]
    assert results_of("jit", lambda: float(count() > 10), 20) == [0] * 20
    assert count() == 2


def test_fit_takes_a_number_that_is_set_once_and_a_log_of_numbers():
    notes, recent = {"rows": 0, "first": 1.0, "log": []}, collections.deque([0], maxlen=1)

    def function():
        first, notes["first"] = notes["first"], 0.0
        notes["rows"] = len(X)
        notes["log"].append(len(notes["log"]))
        recent.append(len(notes["log"]))
        return first

    assert results_of("fit", function, 12) == [1] + [0] * 11
    assert notes["log"] == [0, 1, 2]


def test_fit_refuses_a_loss_that_advances_an_iterator_or_an_array():
    ticks, batches, calls = itertools.count(), iter([X] * 100), np.zeros(1)
    for name, function in {
        "ticks": lambda: float(next(ticks) > 10),
        "batches": lambda: next(batches).sum(),
        "calls": lambda: np.add(calls, 1, out=calls).item(),
    }.items():
        with pytest.raises(ls.UsageError, match=f"advances '.*{name}'"):
            results_of("fit", function, 20)


def test_fit_refuses_a_second_loader_in_the_loss():
    torch = pytest.importorskip("torch")
    unlabeled = iter(torch.utils.data.DataLoader(torch.ones(100, 1)))
    with pytest.raises(ls.UsageError, match=r"advances '.*unlabeled'.*with the data"):
        results_of("fit", lambda: next(unlabeled).item(), 8)


def test_a_refusal_leaves_an_iterator_whole():
    weights = itertools.cycle(range(9))
    with pytest.raises(ls.UsageError, match="advances"):
        results_of("fit", lambda: float(next(weights)), 20)
    assert sorted(itertools.islice(weights, 9)) == list(range(9))


def test_a_draw_that_is_made_once_and_kept_is_refused_too_and_not_kept():
    generator, kept = np.random.default_rng(0), {}
    with pytest.raises(ls.UsageError, match="draw them outside the function"):
        results_of("fit", lambda: kept["noise"] if kept else kept.setdefault("noise", generator.normal()), 3)
    assert not kept


def test_what_another_thread_writes_during_a_trace_is_not_undone():
    shared = {"first": 1.0, "rows": 0, "buffer": []}
    asked, served, written = queue.Queue(), queue.Queue(), []

    def actor():
        while asked.get():
            shared["rows"] += 1
            shared["buffer"].append(shared["rows"])
            written.append(shared["rows"])
            served.put(True)

    def function():
        first, shared["first"] = shared["first"], 0.0
        if first:  # So the thread is sure to write in the middle of each trace that has the flag.
            asked.put(True), served.get()
        return first

    thread = threading.Thread(target=actor)
    thread.start()
    try:
        assert results_of("fit", function, 3) == [1, 0, 0]
    finally:
        asked.put(False)
        thread.join()
    assert shared["buffer"] == written == list(range(1, len(written) + 1))
    assert len(written) > 1


def test_a_loader_that_keeps_its_place_in_a_dict_of_the_loss_is_not_wound_back():
    run = {"weight": 1.0, "place": 0}

    def batches():
        while run["place"] < 6:
            time.sleep(0.02)
            run["place"] += 1
            yield (X * run["place"],)

    def loss(model, x):
        return run["weight"] * model.bias[0], {"place": x[0, 0]}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the loss is traced again")
        history = ls.fit(linear(), loss, batches(), optax.sgd(0.1), prefetch=4)
    assert history["place"].tolist() == [1, 2, 3, 4, 5, 6]


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    mode: str = "sum"


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: np.ndarray
    mode: str = "sum"


@pytest.mark.parametrize("kind", [Batch, Frozen, lambda x: types.SimpleNamespace(x=x, mode="sum")])
def test_a_batch_in_a_plain_object_is_traced_as_data(kind):
    def total(batch):
        return batch.x.sum() if batch.mode == "sum" else None

    function, batches = ls.jit(total), [kind(np.full(3, value, np.float32)) for value in range(10)]
    function(batches[0])
    with compilations() as compiled:
        assert [function(batch).item() for batch in batches] == [3 * value for value in range(10)]
    assert not compiled
    uneven = [(kind(np.zeros(3)),), (kind(np.full(1, 4.0)),)]
    assert ls.evaluate(linear(), lambda model, batch: total(batch) / len(batch.x), uneven) == {"loss": 1}


def test_a_write_to_such_a_batch_reaches_the_callers_object():
    batch, double = Batch(jnp.ones(2)), ls.jit(lambda batch: setattr(batch, "x", 2 * batch.x))
    assert [double(batch), double(batch)] == [None, None]
    assert (batch.x.tolist(), batch.mode) == ([4, 4], "sum")


@dataclasses.dataclass(slots=True)
class Slotted:
    x: np.ndarray
    mode: str = "sum"


@dataclasses.dataclass
class Weighted(Slotted):
    weight: np.ndarray | None = None


@pytest.mark.parametrize("kind", [Batch, Slotted, Weighted, types.SimpleNamespace])
def test_a_field_that_is_deleted_is_gone_from_the_callers_object(kind):
    @ls.jit
    def take(batch):
        x = batch.x
        del batch.x
        return x.sum()

    for value in (1.0, 2.0):
        batch = kind(x=jnp.full(3, value), mode="mean")
        assert take(batch) == 3 * value
        assert (hasattr(batch, "x"), batch.mode) == (False, "mean")


@pytest.mark.parametrize("number", [1_700_000_000.25, 2**40, np.float64(0.1), (2**31, 0.1)])
def test_a_number_that_is_written_to_a_batch_keeps_its_type_and_digits(number):
    batch = types.SimpleNamespace(x=jnp.ones(2))
    ls.jit(lambda batch: setattr(batch, "stamp", number))(batch)
    assert repr(batch.stamp) == repr(number)


def test_a_cursor_in_a_batch_stays_static():
    @ls.jit
    def take(batch):
        batch.at += 1
        return batch.x[batch.at - 1 : batch.at + 1]

    batch = types.SimpleNamespace(x=jnp.arange(4), at=0)
    assert [take(batch).tolist() for _ in range(3)] == [[0, 1], [1, 2], [2, 3]]


def test_writes_reach_both_the_slots_and_the_dict_of_a_batch():
    @ls.jit
    def double(batch):
        batch.x, batch.weight = 2 * batch.x, 2 * batch.weight

    batch = Weighted(jnp.ones(()), weight=jnp.full((), 3.0))
    double(batch), double(batch)
    assert (batch.x, batch.weight) == (4, 12)


@pytest.mark.parametrize("way", ["passed twice", "closed over"])
def test_lower_shows_the_program_that_a_shared_batch_runs(way):
    shared = Batch(jnp.ones(2))

    @ls.jit
    def of_two(batch, other):
        batch.x += 1
        return jnp.tanh(other.x) if batch is other else jnp.exp(other.x)

    if way == "passed twice":
        text = of_two.lower(shared, shared).as_text()
    else:
        text = ls.jit(lambda batch: of_two.__wrapped__(batch, shared)).lower(shared).as_text()
    assert ("stablehlo.tanh" in text, "stablehlo.exponential" in text) == (True, False)
    assert shared.x.tolist() == [1, 1]


def test_a_setting_that_keeps_changing_is_named_also_beside_a_batch():
    settings = {"power": 0}
    function = ls.jit(lambda batch: batch.x ** settings["power"])
    with pytest.warns(RuntimeWarning, match="keeps changing: 'settings/power'"):
        for power in range(10):
            settings["power"] = power
            assert function(Batch(jnp.full((), 2.0))) == 2**power


@pytest.mark.parametrize("way", ["compiled", "nested", "disabled"])
def test_a_batch_that_is_also_closed_over_is_one_object(way):
    shared = Batch(jnp.zeros(()))

    @ls.jit
    def raise_and_read(batch):
        batch.x += 1
        return shared.x

    with jax.disable_jit(way == "disabled"):
        result = ls.jit(lambda: raise_and_read(shared))() if way == "nested" else raise_and_read(shared)
    assert (result, shared.x) == (1, 1)


def test_references_are_written_as_arguments_and_in_closures():
    total, count = jax.new_ref(jnp.zeros(2)), jax.new_ref(jnp.zeros(()))

    @ls.jit
    def add(total, x):
        total[...] += x
        count[...] += 1

    add(total, 1.0), add(total, 2.0)
    assert (total[...].tolist(), count[...].item()) == ([3, 3], 2)


def test_an_object_that_is_reached_twice_or_has_a_log_keeps_its_identity():
    def raise_and_read(one, other):
        one.x += 1
        return other.x

    shared, logged = Batch(jnp.zeros(())), types.SimpleNamespace(x=jnp.ones(()), log=[])
    assert ls.jit(raise_and_read)(shared, shared) == 1
    assert ls.jit(lambda one: raise_and_read(one, shared))(shared) == 2
    note = ls.jit(lambda run: jax.debug.callback(lambda x: run.log.append(float(x)), run.x))
    note(logged), note(logged)
    assert logged.log == [1, 1]


def test_numpy_on_a_traced_field_is_told_the_way():
    with pytest.raises(jax.errors.TracerArrayConversionError, match=r"Batch are traced.*static_argnames"):
        ls.jit(lambda batch: np.sqrt(batch.x))(Batch(np.ones(2)))
    assert ls.jit(lambda batch: np.sqrt(batch.x), "batch")(Batch(np.full(1, 4.0))) == 2
