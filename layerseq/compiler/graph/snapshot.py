"""`Snapshot`: what some modules and Variables hold at one moment, structure and all."""

from collections.abc import Iterable

from flax import nnx

from layerseq.compiler.graph.kinds import Contents, Kind
from layerseq.paths import Node


class Snapshot:
    """Arrays never change, so it copies none."""

    def __init__(self, entries: Iterable[tuple[Kind, Node, Contents]]):
        self._entries = list(entries)
        modules = [node for _, node, _ in self._entries if isinstance(node, nnx.Pytree)]
        self._orders = [(module, list(vars(module))) for module in modules]

    def is_current(self) -> bool:
        """Whether the objects still hold just this."""
        return all(kind.read(node).is_same(contents) for kind, node, contents in self._entries)

    def restore(self) -> None:
        """Puts it all back into the very objects, so that the user's references to layers stay good."""
        for kind, node, contents in self._entries:
            kind.write(node, contents)
        for module, order in self._orders:  # A module may go through `vars(self)`.
            attributes = vars(module)
            for name in order:
                attributes[name] = attributes.pop(name)
