"""PyTorch's name and order of axes for each array of a model. Both follow from the layer's class.

Shapes never decide, since a square kernel has the same one either way.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing.settable import visits_of_arrays
from layerseq.arrays import Array
from layerseq.checkpoint.weights import LazyArray
from layerseq.containers.layers import NORMS

# The first BERT files, which are still in wide use, have "gamma" and "beta".
_NAMES_IN_A_NORM = {
    "scale": ("weight", "gamma"),
    "bias": ("bias", "beta"),
    "mean": ("running_mean",),
    "var": ("running_var",),
}
_BATCH_COUNTER = "num_batches_tracked"  # Flax's BatchNorm needs none.


def unchanged(array: Array) -> Array:
    """For an array that has the same axes in both libraries."""
    return array


def _features_last(array: Array) -> Array:
    """From `(out, in, *window)` to `(*window, in, out)`."""
    if array.ndim < 2:
        return array
    return array.transpose((*range(2, array.ndim), 1, 0))


def _mirrored(array: Array) -> Array:
    """From `(in, out, *window)` to `(*window, in, out)`, with the window reversed along each axis."""
    if array.ndim < 2:
        return array
    backwards = (slice(None, None, -1),) * (array.ndim - 2)
    return array.transpose((*range(2, array.ndim), 0, 1))[backwards]


def _flat(array: Array) -> Array:
    return array.reshape(-1)


def _squeezed(array: Array) -> Array:
    return array.squeeze()


class TorchRule(NamedTuple):
    """Where PyTorch keeps one array of a layer."""

    names: tuple[str, ...]  # any of these
    arrange: Callable[[Array], Array] = unchanged  # from PyTorch's axes to the layer's


def rule_for(layer: object, attribute: str) -> TorchRule:
    """The rule for an attribute. In a class that has none, it keeps its name and its axes."""
    if isinstance(layer, NORMS) and attribute in _NAMES_IN_A_NORM:
        # Over several axes, Flax keeps a scale flat.
        has_several_axes = np.size(getattr(layer, "feature_axes", -1)) > 1
        return TorchRule(_NAMES_IN_A_NORM[attribute], _flat if has_several_axes else unchanged)
    match layer, attribute:
        case nnx.ConvTranspose(transpose_kernel=False), "kernel":
            return TorchRule(("weight",), _mirrored)
        case nnx.Linear() | nnx.Conv() | nnx.ConvTranspose(), "kernel":
            return TorchRule(("weight",), _features_last)
        case nnx.Embed(), "embedding":
            return TorchRule(("weight",))
        case nnx.PReLU(), "negative_slope":
            return TorchRule(("weight",), _squeezed)
    return TorchRule((attribute,))


def slashed(name: str) -> str:
    """One of PyTorch's names as a path."""
    return name.replace(".", "/")


class TorchNames:
    """PyTorch's names, with slashes, for the paths of one model."""

    def __init__(self, model: nnx.Module):
        # An `nnx.Sequential` keeps its layers in an attribute, and PyTorch's directly under itself.
        visits = paths.traverse(model, _modules_below, each_path=True)
        self._lists = {
            (*visit.parts, "layers") for visit in visits if isinstance(visit.value, nnx.Sequential)
        }

    def __call__(self, parts: paths.Parts) -> str:
        kept = [part for depth, part in enumerate(parts, 1) if parts[:depth] not in self._lists]
        return slashed(paths.join(kept))


def _modules_below(visit: paths.Visit) -> list[paths.Child]:
    if isinstance(visit.value, nnx.Variable):
        return []
    return paths.children(visit.value)


def translated(model: nnx.Module, arrays: dict[str, LazyArray]) -> tuple[dict[str, LazyArray], list[str]]:
    """PyTorch's arrays under the model's paths and with its axes, and the names that have no place."""
    name_of = TorchNames(model)
    found: dict[str, LazyArray] = {}
    used: set[int] = set()
    counters: set[str] = set()
    for visit in visits_of_arrays(model):
        assert visit.above is not None
        layer = visit.above
        rule = rule_for(layer.value, str(visit.parts[-1]))
        names = [name_of((*layer.parts, name)) for name in rule.names]
        present = [arrays[name] for name in names if name in arrays]
        if present:
            found[paths.join(visit.parts)] = _arranged(present[0], rule)
            used.add(id(present[0]))
        if isinstance(layer.value, nnx.BatchNorm):
            counters.add(name_of((*layer.parts, _BATCH_COUNTER)))
    return found, [name for name, array in arrays.items() if id(array) not in used and name not in counters]


def _arranged(array: LazyArray, rule: TorchRule) -> LazyArray:
    blank = np.broadcast_to(False, array.shape)  # It takes no memory.
    return LazyArray(rule.arrange(blank).shape, array.dtype, functools.partial(_read_arranged, array, rule))


def _read_arranged(array: LazyArray, rule: TorchRule) -> Array:
    return rule.arrange(array.read())
