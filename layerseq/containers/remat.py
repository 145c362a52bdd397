"""`remat` under another library's transform. In layerseq's own traces, the roller does it."""

from collections.abc import Callable
from typing import Any

import jax

from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.lending import Lending
from layerseq.compiler.rolling.remat import policy_of
from layerseq.compiler.rolling.scope import Remat


def checkpointed(function: Callable[[], Any], reach: Any, remat: Remat) -> Any:
    """`function()` under `jax.checkpoint`, with all that it changes in `reach` changed exactly once."""
    lending = Lending(Graph(reach, skip_data=True))

    def run() -> list[jax.Array]:
        _, arrays = lending.run(lambda _: (None, function()))
        return arrays

    arrays = jax.checkpoint(run, policy=policy_of(remat))()
    return lending.finish(arrays)
