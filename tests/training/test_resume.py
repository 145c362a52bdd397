"""A resumed run equals an unbroken one, or is refused."""

import errno
import itertools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, inputs
from tests.training.totals import SGD, Loader, Stream, Total, adding, interrupting, numbered

X = inputs(8, 4)
Y = np.sin(X)


def error(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def network(seed=0, frozen=False):
    model = ls.mlp([4, 4, 4], dropout=0.1, rngs=nnx.Rngs(seed))
    if frozen:
        ls.freeze(model[0])
    return model


def adamw(rate=0.01, length=1000, clip=1.0, **options):
    rates = optax.cosine_decay_schedule(rate, length)
    return optax.chain(optax.clip_by_global_norm(clip), optax.adamw(rates, **options))


def fit(path, model=None, loss_fn=error, data=(X, Y), tx=None, epochs=4, **options):
    options = {"batch_size": 4, "validation": (X, Y), **options}
    return ls.fit(model or network(), loss_fn, data, tx or adamw(), epochs=epochs, checkpoint=path, **options)


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    path = tmp_path_factory.mktemp("half") / "run"
    fit(path, epochs=2)
    return path.read_bytes()


@pytest.fixture
def path(half, tmp_path):
    (tmp_path / "run").write_bytes(half)
    return tmp_path / "run"


OTHERS = {
    "targets": (lambda: {"data": (X, -Y)}, "trained on other data"),
    "one number": (lambda: {"data": (X, np.where(Y.max() == Y, 0, Y))}, "trained on other data"),
    "order": (lambda: {"data": (X[::-1], Y[::-1])}, "trained on other data"),
    "validation": (lambda: {"validation": (X, -Y)}, "validated on other data"),
    "batch size": (lambda: {"batch_size": 2}, "its batch_size was 4, and this call's is 2"),
    "last batch": (lambda: {"last_batch": "drop"}, "its last_batch was fill"),
    "no validation": (lambda: {"validation": None}, "it had validation, and this call has none"),
    "stopper": (lambda: {"callbacks": [ls.EarlyStopping()]}, "its early stopping was None"),
    "loss": (
        lambda: {"loss_fn": lambda *arguments: 1.01 * error(*arguments)},
        r"the loss.*\(mul\), and has gained the number 1\.01",
    ),
    "rate": (lambda: {"tx": adamw(0.011)}, "other settings.*0.011 where it had 0.01"),
    "schedule": (lambda: {"tx": adamw(length=2000)}, "other settings"),
    "clipping": (lambda: {"tx": adamw(clip=2.0)}, "other settings"),
    "less clipping": (lambda: {"tx": adamw(clip=0.5)}, "other settings"),
    "decay": (lambda: {"tx": adamw(weight_decay=2e-4)}, "other settings"),
    "b2": (lambda: {"tx": adamw(b2=0.99)}, "other settings"),
    "eps": (lambda: {"tx": adamw(eps=1e-7)}, "other settings"),
    "weights": (lambda: {"model": network(1)}, "starts from other weights than the run in the file"),
    "frozen": (lambda: {"model": network(frozen=True)}, "'0/bias' is frozen now"),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("epochs", [2, 4], ids=["finished", "longer"])
def test_another_runs_file_is_refused_and_nothing_changes(other, epochs, path, half):
    make, message = OTHERS[other]
    options = {"model": network(), **make()}
    before = arrays(options["model"])
    with pytest.raises(ls.CheckpointError, match=f'{message}.*resume="never".*resume="anyway"'):
        fit(path, epochs=epochs, **options)
    assert_same_bits(arrays(options["model"]), before)
    assert (path.read_bytes(), os.listdir(path.parent)) == (half, ["run"])


def test_the_same_run_resumes_from_new_functions_rounded_data_and_the_files_own_model(path):
    whole = fit(None)
    nudged = np.nextafter(X, np.float32(9)).astype(np.float64)
    history = fit(path, loss_fn=lambda m, x, y: ((m(x) - y) ** 2).mean(), data=(nudged, Y), epochs=3)
    np.testing.assert_allclose(history["loss"], whole["loss"][:6], rtol=1e-5)
    loaded = ls.load(path, tx=adamw())
    np.testing.assert_allclose(
        fit(path, loaded["model"], tx=loaded["optimizer"])["loss"], whole["loss"], 1e-5
    )


def test_anyway_takes_the_files_state_and_never_starts_afresh(path):
    saved = ls.load(path, tx=adamw())["model"]
    options = {"tx": adamw(0.0), "data": (X[:6], -Y[:6]), "batch_size": 2}
    model = network(1)
    assert len(fit(path, model, resume="anyway", epochs=3, **options)["loss"]) == 4 + 3
    assert_same_bits(ls.parameters(model), ls.parameters(saved))
    assert len(fit(path, network(1), **options)["loss"]) == 4 + 6  # It is this script's run now.
    assert_same_bits(dict(fit(path, network(2), resume="never")), dict(fit(None, network(2))))


def test_a_loaded_optimizer_that_is_ahead_or_has_a_new_rate_is_refused(tmp_path):
    path, tx = tmp_path / "run", optax.inject_hyperparams(optax.sgd)(0.1)
    fit(path, tx=tx, epochs=2)
    loaded = ls.load(path, tx=tx)
    model, optimizer = loaded["model"], loaded["optimizer"]
    optimizer.hyperparams["learning_rate"] = 0.01
    with pytest.raises(ls.CheckpointError, match="other hyperparameters"):
        fit(path, model, tx=optimizer)
    fit(None, model, tx=optimizer, epochs=1)
    before = arrays(model), arrays(optimizer)
    with pytest.raises(ls.CheckpointError, match="made 6 steps, and the file's only 4"):
        fit(path, model, tx=optimizer)
    assert_same_bits((arrays(model), arrays(optimizer)), before)


def test_the_optimizer_that_wrote_a_file_goes_on_whatever_has_changed(tmp_path):
    def run(path, second):
        model = network()
        optimizer = ls.Optimizer(model, adamw())
        fit(path, model, tx=optimizer, epochs=2)
        del model[1:3]
        history = fit(path, model, lambda *a: 2 * error(*a), (X, -Y), optimizer, epochs=second)
        return history["loss"], ls.parameters(model)

    (whole, weights), (last, expected) = run(tmp_path / "run", 5), run(None, 3)
    assert_same_bits((whole[4:], weights), (last, expected))
    assert_same_bits(ls.parameters(ls.load(tmp_path / "run")["model"]), expected)


def test_an_optimizer_does_not_go_on_with_a_file_that_another_run_has_replaced(tmp_path):
    model, path = network(), tmp_path / "run"
    optimizer = ls.Optimizer(model, adamw())
    fit(path, model, tx=optimizer, epochs=1)
    fit(path, network(1), resume="never")
    with pytest.raises(ls.CheckpointError, match="other weights"):
        fit(path, model, tx=optimizer)


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_loop_must_raise_its_total_and_may_then_start_again(is_bare, tmp_path):
    def script(*totals):
        model = network()
        tx = adamw() if is_bare else ls.Optimizer(model, adamw())
        return [len(fit(tmp_path / "run", model, tx=tx, epochs=epochs)["loss"]) for epochs in totals]

    for _ in range(2):
        with pytest.raises(ls.BadValueError, match="epochs=1 is the total"):
            script(1, 1)
    assert script(1, 2) == [2, 4]
    assert script(1, 2, 3) == [4, 4, 6]


@pytest.mark.parametrize("saves", [0, 2])
def test_a_run_goes_on_after_a_full_disk(saves, tmp_path, monkeypatch):
    model, left, write = network(), iter(range(saves)), safetensors.numpy.save_file
    optimizer = ls.Optimizer(model, adamw())

    def filling_up(*arguments):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.numpy, "save_file", filling_up)
        with pytest.raises(ls.StorageError):
            fit(tmp_path / "run", model, tx=optimizer)
    assert_same_bits(dict(fit(tmp_path / "run", model, tx=optimizer)), dict(fit(None)))


def test_a_refusal_says_that_the_files_run_has_diverged(tmp_path):
    path = tmp_path / "run"
    with pytest.raises(ls.DivergenceError) as raised:
        fit(path, tx=optax.sgd(50.0), epochs=50)
    with pytest.raises(ls.CheckpointError, match=f"other settings.*diverged at step {raised.value.step}"):
        fit(path, tx=optax.sgd(0.1))
    assert np.isfinite(ls.load(path)["model"][0].kernel[...]).all()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_mount_without_locks_or_modes_takes_a_run(code, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(code, "no locks")))
    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, mock.Mock(side_effect=PermissionError(errno.EPERM, "no modes")))
    assert [len(fit(tmp_path / "run", epochs=epochs)["loss"]) for epochs in (1, 2)] == [2, 4]
    assert os.listdir(tmp_path) == ["run"]


