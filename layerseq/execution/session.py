"""What `ls.jit` remembers about some live modules between calls, so that it need not walk them again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from layerseq.execution.cache import Key
from layerseq.execution.planning import plan
from layerseq.graph.encoder import is_array_type
from layerseq.graph.graph import Changes, apply
from layerseq.graph.specs import LEAF


class Session:
    """The graph and the layout of `roots`, valid until the user changes more than a Variable's array."""

    def __init__(self, roots: Sequence[Any], on_death: Callable[[Any], Any]):
        graph, self.layout = plan(tuple(roots), held_twice=True)
        self.blueprint = graph.blueprint
        self.key = Key((self.blueprint, self.layout))
        self._watch = graph.watch.arm()
        self._leaves = list(graph.leaves)
        self._readers: dict[int, Callable[[], Any]] = {}
        for node, record, start in zip(graph.nodes, graph.blueprint.records, graph.starts, strict=False):
            if record.is_variable and record.specs[0] is LEAF:
                self._readers[start], self._leaves[start] = node.get_raw_value, None
        # The roots come first among the nodes. They are not kept, or the cache would keep models alive.
        self._nodes = graph.nodes[len(roots) :]
        self._references = [weakref.ref(root, on_death) for root in roots]

    def leaves(self) -> list[Any] | None:
        """The present arrays, or None if the session is out of date."""
        values = [read() for read in self._readers.values()]
        if self._watch.changed() or not all(map(is_array_type, set(map(type, values)))):
            return None
        leaves = list(self._leaves)
        for index, value in zip(self._readers, values, strict=True):
            leaves[index] = value
        return leaves

    def apply(self, roots: Sequence[Any], changes: Changes, leaves: Sequence[Any]) -> Any:
        """Writes a call's changes to the modules, and returns its result."""
        return apply(changes, leaves, [*roots, *self._nodes])
