"""The three laws of runs, for generated sequences of calls, against the plain loop of `plain.py`.

The plain loop is never split, interrupted or saved, and its best state is a copy of all of it.
`make fuzz` sets LAYERSEQ_RUNS to try many more sequences.
"""

import dataclasses
import functools
import itertools
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import stateful
from hypothesis import strategies as st

import layerseq as ls
from tests.training import plain
from tests.training.totals import Total

COUNT = int(os.environ.get("LAYERSEQ_RUNS", 0))
ROWS = np.cos(np.arange(16.0) ** 2).reshape(8, 2)
HELD_OUT = np.sin(np.arange(6.0) ** 3).reshape(3, 2)
BATCH_SIZE, EPOCH, MOST_STEPS = 3, 3, 120  # The last batch of an epoch is short.
MOST_LAYERS = 3


class Layer(nnx.Module):
    def __init__(self, number):
        self.weight = nnx.Param(jnp.asarray(plain.first_weight(number)))
        options = {"use_bias": False, "use_scale": False, "momentum": plain.MOMENTUM, "epsilon": 0.1}
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0), **options)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(2)), nnx.BatchStat(jnp.ones(2))  # in 64 bits

    def __call__(self, x):
        return x + jnp.tanh(self.norm(x @ self.weight[...]))


def loss_fn(model, x, *, key):
    return plain.noisy_error(model(x), x, key)


def own_step(model, optimizer, x, *, key):
    """Two updates on one batch. Only the second moves the running statistics."""
    optimizer.update(model, ls.grad(loss_fn, update_state=False)(model, x, key=key))
    loss, tangent = ls.value_and_grad(loss_fn)(model, x, key=key)
    optimizer.update(model, tangent)
    return loss


@functools.cache
def one_long_call():
    """Each epoch's shuffled rows, the keys of a call that is never split, and that of its validation."""

    def spy(model, x, *, key):
        return model.weight[...], {"x": x[0], "key": jax.random.key_data(key)}

    history = ls.fit(Total(), spy, (ROWS,), optax.sgd(0.0), epochs=MOST_STEPS, batch_size=1)
    validation_key = ls.evaluate(Total(), spy, (HELD_OUT,))["key"].astype(np.uint32)
    keys = [*history["key"][:MOST_STEPS], validation_key]
    return history["x"].reshape(-1, *ROWS.shape), list(map(jax.random.wrap_key_data, keys))


def in_order(position):
    start = position % EPOCH * BATCH_SIZE
    return ROWS[start : start + BATCH_SIZE]


class Loader:
    """Raises in place of the batch after `failing_after` more."""

    failing_after = None

    def __len__(self):
        return EPOCH

    def __iter__(self):
        return self.batches(range(EPOCH))

    def batches(self, positions):
        for position in positions:
            if self.failing_after is not None:
                self.failing_after -= 1
                if self.failing_after < 0:
                    raise KeyboardInterrupt
            yield (in_order(position),)


class RandomLoader(Loader):
    """It shuffles and adds noise, by default from NumPy's global generator."""

    def __init__(self, random=np.random):
        self.random = random

    def __iter__(self):
        for (x,) in self.batches(self.random.permutation(EPOCH)):
            yield (x + self.random.normal(0, 0.1, x.shape),)


class HeldOut:
    """Like a DataLoader, it draws a seed for each pass."""

    def __iter__(self):
        np.random.random()
        yield (HELD_OUT,)


@dataclasses.dataclass(frozen=True)
class Edit:
    kind: str
    place: int
    number: int  # of the new weights

    def apply(self, layers, side, optimizer=None):
        """Leaves at least one layer that trains."""
        place = self.place % len(layers)
        others_train = any(not side.is_frozen(layer) for layer in [*layers[:place], *layers[place + 1 :]])
        if self.kind == "insert" and len(layers) < MOST_LAYERS:
            layers.insert(place, side.new(self.number))
        elif self.kind == "delete" and others_train:
            del layers[place]
        elif self.kind == "swap":
            layers[0], layers[place] = layers[place], layers[0]
        elif self.kind == "freeze" and others_train:
            side.set_frozen(layers[place], True)
        elif self.kind == "unfreeze":
            side.set_frozen(layers[place], False)
        elif self.kind == "assign":
            side.assign(layers[place], plain.first_weight(self.number))
        elif self.kind == "mask":  # A column of zeros would have no variance, and so only rounding errors.
            keep = None if self.number == 9 else np.arange(4).reshape(2, 2) != self.number % 4
            side.mask(layers, place, keep, optimizer)


