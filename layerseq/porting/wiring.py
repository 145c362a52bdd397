"""Builds a recorded graph from `Sequential`, `Residual` and `Parallel`, under the user's names.

Each module of the user's with one input and one output becomes a container. In it, branches must part at one
tensor and meet at another, as brackets do. A tensor's *fork* is the last that all ways to it pass through.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import nn

from layerseq import paths
from layerseq.containers.branches import Parallel
from layerseq.containers.merges import add, concat
from layerseq.containers.sequential import Residual, Sequential
from layerseq.errors import BadTypeError
from layerseq.paths import Layer
from layerseq.ported.activations import In32Bits
from layerseq.ported.operators import RequireSizes
from layerseq.porting import builders
from layerseq.porting.modules import BY_HAND, Conversion, refuse, standard_class
from layerseq.porting.recording import Made, ModuleRun, Node
from layerseq.porting.variations import Program


class Wired(NamedTuple):
    """A layer of the port."""

    layer: Layer
    name: str = ""  # as PyTorch has it, with dots
    originals: dict[paths.Parts, nn.Module] = {}  # noqa: RUF012 (the standard module at some paths in it)


def wired(program: Program, conversion: Conversion) -> Wired:
    """The `Sequential` for a whole module."""
    first, *nodes = program.nodes
    constants = [node for node in nodes if isinstance(node.source, torch.Tensor | Made)]
    calls = collections.Counter(node.owner for node in nodes)
    for node in [*(node for node in nodes if node.inputs), *constants]:
        node.source = _converted(node, conversion, is_called_once=calls[node.owner] == 1)
    readers = collections.Counter(source for node in nodes for source in node.inputs)
    readers[program.nodes[-1]] += 1
    nodes = _collapsed(nodes, 1, readers)
    layers = _Wiring(first.runs[0], first, nodes, readers).chain(first, program.nodes[-1])
    if program.sizes is not None:
        layers.insert(0, Wired(RequireSizes(program.sizes)))
    return _container(Sequential(), layers)


def _converted(node: Node, conversion: Conversion, is_called_once: bool) -> Any:
    source, run = node.source, node.runs[-1]
    if isinstance(source, torch.Tensor | Made):
        tensor = source.make() if isinstance(source, Made) else source
        named = [*run.module.named_parameters(), *run.module.named_buffers()]
        name = next((name for name, own in named if own is tensor), "")
        return Wired(conversion.constant_for(tensor, run.module, run.path), name)
    if isinstance(source, str):
        return Wired(Sequential())
    if not isinstance(source, nn.Module):
        return Wired(source)
    layer = conversion.layer_for(source, run.path)
    if standard_class(source) in builders.COMPOSED and node.dtype.itemsize < 4:
        layer = In32Bits(layer)
    # The calls of a repeated module may come in another order here, and so cannot be compared one by one.
    return Wired(layer, originals={(): source} if node.owner is not None and is_called_once else {})


def _collapsed(nodes: list[Node], depth: int, readers: collections.Counter[Node]) -> list[Node]:
    """The nodes, with one in place of each module further in that has one input and one output."""
    result = []
    for run, group in itertools.groupby(nodes, lambda node: next(iter(node.runs[depth:]), None)):
        inner = list(group)
        if run is not None:
            inner = _collapsed(inner, depth + 1, readers)
        reads = collections.Counter(source for node in inner for source in node.inputs)
        inputs = list(reads.keys() - set(inner))
        outputs = [node for node in inner if readers[node] > reads[node]]
        if run is None or len(inputs) != 1 or len(outputs) != 1:
            result += inner
            continue
        (start,), (end,) = inputs, outputs
        layers = _Wiring(run, start, inner, readers).chain(start, end)
        is_bare_residual = len(layers) == 1 and isinstance(layers[0].layer, Residual) and not layers[0].name
        end.source = layers[0] if is_bare_residual else _container(Sequential(), layers)
        end.inputs, end.is_merge, end.owner, end.runs = [start], False, run.module, end.runs[:depth]
        readers[start] -= reads[start] - 1
        result.append(end)
    return result


class _Wiring:
    """The layers between the nodes of one module. What does not depend on its input has the fork None."""

    def __init__(self, run: ModuleRun, start: Node, nodes: list[Node], readers: collections.Counter[Node]):
        self._run = run
        self._readers = readers
        self._placed: set[Node] = set()
        self._forks: dict[Node, Node | None] = {start: None}
        self._varying = {start}
        self._order = {node: number for number, node in enumerate([start, *nodes])}
        for node in nodes:
            self._forks[node] = self._common_fork(node.inputs)
            if not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)
        names: dict[nn.Module, list[str]] = collections.defaultdict(list)
        for name, module in run.module.named_modules(remove_duplicate=False):
            names[module].append(name)
        # A module that stands under several names takes them in turn.
        self._names = {node: (names[node.owner] or [""]).pop(0) for node in nodes if node.owner is not None}

    def _way_to(self, node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = self._forks[node]

    def _common_fork(self, nodes: Sequence[Node]) -> Node | None:
        ends: set[Node | None] = set([node for node in nodes if node in self._varying] or nodes)
        while len(ends) > 1 and None not in ends:
            last = max(filter(None, ends), key=self._order.__getitem__)
            ends = ends - {last} | {self._forks[last]}
        return ends.pop() if len(ends) == 1 else None

    def chain(self, start: Node | None, end: Node | None) -> list[Wired]:
        """The layers that lead from one tensor to another."""
        nodes = list(itertools.takewhile(lambda node: node is not start, self._way_to(end)))
        return self._with_lists([self._layer(node) for node in reversed(nodes)])

    def _layer(self, node: Node) -> Wired:
        if node in self._placed:
            fault = (
                "has branches that cross: one tensor goes into two merges, and neither lies inside the other"
            )
            refuse(self._run.module, self._run.path, f"{fault}. {BY_HAND}", BadTypeError)
        self._placed.add(node)
        if not node.is_merge:
            return node.source._replace(name=self._names.get(node, node.source.name))
        merge = node.source.layer
        return self._merged(merge, self._terms(node) if merge is add else node.inputs, self._forks[node])

    def _terms(self, total: Node) -> list[Node]:
        """Those of `a + b + c`, which may be added in any order. A partial sum must have the same fork."""
        terms = []
        for node in total.inputs:
            is_partial = node.is_merge and node.source.layer is add and self._readers[node] == 1
            terms += self._terms(node) if is_partial and self._forks[node] is self._forks[total] else [node]
        return terms

    def _merged(self, merge: Any, ends: Sequence[Node], fork: Node | None) -> Wired:
        branches = []
        for group in self._sharing_a_way(merge, ends, fork):
            last = group[0] if len(group) == 1 else self._common_fork(group)
            layers = self.chain(
                fork if group[0] in self._varying or fork not in self._varying else None, last
            )
            branches.append(layers if len(group) == 1 else [*layers, self._merged(merge, group, last)])
        if merge is add and [] in branches:
            branches.remove([])
            return _container(Residual(), branches[0] if len(branches) == 1 else [_parallel(add, branches)])
        return _parallel(merge, branches)

    def _sharing_a_way(self, merge: Any, ends: Sequence[Node], fork: Node | None) -> list[list[Node]]:
        """Groups the branches of a sum or a concatenation that part only after the fork."""

        def first_step(numbered: tuple[int, Node]) -> int:
            number, end = numbered
            way = list(itertools.takewhile(lambda node: node is not fork, self._way_to(end)))
            return self._order[way[-1]] if way and end in self._varying else -1 - number

        if merge is not add and not isinstance(merge, concat):
            return [[end] for end in ends]
        numbered = sorted(enumerate(ends), key=first_step) if merge is add else enumerate(ends)
        return [[end for _, end in group] for _, group in itertools.groupby(numbered, first_step)]

    def _with_lists(self, layers: list[Wired]) -> list[Wired]:
        """The layers, in which a `ModuleList` that runs from end to end is a list again."""
        result = []
        for name, group in itertools.groupby(layers, lambda each: each.name.rpartition(".")[0]):
            members = list(group)
            holder = self._run.module.get_submodule(name)
            count = len(holder) if name and isinstance(holder, nn.ModuleList | nn.Sequential) else 0
            if [each.name for each in members] == [f"{name}.{number}" for number in range(count)]:
                members = [
                    _container(Sequential(), [each._replace(name="") for each in members])._replace(name=name)
                ]
            result += members
        return result


def _parallel(merge: Layer | None, branches: list[list[Wired]]) -> Wired:
    def branch(layers: list[Wired]) -> Wired:
        if len(layers) == 1:
            return layers[0]
        return _container(Sequential(), layers) if layers else Wired(jax.nn.identity)

    return _container(Parallel(merge=merge), list(map(branch, branches)))


def _container(container: Sequential | Residual | Parallel, layers: list[Wired]) -> Wired:
    """Numbers become positions, and so does a name that is taken."""
    originals = {}
    for position, each in enumerate(layers):
        name: str | None = each.name.replace(".", "_")
        if not name or name.isdecimal() or name in container.names:
            name = None
        container.append(each.layer, name=name)
        originals.update({(name or position, *parts): module for parts, module in each.originals.items()})
    return Wired(container, originals=originals)
