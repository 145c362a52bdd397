"""How the costs of `fit` grow from 128 to 1,280 blocks of width 64."""

from benchmarks import ways
from benchmarks.clock import in_turns, timed
from benchmarks.workloads import Workload

CASES = ["128 blocks", "1280 blocks"]


def measure(case):
    run = ways.fit(Workload((64,), 32, 4, 1, depth=int(case.split()[0])))
    first = timed(run, 1)
    times = in_turns({"short": lambda: run(1), "long": lambda: run(6)})
    step = (times["long"] - times["short"]) / 20
    return {"first call (s)": first, "step (ms)": 1e3 * step, "cost of a call (s)": times["short"] - 4 * step}
