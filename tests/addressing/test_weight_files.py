"""`assign` from other programs' files: 8-bit floats, folders and shards. None needs PyTorch."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import layerseq as ls
from tests.helpers import arrays, assert_same_bits, linear

WEIGHT = np.float32([[0.5, 2], [-4, 1.5]])
BIAS = np.float32([3, -1])
SHARDS = {"0.weight": "model-00001-of-00002.safetensors", "0.bias": "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


def model():
    return ls.Sequential(linear(0, 2, 2))


def assert_takes(source):
    taker = model()
    ls.assign(taker, source, layout="torch")
    assert taker(np.float32([1, 10])).tolist() == [23.5, 10]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a [model] é"
    folder.mkdir()
    safetensors.numpy.save_file({"0.weight": WEIGHT}, folder / SHARDS["0.weight"])
    safetensors.numpy.save_file({"0.bias": BIAS}, folder / SHARDS["0.bias"])
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "bfloat16", "float16"])
def test_narrow_floats_are_read_exactly(dtype, tmp_path):
    tensors = {"0.weight": WEIGHT.astype(jnp.dtype(dtype)), "0.bias": BIAS.astype(jnp.dtype(dtype))}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_takes(tmp_path / "model.safetensors")
    assert_takes(tmp_path)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_a_quantised_weight_is_not_taken_without_its_scale(dtype):
    source = {"0.weight": WEIGHT.astype(jnp.dtype(dtype)), "0.bias": BIAS}
    for scale in ("weight_scale_inv", "SCB", "weight.absmax"):
        with pytest.raises(ls.BadValueError, match=f"'0/{scale}' beside it. If that is its scale"):
            ls.assign(model(), source | {f"0.{scale}": 0.1}, strict=False, layout="torch")
    unbiased = ls.Sequential(linear(0, 2, 2, use_bias=False))
    assert ls.assign(unbiased, source, strict=False, layout="torch").unexpected == ["0/bias"]
    assert ls.assign(model(), source | {"1.weight_scale": 0.1}, strict=False, layout="torch").unexpected
    assert ls.assign(model(), {"0/kernel": WEIGHT, "0/scale": 0.1}, strict=False).unexpected


def test_a_packed_dtype_is_named(tmp_path):
    header = json.dumps({"0.bias": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(ls.CheckpointError, match="packed dtype F4"):
        ls.assign(model(), tmp_path / "file", strict=False, layout="torch")


def test_an_index_or_its_folder_gives_all_shards(folder):
    (folder / "._model.safetensors").write_text("what macOS leaves beside a copy")
    for source in (folder, str(folder), folder / INDEX):
        assert_takes(source)


def test_a_folder_is_read_as_from_pretrained_reads_it(folder):
    (folder / INDEX).rename(folder / "model.safetensors.index.fp16.json")
    assert_takes(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"0.bias": "gone-00001-of-00001.safetensors"}}))
    safetensors.numpy.save_file({"0.weight": WEIGHT, "0.bias": BIAS}, folder / "model.safetensors")
    safetensors.numpy.save_file({"0.bias": -BIAS}, folder / SHARDS["0.bias"])
    assert_takes(folder)


def test_the_links_of_hugging_faces_cache_are_followed_last(folder, tmp_path):
    for number, path in enumerate(list(folder.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_takes(folder)
    assert_takes(folder / INDEX)


def test_the_old_names_of_berts_norms():
    norm = ls.Sequential(nnx.LayerNorm(2, rngs=nnx.Rngs(0)))
    ls.assign(norm, {"0.gamma": WEIGHT[0], "0.beta": BIAS}, layout="torch")
    assert (norm[0].scale[...].tolist(), norm[0].bias[...].tolist()) == ([0.5, 2], [3, -1])


def index_with(**changes):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": SHARDS | changes}))


FAULTS = {
    "is not there": lambda folder: (folder / SHARDS["0.bias"]).unlink(),
    "00002.safetensors' is truncated": lambda folder: (folder / SHARDS["0.bias"]).write_bytes(b""),
    "not valid JSON": lambda folder: (folder / INDEX).write_text('{"weight_map": {'),
    'no "weight_map"': lambda folder: (folder / INDEX).write_text("[]"),
    "has no such tensor": index_with(more=SHARDS["0.bias"]),
    "'../other', which lies outside": index_with(more="../other"),
    "'/other', which lies outside": index_with(more="/other"),
    "2 sets of weights": lambda folder: (folder / "other.safetensors").touch(),
    "no file named": lambda folder: [path.unlink() for path in folder.glob("model*")],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_folder_is_named_and_changes_nothing(message, folder):
    FAULTS[message](folder)
    taker = model()
    before = arrays(taker)
    with pytest.raises(ls.LayerseqError, match=message):
        ls.assign(taker, folder, layout="torch")
    assert_same_bits(taker, before)


def test_what_lies_outside_under_need_not_be_arrays():
    source = {"arch": "mlp", "groups": [{"lr": 0.1}], "model": {"0.weight": WEIGHT, "0.bias": BIAS}}
    for under in ("model", "model."):
        assert not any(ls.assign(model(), source, under=under, layout="torch"))
    with pytest.raises(ls.StructureError, match="lie under 'module' there"):
        ls.assign(model(), {"module.0.weight": WEIGHT}, layout="torch")


def test_dotted_names_suggest_the_layout(folder):
    for options in ({}, {"strict": False}, {"under": "0"}):
        with pytest.raises(ls.StructureError, match='pass layout="torch"'):
            ls.assign(model(), folder, **options)
    with pytest.raises(ls.BadValueError, match="layout must be one of 'torch'"):
        ls.assign(model(), folder, layout="pytorch")
