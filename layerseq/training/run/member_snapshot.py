"""`Snapshot`: a model and its optimizer at one moment, to go back to after early stopping or an error.

It covers their structure as well as their arrays, since a callback may add or remove layers.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, cast

from flax import nnx

from layerseq.arrays import require_not_held
from layerseq.compiler import Graph
from layerseq.optim.optimizer import adopt, serving, state_in
from layerseq.training.step.steps import Optimizers, optimizers_in
from layerseq.upstream.signals import uninterrupted


class Snapshot:
    """What each module and Variable holds. Arrays never change, so it copies none."""

    def __init__(self, model: nnx.Module, optimizer: Optimizers | None):
        self.model = model
        self._optimizer = optimizer
        with Graph.LOCK:
            graph = Graph((model, optimizer), skip_data=True)
        require_not_held(graph.leaves)
        self._objects = graph.snapshot()
        own = optimizers_in(optimizer)
        self._offsets = [state_in(each).bookmark.offset for each in own]
        variables = [node for node in graph.nodes if issubclass(type(node), nnx.Param)]
        others = [other for other in serving(cast(Any, variables)) if all(other is not each for each in own)]
        self._others = [(weakref.ref(other), state_in(other)) for other in others]

    def is_current(self) -> bool:
        """Whether the objects still hold just this."""
        return self._objects.is_current()

    def restore(self) -> None:
        """Puts it all back into the very objects, so that the user's references to layers stay good."""
        with Graph.LOCK, uninterrupted():
            self._objects.restore()
            for optimizer, offset in zip(optimizers_in(self._optimizer), self._offsets, strict=True):
                state_in(optimizer).bookmark.offset = offset
            for reference, state in self._others:
                other = reference()
                # It has followed an edit that is undone now. An edit leaves the state before it as it was.
                if other is not None and state_in(other).store is not state.store:
                    adopt(other, state)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restores it for the time of the block."""
        if self.is_current():
            yield
            return
        present = Snapshot(self.model, self._optimizer)
        with uninterrupted():  # Ctrl-C must not leave the model in the past.
            try:
                self.restore()
                yield
            finally:
                present.restore()
