"""Decides which arrays of a graph travel stacked. That is a matter of speed alone, so shapes decide."""

import collections
from collections.abc import Iterator

from flax import nnx

from layerseq import paths
from layerseq.arrays import bytes_of, is_on_host, kind_of, type_of
from layerseq.graph import kinds
from layerseq.graph.graph import Graph
from layerseq.graph.specs import Branch
from layerseq.rolling import runs
from layerseq.rolling.rows import Layout
from layerseq.rolling.runs import Pack
from layerseq.runtime.packs import Held, Holding


def layout_of(graph: Graph, pack: Pack, held_twice: bool) -> Layout:
    """Stacks the like arrays of like siblings in any list.

    Outer lists come first, and a first claim stands.
    """
    held: dict[Holding, dict[int, int]] = collections.defaultdict(dict)
    for index, leaf in enumerate(graph.leaves):
        if type(leaf) is Held and index in graph.variables:
            held[leaf.holding][id(leaf)] = index
    columns = [
        [found[id(p)] for p in holding.placeholders] for holding, found in held.items() if holding.is_pack
    ]
    claimed = {index for found in held.values() for index in found.values()}
    for siblings, setting in _lists(graph, pack) if len(claimed) < len(graph.leaves) else ():
        if setting is not False and len(siblings) >= (2 if setting is True else runs.FEWEST_REPEATS):
            for column in _columns(graph, siblings, setting, held_twice):
                if claimed.isdisjoint(column) and not is_on_host(graph.leaves[column[0]]):
                    claimed.update(column)
                    columns.append(column)
    return Layout.grouped(len(graph.leaves), columns)


def _lists(graph: Graph, pack: Pack) -> Iterator[tuple[list[int], Pack]]:
    """The modules in each list, tuple and dict, with the setting that applies to them."""
    containers = (node for node in graph.nodes if isinstance(node, paths.Container))
    settings = {id(container._layers): vars(container).get("pack", False) for container in containers}
    for node, record, contents in zip(graph.nodes, graph.records, graph.contents, strict=True):
        groups = []
        if isinstance(node, nnx.List):
            numbered = {
                int(n): spec for n, spec in zip(contents.names, record.specs, strict=False) if n.isdecimal()
            }
            groups = [[numbered[position] for position in sorted(numbered)]]
        elif isinstance(node, list | dict | nnx.Dict):
            groups = [list(record.specs)]
        elif isinstance(node, nnx.Module):
            groups = [list(spec.children) for spec in record.specs if type(spec) is Branch]
        for group in groups:
            modules = [n for n in group if type(n) is int and type(graph.kinds[n]) is kinds.Module]
            yield modules, settings.get(id(node), pack)


def _columns(graph: Graph, siblings: list[int], pack: Pack, held_twice: bool) -> Iterator[list[int]]:
    """For each array that every repeat of a run has its own of, its leaves."""
    inside = [graph.state_under([number]) for number in siblings]
    uses = collections.Counter(number for numbers in inside for number in numbers)
    own = [
        [i for n in ns if uses[n] == 1 for i in range(graph.starts[n], graph.starts[n + 1])] for ns in inside
    ]
    members = [(numbers, leaves) for numbers, leaves in zip(inside, own, strict=True) if leaves]
    known: dict[object, int] = {}

    def signature(leaves: list[int]) -> int:
        # A Variable's record has its class and its metadata, so frozen layers are apart from the others.
        forms = [
            (kind_of(graph.leaves[i]), i in graph.variables and graph.records[graph.owners[i]])
            for i in leaves
        ]
        return known.setdefault(tuple(forms), len(known))

    for run in runs.find_runs([signature(leaves) for _, leaves in members]):
        first = members[run.start : run.start + run.period]
        size = sum(bytes_of(type_of(graph.leaves[index])) for _, leaves in first for index in leaves)
        nodes = (graph.nodes[number] for numbers, _ in first for number in numbers)
        nested = max((len(node._layers) for node in nodes if isinstance(node, paths.Container)), default=0)
        if runs.obstacle(pack, run.repeats, size, nested, held_twice) is None:
            for start in range(run.start, run.start + run.period):
                yield from map(
                    list, zip(*(leaves for _, leaves in members[start : run.stop : run.period]), strict=True)
                )
