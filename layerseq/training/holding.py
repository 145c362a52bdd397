"""The state of one model and optimizer while `fit` holds it."""

from collections.abc import Sequence
from typing import Any

from layerseq.errors import UsageError
from layerseq.execution.cache import Key
from layerseq.execution.planning import plan
from layerseq.graph.graph import Graph, write
from layerseq.graph.specs import LEAF
from layerseq.graph.tracing import kind_of
from layerseq.packing import storage
from layerseq.training.released import RELEASED


class Holding:
    """The graph of (model, optimizer, loss function), whose arrays can be taken out and put back."""

    def __init__(self, roots: Sequence[Any]):
        self.graph, self.layout = plan(roots, held_twice=False)
        self.key = Key((self.graph.blueprint, self.layout))
        self.kinds = [kind_of(leaf) for leaf in self.graph.leaves]
        self.parts = [(part,) if isinstance(part, int) else part for part in self.layout.parts]
        self.stacked = [not isinstance(part, int) for part in self.layout.parts]
        self._fields = self.graph.fields()
        self._members: dict[Any, list[int]] = {}
        for index, field in enumerate(self._fields):
            self._members.setdefault(field and field[:2], []).append(index)
        self._overwritten = False
        self._model = roots[0]
        self._form = Graph(self._model).blueprint

    def read(self, number: int) -> Any:
        """One array of the packed state. A pack is new; any other array is still the user's."""
        rows = [self.graph.leaves[index] for index in self.parts[number]]
        return storage.stack(rows) if self.stacked[number] else rows[0]

    def release(self, number: int) -> None:
        """Lets go of the arrays behind one array of the state."""
        self._set(self.parts[number], [RELEASED] * len(self.parts[number]))

    def restore(self, number: int, array: Any) -> None:
        """Puts current arrays back."""
        self._set(self.parts[number], storage.unstack(array) if self.stacked[number] else [array])

    def _set(self, indices: Sequence[int], values: Sequence[Any]) -> None:
        leaves, nodes = self.graph.leaves, self.graph.nodes
        for index, value in zip(indices, values, strict=True):
            if (field := self._fields[index]) is None:
                continue
            if field.spec is LEAF and self.graph.blueprint.records[field.node].is_variable:
                self._overwritten |= nodes[field.node].get_raw_value() is not leaves[index]
            leaves[index] = value
            write([field], (leaves[i] for i in self._members[field[:2]]), nodes)

    def require_untouched(self) -> None:
        """Raises if other code changed the model while it was held, since training did not see that."""
        records = self.graph.blueprint.records
        stale = any(
            records[field.node].is_variable
            and field.spec is LEAF
            and self.graph.nodes[field.node].get_raw_value() is not leaf
            for field, leaf in zip(self._fields, self.graph.leaves, strict=True)
            if field
        )
        if self._overwritten or stale or Graph(self._model).blueprint != self._form:
            raise UsageError(
                "the model or its optimizer was changed while fit held it, by the data source or another "
                "thread, and training did not see the change. Make changes in a callback."
            )
