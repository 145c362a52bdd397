"""Whole scripts on a CPU, from starting Python to the predictions: layerseq's time over that of each peer."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import scripts

CASES = {
    "one small run": "one",
    "a sweep of ten": "sweep",
    "again, with JAX's cache": "again",
    "a search of ten shapes": "search",
    "five folds of six settings": "folds",
    "a deep model, ten edits": "edits",
}
PROCESSES = dict.fromkeys(CASES, 3)


def seconds(library, job, cache):
    """The time of one script. `cache` is the folder of JAX's compilation cache, or None."""
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if cache is not None:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", scripts.__name__, library, job], check=True, env=environment)
    return time.perf_counter() - began


def seconds_again(library):
    """The time of a run that follows one with another rate."""
    if library == "PyTorch":  # It compiles nothing.
        return seconds(library, "again", None)
    with tempfile.TemporaryDirectory() as cache:
        seconds(library, "one", cache)
        return seconds(library, "again", cache)


def measure(case):
    job = CASES[case]
    if job == "again":
        times = {library: seconds_again(library) for library in scripts.RUNS}
    else:  # Keras compiles for each run, so that many runs take it minutes.
        libraries = scripts.RUNS if job == "one" else ["layerseq", "PyTorch"]
        times = {library: seconds(library, job, None) for library in libraries}
    ratios = {f"over {peer}": times["layerseq"] / times[peer] for peer in times if peer != "layerseq"}
    return ratios | {f"{library} (s)": value for library, value in times.items()}
