import hashlib
import json
import signal
import sys

import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from tests.helpers import Block, arrays, assert_same_bits, blocks, linear, start_python

TX = optax.adam(0.1)


def contents():
    model = ls.mlp([2, 2, 1], rngs=nnx.Rngs(0), dropout=0.5)
    return [model, ls.Optimizer(model, TX), {"a": (1.5, np.ones(2))}]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "good"
    ls.save(path, contents())
    return path


def forged(good, change, **overrides):
    """A copy whose architecture is changed, under a checksum that fits."""
    with safetensors.safe_open(good, "np") as file:
        metadata = file.metadata()
    text = change(metadata["layerseq_architecture"])
    metadata |= {
        "layerseq_architecture": text,
        "layerseq_checksum": hashlib.sha256(text.encode()).hexdigest(),
    }
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(good), good.with_name("forged"), metadata | overrides
    )
    return good.with_name("forged")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            "corrupt: the tensor '.*' does not match its checksum",
        ),
        (lambda data: data.replace(b"relu", b"gelu"), "corrupt: its architecture"),
        (lambda data: data.replace(b'"layerseq_format":"4"', b'"layerseq_format":"5"'), "format 5, newer"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a layerseq checkpoint"),
        (lambda data: b"PK\x03\x04 a zip archive", "no safetensors file"),
        (lambda data: (2**40).to_bytes(8, "little") + data[8:], "the limit is 100,000,000"),
    ],
)
def test_a_bad_file_says_what_is_wrong_and_fills_nothing(good, tmp_path, spoil, message):
    (tmp_path / "bad").write_bytes(spoil(good.read_bytes()))
    target = contents()
    target[0][0].kernel[...] += 1
    before = arrays(target)
    with pytest.raises(ls.CheckpointError, match=message):
        ls.load(tmp_path / "bad", into=target)
    assert_same_bits(target, before)


def test_an_unknown_name_shows_the_allow_to_write(tmp_path):
    ls.save(tmp_path / "file", blocks(1, activation=linear))
    with pytest.raises(ls.CheckpointError, match=r"allow=\[Block, linear\]"):
        ls.load(tmp_path / "file", allow=[Block])


@pytest.mark.parametrize(
    "name", ["this:s", "this.s", "jax.numpy.load", "jax.numpy.fromfile", "nnx.Linear.__init__"]
)
def test_a_name_outside_the_table_is_not_looked_up(good, name):
    with pytest.raises(ls.CheckpointError, match="names"):
        ls.load(forged(good, lambda text: text.replace("jax.nn.relu", name)), tx=TX)
    assert "this" not in sys.modules


def test_an_allowed_function_is_not_called(good):
    def trap(**kwargs):
        raise AssertionError("sprung")

    name = f"{trap.__module__}:{trap.__qualname__}"
    for entry in (
        ["initializer", name, {}],
        ["object", name, {}],
        ["namedtuple", name, []],
        ["enum", name, "a"],
    ):
        path = forged(
            good,
            lambda text, entry=entry: json.dumps(
                json.loads(text) | {"root": entry, "names": [name], "nodes": []}
            ),
        )
        with pytest.raises(ls.CheckpointError) as caught:
            ls.load(path, allow=[trap])
        assert "sprung" not in str(caught.value)


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_past_the_limit_is_refused(good, depth):
    nested = '{"root":' + '["list",[' * depth + "]]" * depth + ',"old":'
    with pytest.raises(ls.CheckpointError, match="more than 100 deep"):
        ls.load(forged(good, lambda text: text.replace('{"root":', nested, 1)), tx=TX)


def test_saving_past_the_limit_is_refused_too(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        ls.save(tmp_path / "file", loop)


@settings(max_examples=300)
@given(st.data())
def test_mutated_bytes_give_the_right_object_or_an_error(good, data):
    raw = bytearray(good.read_bytes())
    place = data.draw(st.integers(0, len(raw)) | st.integers(len(raw) - 1500, len(raw)) | st.integers(0, 60))
    raw[place : place + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    good.with_name("mutant").write_bytes(raw)
    try:
        loaded = ls.load(good.with_name("mutant"), tx=TX)
    except ls.LayerseqError:
        return
    assert_same_bits(loaded, contents())
    assert repr(loaded) == repr(contents())


junk = st.recursive(
    st.none()
    | st.integers(-2, 30)
    | st.sampled_from(["node", "array", "name", "object", "dict", "nnx.Param", "O"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "__class__"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.data(), st.booleans())
def test_a_forged_architecture_gives_an_object_or_an_error_that_changes_nothing(good, data, into):
    def change(text):
        root = holder = json.loads(text)
        key = data.draw(st.sampled_from(["nodes", "nodes", "nodes", "root", "names", "crc32"]))
        for _ in range(data.draw(st.integers(0, 6))):
            if isinstance(child := holder[key], list | dict) and child:
                holder, key = (
                    child,
                    data.draw(st.sampled_from(list(child) if isinstance(child, dict) else range(len(child)))),
                )
        holder[key] = data.draw(junk)
        return json.dumps(root)

    target = contents()
    target[0][0].kernel[...] += 1
    before = arrays(target)
    try:
        ls.load(forged(good, change), **({"into": target} if into else {"tx": TX}))
    except ls.LayerseqError:
        assert_same_bits(target, before)


FULL_DISK = """
import resource, signal, sys, numpy as np, layerseq as ls
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[2] == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
ls.save(sys.argv[1], np.ones(100_000))
"""


@pytest.mark.parametrize(("how", "code"), [("kill", -signal.SIGXFSZ), ("error", 1)])
def test_a_kill_or_a_full_disk_in_mid_write_leaves_the_previous_file(tmp_path, how, code):
    ls.save(tmp_path / "file", "previous")
    with start_python("-c", FULL_DISK, tmp_path / "file", how) as process:
        output = process.communicate()[0]
    assert process.returncode == code, output
    assert how == "kill" or (
        "earlier file there is untouched" in output and len(list(tmp_path.iterdir())) == 1
    )
    assert ls.load(tmp_path / "file") == "previous"
