"""Decides which arrays of a graph travel stacked, and brings optimizers into line with that."""

from collections.abc import Sequence
from typing import Any

from layerseq import paths
from layerseq.containers.sequential import Chain
from layerseq.graph.graph import Graph
from layerseq.graph.tracing import is_tracing
from layerseq.optim.optimizer import LINKS, Optimizer, model_of
from layerseq.packing.rows import Layout
from layerseq.packing.runs import Survey

Column = list[tuple[int, int]]


def plan(roots: Sequence[Any], held_twice: bool) -> tuple[Graph, Layout]:
    """The graph of `roots` and its layout. Optimizers in it are synced with their models and regrouped."""
    graph = Graph(roots)
    columns = _columns(graph, held_twice)
    optimizers = [node for node in graph.nodes if isinstance(node, Optimizer)]
    if optimizers and not is_tracing():
        pairs = [(optimizer, model_of(optimizer, roots, graph.nodes)) for optimizer in optimizers]
        del graph  # It would keep all of the old state alive while the new is stacked.
        for optimizer, model in pairs:
            if model is not None:
                _arrange(optimizer, model, columns)
        graph = Graph(roots)
    number = {place: index for index, place in enumerate(graph.places())}
    return graph, Layout.grouped(len(graph.leaves), [[number[place] for place in c] for c in columns])


def _columns(graph: Graph, held_twice: bool) -> list[Column]:
    """The places of the rows of each pack. Nodes come outermost first, and the first claim stands."""
    columns: list[Column] = []
    claimed: set[tuple[int, int]] = set()
    for node in graph.nodes:
        if isinstance(node, Chain) and node.pack is not False and len(node) > 1:
            survey = Survey(paths.layers_of(node))
            for run in survey.runs:
                for column in survey.columns(run) if not survey.obstacle(run, node.pack, held_twice) else ():
                    if claimed.isdisjoint(column):
                        claimed.update(column)
                        columns.append(column)
    return columns


def _arrange(optimizer: Optimizer, model: Any, columns: list[Column]) -> None:
    optimizer.sync(model)
    names = optimizer._subject.structure.paths
    path_of = {(id(v), 0): path for v, path in zip(LINKS[optimizer].variables, names, strict=True)}
    groups = [tuple(path_of[place] for place in column if place in path_of) for column in columns]
    optimizer._store.regroup(tuple(group for group in groups if len(group) > 1))
