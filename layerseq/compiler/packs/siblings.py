"""Decides which arrays of a graph travel stacked. That is a matter of speed alone, so shapes decide."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from flax import nnx

from layerseq import packing, paths
from layerseq.arrays import bytes_of, is_on_host, kind_of, type_of
from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.specs import Branch, Spec
from layerseq.compiler.packs.layout import Layout
from layerseq.packing import Pack


class _Sibling(NamedTuple):
    """One module of a list."""

    nodes: list[int]  # itself, and the state in it
    leaves: list[int]  # those that it shares with no other module of the list


def layout_of(graph: Graph, pack: Pack, held_twice: bool, fixed: Sequence[Sequence[int]] = ()) -> Layout:
    """Stacks the like arrays of like siblings in any list. The groups in `fixed` stay as they are.

    Outer lists come first, and a first claim stands.
    """
    packs = [group for group in fixed if len(group) > 1]
    claimed = {index for group in fixed for index in group}
    if len(claimed) == len(graph.leaves):
        return Layout.with_packs(len(graph.leaves), packs)
    for modules, setting in _lists(graph, pack):
        fewest = 2 if setting is True else packing.FEWEST_REPEATS
        if setting is False or len(modules) < fewest:
            continue
        for column in _columns(graph, modules, setting, held_twice):
            if claimed.isdisjoint(column) and not is_on_host(graph.leaves[column[0]]):
                claimed.update(column)
                packs.append(column)
    return Layout.with_packs(len(graph.leaves), packs)


def _lists(graph: Graph, pack: Pack) -> Iterator[tuple[list[int], Pack]]:
    """The modules in each list, tuple and dict, with the setting that applies to them."""
    containers = (node for node in graph.nodes if isinstance(node, paths.Container))
    settings = {id(container._layers): vars(container).get("pack", False) for container in containers}
    for number, node in enumerate(graph.nodes):
        for items in _sequences_in(graph, number):
            modules = [
                item for item in items if type(item) is int and type(graph.kinds[item]) is kinds.Module
            ]
            yield modules, settings.get(id(node), pack)


def _sequences_in(graph: Graph, number: int) -> list[Sequence[Spec]]:
    """The items of a node that is a list or a dict, or those of each tuple in a module."""
    node = graph.nodes[number]
    specs = graph.records[number].specs
    if isinstance(node, nnx.List):
        named = zip(graph.contents[number].names, specs, strict=False)
        by_position = {int(name): spec for name, spec in named if name.isdecimal()}
        return [[by_position[position] for position in sorted(by_position)]]
    if isinstance(node, list | dict | nnx.Dict):
        return [specs]
    if isinstance(node, nnx.Module):
        return [spec.children for spec in specs if type(spec) is Branch]
    return []


def _columns(graph: Graph, modules: list[int], pack: Pack, held_twice: bool) -> Iterator[list[int]]:
    """For each array that every repeat of a run has its own of, its leaves."""
    siblings = _with_own_arrays(graph, modules)
    numbers: dict[Hashable, int] = {}  # Finding runs compares often, and numbers compare quickly.
    signatures = [numbers.setdefault(_signature(graph, sibling), len(numbers)) for sibling in siblings]
    for run in packing.find_runs(signatures):
        first_repeat = siblings[run.start : run.start + run.period]
        size = sum(bytes_of(type_of(graph.leaves[i])) for sibling in first_repeat for i in sibling.leaves)
        nested = _longest_list_in(graph, first_repeat)
        if packing.obstacle(pack, run.repeats, size, nested, held_twice) is not None:
            continue
        for start in range(run.start, run.start + run.period):
            alike = [sibling.leaves for sibling in siblings[start : run.stop : run.period]]
            yield from map(list, zip(*alike, strict=True))


def _with_own_arrays(graph: Graph, modules: list[int]) -> list[_Sibling]:
    """Those of the modules that have an array which is not tied to another of them."""
    inside = [graph.state_under([number]) for number in modules]
    uses = collections.Counter(number for nodes in inside for number in nodes)
    siblings = []
    for nodes in inside:
        own = [number for number in nodes if uses[number] == 1]
        leaves = [index for number in own for index in range(graph.starts[number], graph.starts[number + 1])]
        if leaves:
            siblings.append(_Sibling(nodes, leaves))
    return siblings


def _signature(graph: Graph, sibling: _Sibling) -> Hashable:
    """What two siblings must share for their arrays to be stacked."""
    forms = []
    for index in sibling.leaves:
        # A Variable's record has its class and its metadata, so frozen layers are apart from the others.
        record = graph.records[graph.node_of_leaf[index]] if index in graph.variables else None
        forms.append((kind_of(graph.leaves[index]), record))
    return tuple(forms)


def _longest_list_in(graph: Graph, siblings: list[_Sibling]) -> int:
    nodes = (graph.nodes[number] for sibling in siblings for number in sibling.nodes)
    return max((len(node._layers) for node in nodes if isinstance(node, paths.Container)), default=0)
