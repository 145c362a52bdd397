"""`State`: the arrays that some objects can reach, as a compiled function takes and returns them."""

import collections
import contextlib
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, is_array_type, kind_of
from layerseq.compiler.graph import kinds
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.keys import Identity, Key, key_for
from layerseq.compiler.packs import beside
from layerseq.compiler.packs.layout import Group
from layerseq.compiler.packs.siblings import layout_of
from layerseq.compiler.runtime.holding import Held, HeldError, Holding, copy_error
from layerseq.packing import Pack
from layerseq.upstream import flax, functions
from layerseq.upstream.traces import is_on, is_tracer


class State:
    """The graph of `roots` and its layout, valid until more changes than the array of a Variable.

    Making one changes nothing. It keeps no array of a Variable: `read` takes them as they are then.
    """

    def __init__(self, roots: Sequence[object], pack: Pack, held_twice: bool):
        self.pack = pack
        self.held_twice = held_twice  # whether the model keeps its rows beside the packs
        self.graph = graph = _graph_with_whole_packs(roots)
        self.layout = layout_of(graph, pack, held_twice, _held_groups(graph))
        self.groups = self.layout.groups
        self.fingerprints = graph.fingerprints()
        self._watch = graph.watch()
        self._checks_keys = is_on("debug_key_reuse")
        self.key = key_for((graph.key(), self.fingerprints, self.layout, pack, held_twice))
        self._owners = owners_in(graph)
        self.owner_ids = tuple(id(graph.nodes[number]) for number in self._owners)
        self.has_tracers = any(map(is_tracer, graph.nodes))
        self._root_ids = tuple(map(id, roots))
        self._detachable = [
            (position, graph.numbers[id(root)]) for position, root in enumerate(roots) if can_detach(root)
        ]
        self._groups_in: dict[tuple[int, ...], set[int]] = {}
        graph.forget_values()

    @functools.cached_property
    def identities(self) -> Key:
        """A key for the very objects, where `key` is equal for like ones."""
        return key_for(tuple(map(Identity, self.graph.nodes)))

    def owners(self) -> list[object]:
        """The functions and modules that its traces belong to."""
        return [self.graph.nodes[number] for number in self._owners]

    def has_same_arrays_as(self, other: "State") -> bool:
        """Whether both have the very same modules and Variables, in the same groups."""
        ours = [id(self.graph.nodes[number]) for number in self.graph.state]
        theirs = [id(other.graph.nodes[number]) for number in other.graph.state]
        return ours == theirs and self.layout == other.layout

    def detach(self) -> None:
        """Lets go of the roots, so that a state in a cache does not keep a model alive."""
        for _, number in self._detachable:
            self.graph.nodes[number] = None

    def attach(self, roots: Sequence[object]) -> None:
        """Undoes `detach`."""
        for position, number in self._detachable:
            self.graph.nodes[number] = roots[position]

    @contextlib.contextmanager
    def attached(self, roots: Sequence[object]) -> Iterator[None]:
        """`attach` for the time of the block."""
        self.attach(roots)
        try:
            yield
        finally:
            self.detach()

    def is_of(self, roots: Sequence[object]) -> bool:
        """Whether it was made for these very roots."""
        return tuple(map(id, roots)) == self._root_ids

    def is_current(self, roots: Sequence[object]) -> bool:
        """Whether it is the state of these roots, with no change but new arrays that fit the layout."""
        return self.is_of(roots) and self.has_same_objects() and self._arrays_fit()

    def has_same_objects(self) -> bool:
        """Whether nothing but the arrays of Variables has changed."""
        if is_on("debug_key_reuse") != self._checks_keys:  # It decides whether anything is packed.
            return False
        return not self._watch.changed() and self.graph.fingerprints() == self.fingerprints

    def _arrays_fit(self) -> bool:
        leaves = self.graph.current_leaves()
        return all(self._can_travel_together(group, _rows(leaves, group)) for group in self.groups)

    def _can_travel_together(self, group: Group, rows: Sequence[Leaf]) -> bool:
        """Whether these are all that one holding has, or like arrays of which none is held."""
        if type(rows[0]) is Held:
            expected = rows[0].holding.placeholders
            is_whole = len(rows) == len(expected) and all(map(operator.is_, rows, expected))
            return is_whole and rows[0].is_in(self.graph.variables.get(group[0]))
        if len(rows) == 1:
            return is_array_type(type(rows[0]))
        if beside.find(rows) is not None:
            return True
        return all(map(is_array_type, set(map(type, rows)))) and len(set(map(kind_of, rows))) == 1

    def changed_fingerprint(self) -> str:
        """Names an array, a random generator or an iterator whose state has changed."""
        moved = self.graph.moved_since(self.fingerprints)
        if not moved:
            return "an object"
        return f"the state of {self.graph.place_of(moved[0])}"

    def read(self) -> list[jax.Array]:
        """One array for each group, or what JAX takes as one. The state must be current."""
        leaves = self.graph.current_leaves()
        return [_array_of(_rows(leaves, group)) for group in self.groups]

    def holding(self, group: int) -> Holding | None:
        """What holds a group, if anything does."""
        value = self.graph.current_leaf(self.groups[group][0])
        return value.holding if type(value) is Held else None

    def holdings(self, groups: Iterable[int]) -> dict[int, Holding]:
        """What holds each of these groups that is held."""
        found = {number: self.holding(number) for number in groups}
        return {number: holding for number, holding in found.items() if holding is not None}

    def variables_of(self, group: int) -> list[nnx.Variable[Any]] | None:
        """The Variables of a group, or None if one of its arrays is not the whole value of a Variable."""
        variables = self.graph.variables
        if not all(index in variables for index in self.groups[group]):
            return None
        return [variables[index] for index in self.groups[group]]

    def nodes_in(self, objects: Sequence[nnx.Pytree]) -> list[int]:
        """The nodes that lie in `objects` themselves, and not in something that their code refers to."""
        return self.graph.state_under([self.graph.numbers[id(item)] for item in objects])

    def groups_in(self, objects: Sequence[nnx.Pytree]) -> set[int]:
        """The groups that those nodes have. `fit` asks before each call, so the answer is kept."""
        key = tuple(map(id, objects))
        if key not in self._groups_in:
            nodes = set(self.nodes_in(objects))
            firsts = [self.graph.node_of_leaf[group[0]] for group in self.groups]
            self._groups_in[key] = {number for number, node in enumerate(firsts) if node in nodes}
        return self._groups_in[key]

    def node_of(self, group: int) -> object:
        """The Variable, module or list that has the first array of a group."""
        return self.graph.nodes[self.graph.node_of_leaf[self.groups[group][0]]]

    def require_writable(self, groups: Iterable[int]) -> None:
        """Lets Flax refuse to have these groups written to from the present trace."""
        for number in groups:
            for index in self.groups[number]:
                flax.require_writable(self.graph.nodes[self.graph.node_of_leaf[index]])

    def prepare_write(
        self, groups: Sequence[int], arrays: Sequence[jax.Array], holdings: Mapping[int, Holding]
    ) -> Callable[[], None]:
        """Prepares to replace these groups. The function returned does it, and needs the device no more."""
        leaves: dict[int, Leaf] = {}
        held: list[tuple[Holding, jax.Array, list[Held]]] = []
        for number, array in zip(groups, arrays, strict=True):
            holding = holdings.get(number)
            group = self.groups[number]
            if holding is not None:
                held.append((holding, array, holding.new_placeholders()))
            elif len(group) == 1:
                leaves[group[0]] = array
            else:
                leaves.update(zip(group, beside.split(array), strict=True))

        def write() -> None:
            self.graph.replace(leaves)
            for holding, array, placeholders in held:
                holding.replace(array)
                holding.renew(placeholders)

        return write


