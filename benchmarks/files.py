"""`save|load layerseq|bare`: a 500 MB model through layerseq, and its arrays through bare safetensors."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import safetensors.flax

import layerseq as ls
from benchmarks.cases import Block, blocks, peak_megabytes, timed
from benchmarks.memory import LARGE


def measured(function):
    before = peak_megabytes()
    return {"seconds": timed(function), "extra": peak_megabytes() - before}


def save(way, path):
    model = ls.Sequential(blocks(LARGE))
    arrays = ls.parameters(model)
    return measured(
        lambda: ls.save(path, model) if way == "layerseq" else safetensors.flax.save_file(arrays, path)
    )


def load(way, path):
    """The extra memory includes the 500 MB that are loaded."""
    subprocess.run(
        [sys.executable, "-m", __spec__.name, "save", way, path], check=True, stdout=subprocess.PIPE
    )

    def read():
        return ls.load(path, allow=[Block]) if way == "layerseq" else safetensors.flax.load_file(path)

    jax.block_until_ready(jax.device_put(0))
    return measured(lambda: jax.block_until_ready(read()))


if __name__ == "__main__":
    action, way, *given = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        path = given[0] if given else Path(folder, "model.safetensors")
        print(json.dumps({"save": save, "load": load}[action](way, path)))
