"""Runs each case of each benchmark in fresh processes, and writes the results as Markdown tables."""

import argparse
import concurrent.futures
import importlib
import math
import multiprocessing
import statistics
from pathlib import Path

PARTS = [
    "whole",
    "wide",
    "training",
    "calls",
    "watch",
    "first",
    "reach",
    "batched",
    "memory",
    "depth",
    "files",
    "units",
    "checks",
]


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def results_of(module):
    """Each case's medians over its processes. They take turns, because a machine's speed drifts."""
    counts = dict.fromkeys(module.CASES, 1) | getattr(module, "PROCESSES", {})
    turns = [((turn + 0.5) / count, case) for case, count in counts.items() for turn in range(count)]
    runs = {case: [] for case in counts}
    for _, case in sorted(turns):
        runs[case].append(in_new_process(module.measure, case))
    return {
        case: {name: median([run[name] for run in figures]) for name in figures[0]}
        for case, figures in runs.items()
    }


def median(values):
    """None counts as more than any number: it stands for "never"."""
    middle = statistics.median(math.inf if value is None else value for value in values)
    return None if middle == math.inf else middle


def cell(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(results):
    names = list(dict.fromkeys(name for figures in results.values() for name in figures))
    rows = [[case, *(cell(figures.get(name)) for name in names)] for case, figures in results.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in [["", *names], ["---"] * (1 + len(names)), *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts or PARTS:
        module = importlib.import_module(f"benchmarks.{part}")
        text = table(results_of(module))
        (options.out / f"{part}.md").write_text(text)
        print(f"{module.__doc__}\n\n{text}", flush=True)


if __name__ == "__main__":
    main()
