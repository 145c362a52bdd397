"""Watches every layer of a private copy of a model while it runs."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.errors import BadTypeError
from layerseq.inspection.tree import held_functions, tree

_PLACES = "_observed_at"


class Call(NamedTuple):
    """One finished call of a layer."""

    parts: paths.Parts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Mark(str):
    """The name of the `jax.named_scope` of an observed layer."""

    parts: paths.Parts

    def __new__(cls, parts: paths.Parts) -> "Mark":
        mark = super().__new__(cls, paths.join(parts) or "model")
        mark.parts = parts
        return mark


class _Observation(NamedTuple):
    listener: Callable[[Call], None]
    stack: list[paths.Parts]
    seen: set[paths.Parts]


_CURRENT: ContextVar[_Observation] = ContextVar("layerseq_observation")


def observe(listener: Callable[[Call], None], copy: Any, x: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `copy`, and `listener` as each layer in it returns. This spoils `copy` for other uses."""
    if not isinstance(copy, nnx.Module) or not callable(copy):
        raise BadTypeError(f"the model must be a callable NNX module, got {type(copy).__name__}.")
    places: dict[int, tuple[Any, list[paths.Parts]]] = {}
    for place in tree(copy).everything():
        if isinstance(place.layer, nnx.Module):
            places.setdefault(id(place.layer), (place.layer, []))[1].append(place.parts)
    for module, found in places.values():
        _instrument(module, tuple(found))
    token = _CURRENT.set(_Observation(listener, [()], set()))
    try:
        return copy(x, **kwargs)
    finally:
        _CURRENT.reset(token)


def _instrument(module: Any, places: tuple[paths.Parts, ...]) -> None:
    def spy(function: Any, label: str | int) -> _Spy:
        return _Spy(function, tuple((*parts, label) for parts in places))

    vars(module).update({name: spy(function, name) for name, function in held_functions(module).items()})
    if isinstance(module, paths.Container):
        slots = zip(paths.labels_of(module), paths.layers_of(module), strict=True)
        layers = [f if isinstance(f, nnx.Pytree) else paths.Bare(spy(f, label)) for label, f in slots]
        vars(module).update(_layers=layers, **({"remat": None} if hasattr(module, "remat") else {}))
    setattr(module, _PLACES, places)  # An attribute, so that it reaches the copies that transforms make.
    is_pytree = not jax.tree_util.all_leaves([module])
    object.__setattr__(module, "__class__", _observed_class(module.__class__, is_pytree))


@functools.cache
def _observed_class(cls: Any, is_pytree: bool) -> type:
    @functools.wraps(cls.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _report(getattr(self, _PLACES), functools.partial(cls.__call__, self), args, kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__}, pytree=is_pytree)


class _Spy:
    """Stands in for a bare function."""

    def __init__(self, function: Any, places: tuple[paths.Parts, ...]):
        self.__wrapped__, self._places, self.__name__ = function, places, paths.name_of(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _report(self._places, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def _report(
    places: tuple[paths.Parts, ...], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    listener, stack, seen = _CURRENT.get()
    # A tied layer has several places: take the next one under the layer that is calling.
    inside = [parts for parts in places if parts[: len(stack[-1])] == stack[-1]] or places
    parts = next((parts for parts in inside if parts not in seen), inside[0])
    seen.add(parts)
    stack.append(parts)
    try:
        with jax.named_scope(Mark(parts)):
            output = function(*args, **kwargs)
    finally:
        stack.pop()
    listener(Call(parts, args, kwargs, output))
    return output
