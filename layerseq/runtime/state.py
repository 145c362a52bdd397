"""The arrays that some objects can reach, as a compiled function takes and returns them."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from operator import is_, itemgetter

import jax

from layerseq.arrays import Leaf, is_array_type, kind_of
from layerseq.graph import kinds
from layerseq.graph.difference import place_of
from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Graph
from layerseq.keys import Identity, Key
from layerseq.paths import Node
from layerseq.rolling.runs import Pack
from layerseq.runtime import collector, packs
from layerseq.runtime.layout import layout_of
from layerseq.runtime.packs import Held, Holding
from layerseq.upstream import flax
from layerseq.upstream.traces import is_on, is_tracer, is_tracing

_MOST_BYTES_READ = 64 << 20
_MANY_NODES = 200


class HeldError(Exception):
    """A call cannot be made while the arrays that it needs are held."""


class Follower:
    """The base of an object that keeps state for each parameter of a model, and stacks it as they are."""

    __slots__ = ()

    def _preparation(
        self, roots: Sequence[Node], graph: Graph, columns: list[list[Node]]
    ) -> Callable[[], None] | None:
        """What must be done before a call with these arguments, if anything.

        `columns` has each pack's Variables.
        """
        raise NotImplementedError


class State:
    """The graph of `roots` and its layout, valid until more changes than the array of a Variable."""

    @collector.paused()
    def __init__(self, roots: Sequence[Node], pack: Pack = "auto", held_twice: bool = True):
        self.pack, self.held_twice = pack, held_twice
        self._walk(roots)
        for _ in range(3):  # To follow an edit, to stack as the edited model is, and to take notes.
            if not (actions := self._preparations(roots)):
                break
            del self.graph  # It would keep all of the old state alive while the new is stacked.
            for action in actions:
                action()
            self._walk(roots)
        graph = self.graph
        self.parts = [(part,) if isinstance(part, int) else part for part in self.layout.parts]
        self._getters = [itemgetter(*part) for part in self.parts]
        self._require_readable()
        self._stamps, self._watch = graph.stamps(), graph.watch()
        self.key = Key((graph.key(), self._stamps, self.layout, pack, held_twice))
        self._checks_keys = is_on("debug_key_reuse")
        self.warned: set[str] = set()
        self.is_large = len(graph.nodes) > _MANY_NODES
        self.has_tracers = any(map(is_tracer, graph.nodes))
        self._roots = [(i, graph.numbers[id(root)]) for i, root in enumerate(roots) if can_detach(root)]
        graph.forget_values()

    def _walk(self, roots: Sequence[Node]) -> None:
        self.graph = Graph(tuple(roots), Mode.OUTSIDE)
        holdings = dict.fromkeys(leaf.holding for leaf in self.graph.leaves if type(leaf) is Held)
        for holding in holdings:
            if not holding.holder:
                holding.placeholders[0].refuse()
            if not holding.is_intact():
                raise HeldError
        # A pack is passed whole, so the rest of its Variables take part.
        if rest := [v for holding in holdings for v in holding.variables if id(v) not in self.graph.numbers]:
            self.graph = Graph((*roots, *rest), Mode.OUTSIDE)
        self.layout = layout_of(self.graph, self.pack, self.held_twice)

    def _preparations(self, roots: Sequence[Node]) -> list[Callable[[], None]]:
        followers = [] if is_tracing() else [node for node in self.graph.nodes if isinstance(node, Follower)]
        variables, stacked = self.graph.variables, [p for p in self.layout.parts if not isinstance(p, int)]
        columns = [[variables[index] for index in part] for part in stacked if part[0] in variables]
        return [
            action for follower in followers if (action := follower._preparation(roots, self.graph, columns))
        ]

    def _require_readable(self) -> None:
        for number in self.graph.stamped:
            node = self.graph.nodes[number]
            if kinds.is_writable(node) and node.nbytes > _MOST_BYTES_READ:
                warnings.warn(
                    f"the compiled function can reach {place_of(self.graph, number)}, a NumPy array of "
                    f"{node.nbytes >> 20} MiB, so every call reads all of it to see whether it has changed. "
                    "If it does not change, set its flags.writeable to False.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    @functools.cached_property
    def identities(self) -> Key:
        """A key for the very objects, where `key` is equal for like ones."""
        return Key(tuple(map(Identity, self.graph.nodes)))

    def attach(self, roots: Sequence[Node] | None) -> None:
        """With None, lets go of the roots, so that a state in a cache does not keep a model alive."""
        for position, number in self._roots:
            self.graph.nodes[number] = roots and roots[position]

    def is_current(self) -> bool:
        """Whether nothing but the arrays of Variables has changed."""
        return (
            is_on("debug_key_reuse") == self._checks_keys
            and not self._watch.changed()
            and self.graph.stamps() == self._stamps
        )

    def restamped(self) -> str:
        """Names an array, a random generator or an iterator whose state has changed."""
        pairs = zip(self.graph.stamped, self.graph.stamps(), self._stamps, strict=True)
        return next((f"the state of {place_of(self.graph, n)}" for n, a, b in pairs if a != b), "an object")

    def fits(self) -> bool:
        """Whether the rows of each pack are still alike, and none is held.

        Unlike `read`, it stacks nothing.
        """
        leaves = self.graph.current_leaves()
        if not all(map(is_array_type, set(map(type, leaves)))):
            return False
        return all(
            len({kind_of(leaves[index]) for index in part}) == 1 for part in self.parts if len(part) > 1
        )

    def read(self) -> list[Leaf] | None:
        """One array for each part of the layout, or None if the arrays no longer fit it."""
        leaves, arrays = self.graph.current_leaves(), []
        if not all(kind is Held or is_array_type(kind) for kind in set(map(type, leaves))):
            return None
        for part, get in zip(self.parts, self._getters, strict=True):
            rows = get(leaves) if len(part) > 1 else (get(leaves),)
            if type(rows[0]) is Held:
                expected = rows[0].holding.placeholders
                is_whole = len(rows) == len(expected) and all(map(is_, rows, expected))
                arrays.append(rows[0].holding.array if is_whole else None)
            else:
                arrays.append(packs.join(list(rows)) if len(part) > 1 else rows[0])
            if arrays[-1] is None:
                return None
        return arrays

    def held_arrays(self) -> list[Leaf] | None:
        """What `read` gives if all parts are held, without its look at every row; None if one is not held."""
        arrays = [h.array for h in map(self.holding, range(len(self.parts))) if h and h.array is not None]
        return arrays if len(arrays) == len(self.parts) else None

    def holding(self, part: int) -> Holding | None:
        """What holds a part, if anything does."""
        value = self.graph.current_leaf(self.parts[part][0])
        return value.holding if type(value) is Held else None

    def hold(self, parts: Iterable[int], holder: str, into: list[Holding]) -> None:
        """Takes these parts out of their Variables, one at a time, so that weights are never there twice."""
        for number in parts:
            part = self.parts[number]
            if all(index in self.graph.variables for index in part) and not self.holding(number):
                rows = [self.graph.current_leaf(index) for index in part]
                array = packs.join(rows) if len(rows) > 1 else rows[0]
                into.append(Holding([self.graph.variables[index] for index in part], array, holder))

    def require_writable(self, parts: Sequence[int]) -> None:
        """Lets Flax refuse to have these parts written to from the present trace."""
        for index in (index for number in parts for index in self.parts[number]):
            flax.require_writable(self.graph.nodes[self.graph.owners[index]])

    def write(self, parts: Sequence[int], arrays: Sequence[jax.Array]) -> Callable[[], None]:
        """Prepares to replace these parts. The function returned does it, and needs the device no more."""
        holdings = [self.holding(number) for number in parts]
        new: dict[int, Leaf] = {}
        for number, array, holding in zip(parts, arrays, holdings, strict=True):
            if holding is None:
                part = self.parts[number]
                new.update(zip(part, packs.split(array) if len(part) > 1 else [array], strict=True))

        def commit() -> None:
            self.graph.replace(new)
            for array, holding in zip(arrays, holdings, strict=True):
                if holding:
                    holding.replace(array)

        return commit


def can_detach(root: Node) -> bool:
    """Whether a state can do without `root` between calls, and learn of its death."""
    kind = kinds.kind_of(root)
    return (
        type(kind) in (kinds.Module, kinds.Instance) and not kind.base and bool(type(root).__weakrefoffset__)
    )