def can_detach(root: object) -> bool:
    """Whether a state can do without `root` between calls, and learn of its death."""
    kind = kinds.kind_of(root)
    is_plain_object = type(kind) in (kinds.Module, kinds.Instance) and not kind.base
    return is_plain_object and bool(type(root).__weakrefoffset__)


def _graph_with_whole_packs(roots: Sequence[object]) -> Graph:
    """The graph of `roots`. A held pack is passed whole, so the rest of its Variables take part too."""
    graph = Graph(tuple(roots), Mode.OUTSIDE)
    held = {index: leaf for index, leaf in enumerate(graph.leaves) if type(leaf) is Held}
    for index, leaf in held.items():
        if leaf.holding.is_lost:
            leaf.refuse()
        if not leaf.is_in(graph.variables.get(index)):
            raise copy_error(graph.place_of(graph.node_of_leaf[index]), leaf.holding.holder)
    rest = []
    for holding in dict.fromkeys(leaf.holding for leaf in held.values()):
        if not holding.is_intact():
            raise HeldError
        rest += [variable for variable in holding.variables if id(variable) not in graph.numbers]
    if rest:
        return Graph((*roots, *rest), Mode.OUTSIDE)
    return graph


def _held_groups(graph: Graph) -> list[list[int]]:
    """The leaves of each holding, in the order of its rows."""
    found: dict[Holding, dict[int, int]] = collections.defaultdict(dict)
    for index, leaf in enumerate(graph.leaves):
        if type(leaf) is Held and index in graph.variables:
            found[leaf.holding][id(leaf)] = index
    return [[indices[id(row)] for row in holding.placeholders] for holding, indices in found.items()]


def _rows(leaves: Sequence[Leaf], group: Group) -> Sequence[Leaf]:
    if len(group) == 1:
        return (leaves[group[0]],)
    return operator.itemgetter(*group)(leaves)


def _array_of(rows: Sequence[Leaf]) -> jax.Array:
    if type(rows[0]) is Held:
        return rows[0].holding.array
    arrays = cast("Sequence[jax.Array]", rows)
    if len(arrays) == 1:
        return arrays[0]
    return beside.join(arrays)


def owners_in(graph: Graph) -> list[int]:
    """The nodes that a trace belongs to: modules, the user's functions, and objects that a call is made on.

    Code can read what nobody can watch: a file, `wandb.config`, a patched library. A new function or model is
    expected to read that anew, so a like one's trace must not serve it.
    """
    roots = set(graph.roots())
    return [
        number
        for number, node in enumerate(graph.nodes)
        if _is_owner(node, number in roots) and type(node).__weakrefoffset__
    ]


def _is_owner(node: object, is_root: bool) -> bool:
    cls = type(node)
    if issubclass(cls, nnx.Module):
        # A slice is a new container of the same layers. A subclass has code of its own.
        return not issubclass(cls, paths.Container) or functions.is_watched(cls)
    if issubclass(cls, nnx.Variable | nnx.Pytree | type):
        return False
    if type(node) is types.FunctionType:
        return functions.is_watched(node)
    if type(node) is functools.partial:
        return type(node.func) is types.FunctionType and functions.is_watched(node.func)
    if callable(node) or (is_root and not dataclasses.is_dataclass(cls)):
        return functions.is_watched(cls)
    return False
