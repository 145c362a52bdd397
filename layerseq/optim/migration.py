"""Moves an optimizer's state to the places that its parameters have after an edit."""

import collections
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Shape, type_of
from layerseq.autodiff.structure import Parameters
from layerseq.compiler import Layout
from layerseq.errors import LayerseqError, StructureError
from layerseq.optim import initial, own_slots
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.settings import Edited, Signature
from layerseq.optim.slots import ArrayOrStruct, PieceKey, Pieces, Skeleton
from layerseq.upstream.optax import without_labels
from layerseq.upstream.traces import is_tracer

# The pieces of one parameter, by slot.
Own = dict[str, ArrayOrStruct]


def fresh_state(state: OptimizerState, found: Parameters) -> tuple[Skeleton, Pieces]:
    """The state that the optimizer would start with for these parameters."""
    names = found.structure.paths
    frozen = {path for path, is_frozen in zip(names, found.frozen(), strict=True) if is_frozen}
    skeleton, pieces = initial.fresh(state.tx, state.options, state.wide, names, found.values(), frozen)
    return skeleton, initial.placed(pieces, dict(zip(names, found.variables, strict=True)))


def fresh_state_of(state: OptimizerState, path: str) -> dict[str, Any]:
    """The pieces that one parameter would start with, by slot. Those of the others are not computed."""
    link = state.link
    if link is None:  # A copy that Flax made knows only the shapes.
        values = [jnp.zeros(shape, dtype) for shape, dtype in state.signature.shapes]
    else:
        values = [variable.get_raw_value() for variable in link.variables]
    names = state.paths
    others = set(names) - {path}
    _, pieces = initial.fresh(state.tx, state.options, state.wide, names, values, others)
    return {slot: piece for (slot, owner), piece in pieces.items() if owner == path}


def has_thawed(state: OptimizerState, found: Parameters) -> bool:
    """Whether a parameter that has no moments yet is about to train."""
    store = state.store
    frozen = found.frozen()
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        if bucket.piece_shape(type_of(array).shape) != initial.DEFERRED:
            continue
        for owner in bucket.paths:
            number = found.structure.index[owner]
            shape, _ = state.signature.shapes[number]
            if not frozen[number] and 0 not in shape:
                return True
    return False


def migrate(
    state: OptimizerState, found: Parameters, sources: list[int | None], is_lenient: bool
) -> OptimizerState:
    """The state for `found`. `sources` has each one's old position, or None if it is new.

    State that no longer fits its parameter is an error. With `is_lenient` it is kept as it is, stranded.
    """
    old, new = state.signature, Signature.of(found)
    names = new.structure.paths
    skeleton, pieces = _fresh_after_edit(state, found)
    kept = by_owner(dict(state.store.pieces()))
    owned = by_owner(pieces)
    is_global_resized = _take_over_global(kept[None], owned[None])
    grown = state.edited.grown or is_global_resized or None in sources
    for kind in own_slots.ALL:
        owned[None].update(kind.after_edit(kept[None], sources))
    later = {slot for slot, _ in own_slots.added_later(old)}

    shapes = list(new.shapes)
    renamed = {}
    stranded = False
    for number, (path, source) in enumerate(zip(names, sources, strict=True)):
        if source is None:
            continue
        old_path = old.structure.paths[source]
        old_shape, _ = old.shapes[source]
        shape, _ = new.shapes[number]
        renamed[old_path] = path
        own = kept[old_path]
        obstacle = _take_over(path, own, owned[path], old_shape, shape, later)
        if obstacle and not is_lenient:
            raise StructureError(obstacle)
        if obstacle:
            stranded = True
            owned[path] = own
            shapes[number] = old.shapes[source]

    # Optax sees the parameters sorted by path.
    old_order = [renamed.get(path) for path in sorted(old.structure.paths)]
    reordered = state.edited.reordered or old_order != sorted(names)
    signature = Signature(new.structure, tuple(shapes))
    edited = Edited(grown, reordered, stranded)
    state = state.with_pieces(as_pieces(owned), signature=signature, skeleton=skeleton, edited=edited)
    # In a trace, the parameters are rows of packs already, and their state must be stacked alike.
    groups = [tuple(names[index] for index in pack) for pack in Layout.of(found.values()).packs]
    state.store.regroup(tuple(sorted(groups)))
    return state


