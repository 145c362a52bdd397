"""Works with Python's garbage collector: keeps the caches from keeping users' models and data alive.

A cache entry goes when its owner dies. But the entry may itself refer to its owner, as the state of a model
with a cycle does, and then neither ever would. Python has no weak form of that. So such entries are dropped
as a full collection begins, which is the moment at which a cycle is freed anyway.
"""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from typing import ParamSpec, Protocol, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_OBJECTS_SEARCHED = 10_000
_OLDEST_GENERATION = 2


class Cache(Protocol):
    def drop_what_may_pin(self) -> None:
        """Lets go of the entries that may keep their own owners alive."""


_CACHES: weakref.WeakSet[Cache] = weakref.WeakSet()


def register(cache: Cache) -> None:
    """Has `cache` asked before each full collection."""
    _CACHES.add(cache)


# The default argument keeps the caches in reach as Python shuts down, when globals are gone.
def _before_collection(phase: str, details: dict[str, int], caches: Iterable[Cache] = _CACHES) -> None:
    if phase == "start" and details["generation"] == _OLDEST_GENERATION:
        for cache in list(caches):
            cache.drop_what_may_pin()


gc.callbacks.append(_before_collection)


def kept_alive_by(objects: Iterable[object]) -> list[object] | None:
    """All that these objects refer to, or None if that is much. Classes and globals live on anyway."""
    found = list(objects)
    seen = set(map(id, found))
    for item in found:
        if len(found) > _MOST_OBJECTS_SEARCHED:
            return None
        for referent in _referents(item):
            if id(referent) not in seen:
                seen.add(id(referent))
                found.append(referent)
    return found


def _referents(item: object) -> list[object]:
    if isinstance(item, type | types.ModuleType):
        return []
    if type(item) is types.FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    return gc.get_referents(item)


def collector_paused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Puts off the search for cycles until each call has ended. That about halves a deep model's trace."""

    @functools.wraps(function)
    def paused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        was_on = gc.isenabled()
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            if was_on:
                gc.enable()

    return paused
