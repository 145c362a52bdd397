"""`fit` with `watch=ls.layer_stats`, over the same call without."""

import functools

import numpy as np

import layerseq as ls
from benchmarks.clock import in_turns, ratio, timed
from benchmarks.workloads import ADAMW, WORKLOADS, mse

CASES = ["blocks 256 x 64"]
PROCESSES = dict.fromkeys(CASES, 3)


def measure(case):
    workload = WORKLOADS[case]

    def fit(watch):
        model = workload.model()
        options = {"epochs": workload.epochs, "batch_size": workload.batch, "watch": watch, "progress": False}
        return functools.partial(ls.fit, model, mse, workload.data(), ls.Optimizer(model, ADAMW), **options)

    calls = {"plain": fit(None), "watched": fit(ls.layer_stats)}
    for call in calls.values():
        timed(call)
    plain, watched = in_turns(calls, seconds=8).values()
    steps = workload.epochs * workload.steps
    return {"plain (ms a step)": 1e3 * np.median(plain) / steps, "watched": ratio(watched, plain)}
