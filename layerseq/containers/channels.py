"""Refuses a list in which one layer gives its channels first, as PyTorch's do, and the next takes them last.

Where the sizes happen to fit, as with 32 channels of 32 by 32, nothing else would show it.
"""

import functools
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.containers.layers import NORMS
from layerseq.errors import StructureError
from layerseq.paths import Layer

# The arrays that are known to have their channels first, or last, by their ids.
_KNOWN: dict[str, weakref.WeakValueDictionary[int, jax.Array]] = {
    "first": weakref.WeakValueDictionary(),
    "last": weakref.WeakValueDictionary(),
}
_KEEPING = (nnx.Dropout, *NORMS)
_ACTIVATIONS = frozenset(map(id, [*vars(jax.nn).values(), jnp.tanh, jnp.sin]))


def _place_for(layer: Layer) -> str | None:
    """Where a layer has the channels of an image, if its class tells."""
    if getattr(type(layer), "channels_first", False):
        return "first"
    if type(layer) in (nnx.Conv, nnx.ConvTranspose):
        return "last"
    return None


def _reads_last_axis(layer: Layer) -> bool:
    if type(layer) is nnx.BatchNorm:
        return layer.axis == -1
    if type(layer) is nnx.InstanceNorm:
        return layer.feature_axes == -1
    return type(layer) is nnx.GroupNorm


def require_same_place(layer: Layer, x: PyTree) -> None:
    """Raises if a layer would take another axis of `x` for its channels than the layers before it did."""
    wanted = "last" if _reads_last_axis(layer) else _place_for(layer)
    other = "first" if wanted == "last" else "last"
    if wanted and id(x) in _KNOWN[other]:
        move = "1, -1" if wanted == "last" else "-1, 1"
        raise StructureError(
            f"this {paths.name_of(layer)} takes its channels {wanted}, but the layers before it give them "
            f"{other}. Ported layers have them first, and Flax's last. Port this layer too, with "
            f"ls.from_torch, or put `lambda x: jnp.moveaxis(x, {move})` before it."
        )


def note_place(layer: Layer, x: PyTree, y: PyTree) -> None:
    """Remembers where the output `y` has its channels. Any code of the user's may have moved them."""
    place = _place_for(layer) or next((place for place, known in _KNOWN.items() if id(x) in known), None)
    if place is None or not isinstance(y, jax.Array) or y.ndim < 3:
        return
    function = layer.func if isinstance(layer, functools.partial) else layer
    is_ported = type(layer).__module__.startswith("layerseq.ported")
    keeps_axes = is_ported or isinstance(layer, _KEEPING) or id(function) in _ACTIVATIONS
    if _place_for(layer) or (keeps_axes and x.ndim == y.ndim):
        _KNOWN[place][id(y)] = y


def note_merge(outputs: Sequence[PyTree], y: PyTree) -> None:
    """A merge of branches that all have their channels in one place has them there too."""
    for known in _KNOWN.values():
        if (
            outputs
            and all(id(output) in known for output in outputs)
            and getattr(y, "ndim", 0) == outputs[0].ndim
        ):
            known[id(y)] = y