def test_anyway_keeps_a_rate_and_a_frozen_set_that_are_new_to_the_run(tmp_path):
    def run(rate, frozen, epochs, **options):
        model = network(frozen=frozen)
        optimizer = ls.Optimizer(model, optax.inject_hyperparams(optax.sgd)(rate))
        halve = lambda *_: optimizer.hyperparams.__setitem__("learning_rate", rate / 2)  # noqa: E731
        fit(
            tmp_path / "run", model, tx=optimizer, epochs=epochs, callbacks=[halve] * (epochs == 1), **options
        )
        return optimizer.hyperparams["learning_rate"], model[0].kernel[...]

    run(0.5, False, 1)
    rate, kernel = run(0.5, False, 2, resume="anyway")
    assert rate == 0.25
    assert_same_bits(run(0.125, True, 3, resume="anyway"), (jnp.float32(0.125), kernel))


def test_another_architecture_is_refused_with_the_ways_on(path):
    with pytest.raises(
        ls.StructureError, match=r"the target has 0\.2\. If the model was edited.*resume=\"never\""
    ):
        fit(path, ls.mlp([4, 4, 4], dropout=0.2, rngs=nnx.Rngs(0)), resume="anyway")


def test_a_mask_by_path_counts_among_the_settings(tmp_path):
    decayed = lambda name: optax.adamw(0.01, mask=lambda tree: {p: name in p for p in tree})  # noqa: E731
    for epochs in (1, 2):
        fit(tmp_path / "run", tx=decayed("kernel"), epochs=epochs)
    with pytest.raises(ls.CheckpointError, match="other settings"):
        fit(tmp_path / "run", tx=decayed("0/"))


