"""Files with valid checksums and any description: they load or are refused, and call nothing."""

import contextlib
import copy
import functools
import hashlib
import json
import os
import tracemalloc
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import layerseq as ls
from layerseq.checkpoint.drafts import draft_folder
from tests.helpers import assert_same_bits, inputs, linear, run_python, square

CALLS = []


def marker(*args, **kwargs):
    CALLS.append(args)
    return {}


MARKER = ["name", f"{marker.__module__}:marker"]
METHODS = (
    "items keys values get shape dtype copy pop update get_raw_value __jax_array__ __array__ __len__ __call__"
)
TRAP = ["object", "types.SimpleNamespace", dict.fromkeys(METHODS.split(), MARKER)]
ENTRIES = [
    MARKER,
    TRAP,
    ["partial", MARKER, [], {}],
    ["list", [TRAP]],
    ["dict", ["a"], [TRAP]],
    ["node", 0],
    ["node", 2],
    ["range", [0, 10**18, 1]],
    None,
    -1,
    "x",
    [],
    {},
]


def opened(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["layerseq_architecture"]), safetensors.numpy.load_file(path)


def write(path, architecture, tensors, version=2):
    names = [*architecture["names"], MARKER[1], "types.SimpleNamespace"]
    text = json.dumps({**architecture, "names": names})
    checksum = hashlib.sha256(text.encode()).hexdigest()
    metadata = {"layerseq_format": str(version), "layerseq_architecture": text, "layerseq_checksum": checksum}
    safetensors.numpy.save_file(tensors, path, metadata)


def build():
    rngs = nnx.Rngs(0)
    norm = nnx.WeightNorm(linear(), scale_init=nnx.initializers.constant(2.0), rngs=rngs)
    model = ls.Sequential(
        {"norm": norm, "drop": nnx.Dropout(0.1, rngs=rngs), "out": ls.Parallel(jnp.sin, merge=ls.concat())}
    )
    return model, ls.Optimizer(model, TX)


TX = optax.sgd(0.1, 0.9)


def fit(path, epochs):
    model, optimizer = build()
    return ls.fit(
        model,
        square,
        (inputs(),),
        optimizer,
        epochs=epochs,
        checkpoint=path,
        callbacks=[ls.EarlyStopping("loss")],
    )


def places(entry):
    """Every container and key in some JSON."""
    for key, item in entry.items() if isinstance(entry, dict) else enumerate(entry):
        yield entry, key
        if isinstance(item, dict | list):
            yield from places(item)


def test_a_mutated_description_loads_or_is_refused_and_calls_nothing(tmp_path):
    path = tmp_path / "file"
    fit(path, 1)
    original, tensors = opened(path)
    uses = {
        "load": lambda: ls.load(path, allow=[marker], tx=TX),
        "into": lambda: ls.load(
            path,
            allow=[marker],
            into={**dict(zip(("model", "optimizer"), build(), strict=True)), "order": None, "progress": None},
        ),
        "assign": lambda: ls.assign(build()[0], path, under="model"),
        "resume": lambda: fit(path, 0),
    }

    def attempt(mutations, use, version):
        architecture = copy.deepcopy(original)
        for number, entry in mutations:
            found = list(places({"root": architecture["root"], "nodes": architecture["nodes"]}))[1:]
            holder, key = found[number % len(found)]
            holder[key] = copy.deepcopy(entry)
        write(path, architecture, tensors, version)
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(ls.CheckpointError, ls.StructureError),
        ):
            uses[use]()
        assert not CALLS

    mutation = st.tuples(st.integers(0, 10**4), st.sampled_from(ENTRIES))
    settings(max_examples=150)(
        given(
            st.lists(mutation, min_size=1, max_size=3), st.sampled_from(list(uses)), st.sampled_from([1, 2])
        )(attempt)
    )()
    # Each value in turn is also replaced by the two most dangerous entries.
    for number, (holder, key) in enumerate(
        list(places({"root": original["root"], "nodes": original["nodes"]}))[1:]
    ):
        if isinstance(holder, dict) and key not in ("class", "path", "tensor", "kind", "dtype", "shape"):
            attempt([(number, TRAP)], "load", 1), attempt([(number, MARKER)], "load", 1)


