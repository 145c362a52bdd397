"""Calls a model with a hook around the layers at some paths, and leaves the model's own layers untouched.

The modules on the way to each path are shallow copies that share all Variables. So a tied layer has a hook
for each of its places.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from layerseq import paths
from layerseq.containers import locations

# Takes the layer's call, with its arguments bound, and those arguments. Gives the output.
Hook = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
_HOOK = "_layerseq_hook"


class Tapped:
    """`model` with hooks, by path."""

    def __init__(self, model: nnx.Module, hooks: Mapping[str, Hook]):
        self._copies: list[tuple[Any, Any, dict[str, Any]]] = []
        self._model = self._tap(
            model, {tuple(filter(None, path.split("/"))): hook for path, hook in hooks.items()}
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output = self._model(*args, **kwargs)
        for original, copy, before in self._copies:  # What the call did to attributes, as `sow` does.
            vars(original).update(
                {name: v for name, v in vars(copy).items() if before.get(name, copy) is not v}
            )
            for name in before.keys() - vars(copy).keys():
                del vars(original)[name]
        return output

    def _tap(self, value: Any, hooks: dict[tuple[str, ...], Hook]) -> Any:
        below: dict[str, dict[tuple[str, ...], Hook]] = {}
        for parts, hook in hooks.items():
            if parts:
                below.setdefault(parts[0], {})[parts[1:]] = hook
        found = [
            (location, inner) for part, inner in below.items() if (location := locations.child(value, part))
        ]
        children = [(location, self._tap(location.value, inner)) for location, inner in found]
        if not isinstance(value, nnx.Pytree):
            for location, child in children:
                value = locations.with_child(value, location.label, child)
            return _TappedFunction(value, hooks[()]) if () in hooks else value
        cls = (
            _tapped_class(type(value), not jax.tree_util.all_leaves([value])) if () in hooks else type(value)
        )
        copy = object.__new__(cls)
        attributes = vars(copy)
        attributes.update(vars(value), **({_HOOK: hooks[()]} if () in hooks else {}))
        if isinstance(value, paths.Container):
            attributes["_layers"] = list(value._layers)
        for location, child in children:
            if location.is_layer_of_container:
                attributes["_layers"][location.label] = (
                    child if isinstance(child, nnx.Pytree) else paths.Bare(child)
                )
            else:
                attributes[str(location.label)] = child
        self._copies.append((value, copy, dict(attributes)))
        return copy


@functools.lru_cache(maxsize=1024)
def _tapped_class(cls: Any, is_pytree: bool) -> Any:
    # The hook is an attribute, so that it reaches the copies that transforms make.
    @functools.wraps(cls.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(cls.__call__, self, *args, **kwargs)
        hook = vars(self).pop(_HOOK, None)  # The layer itself must not find it in `vars(self)`.
        if hook is None:
            return bound()
        try:
            return hook(bound, args, kwargs)
        finally:
            vars(self)[_HOOK] = hook

    return type(cls)(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__}, pytree=is_pytree)


class _TappedFunction:
    """Stands in for a layer that is no module."""

    def __init__(self, function: Any, hook: Hook):
        self.__wrapped__, self._hook, self.__name__ = function, hook, paths.name_of(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(functools.partial(self.__wrapped__, *args, **kwargs), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
