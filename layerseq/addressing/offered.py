"""What a source of `assign` offers: a mapping, a module of Flax or PyTorch, or files."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.addressing.settable import targets_of, value_of
from layerseq.arrays import describe
from layerseq.checkpoint import weights
from layerseq.checkpoint.weights import Offer
from layerseq.errors import BadTypeError
from layerseq.ported.protocol import TorchModule, is_torch_module
from layerseq.training.data.conversion import as_array

WeightSource = Mapping[str, Any] | nnx.Module | TorchModule | str | os.PathLike[str]
SourceLayout = Literal["torch"] | None


@contextlib.contextmanager
def opened(source: WeightSource) -> Iterator[dict[str, Any]]:
    """The source's entries by name: arrays, offers, or whatever else a mapping holds."""
    if isinstance(source, str | bytes | os.PathLike):
        with weights.offered(source) as offers:
            yield offers
    elif isinstance(source, nnx.Module):
        own = targets_of(source)
        shared = {id(target): _offer(target.value, path) for path, target in own.items()}
        yield {path: shared[id(target)] for path, target in own.items()}
    elif is_torch_module(source):
        state = source.state_dict(keep_vars=True)  # Without it, tied weights would be two objects.
        shared = {id(tensor): _offer(tensor, name) for name, tensor in state.items()}
        yield {name: shared[id(tensor)] for name, tensor in state.items()}
    elif isinstance(source, Mapping):
        yield dict(_flattened(source, ()))
    else:
        raise BadTypeError(
            "source must be a mapping from path to array, a module, a file or a folder; "
            f"got {describe(source)}."
        )


def offers_of(entries: dict[str, Any]) -> dict[str, Offer]:
    """An offer for each entry. An array that is tied in a module has the same one under each of its names."""
    return {name: _offer(entry, name) for name, entry in entries.items()}


def _flattened(mapping: Mapping[Any, Any], parts: paths.Parts) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, (*parts, key))
        else:
            yield paths.join((*parts, key)), value_of(value)


def _offer(value: Any, path: str) -> Offer:
    if isinstance(value, Offer):
        return value
    if not hasattr(value, "shape"):
        value = np.asarray(value)
    array = as_array(value, f"'{path}'")
    return Offer(array.shape, array.dtype, lambda: array)