class Ours:
    new = Layer

    def is_frozen(layer):
        return layer.weight.get_metadata("frozen", False)

    def set_frozen(layer, frozen):
        (ls.freeze if frozen else ls.unfreeze)(layer)

    def assign(layer, weight):
        ls.assign(layer, {"weight": weight}, strict=False)

    def mask(layers, place, keep, optimizer):
        optimizer.mask({f"{place}/weight": keep})


class Theirs:
    def new(number):
        return plain.Layer(plain.first_weight(number))

    def is_frozen(layer):
        return layer.frozen

    def set_frozen(layer, frozen):
        layer.frozen = frozen

    def assign(layer, weight):
        layer.weight = weight

    def mask(layers, place, keep, optimizer):
        layers[place].set_mask(keep)


@dataclasses.dataclass(frozen=True)
class Call:
    unit: str
    length: int
    every: int | None
    edit: Edit | None  # in a callback, at the first pause
    patience: int | None
    stopper_first: bool
    # Where Ctrl-C comes, and after how many pauses or batches. With "total", a shorter call comes first.
    interruption: tuple[str, int] | None
    restarts: bool  # whether the run goes on in new objects, as in a new process


EDITS = st.builds(
    Edit,
    st.sampled_from(["insert", "delete", "swap", "freeze", "unfreeze", "assign", "mask", "mask"]),
    st.integers(0, 2),
    st.integers(3, 9),
)
CALLS = st.builds(
    Call,
    unit=st.sampled_from(["steps", "epochs"]),
    length=st.integers(2, 7),
    every=st.sampled_from([None, 1, 2]),
    edit=st.none() | EDITS,
    patience=st.sampled_from([None, 1, 3]),
    stopper_first=st.booleans(),
    interruption=st.none() | st.tuples(st.sampled_from(["callback", "data", "total"]), st.integers(0, 3)),
    restarts=st.booleans(),
)


