"""Decides which of a call's keywords go to which layer."""

import difflib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.errors import BadTypeError
from layerseq.functions import package_of
from layerseq.paths import Layer, name_of
from layerseq.runtime.notices import warn

# Their `mask` selects the entries to take statistics over; an attention mask corrupts them silently.
_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)


class Router(nnx.Module):
    """A layer that hands keywords on to the layers in it."""

    def _receivers(self) -> list[Any]:
        raise NotImplementedError

    def _keywords(self) -> frozenset[str]:
        """The keywords that some layer in it takes."""
        return frozenset().union(*map(accepted, self._receivers()))


def accepted(layer: Layer) -> frozenset[str]:
    """The keywords that `layer`, or any layer in it, has a parameter for."""
    if not isinstance(layer, nnx.Pytree):
        if _is_jaxs(layer):
            return frozenset()
        names = _parameters(layer, 1)[0]
        return names - {"mask"} if isinstance(_innermost(layer), _NORMS) else names
    names, has_kwargs = _method_parameters(type(layer).__call__)
    if isinstance(layer, Router) and has_kwargs:
        return names | layer._keywords()
    return names - {"mask"} if isinstance(layer, _NORMS) else names


def route(layer: Layer, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `kwargs` that `layer` takes."""
    if not kwargs:
        return {}
    names = accepted(layer)
    return {name: value for name, value in kwargs.items() if name in names}


def require_takers(container: Router, kwargs: Mapping[str, Any]) -> None:
    """Raises if there is a keyword that no layer of `container` takes."""
    if not kwargs:
        return
    require_among(container._keywords(), kwargs, container)
    for parts, layer in _catch_alls(container):
        if missed := sorted(kwargs.keys() - accepted(layer) - {"index"}):
            warn(
                f"the layer '{paths.join(parts)}' ({name_of(layer)}) takes **kwargs, and does not get "
                f"'{missed[0]}': a keyword goes only to the layers that name it. Give it the parameter "
                f"{missed[0]}=None."
            )


def require_among(names: frozenset[str], kwargs: Mapping[str, Any], container: Any) -> None:
    """Raises if there is a keyword that is not among the `names` that a container's layers take."""
    for name in sorted(kwargs.keys() - names):
        close = difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"Its layers take {sorted(names) or 'none'}."
        raise BadTypeError(f"no layer of this {name_of(container)} takes the keyword '{name}'. {hint}")


def _catch_alls(router: Router) -> Iterator[tuple[paths.Parts, Any]]:
    """The layers that take any keyword, and may well hand it on to one that needs it."""
    labels = (
        paths.labels_of(router)
        if isinstance(router, paths.Container)
        else ["net" if hasattr(router, "net") else "layer"]
    )
    for label, layer in zip([*labels, "merge"], router._receivers(), strict=False):
        if isinstance(layer, Router):
            yield from (((label, *parts), inner) for parts, inner in _catch_alls(layer))
        elif isinstance(layer, nnx.Pytree):
            if _method_parameters(type(layer).__call__)[1]:
                yield (label,), layer
        elif not _is_jaxs(layer) and _parameters(layer, 1)[1]:
            yield (label,), layer


def _innermost(function: Any) -> Any:
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inner.func
    return inner


def _is_jaxs(function: Any) -> bool:
    return package_of(getattr(_innermost(function), "__module__", None)) in ("jax", "jaxlib")


def _parameters(function: Any, positional: int) -> tuple[frozenset[str], bool]:
    """The names that are still free after some positional arguments, and whether there is `**kwargs`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some builtins have no signature.
        return frozenset(), False
    names = frozenset(
        p.name
        for index, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and index >= positional)
    )
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


@functools.lru_cache(maxsize=1024)
def _method_parameters(method: Any) -> tuple[frozenset[str], bool]:
    return _parameters(method, 2)
