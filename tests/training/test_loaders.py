"""Loaders resume as people write them. The reference is the same script, unbroken."""

import contextlib
import random
import shutil

import numpy as np
import pytest

import layerseq as ls
from tests.training.totals import SGD, Total, adding, interrupting

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*set_vital")


class Rows:
    """Six examples, with noise. It raises in place of read number `failing`."""

    def __init__(self, noise=lambda: 0, failing=None):
        self.noise, self.failing, self.reads = noise, failing, 0
        self.values = np.arange(6.0) ** 2

    def __len__(self):
        return 6

    def __getitem__(self, row):
        self.reads += 1
        if self.reads == self.failing:
            raise KeyboardInterrupt
        return (np.float32(self.values[row] + self.noise()),)


def torch_data():
    return pytest.importorskip("torch").utils.data


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    with contextlib.suppress(ImportError):
        import torch

        torch.manual_seed(seed)


class InPlace:
    """A loader whose order depends on all its earlier shuffles."""

    def __init__(self, rows):
        self.rows, self.order = rows, list(range(6))

    def __iter__(self):
        np.random.shuffle(self.order)
        for start in range(0, 6, 2):
            yield (np.array([self.rows[row][0] for row in self.order[start : start + 2]]),)


class Resumable:
    def __init__(self, rows):
        self.rows, self.place = rows, [0, 0]

    def __iter__(self):
        while self.place[1] < 3:
            batch = self.rows[self.place[1]][0] + 100 * self.place[0]
            self.place[1] += 1
            yield (np.array([batch]),)
        self.place = [self.place[0] + 1, 0]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Counting:
    """A sampler that counts its own epochs."""

    passes = 0

    def __len__(self):
        return 6

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(6).tolist())


def augmented(rows):
    torch = pytest.importorskip("torch")
    own = np.random.default_rng(np.random.randint(99))
    rows.noise = lambda: random.random() + np.random.random() + torch.rand(()).item() + own.random()
    return {
        "data": torch_data().DataLoader(rows, 2, shuffle=True),
        "validation": torch_data().DataLoader(Rows(), 3),
    }


def shared(rows):
    generator = pytest.importorskip("torch").Generator().manual_seed(random.randrange(99))
    train, held_out = (torch_data().DataLoader(each, 2, True, generator=generator) for each in (rows, Rows()))
    return {"data": train, "validation": held_out}


def told_its_epoch(rows):
    sampler = torch_data().DistributedSampler(rows, 1, 0)
    return {"data": torch_data().DataLoader(rows, 2, sampler=sampler), "each": sampler.set_epoch}


def with_workers(rows, **options):
    rows.noise, rows.failing = random.random, None
    return {"data": torch_data().DataLoader(rows, 2, shuffle=True, num_workers=1, **options)}


def stateful(rows):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    rows.noise = lambda: pytest.importorskip("torch").rand(()).item()
    return {"data": loaders.StatefulDataLoader(rows, 2, shuffle=True)}


def noisy(rows):
    rows.noise = np.random.random
    return rows


def transformed(rows):
    class Dataset:
        __module__ = "datasets.arrow_dataset"
        format = property(lambda self: {"type": "custom"})
        __len__ = rows.__len__

        def __getitem__(self, numbers):
            return {"x": [noisy(rows)[number][0] for number in numbers]}

    return {"data": Dataset(), "batch_size": 2, "loss_fn": lambda model, batch: adding(model, batch["x"])}


SCRIPTS = {
    "augmented": augmented,
    "a shared generator": shared,
    "a counting sampler": lambda rows: {"data": torch_data().DataLoader(rows, 2, sampler=Counting())},
    "set_epoch": told_its_epoch,
    "workers": with_workers,
    "persistent workers": lambda rows: with_workers(rows, persistent_workers=True),
    "torchdata": stateful,
    "in place": lambda rows: {"data": InPlace(noisy(rows)), "each": lambda _: np.random.random()},
    "read ahead": lambda rows: {"data": InPlace(noisy(rows)), "prefetch": 2},
    "state_dict": lambda rows: {"data": Resumable(noisy(rows)), "each": lambda _: np.random.random()},
    "a transform": transformed,
}


def seen(script, path, seed, rows=None, callbacks=(), **options):
    seed_all(seed)
    options = {"epochs": 6, "loss_fn": adding, **SCRIPTS[script](rows or Rows()), **options}
    each = options.pop("each", lambda count: None)
    callbacks = [lambda count, *_: each(count + 1), *callbacks]
    history = ls.fit(Total(), optimizer=SGD, checkpoint=path, callbacks=callbacks, **options)
    return history["x"].tolist(), history.get("val_loss", np.zeros(0)).tolist()


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("end", ["killed", "killed in an epoch", "in a callback", "in the loader"])
def test_a_script_without_a_seed_resumes_to_the_unbroken_run(script, end, tmp_path):
    path, rows, options = tmp_path / "run", Rows(), {}
    if end == "killed in an epoch" and script != "set_epoch":
        options["every"] = 2
    if end == "in the loader" and "workers" not in script:
        rows.failing, callbacks = 11 if script == "state_dict" else 28, []
    else:
        callbacks = [interrupting(16 if options else 4)]
    if "killed" in end:  # What is left is the file as it was at the last pause.
        callbacks.insert(0, lambda *_: path.exists() and shutil.copy(path, tmp_path / "left"))
    with pytest.raises(KeyboardInterrupt):
        seen(script, path, 0, rows, callbacks, **options)
    resumed = seen(script, tmp_path / "left" if "killed" in end else path, 1, **options)
    assert resumed == seen(script, None, 0, **options)


@pytest.mark.parametrize(("script", "most"), [("augmented", 2 * 6), ("state_dict", 1), ("torchdata", 2)])
def test_resuming_at_epoch_50_reads_at_most_two_epochs(script, most, tmp_path):
    seen(script, tmp_path / "run", 0, epochs=50)
    rows = Rows()
    assert len(seen(script, tmp_path / "run", 1, rows, epochs=51)[0]) == 51 * 3
    assert 6 // 2 <= rows.reads <= most + 6


@pytest.mark.parametrize("script", ["augmented", "in place"])
def test_one_other_example_is_refused_and_no_generator_moves(script, tmp_path):
    seen(script, tmp_path / "run", 0, epochs=3)
    for row in range(6):
        rows = Rows()
        rows.values[row] += 0.01
        with pytest.raises(ls.CheckpointError, match="does not give the batches that it gave"):
            seen(script, tmp_path / "run", 1, rows)
        after = np.random.random()
        seed_all(1)
        SCRIPTS[script](Rows())
        assert after == np.random.random()


def test_another_validation_loader_is_refused(tmp_path):
    other = Rows()
    other.values[-1] = 0
    seen("in place", tmp_path / "run", 0, epochs=2, validation=InPlace(Rows()))
    with pytest.raises(ls.CheckpointError, match="validated on other data"):
        seen("in place", tmp_path / "run", 1, validation=InPlace(other))


def test_a_callback_that_draws_goes_on_with_its_numbers(tmp_path):
    def run(epochs, path, seed):
        seed_all(seed)
        log = lambda epoch, model, history: history.log("drawn", random.gauss() + np.random.normal())  # noqa: E731
        options = {"epochs": epochs, "callbacks": [log], "checkpoint": path}
        return ls.fit(Total(), adding, (np.ones(2),), SGD, **options)["drawn"].tolist()

    run(3, tmp_path / "run", 0)
    assert run(5, tmp_path / "run", 1) == run(5, None, 0)
