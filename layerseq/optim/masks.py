"""`Optimizer.mask`: sets entries to zero in the weights and in each copy of them. `Masks` keeps them there.

The work is done in NumPy, so that it compiles nothing.
"""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from layerseq import paths
from layerseq.arrays import describe, on_device, placed_as, require_not_held
from layerseq.compiler import Layout
from layerseq.containers import locations
from layerseq.devices import placed_like
from layerseq.errors import BadKeyError, BadTypeError, BadValueError, StructureError
from layerseq.optim.editing import followed
from layerseq.optim.following import Followed
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.own_slots import Masks
from layerseq.optim.roles import copies_of_weights
from layerseq.optim.slots import PieceKey, Pieces


def prepare_masks(
    state: OptimizerState, masks: Mapping[str, ArrayLike | None] | None
) -> tuple[OptimizerState, Callable[[], None]]:
    """The state that has room for these masks, and the function that writes them and their zeros."""
    if not isinstance(masks, Mapping | None):
        raise BadTypeError(f'mask takes a dict such as {{"0/kernel": keep}}, got {describe(masks)}.')
    require_not_held(state.store.arrays())
    state, found = followed(state, "mask")
    if state.edited.stranded:
        raise StructureError(
            "a parameter was resized by hand. Call optimizer.reset or set_state for it first."
        )
    require_not_held([variable.get_raw_value() for variable in found.variables])
    variables = dict(zip(state.paths, found.variables, strict=True))
    keeps = {}
    for name, keep in (dict.fromkeys(state.paths) if masks is None else masks).items():
        path = _own_path(Followed(state, found), name)
        keeps[path] = _checked(keep, path, variables[path].shape)
    if not all(keep.all() for keep in keeps.values()) or has_masks(state):
        state = _with_room(state, variables)

    rows: dict[PieceKey, np.ndarray] = {(Masks.NAME, path): keep for path, keep in keeps.items()}
    copies = copies_of_weights(state)
    for (slot, owner), piece in state.store.on_host(keeps).items():
        if slot in copies and piece.shape == keeps[str(owner)].shape:  # A frozen parameter has none yet.
            rows[slot, owner] = _zeroed(piece, keeps[str(owner)])
    arrays = state.store.arrays_with(rows)
    weights = {path: variables[path].get_raw_value() for path, keep in keeps.items() if not keep.all()}
    weights = {path: placed_like(_zeroed(old, keeps[path]), old) for path, old in weights.items()}

    def write() -> None:
        state.store.assign(arrays)
        for path, value in weights.items():
            variables[path].set_raw_value(value)

    return state, write


def _zeroed(array: ArrayLike, keep: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return np.where(keep, array, np.zeros_like(array))


def _own_path(present: Followed, name: str) -> str:
    """The optimizer's path for a parameter. A tied one has others too."""
    state, found = present
    if name in found.structure.index:
        return name
    model = state.link and state.link.model
    location = locations.find(model, name) if model is not None and isinstance(name, str) else None
    for path, variable in zip(state.paths, found.variables, strict=True):
        if location is not None and location.value is variable:
            return path
    raise BadKeyError(f"the optimizer has no parameter {name!r}.{paths.suggestion(str(name), state.paths)}")


def _checked(keep: ArrayLike | None, path: str, shape: tuple[int, ...]) -> np.ndarray:
    if keep is None:
        return np.ones(shape, bool)
    array = np.asarray(keep)
    if array.shape != shape:
        raise BadValueError(f"'{path}' has the shape {shape}, but its mask has {array.shape}.")
    if not ((array == 0) | (array == 1)).all():
        raise BadValueError(
            f"the mask of '{path}' has other values than True and False. Compare first: scores > threshold."
        )
    return array.astype(bool)


def has_masks(state: OptimizerState) -> bool:
    """Whether the optimizer has ever had a mask."""
    return any(bucket.slot == Masks.NAME for bucket in state.store.index.buckets)


def _with_room(state: OptimizerState, variables: Mapping[str, nnx.Variable[jax.Array]]) -> OptimizerState:
    """The state with a mask for every parameter, so that a later one for any of them compiles nothing."""
    keys = state.store.keys()
    added: Pieces = {
        (Masks.NAME, path): placed_like(np.ones(variable.shape, bool), variable.get_raw_value())
        for path, variable in variables.items()
        if (Masks.NAME, path) not in keys
    }
    return state.with_pieces({**dict(state.store.pieces()), **added}) if added else state


def masks_of(state: OptimizerState) -> dict[str, jax.Array]:
    """The masks that leave something out."""
    pieces = state.store.pieces(Masks.NAME)
    return {str(path): keep for (_, path), keep in pieces if not np.all(jax.device_get(keep))}


def restore_zeros(state: OptimizerState) -> None:
    """In a step, zeroes what was written outside the masks since the last, as by rewinding the weights."""
    if state.link is None or not has_masks(state):
        return
    variables = dict(zip(state.paths, state.link.variables, strict=True))
    masks = {str(path): keep for (_, path), keep in state.store.pieces(Masks.NAME)}
    values = [variables[path].get_raw_value() for path in masks]

    def zeroed(value: jax.Array, keep: jax.Array) -> jax.Array:
        return placed_as(Masks.applied(on_device(keep), on_device(value)), value)

    for path, value in zip(masks, Layout.map(zeroed, values, list(masks.values())), strict=True):
        variables[path].set_raw_value(value)
