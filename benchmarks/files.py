"""Saving and loading a 500 MB model, against its arrays through bare safetensors."""

import statistics
import tempfile
from pathlib import Path

import safetensors.flax

import layerseq as ls
from benchmarks.clock import in_turns
from benchmarks.workloads import LARGE, Block

CASES = ["500 MB"]


def measure(case):
    model = LARGE.model()
    arrays = ls.parameters(model)
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = Path(folder, "model.safetensors"), Path(folder, "arrays.safetensors")
        calls = {
            "save (s)": lambda: ls.save(ours, model),
            "bare save (s)": lambda: safetensors.flax.save_file(arrays, bare),
            "load (s)": lambda: ls.load(ours, allow=[Block]),
            "bare load (s)": lambda: safetensors.flax.load_file(bare),
        }
        return {name: statistics.median(times) for name, times in in_turns(calls, seconds=0).items()}
