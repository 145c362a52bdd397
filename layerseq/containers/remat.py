"""`remat` under another library's transform. In layerseq's own traces, the roller does it."""

from collections.abc import Callable
from typing import Any

import jax

from layerseq.graph.graph import Graph
from layerseq.graph.loan import Loan
from layerseq.packs.layout import traced_arrays
from layerseq.rolling.remat import policy_of
from layerseq.rolling.scope import Remat


def checkpointed(function: Callable[[], Any], reach: Any, remat: Remat) -> Any:
    """`function()` under `jax.checkpoint`, with all that it changes in `reach` changed exactly once."""
    graph, done = Graph(reach), []

    def run() -> list[Any]:
        with Loan(graph) as loan:
            changes, leaves = loan.changes(function())
        arrays, restore = traced_arrays(leaves)
        done.append((changes, restore))
        return arrays

    arrays = jax.checkpoint(run, policy=policy_of(remat))()
    changes, restore = done[0]
    return changes.apply(graph, restore(arrays))
