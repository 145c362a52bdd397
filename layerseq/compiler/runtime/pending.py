"""A call in `ls.hold` that was committed before the device had finished it.

Its holdings have its results already, and it has the arrays from before. Whoever is about to rely on those
results *settles* it: that waits for the device, and after a failure puts the old arrays back and raises.
"""

import threading
from collections.abc import Collection, Iterable

import jax

from layerseq.compiler.runtime.holding import Holding
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracker import LOCK
from layerseq.upstream.signals import uninterrupted


class Flight:
    """One such call. Make it before its commit, and `start` it with that."""

    def __init__(self, holdings: Collection[Holding], outputs: list[jax.Array]):
        self._old = {holding: holding.array for holding in holdings}
        self._outputs = outputs
        self._error: Exception | None = None

    def start(self) -> None:
        """Tells the holdings that their arrays are not yet known to be good. It needs the lock."""
        _UNSETTLED[self] = threading.get_ident()
        for holding in self._old:
            holding.settle = self.settle

    def settle(self) -> None:
        """Waits for the call. If it failed, this undoes it and raises."""
        with uninterrupted():
            try:
                jax.block_until_ready(self._outputs)
            except Exception as error:
                self._error = error
            with LOCK:
                self._end()
        if self._error is not None:
            raise self._error

    def _end(self) -> None:
        _UNSETTLED.pop(self, None)
        for holding, array in self._old.items():
            holding.settle = None
            if self._error is not None:
                holding.replace(array, is_owned=False)
        self._old = {}
        self._outputs = []


# Each with the thread that made the call.
_UNSETTLED: dict[Flight, int] = {}


def behind(state: State) -> list[Flight]:
    """The calls whose results are among the arrays of a state. It needs the lock."""
    if not _UNSETTLED:
        return []
    holdings = set(state.holdings(range(len(state.groups))).values())
    return [flight for flight in _UNSETTLED if not holdings.isdisjoint(flight._old)]


def of_this_thread() -> list[Flight]:
    """The unsettled calls that the present thread has made."""
    with LOCK:
        return [flight for flight, thread in _UNSETTLED.items() if thread == threading.get_ident()]


def of(holdings: Collection[Holding]) -> list[Flight]:
    """The unsettled calls that have changed one of these holdings."""
    with LOCK:
        return [flight for flight in _UNSETTLED if not flight._old.keys().isdisjoint(holdings)]


def settle(flights: Iterable[Flight]) -> None:
    """Settles all of these, and then raises the first failure."""
    errors = []
    for flight in flights:
        try:
            flight.settle()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
