"""Everything that some code can reach, as numbered nodes: the one walk over Python objects."""

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType, UnionType
from typing import Any, cast

from flax import nnx

from layerseq.arrays import Leaf
from layerseq.compiler.graph import bulk, kinds, mentions
from layerseq.compiler.graph.encoder import Encoder, Mode, NodeRecord
from layerseq.compiler.graph.kinds import Contents, Kind
from layerseq.compiler.graph.snapshot import Snapshot
from layerseq.compiler.graph.specs import LEAF, Branch, Spec, decode, nodes_in
from layerseq.compiler.graph.watch import Watch
from layerseq.paths import Node, join
from layerseq.upstream import flax

_UNSHOWN = ("_layers", "value", "__dict__")


class Graph:
    """The objects and arrays that code can reach from `root`, with ties kept.

    Modules, Variables and the lists and dicts in them are *state*: their arrays are `leaves`. All else
    (functions, classes, plain objects) is *outside*, and its arrays are constants. Of plain objects, classes
    and Python modules it has only the attributes that the code mentions.

    With `skip_data`, bulk data that only code leads to is left unread. Such a graph can be lent, but its key
    tells nothing. It still has all that a module leads to, or one of the first `arguments` items of the root.
    """

    # A trace borrows the real objects, so two threads must not work on them at once. Nobody may wait for the
    # device with this lock: a host callback can need it, on a thread of XLA's.
    LOCK = threading.RLock()

    def __init__(self, root: Node, mode: Mode = Mode.MODULE, skip_data: bool = False, arguments: int = 0):
        needed: set[int] = set()
        while True:
            self._read(root, mode, bulk.SkippingEncoder(needed) if skip_data else Encoder())
            missed = self._missed_containers(arguments)
            if not missed:
                break
            needed |= missed

    def _missed_containers(self, arguments: int) -> set[int]:
        """The ids of the unread containers that modules or arguments lead to, unless they are plain data."""
        if not self._encoder.unread:
            return set()
        starts = [number for number, mode in enumerate(self.modes) if mode is Mode.MODULE]
        if arguments:
            starts += nodes_in(cast(Branch, self.root).children[:arguments])
        reached = (self.nodes[number] for number in self.reached_from(starts))
        unread = [node for node in reached if id(node) in self._encoder.unread]
        return {id(node) for node in unread if not bulk.is_plain_data(node)}

    def _read(self, root: Node, mode: Mode, encoder: Encoder) -> None:
        self._encoder = encoder
        # These four are the encoder's own, and grow as it meets more.
        self.nodes = encoder.nodes
        self.numbers = encoder.numbers  # of the nodes, by their ids
        self.leaves = encoder.leaves
        self.modes = encoder.modes
        self.root = encoder.encode(root, mode)
        self.kinds: list[Kind] = []
        self.contents: list[Contents] = []
        self.records: list[NodeRecord] = []
        # The leaves of node i are leaves[starts[i]:starts[i + 1]]; those of the root come first.
        self.starts = [len(self.leaves)]
        self.words = mentions.Words()
        self._filtered: list[int] = []  # the nodes of which only the mentioned attributes are read
        self._walk()

    def _walk(self) -> None:
        """New code brings new words, and those bring more attributes of the objects met so far."""
        while True:
            while len(self.records) < len(self.nodes):
                self._enter(len(self.records))
            for module in self.words.imported_modules():
                self._encoder.encode(module, Mode.OUTSIDE)
            if self.words.reads_environment():
                self._encoder.encode(os.environ, Mode.OUTSIDE)
            self._mention_what_others_read()
            has_grown = [self._read_again(number) for number in self._filtered]
            if not any(has_grown) and len(self.records) == len(self.nodes):
                return

    def _enter(self, number: int) -> None:
        node, mode = self.nodes[number], self.modes[number]
        kind = kinds.kind_of(node)
        if mode is Mode.OUTSIDE:
            kind = self._kind_outside(number, kind)
        contents = kind.read(node)
        if type(kind) is not kinds.Variable and not mentions.is_of_framework(node):
            self.words.meet_values(contents.items)
        self.kinds.append(kind)
        self.contents.append(contents)
        self.records.append(self._encoder.record(kind, node, contents, mode))
        self.starts.append(len(self.leaves))

    def _kind_outside(self, number: int, kind: Kind) -> Kind:
        node = self.nodes[number]
        is_unread = id(node) in self._encoder.unread  # A tuple is judged before it gets a number.
        if is_unread or (bulk.is_container(kind, node) and self._encoder.passes_over(node)):
            return bulk.skipped(kind, node)
        self.words.meet(node)
        filtered = mentions.filtered(kind, node, self.words)
        if filtered is None:
            return kind
        self._filtered.append(number)
        return filtered

    def _read_again(self, number: int) -> bool:
        """Tells whether the node shows more now. It is outside, so no leaf moves with its record."""
        kind, node = self.kinds[number], self.nodes[number]
        contents = kind.read(node)
        if contents.names == self.contents[number].names:
            return False
        self.words.meet_values(contents.items)
        self.contents[number] = contents
        self.records[number] = self._encoder.record(kind, node, contents, Mode.OUTSIDE)
        return True

    def _mention_what_others_read(self) -> None:
        """A framework's code is not read, so it may use anything of an object that it holds."""
        objects = {
            number for number in self._filtered if isinstance(self.kinds[number], mentions.PlainObject)
        }
        if not objects:
            return
        self.words.meet_objects([self.nodes[number] for number in objects])
        pending = [number for number, node in enumerate(self.nodes) if mentions.is_of_framework(node)]
        seen = set(pending)
        for number in pending:
            if number >= len(self.records):  # It is looked at in the next round.
                continue
            for child in self.children(number):
                if child in objects:
                    self.words.mention_all_of(self.nodes[child])
                if child not in seen and (child in objects or mentions.only_passes_on(self.nodes[child])):
                    seen.add(child)
                    pending.append(child)

    @functools.cached_property
    def state(self) -> list[int]:
        """The nodes that are state."""
        return [number for number, mode in enumerate(self.modes) if mode is Mode.MODULE]

    @functools.cached_property
    def node_of_leaf(self) -> list[int]:
        """For each leaf, the node that holds it; -1 for the root's own."""
        spans = enumerate(zip([0, *self.starts], self.starts, strict=False), -1)
        return [number for number, (start, stop) in spans for _ in range(start, stop)]

    @functools.cached_property
    def variables(self) -> dict[int, nnx.Variable[Leaf]]:
        """For each leaf that is the whole value of a Variable, that Variable."""
        return {
            self.starts[number]: cast("nnx.Variable[Leaf]", self.nodes[number])
            for number in self.state
            if type(self.kinds[number]) is kinds.Variable and self.records[number].specs[0] is LEAF
        }

    def index_of(self, variable: nnx.Variable[Any]) -> int:
        """The position of a Variable's array among the leaves."""
        return self.starts[self.numbers[id(variable)]]

    def leaves_with(self, values: Iterable[tuple[nnx.Variable[Any], Leaf]]) -> list[Leaf]:
        """The leaves, with other arrays for these Variables."""
        leaves = list(self.leaves)
        for variable, value in values:
            leaves[self.index_of(variable)] = value
        return leaves

    def roots(self, item: int | None = None) -> list[int]:
        """The nodes that the root has, or one item of a root that is a tuple."""
        spec = self.root if item is None else cast(Branch, self.root).children[item]
        return list(nodes_in([spec]))

    def children(self, number: int, under: Container[str] | None = None) -> Iterator[int]:
        """The nodes that a node refers to, or those that it has `under` some names."""
        record = self.records[number]
        if under is None:
            return nodes_in((record.names, *record.specs))
        named = zip(self.contents[number].names, record.specs, strict=False)
        return nodes_in([spec for name, spec in named if name in under])

    def label(self, number: int, position: int) -> object:
        """The name or the index under which a node has one of its items; None if there is neither."""
        names = self.contents[number].names
        if position < len(names):
            return names[position]
        return position if isinstance(self.nodes[number], list) else None

    @functools.cached_property
    def parents(self) -> dict[int, tuple[int, object]]:
        """For each node but the roots, the first node that refers to it, and under what label."""
        parents: dict[int, tuple[int, object]] = {}
        for parent, record in enumerate(self.records):
            for position, spec in enumerate(record.specs):
                for child in nodes_in([spec]):
                    if child > parent:
                        parents.setdefault(child, (parent, self.label(parent, position)))
        return parents

    @functools.cached_property
    def paths(self) -> list[tuple[object, ...]]:
        """For each node, the number of the first object that leads to it, and the labels on the way."""
        found: list[tuple[object, ...]] = []
        for number in range(len(self.nodes)):
            parent, label = self.parents.get(number, (None, number))
            found.append((label,) if parent is None else (*found[parent], label))
        return found

    def place_of(self, number: int, *more: object) -> str:
        """A node's path for an error message, in quotes."""
        start, *labels = self.paths[number]
        shown = [label for label in (*labels, *more) if label is not None and label not in _UNSHOWN]
        first = self.nodes[cast(int, start)]
        if shown and isinstance(first, ModuleType):
            shown.insert(0, first.__name__)
        return f"'{join(shown)}'" if shown else "it"

    def reached_from(self, starts: Iterable[int], ends: type | UnionType = type | ModuleType) -> set[int]:
        """These nodes, and all that they hold. By default classes and Python modules end a way."""
        pending = list(starts)
        seen = set(pending)
        for number in pending:
            if not issubclass(type(self.nodes[number]), ends):
                new = set(self.children(number)) - seen
                seen |= new
                pending.extend(new)
        return seen

    def state_under(self, numbers: Sequence[int]) -> list[int]:
        """These nodes, and the state that they hold without any code in between."""
        found, seen = list(numbers), set(numbers)
        for parent in found:
            if type(self.kinds[parent]) is kinds.Variable:
                continue
            for child in self.children(parent):
                if child not in seen and self.modes[child] is Mode.MODULE:
                    seen.add(child)
                    found.append(child)
        return found

    def fingerprints(self) -> tuple[Hashable, ...]:
        """The state of the NumPy arrays, random generators and iterators outside."""
        return tuple([self.kinds[number].fingerprint(self.nodes[number]) for number in self.fingerprinted])

    def moved_since(self, fingerprints: Sequence[Hashable]) -> list[int]:
        """The nodes whose fingerprints are no longer these."""
        triples = zip(self.fingerprinted, fingerprints, self.fingerprints(), strict=True)
        return [number for number, before, now in triples if now != before]

    @functools.cached_property
    def fingerprinted(self) -> list[int]:
        """The nodes that have a fingerprint."""
        return [number for number, kind in enumerate(self.kinds) if kind.has_fingerprint]

    def key(self) -> Hashable:
        """Equal, with equal fingerprints, for graphs that differ in nothing but their leaves."""
        # Records sort a module's attributes, but its code may go through them in order.
        modules = (
            node for node, kind in zip(self.nodes, self.kinds, strict=True) if type(kind) is kinds.Module
        )
        return self.root, tuple(self.records), tuple([tuple(vars(module)) for module in modules])

    def watch(self, numbers: Iterable[int] | None = None) -> Watch:
        """A watch on all but the arrays in Variables, of these nodes or of all."""
        watch = Watch()
        if numbers is None:
            self.words.watch_imports(watch)
            numbers = range(len(self.nodes))
        for value in self._encoder.opened:
            kinds.kind_of(value).watch(value, watch)
        for number in numbers:
            kind, node = self.kinds[number], self.nodes[number]
            kind.watch(node, watch)
            if type(kind) is kinds.Variable and self.records[number].specs[0] is not LEAF:
                watch.readers.append(functools.partial(_value_in_list, cast("nnx.Variable[Leaf]", node)))
        return watch.arm()

    def forget_values(self) -> None:
        """Lets go of the arrays of Variables, so that a graph that is kept does not keep old weights."""
        self._set_values([None] * len(self.variables))

    def read_values(self) -> None:
        """Undoes `forget_values`, with the arrays that the Variables have now."""
        self._set_values(map(flax.value_of, self.variables.values()))

    def current_leaf(self, index: int) -> Leaf:
        """One leaf as it is now."""
        return flax.value_of(self.variables[index]) if index in self.variables else self.leaves[index]

    def current_leaves(self) -> list[Leaf]:
        """The leaves as they are now."""
        values = list(map(flax.value_of, self.variables.values()))
        if len(values) == len(self.leaves):
            return values
        leaves = list(self.leaves)
        for index, value in zip(self.variables, values, strict=True):
            leaves[index] = value
        return leaves

    def _set_values(self, values: Iterable[Any]) -> None:
        for index, value in zip(self.variables, values, strict=True):
            self.leaves[index] = self.contents[self.node_of_leaf[index]].items[0] = value

    def leading_to(self, targets: Iterable[int], roots: Sequence[Spec]) -> set[int]:
        """The nodes on the ways from `roots` to `targets`. A way ends at what cannot be copied."""
        parents: dict[int, list[int]] = {number: [] for number in nodes_in(roots)}
        pending = list(parents)
        for number in pending:
            if not self.kinds[number].can_copy:
                continue
            for child in self.children(number):
                if child not in parents:
                    pending.append(child)
                parents.setdefault(child, []).append(number)
        pending = [number for number in targets if number in parents]
        found = set(pending)
        for number in pending:
            pending.extend(parent for parent in set(parents[number]) if parent not in found)
            found.update(parents[number])
        return found

    def copies(self, numbers: Collection[int], leaves: Sequence[Leaf]) -> list[Node]:
        """The nodes, with copies in place of these ones. Those hold `leaves`, in the present trace."""
        nodes, ties = list(self.nodes), flax.present_ties()
        # A function is made with its closure cells, so it comes last.
        for number in sorted(numbers, key=lambda number: type(self.kinds[number]) is kinds.Function):
            nodes[number] = self.kinds[number].blank(
                nodes[number], lambda cell: nodes[self.numbers[id(cell)]]
            )
            flax.tie(nodes[number], ties)
        for number in sorted(numbers, reverse=True):
            self._write(number, leaves[self.starts[number] : self.starts[number + 1]], nodes)
        return nodes

    def copy(self, leaves: Sequence[Leaf] | None = None) -> Any:
        """The root, with a copy of all the state that it leads to, holding `leaves` or the same arrays."""
        leaves = self.leaves if leaves is None else leaves
        return decode(self.root, iter(leaves), self.copies(self.leading_to(self.state, [self.root]), leaves))

    def snapshot(self) -> Snapshot:
        """What the root's modules and Variables held at the walk, to put back later."""
        return Snapshot(
            (self.kinds[n], self.nodes[n], self.contents[n]) for n in self.state_under(self.roots())
        )

    def write_into(self, counterparts: Mapping[int, Node]) -> None:
        """Gives other objects the contents of the nodes with these ids, and puts them in their places."""
        nodes = [counterparts.get(id(node), node) for node in self.nodes]
        for number in self.state_under(self.roots()):
            self._write(number, self.leaves[self.starts[number] : self.starts[number + 1]], nodes)

    def _write(self, number: int, own: Sequence[Leaf], nodes: Sequence[Node]) -> None:
        self.kinds[number].write(nodes[number], self.records[number].contents(iter(own), nodes))

    def changed_outside(self) -> list[int]:
        """The objects outside that have been written to since the walk, and that can be put back.

        What only an iterator leads to is its own state, and putting back a part of that would break it.
        """
        changed = [
            number
            for number, (kind, node) in enumerate(zip(self.kinds, self.nodes, strict=True))
            if self.modes[number] is Mode.OUTSIDE
            and kind.can_write
            and not kind.read(node).is_same(self.contents[number])
        ]
        if not changed:
            return []
        children = {child for number in range(len(self.nodes)) for child in self.children(number)}
        starts = [*self.roots(), *(set(range(len(self.nodes))) - children)]
        reached = self.reached_from(starts, ends=Iterator)
        return [number for number in changed if number in reached]

    def reached_through_code(self) -> set[int]:
        """All that a class, a Python module or another object without a copy leads to, but for iterators."""
        holders = [number for number, kind in enumerate(self.kinds) if not kind.can_copy]
        starts = [number for number in holders if not issubclass(type(self.nodes[number]), Iterator)]
        return self.reached_from(starts, ends=Iterator)

    def undo_outside(self, numbers: Iterable[int] | None = None) -> None:
        """Puts these objects outside back as the walk found them; by default, all that have changed."""
        for number in self.changed_outside() if numbers is None else numbers:
            self.kinds[number].write(self.nodes[number], self.contents[number])

    @contextlib.contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        """For a trace that is never run: undoes what the block writes to the objects outside."""
        try:
            yield
        finally:
            self.undo_outside()

    def replace(self, new: Mapping[int, Leaf]) -> None:
        """Puts new leaves into the nodes that hold them."""
        rewritten = set()
        for index, leaf in new.items():
            if index in self.variables:
                flax.set_value(self.variables[index], leaf)
            else:
                rewritten.add(self.node_of_leaf[index])
        for number in rewritten - {-1}:
            span = range(self.starts[number], self.starts[number + 1])
            self._write(number, [new.get(index, self.leaves[index]) for index in span], self.nodes)


def _value_in_list(variable: nnx.Variable[Leaf]) -> list[Any]:
    return [flax.value_of(variable)]
