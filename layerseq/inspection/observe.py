"""Reports each layer's arguments and output during a call, which a model's own result does not show."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.containers.sequential import Chain
from layerseq.containers.tree import Place, tree
from layerseq.errors import BadTypeError
from layerseq.inspection.taps import Tapped
from layerseq.paths import Keywords, Private

# A hook of `taps.py` that is first told the layer's place.
PlaceHook = Callable[[Place, Callable[..., Any], tuple[Any, ...], Keywords], PyTree]


class Observation(NamedTuple):
    """One finished call of a layer."""

    parts: paths.Parts
    args: tuple[Any, ...]
    kwargs: Keywords
    output: PyTree


class Mark(str):
    """The name of the `jax.named_scope` of an observed layer."""

    parts: paths.Parts

    def __new__(cls, parts: paths.Parts) -> "Mark":
        mark = super().__new__(cls, paths.join(parts) or "model")
        mark.parts = parts
        return mark


class _Listener(Private):
    def __init__(self, notify: Callable[[Observation], None]):
        self._notify = notify

    def hook(self, place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> Any:
        with jax.named_scope(Mark(place.parts)):
            output = call(*args, **kwargs)
        self._notify(Observation(place.parts, args, kwargs, output))
        return output


def require_callable(model: object) -> None:
    """Raises unless `model` is an NNX module that can be called."""
    if not isinstance(model, nnx.Module) or not callable(model):
        raise BadTypeError(f"the model must be a callable NNX module, got {type(model).__name__}.")


def tap_every_layer(model: nnx.Module, hook: PlaceHook) -> Tapped:
    """The model with a hook around each layer.

    It turns `remat` off in `model` itself, because a hook under `remat` would see only tracers. So pass a
    copy, or call it in a `Loan`.
    """
    places = list(tree(model).everything())
    for place in places:
        if isinstance(place.layer, Chain):
            vars(place.layer)["remat"] = None
    called = [place for place in places if callable(place.layer)]
    return Tapped(model, {paths.join(place.parts): functools.partial(hook, place) for place in called})


def observe(notify: Callable[[Observation], None], copy: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
    """Calls `copy`, and `notify` as each layer in it returns. `copy` loses its `remat` settings."""
    require_callable(copy)
    return tap_every_layer(copy, _Listener(notify).hook)(*args, **kwargs)
