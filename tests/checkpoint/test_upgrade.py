"""What the fixtures do not hold. Each file is saved today, then cut down to an older form."""

import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import layerseq as ls
from tests.checkpoint import short_batches
from tests.checkpoint.test_hostile_files import marker, opened, write
from tests.checkpoint.test_round_trip import Slotted
from tests.helpers import assert_close, assert_same_bits, inputs, linear, square

OPTIMIZER_FIELDS = (
    "wrt",
    "unused",
    "accumulate",
    "grown",
    "parameters",
    "serials",
    "optax",
    "steps",
    "state",
)
PROGRESS_FIELDS = ["epochs", "history", "error"]


def to_format_1(path, shared_count=None):
    architecture, tensors = opened(path)
    del architecture["assigned"]
    for record in architecture["nodes"]:
        if "optimizer" in record:
            optimizer = record["optimizer"] = {name: record["optimizer"][name] for name in OPTIMIZER_FIELDS}
            state = {}
            for slot, owner, entry in optimizer["state"]:
                state[slot, None if slot == shared_count else owner] = entry
            optimizer["state"] = [[*key, entry] for key, entry in state.items()]
    match architecture["root"]:
        case ["dict", [*_, "progress"], [["dict", order_keys, order], *_, ["dict", keys, values]]]:
            del order_keys[-1], order[-1]  # last_batch
            values[:] = [values[keys.index(key)] for key in PROGRESS_FIELDS]
            keys[:] = PROGRESS_FIELDS
    write(path, architecture, tensors, version=1)


@pytest.mark.parametrize(
    ("make", "slot"),
    [(optax.adan, "0/t"), (optax.contrib.ademamix, "0/count_m2"), (optax.contrib.simplified_ademamix, "0/t")],
)
def test_a_shared_count_goes_to_each_parameter(tmp_path, make, slot):
    model, tx = linear(), make(0.1)
    optimizer = ls.Optimizer(model, tx)
    ls.fit(model, square, (inputs(),), optimizer, epochs=2)
    ls.save(tmp_path / "file", (model, optimizer))
    to_format_1(tmp_path / "file", slot)
    assert [slot, None] in [
        piece[:2] for piece in opened(tmp_path / "file")[0]["nodes"][1]["optimizer"]["state"]
    ]
    target = linear(1)
    _, loaded = ls.load(tmp_path / "file", into=(target, ls.Optimizer(target, tx)))
    for name in ("bias", "kernel"):
        assert_same_bits(loaded.state_of(name), optimizer.state_of(name))


def test_a_run_resumes_from_whole_epochs(tmp_path):
    def fit(epochs, checkpoint, **options):
        options |= {"batch_size": 2, "validation": (inputs(),), "epochs": epochs, "checkpoint": checkpoint}
        return ls.fit(linear(), square, (inputs(),), optax.sgd(0.1, 0.9), **options)

    fit(2, tmp_path / "file", last_batch="short")
    to_format_1(tmp_path / "file")
    resumed, unbroken = fit(3, tmp_path / "file"), fit(3, None, last_batch="short")
    assert_same_bits(dict(resumed), dict(unbroken))
    assert resumed.validated == unbroken.validated


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_released_format_resumes_with_its_short_batches_to_its_own_releases_losses(number, tmp_path):
    stem, path = short_batches.FIXTURES / f"format-{number}-short-batches", tmp_path / "file"
    path.write_bytes(stem.with_suffix(".safetensors").read_bytes())
    with pytest.raises(ls.CheckpointError, match="its last_batch was short"):
        short_batches.losses(3, path, last_batch="fill")
    short_batches.losses(3, path)
    assert_close(short_batches.losses(4, path), load_file(f"{stem}-losses.safetensors")["loss"])


def test_an_object_with_slots_was_opaque_before_format_4(tmp_path):
    model = linear()
    model.config = Slotted(3)
    ls.save(tmp_path / "file", model)
    architecture, tensors = opened(tmp_path / "file")
    architecture["nodes"][0]["attributes"]["config"] = ["opaque", "Slotted", []]
    write(tmp_path / "file", architecture, tensors, version=3)
    target = linear(1)
    target.config = Slotted(3)
    assert_same_bits(ls.load(tmp_path / "file", into=target), model)


def test_an_optimizer_is_linked_to_the_model_that_has_its_parameters(tmp_path):
    model, tx = ls.Sequential(linear(0), linear(1)), optax.adam(0.1)
    optimizer = ls.Optimizer(model, tx)
    ls.fit(model, square, (inputs(),), optimizer, epochs=1)
    ls.save(tmp_path / "file", (nnx.Linear(1, 1, rngs=nnx.Rngs(0)), model, optimizer))
    to_format_1(tmp_path / "file")
    _, loaded, loaded_optimizer = ls.load(tmp_path / "file", tx=tx, allow=[marker])
    del loaded[0]
    loaded_optimizer.sync(loaded)
    assert_same_bits(loaded_optimizer.state_of("0/kernel"), optimizer.state_of("1/kernel"))


@pytest.mark.parametrize(
    "value", [["opaque", "code", []], {"order": 1, "members": [2, {"progress": {"epochs": 3}}]}]
)
def test_plain_values_that_look_like_records_are_left_alone(tmp_path, value):
    ls.save(tmp_path / "file", value)
    to_format_1(tmp_path / "file")
    assert ls.load(tmp_path / "file", allow=[marker]) == value


@pytest.mark.parametrize("version", [1, 3])
def test_waiting_tangents_weigh_1_each_in_a_file_without_their_weight(tmp_path, version):
    def update(model, optimizer, size):
        optimizer.update(model, {"bias": jnp.full(1, size), "kernel": jnp.zeros((1, 1))})

    model, tx = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(1.0)
    optimizer = ls.Optimizer(model, tx, accumulate=3)
    update(model, optimizer, 1.0)
    update(model, optimizer, 2.0)
    ls.save(tmp_path / "file", (model, optimizer))
    architecture, tensors = opened(tmp_path / "file")
    record = architecture["nodes"][1]["optimizer"]
    record["state"] = [piece for piece in record["state"] if piece[0] != "accumulate/weight"]
    del tensors["1/accumulate/weight"], architecture["crc32"]["1/accumulate/weight"]
    write(tmp_path / "file", architecture, tensors, version=3)
    if version == 1:
        to_format_1(tmp_path / "file")

    model, optimizer = ls.load(tmp_path / "file", tx=tx, allow=[marker])
    update(model, optimizer, 6.0)
    assert model.bias[...].tolist() == [-(1 + 2 + 6) / 3]
