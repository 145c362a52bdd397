"""Calls `watch` in a traced step: on the model as it was before the step, and without effect on it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from layerseq.arrays import describe, on_device
from layerseq.autodiff.parameters import covered_by
from layerseq.autodiff.tangent import Tangent
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Loan
from layerseq.compiler.packs.layout import map_rows
from layerseq.errors import BadTypeError

WatchFunction = Callable[[Any, Tangent, Tangent], Mapping[str, Any]]


class Before:
    """The values of a model's Variables at the start of a step."""

    def __init__(self, model: nnx.Module):
        self._model = model
        graph = Graph(model, skip_data=True)
        # With its Variable, so that no other gets that id.
        self._values = {
            id(variable): (variable, graph.leaves[index]) for index, variable in graph.variables.items()
        }

    def watched(self, watch: WatchFunction, tangent: Tangent) -> Mapping[str, Any]:
        """The metrics of `watch`, once the step is taken."""
        found = covered_by(tangent, self._model)
        after = found.values()
        graph = Graph((self._model, watch), skip_data=True)
        leaves = list(graph.leaves)
        for index, variable in graph.variables.items():
            if id(variable) in self._values:
                _, leaves[index] = self._values[id(variable)]
        with Loan(graph, leaves):
            before = found.values()
            changes = map_rows(lambda old, new: on_device(new) - on_device(old), before, after)
            update = Tangent(found.structure, changes, list(map(operator.is_not, after, before)), None)
            metrics = watch(self._model, tangent, update)
        if not isinstance(metrics, Mapping):
            raise BadTypeError(f"watch returns a dict of metrics, got {describe(metrics)}.")
        return metrics
