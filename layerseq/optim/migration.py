"""Moves an optimizer's state to the places that its parameters have after an edit."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from layerseq.arrays import type_of
from layerseq.autodiff.structure import Parameters
from layerseq.optim import initial
from layerseq.optim.fields import OptimizerFields, link_of, replace_state
from layerseq.optim.settings import Edited, Signature
from layerseq.optim.slots import Pieces, Skeleton
from layerseq.packs.layout import Layout


def fresh_state(optimizer: OptimizerFields, found: Parameters) -> tuple[Skeleton, Pieces]:
    """The state that the optimizer would start with for these parameters."""
    names = found.structure.paths
    frozen = {path for path, is_frozen in zip(names, found.frozen(), strict=True) if is_frozen}
    skeleton, pieces = initial.fresh(
        optimizer.tx, optimizer._options, optimizer._wide, names, found.values(), frozen
    )
    return skeleton, initial.placed(pieces, dict(zip(names, found.variables, strict=True)))


def fresh_state_of(optimizer: OptimizerFields, path: str) -> dict[str, Any]:
    """The pieces that one parameter would start with, by slot. Those of the others are not computed."""
    link = link_of(optimizer)
    if link is None:  # A copy that Flax made knows only the shapes.
        values = [jnp.zeros(shape, dtype) for shape, dtype in optimizer._signature.shapes]
    else:
        values = [variable.get_raw_value() for variable in link.variables]
    names = optimizer._signature.structure.paths
    others = set(names) - {path}
    _, pieces = initial.fresh(optimizer.tx, optimizer._options, optimizer._wide, names, values, others)
    return {slot: piece for (slot, owner), piece in pieces.items() if owner == path}


def has_thawed(optimizer: OptimizerFields, found: Parameters) -> bool:
    """Whether a parameter that has no moments yet is about to train."""
    store = optimizer._store
    frozen = found.frozen()
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        if type_of(array).shape[bucket.stacked :] != initial.DEFERRED:
            continue
        for owner in filter(None, bucket.owners):
            number = found.structure.index[owner]
            shape, _ = optimizer._signature.shapes[number]
            if not frozen[number] and 0 not in shape:
                return True
    return False


def migrate(optimizer: OptimizerFields, found: Parameters, sources: list[int | None]) -> None:
    """Gives the optimizer state for `found`. `sources` has each one's old position, or None if it is new."""
    old, new = optimizer._signature, Signature.of(found)
    names = new.structure.paths
    renamed = _renamed(old, new, sources)
    skeleton, pieces = fresh_state(optimizer, found)
    grown = optimizer._edited.grown or len(renamed) < len(names)
    for (slot, owner), value in optimizer._store.pieces():
        if owner is not None and (owner not in renamed or value.shape == initial.DEFERRED):
            continue
        key = (slot, None if owner is None else renamed[owner])
        if key not in pieces:
            continue
        wanted = np.shape(pieces[key])
        is_frozen_now = owner is not None and wanted == initial.DEFERRED
        if wanted == value.shape or is_frozen_now:
            pieces[key] = value
        else:
            grown = True
    # Optax sees the parameters sorted by path.
    old_order = [renamed.get(path) for path in sorted(old.structure.paths)]
    reordered = optimizer._edited.reordered or old_order != sorted(names)
    replace_state(optimizer, new, skeleton, pieces, Edited(grown, reordered))
    # In a trace, the parameters are rows of packs already, and their state must be stacked alike.
    groups = [tuple(names[index] for index in pack) for pack in Layout.of(found.values()).packs]
    optimizer._store.regroup(tuple(sorted(groups)))


def _renamed(old: Signature, new: Signature, sources: list[int | None]) -> dict[str, str]:
    """The new path of each parameter that keeps its state, by its old path."""
    renamed = {}
    for path, source, (shape, _) in zip(new.structure.paths, sources, new.shapes, strict=True):
        if source is not None and old.shapes[source][0] == shape:
            renamed[old.structure.paths[source]] = path
    return renamed
