"""Makes threads take turns at changing the same objects, so that none of their steps is lost."""

import threading

from layerseq.compiler.runtime.tracker import LOCK, Traced

_TURN_ENDED = threading.Condition(LOCK)
# By thread, the ids of the objects that its call is about to change.
_CHANGING: dict[int, set[int]] = {}


def objects_changed_by(traced: Traced) -> set[int]:
    """The ids of the objects that a call needs its turn at."""
    # A host callback may make a call that changes the same objects, and must not wait for its own caller.
    if traced.trace.is_personal:
        return set()
    return {id(traced.state.owner_of(group)) for group in traced.trace.effects.changed}


def take(wanted: set[int]) -> bool:
    """With the lock, takes the turn. False if it had to wait, and so the caller must read its state again."""
    if not wanted:
        return True
    thread = threading.get_ident()
    if any(other != thread and not wanted.isdisjoint(ids) for other, ids in _CHANGING.items()):
        _TURN_ENDED.wait()
        return False
    _CHANGING[thread] = wanted
    return True


def end() -> None:
    """Ends this thread's turn, if it has one."""
    with LOCK:
        if _CHANGING.pop(threading.get_ident(), None) is not None:
            _TURN_ENDED.notify_all()
