"""What `scale`, `set_state` and `reset` do to an optimizer between two steps."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, ValuesView
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from layerseq import paths
from layerseq.arrays import describe, require_not_held
from layerseq.autodiff.structure import Parameters
from layerseq.compiler import current_value, set_current_value
from layerseq.containers import locations
from layerseq.containers.selection import all_layers, select
from layerseq.devices import placed_like
from layerseq.errors import BadKeyError, BadTypeError, BadValueError, UsageError, require_count
from layerseq.optim import following, initial, migration, scales, trials, young
from layerseq.optim.fields import OptimizerFields, link_of, replace_state
from layerseq.optim.hyperparams import is_injected
from layerseq.optim.settings import Edited, Signature
from layerseq.optim.slots import Pieces, working
from layerseq.optim.step import OWN_SLOTS
from layerseq.optim.store import Bucket
from layerseq.optim.update import GroupArrays, Update
from layerseq.upstream.optax import SCHEDULE_FREE, is_uniform
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

# A module, a Variable, a class of layers, a path or a glob, or a list of these.
WhereParameters = nnx.Module | nnx.Variable[Any] | type | str | Iterable[Any]


def _followed(optimizer: OptimizerFields, action: str) -> Parameters:
    """The optimizer's parameters, once it has followed what edits it can."""
    if is_tracing():
        raise UsageError(f"{action} cannot run inside jit or another transform. Call it between steps.")
    link = link_of(optimizer)
    if link is None:
        raise UsageError(
            f"this optimizer is a copy, and {action} must know its model. Call optimizer.sync(model) first."
        )
    return following.follow_leniently(optimizer, link)


def _positions(optimizer: OptimizerFields, found: Parameters, where: WhereParameters) -> list[int]:
    """The positions of the optimizer's parameters that `where` means."""
    entries: list[object] = [where]
    if isinstance(where, dict):  # As from `ls.layers`.
        entries = list(where.values())
    elif isinstance(where, list | tuple | ValuesView):
        entries = list(where)
    if not entries:
        raise BadKeyError("where is an empty list, which matches no layer.")
    position = {id(variable): number for number, variable in enumerate(found.variables)}
    picked: set[int] = set()
    for entry in entries:
        ids = paths.ids_under(_nodes(optimizer, found, entry))
        picked.update(position[identity] for identity in ids if identity in position)
    if not picked:
        what = repr(where) if isinstance(where, str | type) else f"this {type(where).__name__}"
        raise BadKeyError(
            f"the optimizer has no parameter in {what}. Put the layer in its model first, and check wrt."
        )
    return sorted(picked)


def _nodes(optimizer: OptimizerFields, found: Parameters, entry: object) -> object:
    """The layer, the Variable or the list of them that one entry of `where` means."""
    if paths.is_node(entry) or (callable(entry) and not isinstance(entry, type)):
        return entry
    if not isinstance(entry, str | type):
        raise BadTypeError(
            "where takes a module, a Variable, a class, a path, a glob or a list of these; "
            f"got {describe(entry)}."
        )
    if isinstance(entry, str) and entry in found.structure.index:
        return found.variables[found.structure.index[entry]]
    model = optimizer._link.model
    if model is None:
        raise BadKeyError(f"the optimizer has no parameter {entry!r}. Pass the layer itself.")
    if isinstance(entry, type):
        if isinstance(model, entry):
            return [model]
        return list(select(model, all_layers(model), entry).values())
    location = locations.find(model, entry)
    if location is not None:  # Also the other path of a tied parameter.
        return location.value
    named = {**all_layers(model), **dict(zip(found.structure.paths, found.variables, strict=True))}
    return list(select(model, named, entry).values())


# Scales.


