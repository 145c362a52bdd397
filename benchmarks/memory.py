"""XLA's temporary memory for one gradient of a deep stack, and the peak of training a 500 MB model."""

import layerseq as ls
from benchmarks import peers, ways
from benchmarks.clock import peak_megabytes, timed
from benchmarks.workloads import LARGE, Workload, mse

REMAT = {"default": {}, 'remat="layer"': {"remat": "layer"}, 'remat="sqrt"': {"remat": "sqrt"}}
PEAK = {"500 MB, fit": ways.fit, "500 MB, nnx.jit": peers.with_nnx}
CASES = [*REMAT, *PEAK]


def measure(case):
    if case in PEAK:
        timed(PEAK[case](LARGE), 1)
        return {"peak of the process (MB)": peak_megabytes()}
    workload = Workload((64,), 1024, 1, 1, depth=256)
    model = ls.Sequential(workload.layers(), **REMAT[case])
    compiled = ls.jit(ls.grad(mse)).lower(model, *workload.data()).compile()
    return {"temporary (MB)": compiled.memory_analysis().temp_size_in_bytes / 1e6}
