"""How costs grow from 128 to 1,280 blocks of width 64: the first figure, and the second over it."""

import functools

import numpy as np

from benchmarks import ways
from benchmarks.clock import in_turns, timed
from benchmarks.workloads import Workload

WAYS = {"fit": ways.fit, "hand": ways.by_hand}
CASES = list(WAYS)
DEPTHS, STEPS, EPOCHS = (128, 1280), 2, (1, 11)


def measure(case):
    runs = [WAYS[case](Workload((64,), 32, STEPS, 1, depth=depth)) for depth in DEPTHS]
    figures = {"first call (s)": [timed(run, 1) for run in runs]}
    calls = {(run, epochs): functools.partial(run, epochs) for run in runs for epochs in EPOCHS}
    short, long = np.median(list(in_turns(calls, seconds=25).values()), axis=1).reshape(2, 2).T
    step = (long - short) / (STEPS * (EPOCHS[1] - EPOCHS[0]))
    figures["step (ms)"] = 1e3 * step
    if case == "fit":
        figures["cost of a call (s)"] = short - STEPS * step
    return {
        label: value
        for name, (shallow, deep) in figures.items()
        for label, value in ((name, shallow), (f"{name.partition(' (')[0]}, growth", deep / shallow))
    }