def scale(optimizer: OptimizerFields, where: WhereParameters, factor: float, warmup: int) -> None:
    """Sets the scale of some parameters, and starts its warm-up."""
    if isinstance(factor, bool | str) or np.ndim(factor) or not hasattr(factor, "__float__"):
        raise BadTypeError(f"factor must be one number, got {describe(factor)}.")
    warmup = require_count("warmup", warmup, 0)
    if SCHEDULE_FREE in optimizer._skeleton.kinds:
        raise BadValueError(
            "a schedule-free optimizer keeps a second sequence of weights, which scaled updates would leave "
            "behind. Give its parts their own rates with optax.multi_transform."
        )
    positions = _positions(optimizer, _followed(optimizer, "scale"), where)
    if not math.isfinite(factor):
        raise BadValueError(f"factor must be finite, got {factor}.")
    vectors = _scale_vectors(optimizer)
    for slot, value in zip(scales.SLOTS, (factor, warmup, 0), strict=True):
        vectors[slot][positions] = value
    _set_scale_vectors(optimizer, vectors)


def _has_scales(optimizer: OptimizerFields) -> bool:
    return Bucket(scales.FACTOR, (None,)) in optimizer._store.index.buckets


def _scale_vectors(optimizer: OptimizerFields) -> dict[str, np.ndarray]:
    if not _has_scales(optimizer):
        return scales.neutral(len(optimizer._signature.shapes))
    return {slot: np.array(current_value(optimizer._store.variable(slot))) for slot in scales.SLOTS}


def _set_scale_vectors(optimizer: OptimizerFields, vectors: Mapping[str, np.ndarray]) -> None:
    if not _has_scales(optimizer):
        require_not_held(optimizer._store.arrays())
        pieces: Pieces = dict(optimizer._store.pieces())
        pieces.update({(slot, None): jax.device_put(vector) for slot, vector in vectors.items()})
        replace_state(optimizer, optimizer._signature, optimizer._skeleton, pieces, optimizer._edited)
        return
    with uninterrupted():
        for slot, vector in vectors.items():
            variable = optimizer._store.variable(slot)
            set_current_value(variable, placed_like(vector, current_value(variable)))


def scale_settings(optimizer: OptimizerFields) -> list[np.ndarray]:
    """Each parameter's factor, and the length of its warm-up."""
    vectors = _scale_vectors(optimizer)
    return [vectors[scales.FACTOR], vectors[scales.WARMUP]]


def take_scale_settings(optimizer: OptimizerFields, settings: Sequence[np.ndarray]) -> None:
    """Sets what `scale_settings` gave for the same parameters. Warm-ups go on."""
    vectors = _scale_vectors(optimizer)
    if len(settings[0]) == len(vectors[scales.FACTOR]):
        vectors[scales.FACTOR], vectors[scales.WARMUP] = settings
        _set_scale_vectors(optimizer, vectors)


# State.


def reset(optimizer: OptimizerFields, where: WhereParameters) -> None:
    """Gives some parameters fresh state."""
    require_not_held(optimizer._store.arrays())
    found = _followed(optimizer, "reset")
    positions = _positions(optimizer, found, where)
    _, fresh = migration.fresh_state(optimizer, found)
    new = migration.by_owner(fresh)
    owned: dict[str | None, migration.Own] = {}
    for number in positions:
        path = found.structure.paths[number]
        owned[path] = new[path]
    edited = optimizer._edited
    if _ties_parameters(optimizer, found):
        if len(positions) < len(found.variables):
            raise BadValueError(
                "this transformation ties all parameters together, so some cannot start afresh. Reset all of "
                "them, with optimizer.reset(model)."
            )
        kept = migration.by_owner(dict(optimizer._store.pieces()))[None]
        settings = {slot: piece for slot, piece in kept.items() if _is_setting(slot)}
        owned[None] = new[None] | settings
        edited = Edited()
    _replace_owned(optimizer, found, owned, edited)


def _is_setting(slot: str) -> bool:
    """Whether a slot holds what the user has set, which outlasts a reset."""
    return is_injected(slot) or slot in scales.SLOTS