def by_owner(pieces: Mapping[PieceKey, ArrayOrStruct]) -> dict[str | None, Own]:
    """The pieces of each parameter, and the global ones under None."""
    owned: dict[str | None, Own] = collections.defaultdict(dict)
    for (slot, owner), piece in pieces.items():
        owned[owner][slot] = piece
    return owned


def as_pieces(owned: Mapping[str | None, Own]) -> Pieces:
    """The inverse of `by_owner`."""
    return {(slot, owner): piece for owner, own in owned.items() for slot, piece in own.items()}


def _fresh_after_edit(state: OptimizerState, found: Parameters) -> tuple[Skeleton, Pieces]:
    try:
        return fresh_state(state, found)
    except LayerseqError:
        raise
    except (KeyError, TypeError, ValueError) as error:  # The transformation took the model before the edit.
        raise StructureError(
            "the model was edited, and the transformation does not take its present parameters. A mask or "
            "labels that are a dict by path cannot follow an edit: pass a function of the parameters, with a "
            "transformation for every label that it may give. For rates per layer, use optimizer.scale."
        ) from error


def _take_over_global(kept: Own, fresh: Own) -> bool:
    """Puts the global state into `fresh`. Tells whether some of it has another size now, and starts again."""
    has_grown = False
    for slot in kept.keys() & fresh.keys():
        if np.shape(kept[slot]) == np.shape(fresh[slot]):
            fresh[slot] = kept[slot]
        else:
            has_grown = True
    return has_grown


def _take_over(
    path: str, kept: Own, fresh: Own, old_shape: Shape, shape: Shape, later: set[str]
) -> str | None:
    """Puts one parameter's state into `fresh`, or says why that cannot be done. That has no `later` slots."""
    added = {slot: piece for slot, piece in kept.items() if slot in later}
    kept = {slot: piece for slot, piece in kept.items() if slot not in later}
    new_slots = _new_slots(kept, fresh)
    if old_shape == shape:
        fresh.update(added)
    if new_slots is None:
        had_state = bool(_without_copies(kept))
        if had_state and _is_blank(kept if old_shape == shape else kept | added):
            return None
        return (
            f"after the edit, the transformation treats '{path}' otherwise: it had the state {sorted(kept)}, "
            f"and now needs {sorted(fresh)}. Give it a label or mask with the same kind of state, or start "
            f"it afresh with optimizer.reset({path!r}). For rates per layer, use optimizer.scale."
        )
    if old_shape != shape:
        if _is_blank(kept | added):
            return None
        return (
            f"'{path}' was resized from {old_shape} to {shape}, and the optimizer cannot know where its "
            "state goes. Resize layers with ls.units, which takes the state along. Or give it new state with "
            f"optimizer.set_state({path!r}, ...), or start it afresh with optimizer.reset({path!r})."
        )
    for slot, piece in kept.items():
        if slot in new_slots and np.shape(piece) != initial.DEFERRED:
            fresh[new_slots[slot]] = piece
    return None


def _new_slots(kept: Own, fresh: Own) -> dict[str, str] | None:
    """The slot of `fresh` that each kept piece goes to; None if the two are different kinds of state."""
    if _without_copies(kept) == _without_copies(fresh):  # A new dtype may add or drop a master.
        return {slot: slot for slot in kept.keys() & fresh.keys()}
    # Under `optax.multi_transform` a slot has the label in it, and an edit may give a layer another one.
    if sorted(map(without_labels, kept)) != sorted(map(without_labels, fresh)):
        return None
    return dict(zip(sorted(kept, key=without_labels), sorted(fresh, key=without_labels), strict=True))


def _is_blank(own: Own) -> bool:
    """Whether a parameter's state is all zeros, as before its first step, so that nothing can be lost."""
    if any(map(is_tracer, own.values())):
        return False
    return all(own_slots.kind_of(slot).is_blank(slot, np.asarray(piece)) for slot, piece in own.items())


def _without_copies(own: Own) -> set[str]:
    """A parameter's slots, but for the copies of its weights."""
    return {slot for slot in own if not own_slots.kind_of(slot).copies_weights}
