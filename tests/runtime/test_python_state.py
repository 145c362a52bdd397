"""A compiled function that writes to Python objects, or draws from Python's generators."""

import dataclasses
import random
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import layerseq as ls
from tests.helpers import compilations, linear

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


def test_a_draw_that_decides_a_branch_is_refused():
    generator = random.Random(7)  # Its first two draws are below a half, and its third is not.
    with pytest.raises(ls.UsageError, match="the generator 'generator'"):
        ls.jit(lambda x: x if generator.random() < 0.5 else -x)(1.0)


def test_a_generator_that_is_seeded_inside_or_moved_by_another_thread_is_fine():
    def beside_a_loader():
        loader = threading.Thread(target=np.random.normal)
        loader.start(), loader.join()
        return 2.0

    expected = np.float32(np.random.default_rng(3).normal())
    assert results_of("jit", lambda: np.random.default_rng(3).normal(), 2) == [expected] * 2
    assert results_of("fit", beside_a_loader, 2) == [2, 2]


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
