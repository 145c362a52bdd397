"""The states of recent calls, which are kept so that a model need not be walked again."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from layerseq.keys import Private
from layerseq.paths import Node
from layerseq.runtime.state import State, can_detach

_MOST_STATES = 16


class States(Private):
    """States by the identity of their roots. One goes when a root dies."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, ...], tuple[State, list[Any]]] = {}

    def find(self, roots: Sequence[Node]) -> State | None:
        """The last state of these roots. It may be out of date."""
        state, _ = self._states.get(tuple(map(id, roots)), (None, None))
        if state is not None:
            state.attach(roots)
        return state

    def keep(self, roots: Sequence[Node], state: State) -> None:
        """Keeps a state, which lets go of its roots."""
        key = tuple(map(id, roots))
        forget = functools.partial(self._states.pop, key)
        _, references = self._states.pop(key, (None, None))
        self._states[key] = (
            state,
            references or [weakref.ref(root, forget) for root in roots if can_detach(root)],
        )
        state.attach(None)
        if len(self._states) > _MOST_STATES:
            del self._states[next(iter(self._states))]
