"""Warns of calls that are right, and slower than they need be."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np

from layerseq.arrays import is_writable
from layerseq.compiler.graph.difference import difference
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.runtime.state import State
from layerseq.paths import Private

_MOST_TRACES_IN_A_ROW = 8
# What a call may read to look for changes. An object or an item costs about as much as so many bytes.
_MOST_BYTES_READ = 64 << 20
_BYTES_FOR_AN_OBJECT = 4096
_BYTES_FOR_AN_ITEM = 64


class Slowness(Private):
    """Watches the calls of one function, which is called `name` in warnings."""

    def __init__(self, name: str):
        self.name = name
        self._traces_in_a_row = 0
        self._last_setting: Hashable = None
        self._has_named_data = False
        self._has_named_failure = False

    def reset(self) -> None:
        """Notes a call that was not traced, or changes that are made on purpose."""
        self._traces_in_a_row = 0

    def note_trace(self, outdated: State | None, state: State, setting: Hashable) -> None:
        """Notes a trace. `outdated` is the last state of the same roots, if that no longer held.

        `setting` is equal for two calls on the same modules and shapes that have other objects as arguments.
        """
        is_repeat = outdated is not None or (setting is not None and setting == self._last_setting)
        self._last_setting = setting
        self._traces_in_a_row = self._traces_in_a_row + 1 if is_repeat else 0
        if self._traces_in_a_row != _MOST_TRACES_IN_A_ROW:
            return
        if outdated is None:
            cause = (
                "it gets a new function or object each time. Make that once, or pass its arrays in a dict."
            )
        else:
            change = difference(outdated.graph, state.graph) or outdated.changed_fingerprint()
            cause = (
                f"something that it reads keeps changing: {change}. "
                "Pass that as an argument, or keep it in an nnx.Variable."
            )
        message = f"{self.name} is traced again on every call, which is slow, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def note_failures(self, failures: Sequence[str]) -> None:
        """Warns once of the passes that have raised, and that a step goes without."""
        if self._has_named_failure or not failures:
            return
        self._has_named_failure = True
        warnings.warn(
            f"{self.name} gives the same results, but may be slower than it need be: layerseq could not "
            f"{', or '.join(failures)}.",
            RuntimeWarning,
            stacklevel=2,
        )

    def note_state(self, state: State) -> None:
        """Notes a new state, and warns once if watching it takes long."""
        if self._has_named_data:
            return
        costs = _costs(state.graph)
        if sum(costs) <= _MOST_BYTES_READ:
            return
        self._has_named_data = True
        warnings.warn(
            f"{self.name} refers to {state.graph.place_of(_heaviest(state.graph, costs))}, so every call "
            "reads all of that to see whether it has changed, which is slow. Take what it needs, such as a "
            "length, outside the function; or pass the data as an argument; or, for one NumPy array that "
            "does not change, set its flags.writeable to False.",
            RuntimeWarning,
            stacklevel=2,
        )


def _costs(graph: Graph) -> list[int]:
    """For each node, what it costs to see whether it has changed. The model itself is free."""
    costs = []
    for node, contents, mode in zip(graph.nodes, graph.contents, graph.modes, strict=True):
        cost = 0
        if mode is Mode.OUTSIDE:
            cost = _BYTES_FOR_AN_ITEM * len(contents.items)
            if isinstance(node, np.ndarray) and is_writable(node):
                cost += _BYTES_FOR_AN_OBJECT + node.nbytes
            elif contents.items and not callable(node):
                cost += _BYTES_FOR_AN_OBJECT // 4
        costs.append(cost)
    return costs


def _heaviest(graph: Graph, costs: list[int]) -> int:
    """The innermost node that leads to more than half of the cost, or to the most."""
    totals = list(costs)
    parents = graph.parents
    for child in sorted(parents, reverse=True):
        totals[parents[child][0]] += totals[child]
    whole = sum(costs)
    heavy = [number for number, total in enumerate(totals) if 2 * total > whole]
    return max(heavy, default=totals.index(max(totals)))
