"""Runs every benchmark, each side in a fresh process, and writes tables and a plot.

python -m benchmarks [PART ...] [--out FOLDER] [--rounds N]
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import report

SHAPES = ["3x64x32", "64x32x32", "256x64x32", "8x1024x512", "64x256x32", "T24x128x8"]
DEPTHS = [4, 16, 64, 256]
TIME_LIMIT = 200  # For Equinox alone, whose compile time grows faster than the depth.


def measure(module, *arguments):
    """The figures that one process prints, or None if it passes the time limit."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    limit = TIME_LIMIT if "equinox" in arguments else None
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=limit)
    except subprocess.TimeoutExpired:
        print(f"{' '.join(arguments)}: over {TIME_LIMIT} s", file=sys.stderr)
        return None
    print(f"{' '.join(arguments)}: {done.stdout.strip()}", file=sys.stderr)
    return json.loads(done.stdout)


def compare(module, cases, rounds):
    """The median figures of each case. The cases take turns, so that a slow spell hits all alike."""
    runs = {case: [] for case in cases}
    for _ in range(rounds):
        for case, found in runs.items():
            if None not in found:
                found.append(measure(module, *case.split()))
    return {
        case: None
        if None in found
        else {name: statistics.median(run[name] for run in found) for name in found[0]}
        for case, found in runs.items()
    }


PARTS = {
    "steps": ("cases", [[f"{way} {shape}" for way in report.WAYS] for shape in SHAPES]),
    "depth": ("cases", [[f"{way} {depth}x64x32" for way in report.WAYS] for depth in DEPTHS[:-1]]),
    "scale": (
        "cases",
        [[f"{way} {d}x64x32" for way in ("layerseq_fit", "layerseq_jit") for d in (256, 2560)]],
    ),
    "remat": ("memory", [[f"remat {setting}" for setting in ("loop", "packed", "layer", "sqrt")]]),
    "peak": ("memory", [["peak layerseq_fit", "peak nnx_jit"]]),
    "files": ("files", [[f"{action} {way}" for action in ("save", "load") for way in ("layerseq", "bare")]]),
    "ensemble": ("ensembles", [["layerseq", "nnx_loop", "hand_vmap"]]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    parser.add_argument("--rounds", type=int, default=1, help="processes per figure; the median counts")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part called {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for part in options.parts or PARTS:
        module, groups = PARTS[part]
        results[part] = {}
        for cases in groups:
            results[part] |= compare(module, cases, options.rounds)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
    text = report.tables(results, TIME_LIMIT)
    (options.out / "results.md").write_text(text)
    print(text)
    if {"steps", "depth"} <= results.keys():
        report.plot(results["steps"] | results["depth"], DEPTHS, options.out / "depth.png")


if __name__ == "__main__":
    main()
