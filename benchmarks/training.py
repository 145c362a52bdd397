"""Whole training calls, as ratios to the hand-written loop."""

import functools

from benchmarks import peers, ways
from benchmarks.clock import in_turns
from benchmarks.workloads import WORKLOADS

CASES = list(WORKLOADS)


def measure(case):
    workload = WORKLOADS[case]
    ours = {"hand": ways.by_hand, "fit": ways.fit, "fit, callback": ways.fit_with_callback}
    others = {"PyTorch": peers.with_pytorch}
    if workload.depth >= 8:
        ours["own loop"] = ways.own_loop
    else:  # These two unroll a deep stack, and compile it for up to a minute; see `first`.
        others |= {"Keras": peers.with_keras, "nnx.jit": peers.with_nnx}
    epochs = dict.fromkeys(ours, workload.epochs) | dict.fromkeys(others, max(1, workload.epochs // 30))
    runs = {name: way(workload) for name, way in (ours | others).items()}
    in_turns({name: functools.partial(run, 1) for name, run in runs.items()}, rounds=1)
    times = in_turns({name: functools.partial(run, epochs[name]) for name, run in runs.items()})
    steps = {name: seconds / (epochs[name] * workload.steps) for name, seconds in times.items()}
    hand = steps.pop("hand")
    return {"hand (ms a step)": 1e3 * hand} | {name: step / hand for name, step in steps.items()}