def test_a_path_that_another_run_is_using_is_refused(tmp_path):
    def meanwhile(*_):
        with pytest.raises(
            ls.CheckpointError, match=r"another run is using.*delete its lock '.*\.run\.lock'"
        ):
            fit(tmp_path / "run", resume="never")
        return True

    assert len(fit(tmp_path / "run", callbacks=[meanwhile])["loss"]) == 2


STREAMS = {
    "generator": lambda: iter(numbered(range(99))),
    "loader": lambda: Loader(3, seed=0),
    "stream": lambda: Stream(3, seed=0),
    "list": lambda: numbered(range(3)),
}


def seen(data, path, steps=11, model=None, optimizer=SGD, **options):
    history = ls.fit(model or Total(), adding, data, optimizer, steps=steps, checkpoint=path, **options)
    return history["x"].tolist(), history.validated


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("first", [3, 7])
@pytest.mark.parametrize("is_live", [False, True])
def test_an_iterable_goes_on_where_it_was(kind, first, is_live, tmp_path):
    data, model = STREAMS[kind](), Total()
    live = {"model": model, "optimizer": ls.Optimizer(model, SGD), "prefetch": 2}
    seen(data, tmp_path / "run", first, **live)
    resumed = seen(data, tmp_path / "run", **live) if is_live else seen(STREAMS[kind](), tmp_path / "run")
    assert resumed == seen(STREAMS[kind](), None)


def test_a_stream_with_other_batches_is_refused_or_goes_on_anyway_from_where_it_is(tmp_path):
    path = tmp_path / "run"
    seen(iter(numbered(range(9))), path, 4)
    for numbers in [range(4, 9), [0, 1, 2, 9, 4], [0, 2, 1, 3, 4], [0]]:
        with pytest.raises(ls.CheckpointError, match="does not give the batches that it gave"):
            seen(iter(numbered(numbers)), path)
    assert seen(iter(numbered(range(4, 9))), path, 6, resume="anyway")[0] == list(range(6))
    assert seen(iter(numbered(range(4, 9))), path, 8)[0] == list(range(8))  # It is this script's run now.


def failing_after(count):
    yield from numbered(range(count))
    raise KeyboardInterrupt


