"""Matches a gradient that is no `Tangent` to a model's parameters: a dict by path, or Flax's or JAX's own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from layerseq import paths
from layerseq.arrays import describe
from layerseq.autodiff.structure import Parameters, path_mismatch, shape_mismatch
from layerseq.errors import BadTypeError, StructureError

STALE = " It was taken from another model, or before the model was edited: take a new gradient."
_ONE_FOR_EACH = " Give each parameter an array of its shape. After an edit of the model, take a new gradient."

# A Tangent, a mapping by path, or what `nnx.grad` or `jax.grad` gives.
Direction = Mapping[str, Any] | nnx.State | nnx.Pytree


def params_and(keys: Collection[str], model: nnx.Module) -> Parameters:
    """Every `nnx.Param`, and the Variables at these paths."""
    return Parameters(model, lambda parts, node: isinstance(node, nnx.Param) or paths.join(parts) in keys)


def arrays_for(direction: Direction, model: nnx.Module, found: Parameters) -> list[jax.Array]:
    """The array for each of `found`, or an error if it does not fit them."""
    by_path = _by_path(direction, model, found)
    return in_order(by_path, found.structure.paths, found.values(), "the tangent", "the model")


def in_order(
    by_path: Mapping[str, Any], names: Sequence[str], like: Sequence[jax.Array], ours: str, theirs: str
) -> list[jax.Array]:
    """The array under each name. It must have the shape of the one in `like`."""
    mismatch = path_mismatch(list(by_path), names, ours, theirs)
    if mismatch:
        raise StructureError(mismatch + _ONE_FOR_EACH)
    arrays = [jnp.asarray(by_path[path]) for path in names]
    mismatch = shape_mismatch(names, arrays, like, ours, theirs)
    if mismatch:
        raise StructureError(mismatch + _ONE_FOR_EACH)
    for path, array, value in zip(names, arrays, like, strict=True):
        if jnp.iscomplexobj(array) and not jnp.iscomplexobj(value):
            raise BadTypeError(f"the tangent of '{path}' is complex, but the parameter is real.")
    return arrays


def _by_path(direction: Direction, model: nnx.Module, found: Parameters) -> Mapping[str, Any]:
    if isinstance(direction, nnx.State):
        return _from_state(direction, model, found)
    if type(direction) is type(model):  # What jax.grad gives.
        own = Parameters(direction, lambda parts, _: paths.join(parts) in found.structure.index)
        return dict(zip(own.structure.paths, own.values(), strict=True))
    if isinstance(direction, Mapping):
        return direction
    raise BadTypeError(f"expected a Tangent or a mapping from path to array, got {describe(direction)}.")


def _from_state(state: nnx.State, model: nnx.Module, found: Parameters) -> dict[str, Any]:
    """`nnx.grad`'s result under layerseq's paths."""
    ours = dict(zip(map(id, found.variables), found.structure.paths, strict=True))
    renamed = {parts: ours.get(id(node)) for parts, node in nnx.iter_graph(model, graph=True)}
    arrays = {}
    for parts, leaf in nnx.to_flat_state(state):
        path = renamed.get(parts, paths.join(parts))
        if not path:  # The model has it, but not among these parameters.
            continue
        if isinstance(leaf, nnx.Variable):
            arrays[path] = leaf.get_raw_value()
        else:
            arrays[path] = leaf
    return arrays
