"""A call in `ls.hold` that was committed before the device had finished it.

Its holdings have its results already, and it has the arrays from before. Whoever is about to rely on those
results *confirms* it: that waits for the device, and after a failure puts the old arrays back and raises.
"""

import threading
from collections.abc import Collection, Iterable

import jax

from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.runtime.holding import Holding
from layerseq.compiler.runtime.state import State
from layerseq.upstream.signals import uninterrupted


class PendingCall:
    """One such call. Make it before its commit, and `start` it with that."""

    def __init__(self, holdings: Collection[Holding], outputs: list[jax.Array]):
        self._old = {holding: holding.array for holding in holdings}
        self._outputs = outputs
        self._error: Exception | None = None

    def start(self) -> None:
        """Tells the holdings that their arrays are not yet known to be good. It needs the lock."""
        _PENDING[self] = threading.get_ident()
        for holding in self._old:
            holding.confirm = self.confirm

    def confirm(self) -> None:
        """Waits for the call. If it failed, this undoes it and raises."""
        with uninterrupted():
            try:
                jax.block_until_ready(self._outputs)
            except Exception as error:  # A host callback's own exception can come out here.
                self._error = error
            with Graph.LOCK:
                self._end()
        if self._error is not None:
            raise self._error

    def _end(self) -> None:
        _PENDING.pop(self, None)
        for holding, array in self._old.items():
            holding.confirm = None
            if self._error is not None:
                holding.replace(array, is_owned=False)
        self._old = {}
        self._outputs = []


# Each with the thread that made the call.
_PENDING: dict[PendingCall, int] = {}


def behind(state: State) -> list[PendingCall]:
    """The calls whose results are among the arrays of a state. It needs the lock."""
    if not _PENDING:
        return []
    holdings = set(state.holdings(range(len(state.groups))).values())
    return [call for call in _PENDING if not holdings.isdisjoint(call._old)]


def of_this_thread() -> list[PendingCall]:
    """The pending calls that the present thread has made."""
    with Graph.LOCK:
        return [call for call, thread in _PENDING.items() if thread == threading.get_ident()]


def of(holdings: Collection[Holding]) -> list[PendingCall]:
    """The pending calls that have changed one of these holdings."""
    with Graph.LOCK:
        return [call for call in _PENDING if not call._old.keys().isdisjoint(holdings)]


def confirm(calls: Iterable[PendingCall]) -> None:
    """Confirms all of these, and then raises the first failure."""
    errors = []
    for call in calls:
        try:
            call.confirm()
        except Exception as error:  # The later calls must still be undone.
            errors.append(error)
    if errors:
        raise errors[0]
