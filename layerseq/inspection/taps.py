"""Calls a model with a hook around the layers at some paths, and leaves the model's own layers untouched.

The modules on the way to each path are shallow copies that share all Variables. So a tied layer has a hook
for each of its places.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.containers import locations

# Takes the layer's call, and its positional and keyword arguments. Gives the output.
Hook = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_Hooks = dict[tuple[str, ...], Hook]  # by the parts of their paths
_HOOK = "_layerseq_hook"


class _Copy(NamedTuple):
    """A shallow copy of a module, and the attributes that it began with."""

    original: nnx.Pytree
    copy: nnx.Pytree
    before: dict[str, Any]

    def write_back(self) -> None:
        """Does to the original what a call did to the copy's attributes, as `sow` does."""
        after = vars(self.copy)
        for name, value in after.items():
            if name not in self.before or self.before[name] is not value:
                vars(self.original)[name] = value
        for name in self.before.keys() - after.keys():
            del vars(self.original)[name]


class Tapped:
    """`model` with hooks, by path."""

    def __init__(self, model: nnx.Module, hooks: Mapping[str, Hook]):
        self._copies: list[_Copy] = []
        by_parts = {}
        for path, hook in hooks.items():
            parts = tuple(part for part in path.split("/") if part)
            by_parts[parts] = hook
        self.model = self._tap(model, by_parts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output = self.model(*args, **kwargs)
        self.write_back()
        return output

    def write_back(self) -> None:
        """Does to the original's attributes what calls of `model` have done to the copies'."""
        for copy in self._copies:
            copy.write_back()

    def _tap(self, value: Any, hooks: _Hooks) -> Any:
        """What stands in for `value`. The paths of `hooks` start there."""
        children = []
        for part, inner in _by_first_part(hooks).items():
            location = locations.child(value, part)
            if location is not None:
                children.append((location, self._tap(location.value, inner)))
        hook = hooks.get(())
        if isinstance(value, nnx.Pytree):
            return self._copy_module(value, hook, children)
        for location, child in children:
            value = locations.with_child(value, location.label, child)
        if hook is None:
            return value
        return _TappedFunction(value, hook)

    def _copy_module(
        self, module: nnx.Pytree, hook: Hook | None, children: list[tuple[locations.Location, Any]]
    ) -> nnx.Pytree:
        cls: type = type(module)
        attributes = dict(vars(module))
        if hook is not None:
            is_pytree = not jax.tree_util.all_leaves([module])
            cls = _tapped_class(cls, is_pytree)
            attributes[_HOOK] = hook
        if isinstance(module, paths.Container):
            attributes["_layers"] = list(module._layers)
        for location, child in children:
            if not location.is_layer_of_container:
                attributes[str(location.label)] = child
            elif isinstance(child, nnx.Pytree):
                attributes["_layers"][location.label] = child
            else:
                attributes["_layers"][location.label] = paths.Bare(child)
        copy: nnx.Pytree = object.__new__(cls)  # Neither the user's `__init__` nor Flax's checks are to run.
        vars(copy).update(attributes)
        self._copies.append(_Copy(module, copy, attributes))
        return copy


def _by_first_part(hooks: _Hooks) -> dict[str, _Hooks]:
    """The hooks under each child, with paths that start there."""
    below: dict[str, _Hooks] = {}
    for parts, hook in hooks.items():
        if parts:
            below.setdefault(parts[0], {})[parts[1:]] = hook
    return below


@functools.lru_cache(maxsize=1024)
def _tapped_class(cls: Any, is_pytree: bool) -> Any:
    # The hook is an attribute, so that it reaches the copies that transforms make.
    @functools.wraps(cls.__call__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(cls.__call__, self)
        hook = vars(self).pop(_HOOK, None)  # The layer itself must not find it in `vars(self)`.
        if hook is None:
            return bound(*args, **kwargs)
        try:
            return hook(bound, args, kwargs)
        finally:
            vars(self)[_HOOK] = hook

    metaclass = type(cls)
    namespace = {"__call__": call, "__module__": cls.__module__}
    return metaclass(cls.__name__, (cls,), namespace, pytree=is_pytree)


class _TappedFunction:
    """Stands in for a layer that is no module."""

    def __init__(self, function: Any, hook: Hook):
        self.__wrapped__ = function  # Keywords are routed by its signature.
        self.__name__ = paths.name_of(function)
        self._hook = hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
