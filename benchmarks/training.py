"""Whole training calls, as ratios to the hand-written loop."""

import functools

import jax
import numpy as np

from benchmarks import peers, ways
from benchmarks.clock import in_turns, ratio, timed
from benchmarks.workloads import WORKLOADS

CASES = list(WORKLOADS)
PROCESSES = {"MLP 8-32-32-1": 3}


def more_seconds(case):
    if jax.default_backend() != "cpu":  # The times vary less there.
        return 2
    return 8 if case in PROCESSES else 40


def measure(case):
    workload = WORKLOADS[case]
    ours = {"hand": ways.by_hand, "fit": ways.fit, "fit, callback": ways.fit_with_callback}
    others = {"PyTorch": peers.with_pytorch}
    if workload.depth >= 8:
        ours["own loop"] = ways.own_loop
    else:  # These two unroll a deep stack, and compile it for up to a minute; see `first`.
        others |= {"Keras": peers.with_keras, "nnx.jit": peers.with_nnx}
    epochs = dict.fromkeys(ours, workload.epochs) | dict.fromkeys(others, max(1, workload.epochs // 60))
    runs = {name: way(workload) for name, way in (ours | others).items()}
    for run in runs.values():
        timed(run, 1)
    calls = {name: functools.partial(run, epochs[name]) for name, run in runs.items()}
    # The ways that are close to the baseline need many rounds to be told from it; the other libraries do not.
    times = in_turns(calls, seconds=0)
    more = in_turns({name: calls[name] for name in ours}, seconds=more_seconds(case))
    steps = {
        name: np.array(seconds + more.get(name, [])) / (epochs[name] * workload.steps)
        for name, seconds in times.items()
    }
    hand = steps.pop("hand")
    ratios = {name: ratio(t, hand[: len(t)]) for name, t in steps.items()}
    return {"hand (ms a step)": 1e3 * np.median(hand)} | ratios