class Runs(stateful.RuleBasedStateMachine):
    finished = 0

    @stateful.initialize(
        kind=st.sampled_from(["arrays", "list", "loader", "random loader", "generator"]),
        last_batch=st.sampled_from(["fill", "short", "drop"]),
        validation=st.sampled_from([[(HELD_OUT,)], HeldOut()]),
        accumulate=st.sampled_from([1, 2]),
        ema=st.sampled_from([None, 0.5]),
        train_step=st.sampled_from([None, own_step]),
        edits=st.lists(EDITS, max_size=2),
        call=CALLS,
    )
    def begin(self, kind, last_batch, validation, accumulate, ema, train_step, edits, call):
        self.train_step = train_step
        self.kind, self.last_batch, self.validation = kind, last_batch, validation
        self.epoch = len(ROWS) // BATCH_SIZE if (kind, last_batch) == ("arrays", "drop") else EPOCH
        np.random.seed(0)
        self.plain_loader = RandomLoader(np.random.RandomState(0))
        self.plain_pass, self.plain_pass_at = None, None
        self.folder = tempfile.TemporaryDirectory()
        self.model = ls.Sequential(Layer(0), Layer(1))
        self.optimizer = ls.Optimizer(self.model, plain.TX, accumulate=accumulate, ema=ema)
        self.plain = plain.Plain([Theirs.new(0), Theirs.new(1)], accumulate, ema, 2 if train_step else 1)
        self.plain.start_averages()
        self.read = 0  # from the generator, which never goes back
        self.new_data()
        for edit in edits:
            self.edit(edit)
        self.fit(call)  # So that every sequence trains.

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()
            Runs.finished += self.plain.steps > 0

    def new_data(self):
        self.loader = RandomLoader() if self.kind == "random loader" else Loader()
        self.data = {
            "arrays": (ROWS,),
            "list": list(Loader()),
            "loader": self.loader,
            "random loader": self.loader,
            "generator": self.loader.batches(itertools.count(self.read)),
        }[self.kind]

    @stateful.rule(edit=EDITS)
    def edit(self, edit):
        edit.apply(self.model, Ours, self.optimizer)
        edit.apply(self.plain.layers, Theirs)
        self.optimizer.sync(self.model)
        self.plain.start_averages()

    @stateful.rule(call=CALLS)
    def fit(self, call):
        if self.kind == "generator" or call.unit == "steps":
            call = dataclasses.replace(call, unit="steps")
        else:
            call = dataclasses.replace(call, length=call.length // 2)
        if self.kind == "random loader" and call.unit == "steps" and self.plain.position % EPOCH:
            call = dataclasses.replace(call, restarts=False)  # No file has the open pass's draws.
        path = Path(self.folder.name, "run")
        path.unlink(missing_ok=True)
        first_read = self.read
        expected = self.plain_call(call)
        last_read, self.read = self.read, first_read
        if call.interruption:
            self.interrupted_call(call, path, expected)
        history = self.our_call(call, path if call.interruption else None, call.length)
        self.read = last_read
        np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-7)
        np.testing.assert_allclose(history["val_loss"], expected["val_loss"], rtol=1e-7)
        pairs = [(self.model, self.optimizer)]
        if call.interruption:
            pairs.append(self.loaded(path))
        for model, optimizer in pairs:
            assert_equal(model, optimizer, self.plain)
            if call.patience:
                best = optimizer.averaged(model) if self.plain.ema else model
                score = ls.evaluate(best, loss_fn, (HELD_OUT,))["loss"]
                np.testing.assert_allclose(score, min(expected["val_loss"]), rtol=1e-7)

    def plain_call(self, call):
        """Gives the history, and in "states" the state after each step and before its callbacks."""
        _, keys = one_long_call()
        state = self.plain
        if "loader" in self.kind and call.unit == "epochs":  # Its epoch is a whole pass.
            state.position += -state.position % EPOCH
        steps = call.length * (self.epoch if call.unit == "epochs" else 1)
        record = {"loss": [], "val_loss": [], "states": [state.copy()], "pauses": []}
        best, waited = None, 0
        for done in range(1, steps + 1):
            record["loss"].append(state.step(self.plain_batch(state.position), keys[state.steps]))
            record["states"].append(state.copy())
            self.read += 1
            if done < steps and not self.is_pause(call, done):
                continue
            score = state.score(HELD_OUT, keys[-1])
            if isinstance(self.validation, HeldOut):
                self.plain_loader.random.random()
            waited += 1
            if score < min(record["val_loss"], default=np.inf):
                best, waited = state.copy(), 0
            record["val_loss"].append(score)
            record["pauses"].append(done)
            if call.edit and len(record["pauses"]) == 1:
                call.edit.apply(state.layers, Theirs)
                state.start_averages()
            if waited == call.patience:
                break
        if call.patience:
            self.plain = best
        return record

    def plain_batch(self, position):
        epoch, index = divmod(position, self.epoch)
        if self.kind == "arrays":
            rows = one_long_call()[0][epoch]
            if self.last_batch == "fill":
                rows = np.concatenate([rows, rows])
            return rows[index * BATCH_SIZE :][:BATCH_SIZE]
        if self.kind != "random loader":
            return in_order(self.read if self.kind == "generator" else position)
        if not index or position != self.plain_pass_at:  # Early stopping may have taken the count back.
            self.plain_pass = itertools.islice(self.plain_loader, index, None)
        self.plain_pass_at = position + 1
        return next(self.plain_pass)[0]

    def is_pause(self, call, done):
        if call.every:
            return done % call.every == 0
        if call.unit == "epochs":
            return done % self.epoch == 0
        return self.kind != "generator" and self.plain.position % self.epoch == 0

    def our_call(self, call, path, length, failing_at=None):
        def edit(count, model, history):
            if call.edit and len(history.validated) == 1:
                call.edit.apply(model, Ours, self.optimizer)
                self.optimizer.sync(model)
            if len(history.validated) - 1 == failing_at:
                raise KeyboardInterrupt

        callbacks = [edit]
        if call.patience:
            callbacks.insert(0 if call.stopper_first else 1, ls.EarlyStopping(patience=call.patience))
        options = {call.unit: length, "every": call.every, "validation": self.validation, "checkpoint": path}
        options.update(callbacks=callbacks, train_step=self.train_step)
        if self.kind == "arrays":
            options.update(batch_size=BATCH_SIZE, last_batch=self.last_batch)
        return ls.fit(self.model, loss_fn, self.data, self.optimizer, **options)

    def interrupted_call(self, call, path, expected):
        """Breaks the run off, and leaves objects and data that it can be resumed with."""
        where, when = call.interruption
        pauses = expected["pauses"]
        was_edited = call.edit is not None
        if where == "total":
            length = pauses[when % len(pauses)]
            if call.unit == "epochs":
                length, rest = divmod(length, self.epoch)
            else:
                rest = 0
            if rest or len(expected["loss"]) == pauses[when % len(pauses)] or length < self.plain.accumulate:
                return
            self.our_call(call, path, length)
        elif where == "callback":
            with pytest.raises(KeyboardInterrupt) as raised:
                self.our_call(call, path, call.length, failing_at=when % len(pauses))
        elif self.can_fail(expected["states"][0]) and when + 1 < len(expected["loss"]):
            self.loader.failing_after = when + 1
            with pytest.raises(KeyboardInterrupt) as raised:
                self.our_call(call, path, call.length)
        else:
            return
        if where != "total" and not was_edited:
            assert_equal(self.model, self.optimizer, expected["states"][len(raised.value.history["loss"])])
        self.loader.failing_after = None
        if call.restarts:
            self.model, self.optimizer = self.loaded(path)
            np.random.seed(when)
        if call.restarts or (where, self.kind) == ("data", "generator"):
            self.new_data()

    def can_fail(self, first):
        """Whether the data can raise, and counts no batches that it passes over on the way to the first."""
        return self.kind == "generator" or ("loader" in self.kind and not first.position % EPOCH)

    def loaded(self, path):
        saved = ls.load(path, allow=[Layer], tx=plain.TX)
        return saved["model"], saved["optimizer"]