def test_a_run_without_pauses_is_saved_on_the_way_out(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        seen(failing_after(5), tmp_path / "run")
    assert ls.load(tmp_path / "run", allow=[Total], tx=SGD)["model"].weight[...] == sum(range(5))
    assert seen(iter(numbered(range(99))), tmp_path / "run")[0] == list(range(11))


def test_a_long_run_is_saved_between_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr("layerseq.training.run.saving._MOST_SECONDS_UNSAVED", 0)
    weights = []

    def batches():
        for number in itertools.count(1):
            yield from numbered([number])
            if number > 1:  # This runs during step `number`.
                weights.append(ls.load(tmp_path / "run", allow=[Total], tx=SGD)["model"].weight[...])

    seen(batches(), tmp_path / "run", 5)
    assert weights == [1, 3, 6]


def test_a_failure_to_save_on_the_way_out_does_not_hide_the_error(tmp_path):
    def batches():
        yield from numbered(range(2))
        (tmp_path / "run").mkdir()
        raise KeyError

    with pytest.raises(KeyError) as raised:
        seen(batches(), tmp_path / "run")
    assert "could not be saved" in raised.value.__notes__[0]


@pytest.mark.parametrize("kind", ["loader", "stream", "list"])
@pytest.mark.parametrize("at", [1, 2])
def test_a_pause_that_was_cut_short_comes_again_and_only_once(kind, at, tmp_path):
    def double(epoch, model, history):
        model.weight[...] *= 2

    def run(path, *more):
        options = {"epochs": 3, "validation": numbered([1]), "callbacks": [double, *more]}
        return *seen(STREAMS[kind](), path, None, model := Total(), **options), model.weight[...]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", interrupting(at))
    assert run(tmp_path / "run") == run(None)


def test_sequential_members_that_were_interrupted_apart_catch_up(tmp_path, monkeypatch):
    def run(path):
        models, options = [Total(), Total()], {"method": "sequential", "batch_size": 1, "checkpoint": path}
        histories = ls.fit_ensemble(models, adding, (np.arange(6.0),), SGD, epochs=2, **options)
        return [(h["x"].tolist(), model.weight[...]) for h, model in zip(histories, models, strict=True)]

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("layerseq.training.run.progress.Progress.advance", interrupt)
        with pytest.raises(KeyboardInterrupt) as raised:
            run(tmp_path / "run")
    ahead, behind = (len(history["loss"]) for history in raised.value.history)
    assert ahead > behind
    assert run(tmp_path / "run") == run(None)


def test_a_second_stage_with_its_own_file_resumes_in_mid_epoch(tmp_path):
    def script(folder, steps):
        model, data = Total(), Loader(3, seed=0)
        live = {"model": model, "optimizer": ls.Optimizer(model, SGD)}
        return seen(data, folder / "a", 4, **live), seen(data, folder / "b", steps, **live), model.weight[...]

    script(tmp_path / "broken", 3)
    assert script(tmp_path / "broken", 7) == script(tmp_path / "whole", 7)


def test_a_run_moves_to_a_mesh_and_another_run_is_refused_there(path):
    options = {"mesh": jax.make_mesh((2,), ("data",)), "shard": "fsdp"}
    with pytest.raises(ls.CheckpointError, match=r"the loss.*gained the number 2"):
        fit(path, loss_fn=lambda *arguments: 2 * error(*arguments), **options)
    with jax.set_mesh(options["mesh"]):
        fit(path, epochs=3, **options)
    np.testing.assert_allclose(fit(path, **options)["loss"], fit(None)["loss"], rtol=1e-5)


def test_early_stopping_undoes_no_edit_that_was_made_between_two_calls(tmp_path):
    model = network()
    optimizer = ls.Optimizer(model, adamw())
    for epochs, width in [(2, 4), (4, 2)]:
        ls.units(model, "0", X).keep(range(width))
        fit(tmp_path / "run", model, tx=optimizer, epochs=epochs, callbacks=[ls.EarlyStopping()])
        assert model[0].kernel.shape == (4, width)


def test_a_bare_stage_goes_on_from_an_earlier_one_that_was_found_finished(tmp_path):
    def script(folder, stages):
        model = network()
        return [fit(folder / stage, model, epochs=2)["loss"] for stage in stages]

    script(tmp_path / "broken", "a")
    assert_same_bits(script(tmp_path / "broken", "ab"), script(tmp_path / "whole", "ab"))