def _ties_parameters(optimizer: OptimizerFields, found: Parameters) -> bool:
    """Whether the transformation has state that describes all parameters together."""
    tx, names = optimizer.tx, found.structure.paths
    if is_uniform(tx):
        return False
    skeleton, types = initial.described(tx, optimizer._options, optimizer._wide, names, found.values())
    types = {key: kind for key, kind in types.items() if key[0] not in OWN_SLOTS}
    verdicts = []  # The verdict is no array, so the traced function cannot return it.

    def observe(values: list[jax.Array], pieces: list[jax.Array]) -> None:
        values = [working(value, optimizer._wide) for value in values]
        groups = [GroupArrays((path,), value, value, True) for path, value in zip(names, values, strict=True)]
        state = {Bucket(slot, (owner,)): piece for (slot, owner), piece in zip(types, pieces, strict=True)}
        extra = trials.extras(tx, dict(zip(names, values, strict=True)))
        updated = Update(skeleton, groups, state, dict(optimizer._options.counters)).run(tx, names, extra)
        verdicts.append(updated.couples or updated.joins)

    try:
        jax.eval_shape(observe, found.values(), list(types.values()))
    except (TypeError, ValueError):  # It needs an argument of the user's, so only its state can tell.
        return any(leaf.beside for leaf in skeleton.leaves)
    return verdicts[0]


def set_state(optimizer: OptimizerFields, path: str, given: Mapping[str, ArrayLike]) -> None:
    """Replaces some of one parameter's state."""
    if not isinstance(given, Mapping):
        raise BadTypeError(f'set_state takes a dict such as {{"0/mu": array}}, got {describe(given)}.')
    require_not_held(optimizer._store.arrays())
    found = _followed(optimizer, "set_state")
    if path not in found.structure.index:
        hint = paths.suggestion(str(path), found.structure.paths)
        raise BadKeyError(f"the optimizer has no parameter {path!r}.{hint}")
    variable = found.variables[found.structure.index[path]]
    fresh = migration.as_pieces({path: migration.fresh_state_of(optimizer, path)})
    own = migration.by_owner(initial.placed(fresh, {path: variable}))[path]
    kept = optimizer._store.pieces_of(path)
    for slot, piece in own.items():
        if slot in given:
            own[slot] = _like(given[slot], piece, f"'{slot}' of '{path}'")
        elif slot in kept and kept[slot].shape in (piece.shape, initial.DEFERRED):
            own[slot] = kept[slot]
        elif slot not in OWN_SLOTS:
            raise BadValueError(
                f"'{path}' has changed, so set_state needs all of its state that no longer fits, and lacks "
                f"'{slot}'. To start the rest afresh, call optimizer.reset({path!r}) first."
            )
    for slot in given:
        if slot not in own:
            raise BadKeyError(f"'{path}' has no state {slot!r}. It has {sorted(own)}.")
    if young.SLOT in kept and kept[young.SLOT].shape == variable.shape:
        own[young.SLOT] = kept[young.SLOT]
    _replace_owned(optimizer, found, {path: own}, optimizer._edited)


def _like(value: ArrayLike, fresh: Any, name: str) -> jax.Array:
    """A user's array, with the dtype and the place of the fresh one."""
    array = np.asarray(value)
    if array.shape != fresh.shape:
        raise BadValueError(f"{name} has the shape {fresh.shape}, got {array.shape}.")
    if array.dtype.kind not in "biufcV":  # bfloat16 has the kind "V".
        raise BadTypeError(f"{name} holds numbers, got {describe(array)}.")
    converted = array.astype(fresh.dtype)
    if not jnp.issubdtype(fresh.dtype, jnp.inexact) and (converted != array).any():
        raise BadValueError(f"{name} is {fresh.dtype}, which cannot hold {array}.")
    return placed_like(converted, fresh)


def _replace_owned(
    optimizer: OptimizerFields, found: Parameters, owned: Mapping[str | None, migration.Own], edited: Edited
) -> None:
    """Gives some parameters, or with None all of them together, this state and no other."""
    state = migration.by_owner(dict(optimizer._store.pieces())) | dict(owned)
    # Only these parameters take their present shapes. Another that was resized stays stranded.
    shapes = list(optimizer._signature.shapes)
    present = Signature.of(found).shapes
    for number, path in enumerate(found.structure.paths):
        if path in owned:
            shapes[number] = present[number]
    signature = dataclasses.replace(optimizer._signature, shapes=tuple(shapes))
    replace_state(optimizer, signature, optimizer._skeleton, migration.as_pieces(state), edited)
    if edited.stranded:  # This may have been the last stranded parameter.
        following.follow_leniently(optimizer, optimizer._link)