def assert_equal(model, optimizer, state):
    assert [Ours.is_frozen(layer) for layer in model] == [layer.frozen for layer in state.layers]
    averaged = optimizer.averaged(model) if state.ema else model
    for ours, average, theirs, its_average in zip(
        model, averaged, state.layers, state.averaged(), strict=True
    ):
        got = [ours.weight[...], average.weight[...], ours.norm.mean[...], ours.norm.var[...]]
        wanted = [theirs.weight, its_average, theirs.mean, theirs.variance]
        for one, other in zip(got, wanted, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("part", range(2 if COUNT else 1))
def test_the_three_laws_hold(part):
    settings = hypothesis.settings(
        max_examples=COUNT or 14,
        stateful_step_count=4,
        derandomize=not COUNT,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # Shrinking would compile for many minutes.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with jax.enable_x64(True):
        stateful.run_state_machine_as_test(Runs, settings=settings)
    print(f"{Runs.finished} sequences that trained held")
    assert Runs.finished


def test_a_file_that_began_in_an_earlier_calls_random_pass_is_refused_in_new_objects(tmp_path):
    path, loader = tmp_path / "run", RandomLoader()
    with jax.enable_x64(True):
        model = ls.Sequential(Layer(0))
        optimizer = ls.Optimizer(model, plain.TX)
        ls.fit(model, loss_fn, loader, optimizer, steps=1)
        ls.fit(model, loss_fn, loader, optimizer, steps=1, checkpoint=path)
        saved = ls.load(path, allow=[Layer], tx=plain.TX)
        with pytest.raises(ls.CheckpointError, match="does not give the batches"):
            ls.fit(saved["model"], loss_fn, RandomLoader(), saved["optimizer"], steps=2, checkpoint=path)


@pytest.mark.parametrize(("earlier", "length", "pause"), [(2, 2, 0), (1, 3, 0), (2, 5, 1)])
def test_a_run_that_began_in_an_earlier_calls_random_pass_goes_on_after_a_pause(earlier, length, pause):
    call = Call("steps", earlier, None, None, None, stopper_first=False, interruption=None, restarts=False)
    with jax.enable_x64(True):
        runs = Runs()
        runs.begin("random loader", "short", HeldOut(), 1, None, None, [], call)
        runs.fit(dataclasses.replace(call, length=length, interruption=("callback", pause)))
        runs.teardown()


def test_it_also_goes_on_after_ctrl_c_in_a_save(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def losses(is_interrupted):
        np.random.seed(0)
        model, loader, path = ls.Sequential(Layer(0)), RandomLoader(), tmp_path / str(is_interrupted)
        run = functools.partial(ls.fit, model, loss_fn, loader, ls.Optimizer(model, plain.TX))
        run(steps=2)
        if is_interrupted:
            monkeypatch.setattr("layerseq.training.run.saving.RunFile.save", interrupt)
            with pytest.raises(KeyboardInterrupt):
                run(steps=5, checkpoint=path)
        return run(steps=5, checkpoint=path)["loss"]

    with jax.enable_x64(True):
        np.testing.assert_allclose(losses(True), losses(False), rtol=1e-7)


@pytest.mark.parametrize("way_on", ["anyway", "another loader", "no randomness"])
def test_it_is_refused_after_ctrl_c_in_the_loader(way_on, tmp_path):
    np.random.seed(0)
    loader = Loader() if way_on == "no randomness" else RandomLoader()
    with jax.enable_x64(True):
        model = ls.Sequential(Layer(0))
        optimizer = ls.Optimizer(model, plain.TX)
        ls.fit(model, loss_fn, loader, optimizer, steps=1)
        run = functools.partial(ls.fit, model, loss_fn, steps=6, checkpoint=tmp_path / "run")
        loader.failing_after = 3
        with pytest.raises(KeyboardInterrupt):
            run(loader, optimizer)
        loader.failing_after = None
        for _ in range(0 if way_on == "no randomness" else 2):
            with pytest.raises(ls.CheckpointError, match="random pass of an earlier call"):
                run(loader, optimizer)
        data = RandomLoader() if way_on == "another loader" else loader
        history = run(data, optimizer, resume="anyway" if way_on == "anyway" else "same")
    assert len(history["loss"]) == 6
