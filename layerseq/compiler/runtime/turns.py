"""Threads take turns at changing the same objects, so that none of their steps is lost."""

import threading

from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.runtime.tracker import Traced

_TURN_ENDED = threading.Condition(Graph.LOCK)
# By thread, the ids of the objects that its call is about to change.
_CHANGING: dict[int, set[int]] = {}


def take(traced: Traced) -> bool:
    """With the lock, takes the turn at all that a call changes. False if another thread has it."""
    # A host callback may make a call that changes the same objects, and must not wait for its own caller.
    if traced.trace.is_personal or not traced.trace.effects.changed:
        return True
    wanted = {id(traced.state.node_of(group)) for group in traced.trace.effects.changed}
    thread = threading.get_ident()
    if any(other != thread and not wanted.isdisjoint(ids) for other, ids in _CHANGING.items()):
        return False
    _CHANGING[thread] = wanted
    return True


def end() -> None:
    """Ends this thread's turn, if it has one."""
    with Graph.LOCK:
        if _CHANGING.pop(threading.get_ident(), None) is not None:
            _TURN_ENDED.notify_all()


def wait() -> None:
    """With the lock, waits until some thread has ended its turn. It lets go of the lock meanwhile."""
    _TURN_ENDED.wait()
