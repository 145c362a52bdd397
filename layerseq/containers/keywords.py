"""Decides which of a call's keywords go to which layer.

In `model(x, mask=mask)`, attention needs the mask and a Linear would refuse it. So each layer gets only the
keywords that its signature takes. A keyword that no layer takes is an error, since it is probably misspelt.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from flax import linen, nnx

from layerseq.containers.layers import NORMS
from layerseq.errors import BadTypeError
from layerseq.paths import Layer, name_of
from layerseq.upstream.flax import InitSignature
from layerseq.upstream.packages import package_of

# Their `mask` selects the entries to take statistics over; an attention mask corrupts them silently.
_NORMS = (
    *NORMS,
    *(linen.BatchNorm, linen.GroupNorm, linen.InstanceNorm, linen.LayerNorm, linen.RMSNorm),
)


class Consumed(str):
    """The name of a keyword that a container has used. Below it, only the layers that name it get it.

    The mark is on the name, because that passes through the `**kwargs` of nested containers, and no layer
    can tell it from a plain string.
    """

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Accepted:
    """The keywords that a layer takes."""

    names: frozenset[str] = frozenset()
    all_but: frozenset[str] | None = None  # With `**kwargs`, the few that it must not get; otherwise None.

    def __contains__(self, name: str) -> bool:
        if name in self.names:
            return True
        if self.all_but is None or isinstance(name, Consumed):
            return False
        return name not in self.all_but

    def named(self) -> "Accepted":
        """Only those that have a parameter of their own."""
        return Accepted(self.names)

    def without(self, name: str) -> "Accepted":
        if self.all_but is None:
            return Accepted(self.names - {name})
        return Accepted(self.names - {name}, self.all_but | {name})

    def share_of(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in kwargs.items() if name in self}


def union(parts: Iterable[Accepted]) -> Accepted:
    """The keywords that any of the parts takes."""
    parts = list(parts)
    names = frozenset().union(*(part.names for part in parts))
    exceptions = [part.all_but for part in parts if part.all_but is not None]
    if not exceptions:
        return Accepted(names)
    return Accepted(names, frozenset.intersection(*exceptions))


class Router(nnx.Module):
    """A layer that hands keywords on to the layers in it."""

    __signature__ = InitSignature()

    def _receivers(self) -> list[Any]:
        raise NotImplementedError

    def _keywords(self) -> Accepted:
        """The keywords that some layer in it takes."""
        return union(map(accepted, self._receivers()))


def accepted(layer: Layer) -> Accepted:
    """The keywords that `layer` takes. For a known wrapper, those of the layers that it hands them to."""
    if isinstance(layer, nnx.Pytree):
        inner = layer
        own = _method_parameters(type(layer).__call__)
    else:
        inner = _innermost(layer)
        if _package(inner) in ("jax", "jaxlib"):
            return Accepted()
        own = _parameters(layer, 1)
    if isinstance(inner, _NORMS):
        return own.without("mask")
    if own.all_but is None:
        return own
    if isinstance(inner, Router):
        return union([own.named(), inner._keywords()])
    # A subclass with a call of its own is the user's code, and gets everything.
    if isinstance(inner, nnx.Pytree) and _package(type(inner).__call__) == "flax":
        return union([own.named(), _through_flax(inner)])
    return own


def route(layer: Layer, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `kwargs` that `layer` takes."""
    if not kwargs:
        return {}
    share = accepted(layer).share_of(kwargs)
    if "mask" in share and _masks_a_norm(layer):
        raise BadTypeError(
            f"this {name_of(layer)} would give 'mask' to a normalisation layer too, whose statistics it "
            "corrupts. Put those layers in an ls.Sequential, which lets the mask skip them."
        )
    return share


def require_takers(container: Router, kwargs: Mapping[str, Any]) -> None:
    """Raises if there is a keyword that no layer of `container` takes."""
    if kwargs:
        require_among(container._keywords(), kwargs, container)


def require_among(taken: Accepted, kwargs: Mapping[str, Any], container: Any) -> None:
    """Raises if there is a keyword that is not among those that a container's layers take."""
    for name in sorted(kwargs):
        if name in taken:
            continue
        close = difflib.get_close_matches(name, taken.names, 1)
        hint = f"Its layers take {sorted(taken.names) or 'none'}."
        if close:
            hint = f"Did you mean '{close[0]}'?"
        raise BadTypeError(f"no layer of this {name_of(container)} takes the keyword '{name}'. {hint}")


def _through_flax(wrapper: nnx.Pytree) -> Accepted:
    """What the `**kwargs` of one of Flax's own modules can take."""
    takers = [accepted(layer) for layer in _wrapped_by_flax(wrapper)]
    if isinstance(wrapper, nnx.Sequential):
        # Every version gives `rngs` to all the layers that name it.
        takers += [Accepted(accepted(layer).names & {"rngs"}) for layer in wrapper.layers]
    return union(takers)


def _wrapped_by_flax(layer: object) -> list[Any]:
    """The layers to which one of Flax's own modules hands its `**kwargs`."""
    if isinstance(layer, nnx.WeightNorm | nnx.SpectralNorm):
        return [layer.layer_instance]
    if isinstance(layer, nnx.LoRA) and layer.base_module is not None:
        return [layer.base_module]
    if isinstance(layer, nnx.bridge.ToNNX):
        return [layer.to_nnx__module]
    if not isinstance(layer, nnx.Sequential):
        return []
    if _flax_reaches_later_layers():
        return list(layer.layers)
    return list(layer.layers)[:1]


@functools.cache
def _flax_reaches_later_layers() -> bool:
    """Flax 0.12.8 gives the keywords of an `nnx.Sequential` to its first layer, and 0.12.12 to all."""
    probe = nnx.Sequential(lambda x, reached: x, lambda x, reached=False: reached)
    return probe(0, reached=True)


def _masks_a_norm(layer: Layer) -> bool:
    """Whether Flax would hand a `mask` on to a normalisation layer."""
    if _package(type(layer).__call__) != "flax":
        return False
    return any(isinstance(inner, _NORMS) or _masks_a_norm(inner) for inner in _wrapped_by_flax(layer))


def _innermost(function: Any) -> Any:
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inner.func
    if inspect.ismethod(inner) and inner.__name__ == "__call__":
        return inner.__self__
    return inner


def _package(function: Any) -> str | None:
    return package_of(getattr(function, "__module__", None))


def _parameters(function: Any, positional: int) -> Accepted:
    """The keywords that are still free after some positional arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some builtins have no signature.
        return Accepted()
    filled = frozenset(p.name for p in parameters[:positional] if p.kind is p.POSITIONAL_OR_KEYWORD)
    names = frozenset(p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return Accepted(names - filled, all_but=filled)
    return Accepted(names - filled)


@functools.lru_cache(maxsize=1024)
def _method_parameters(method: Any) -> Accepted:
    return _parameters(method, 2)