def test_a_weight_norm_whose_scales_are_a_trap_is_refused(tmp_path):
    ls.save(tmp_path / "file", build()[0]["norm"])
    architecture, tensors = opened(tmp_path / "file")
    architecture["nodes"][0]["attributes"]["scales"] = TRAP
    write(tmp_path / "file", architecture, tensors)
    with pytest.raises(ls.CheckpointError, match="scales"):
        ls.load(tmp_path / "file", allow=[marker])
    assert not CALLS


def test_a_resume_does_not_call_into_its_history(tmp_path):
    fit(tmp_path / "file", 1)
    architecture, tensors = opened(tmp_path / "file")
    _, keys, entries = architecture["root"]
    _, names, values = entries[keys.index("progress")]
    values[names.index("history")] = [
        "object",
        "types.SimpleNamespace",
        {"items": ["name", "jax.numpy.ones"]},
    ]
    architecture["names"].append("jax.numpy.ones")
    write(tmp_path / "file", architecture, tensors)
    with pytest.raises(ls.CheckpointError, match="where plain data belongs"):
        fit(tmp_path / "file", 2)


def test_a_long_chain_loads_in_linear_memory_and_a_container_in_itself_is_refused(tmp_path):
    ls.save(tmp_path / "file", ls.Sequential(ls.Sequential()))
    architecture, tensors = opened(tmp_path / "file")
    outer, inner = architecture["nodes"]

    def peak(depth):
        nodes = [{**outer, "layers": [["node", number + 1]]} for number in range(depth)]
        write(tmp_path / "file", {**architecture, "nodes": [*nodes, inner]}, tensors)
        tracemalloc.start()
        ls.load(tmp_path / "file", allow=[marker])
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(2000)[0] < 5 * peak(500)[0]
    write(tmp_path / "file", {**architecture, "nodes": [outer, {**outer, "layers": [["node", 0]]}]}, tensors)
    with pytest.raises(ls.CheckpointError, match="holds itself"):
        ls.load(tmp_path / "file", allow=[marker])


def test_a_class_that_has_gained_an_attribute_is_refused_and_assign_takes_its_weights(tmp_path):
    def define(body):
        scope = {"nnx": nnx, "jnp": jnp, "__name__": "layers"}
        exec(
            "class Gain(nnx.Module):\n scale = 1.0\n def __init__(self, gain):\n  self.gain = "
            f"nnx.Param(jnp.float32(gain)); {body}",
            scope,
        )
        return scope["Gain"]

    ls.save(tmp_path / "file", define("")(3))
    grown = define("self.scale = 2.0")
    with pytest.raises(ls.CheckpointError, match=r"now has the attribute 'scale'.*ls\.assign"):
        ls.load(tmp_path / "file", allow=[grown])
    ls.assign(model := grown(0), tmp_path / "file")
    assert model.gain[...] * model.scale == 6


def test_a_lambda_with_a_comprehension_loads_under_any_python(tmp_path):
    model = ls.Sequential(linear(), lambda x: sum([jnp.sin(x) * 2 for _ in range(3)]))
    with pytest.warns(UserWarning, match="into="):
        ls.save(tmp_path / "file", model)
    architecture, tensors = opened(tmp_path / "file")
    entry = architecture["nodes"][0]["layers"][1][1]
    assert entry[1] == "<lambda> 2 3 jnp range sin sum"
    entry[1] = "<lambda> 3 range sum"  # As format 1 has it from Python 3.11.
    write(tmp_path / "file", architecture, tensors, version=1)
    assert_same_bits(ls.load(tmp_path / "file", into=ls.Sequential(linear(1), model[1])), model)


def test_urls_and_pipes_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for use in (functools.partial(ls.save, obj=1), ls.load):
        with pytest.raises(ls.BadValueError, match="only local files"):
            use("gs://bucket/run.safetensors")
        with pytest.raises(ls.StorageError, match="not a regular file"):
            use("pipe")
    assert os.listdir() == ["pipe"]


def test_a_save_at_exit_works_and_removes_what_a_killed_one_left_but_not_a_live_ones(tmp_path):
    killed = tmp_path / f".layerseq-draft-{'0' * 32}"
    with draft_folder(tmp_path) as live:
        killed.mkdir()
        (killed / "draft").touch()
        run_python(
            "-c",
            f"import atexit, numpy, layerseq; atexit.register(layerseq.save, {str(tmp_path / 'file')!r}, "
            "numpy.ones(2))",
        )
        assert set(os.listdir(tmp_path)) == {"file", live.name, f"{live.name}.lock"}
    np.testing.assert_array_equal(ls.load(tmp_path / "file"), [1, 1])
