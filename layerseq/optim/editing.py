"""What `state_of` shows, and what `scale`, `set_state` and `reset` do to an optimizer between two steps."""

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
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.compiler import current_value, set_current_value
from layerseq.containers import locations
from layerseq.containers.selection import all_layers, select
from layerseq.devices import placed_like
from layerseq.errors import (
    BadKeyError,
    BadTypeError,
    BadValueError,
    StructureError,
    UsageError,
    require_count,
)
from layerseq.optim import following, initial, migration, own_slots, trials
from layerseq.optim.following import Followed
from layerseq.optim.hyperparams import is_injected
from layerseq.optim.optimizer_state import Link, OptimizerState
from layerseq.optim.own_slots import Masks, Scales
from layerseq.optim.settings import Edited, Signature
from layerseq.optim.slots import Pieces, working
from layerseq.optim.store import Bucket
from layerseq.optim.update import GroupArrays, Update
from layerseq.upstream.optax import SCHEDULE_FREE, is_uniform
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

# A module, a Variable, a class of layers, a path or a glob, or a list of these.
WhereParameters = nnx.Module | nnx.Variable[Any] | type | str | Iterable[Any]


def _link_for(state: OptimizerState, action: str) -> Link:
    if is_tracing():
        raise UsageError(f"{action} cannot run inside jit or another transform. Call it between steps.")
    if state.link is None:
        raise UsageError(
            f"this optimizer is a copy, and {action} must know its model. Call optimizer.sync(model) first."
        )
    return state.link


def followed(state: OptimizerState, action: str) -> Followed:
    """The state and the parameters, once the optimizer has followed what edits it can."""
    return following.follow_leniently(state, _link_for(state, action))


def _variables_in(state: OptimizerState, link: Link, where: WhereParameters) -> list[nnx.Variable[Any]]:
    """All the Variables that `where` means."""
    entries: list[object] = [where]
    if isinstance(where, dict):  # As from `ls.layers`.
        entries = list(where.values())
    elif isinstance(where, list | tuple | ValuesView):
        entries = list(where)
    if not entries:
        raise BadKeyError("where is an empty list, which matches no layer.")
    nodes = [node for entry in entries for _, node in paths.walk(_nodes(state, link, entry))]
    return [node for node in nodes if isinstance(node, nnx.Variable)]


def _positions(state: OptimizerState, variables: Sequence[nnx.Variable[Any]], where: object) -> list[int]:
    """The positions of those that are the optimizer's parameters."""
    assert state.link is not None
    wanted = set(map(id, variables))
    picked = [number for number, variable in enumerate(state.link.variables) if id(variable) in wanted]
    if not picked:
        what = repr(where) if isinstance(where, str | type) else f"this {type(where).__name__}"
        raise BadKeyError(
            f"the optimizer has no parameter in {what}. Put the layer in its model first, and check wrt."
        )
    return picked


def _nodes(state: OptimizerState, link: Link, entry: object) -> object:
    """The layer, the Variable or the list of them that one entry of `where` means."""
    if paths.is_node(entry) or (callable(entry) and not isinstance(entry, type)):
        return entry
    if not isinstance(entry, str | type):
        raise BadTypeError(
            "where takes a module, a Variable, a class, a path, a glob or a list of these; "
            f"got {describe(entry)}."
        )
    model = link.model
    if model is None:
        if entry not in state.paths:
            raise BadKeyError(f"the optimizer has no parameter {entry!r}. Pass the layer itself.")
        return link.variables[state.signature.structure.index[str(entry)]]
    if isinstance(entry, type):
        if isinstance(model, entry):
            return [model]
        return list(select(model, all_layers(model), entry).values())
    location = locations.find(model, entry)
    if location is not None:  # Also the other path of a tied parameter.
        return location.value
    found = following.linked_parameters(state, link)
    if entry in found.structure.index:
        return found.variables[found.structure.index[entry]]
    named = {**all_layers(model), **dict(zip(found.structure.paths, found.variables, strict=True))}
    return list(select(model, named, entry).values())


# Scales.


def scale(state: OptimizerState, where: WhereParameters, factor: float, warmup: int) -> OptimizerState:
    """The state with this scale for some parameters, at the start of its warm-up."""
    if isinstance(factor, bool | str) or np.ndim(factor) or not hasattr(factor, "__float__"):
        raise BadTypeError(f"factor must be one number, got {describe(factor)}.")
    warmup = require_count("warmup", warmup, 0)
    if SCHEDULE_FREE in state.skeleton.kinds:
        raise BadValueError(
            "a schedule-free optimizer keeps a second sequence of weights, which scaled updates would leave "
            "behind. Give its parts their own rates with optax.multi_transform."
        )
    link = _link_for(state, "scale")
    variables = _variables_in(state, link, where)
    known = set(map(id, link.variables))
    # Following walks the whole model, which one call for each layer cannot afford. It can wait for a step.
    if any(id(each) not in known and _may_train(each, state.wrt) for each in variables):
        state, _ = followed(state, "scale")
    positions = _positions(state, variables, where)
    if not math.isfinite(factor):
        raise BadValueError(f"factor must be finite, got {factor}.")
    vectors = _scale_vectors(state)
    for slot, value in zip(Scales.names, (factor, warmup, 0), strict=True):
        vectors[slot][positions] = value
    return _with_scale_vectors(state, vectors)


def _may_train(variable: nnx.Variable[Any], wrt: Filter) -> bool:
    return isinstance(variable, wrt) if isinstance(wrt, type) else True


def _has_scales(state: OptimizerState) -> bool:
    return Bucket.shared(Scales.FACTOR) in state.store.index.buckets


def _scale_vectors(state: OptimizerState) -> dict[str, np.ndarray]:
    if not _has_scales(state):
        return Scales.neutral(len(state.signature.shapes))
    return {slot: np.array(current_value(state.store.variable(slot))) for slot in Scales.names}


def _with_scale_vectors(state: OptimizerState, vectors: Mapping[str, np.ndarray]) -> OptimizerState:
    if not _has_scales(state):
        require_not_held(state.store.arrays())
        pieces: Pieces = dict(state.store.pieces())
        pieces.update({(slot, None): jax.device_put(vector) for slot, vector in vectors.items()})
        return state.with_pieces(pieces)
    with uninterrupted():  # In the same Variables, so that nothing is traced again.
        for slot, vector in vectors.items():
            variable = state.store.variable(slot)
            set_current_value(variable, placed_like(vector, current_value(variable)))
    return state


def scale_settings(state: OptimizerState) -> list[np.ndarray]:
    """Each parameter's factor, and the length of its warm-up."""
    vectors = _scale_vectors(state)
    return [vectors[Scales.FACTOR], vectors[Scales.WARMUP]]


def with_scale_settings(state: OptimizerState, settings: Sequence[np.ndarray]) -> OptimizerState:
    """The state with what `scale_settings` gave for the same parameters. Warm-ups go on."""
    vectors = _scale_vectors(state)
    if len(settings[0]) != len(vectors[Scales.FACTOR]):
        return state
    vectors[Scales.FACTOR], vectors[Scales.WARMUP] = settings
    return _with_scale_vectors(state, vectors)


# State.


def state_of(state: OptimizerState, path: str) -> dict[str, jax.Array]:
    """One parameter's pieces, as a user sees them."""
    index = state.signature.structure.index
    if path not in index:
        raise StructureError(f"the optimizer has no parameter '{path}'.")
    require_not_held(state.store.arrays())
    pieces = state.store.pieces_of(path)
    shape, _ = state.signature.shapes[index[path]]
    deferred = [slot for slot, piece in pieces.items() if initial.is_deferred(jnp.shape(piece), shape)]
    if deferred:  # A frozen parameter shows the state that it will start with.
        first = migration.fresh_state_of(state, path)
        pieces.update({slot: first[slot] for slot in deferred})
    weights = state.link.variables[index[path]].get_raw_value() if state.link else None
    if weights is not None and jnp.shape(weights) != shape:  # It was resized by hand.
        weights = None
    shown = {slot: own_slots.kind_of(slot).shown(slot, piece, weights) for slot, piece in pieces.items()}
    return {slot: piece for slot, piece in shown.items() if piece is not None}


def reset(state: OptimizerState, where: WhereParameters) -> OptimizerState:
    """The state in which some parameters start afresh."""
    require_not_held(state.store.arrays())
    state, found = followed(state, "reset")
    positions = _positions(state, _variables_in(state, _link_for(state, "reset"), where), where)
    _, fresh = migration.fresh_state(state, found)
    new = migration.by_owner(fresh)
    kept = migration.by_owner(dict(state.store.pieces()))
    later = own_slots.added_later(Signature.of(found))
    owned: dict[str | None, migration.Own] = {}
    for number in positions:
        path = found.structure.paths[number]
        fitting = {
            slot: piece for slot, piece in kept[path].items() if later.get((slot, path)) == piece.shape
        }
        owned[path] = new[path] | {slot: piece for slot, piece in fitting.items() if _is_setting(slot)}
    edited = state.edited
    if _ties_parameters(state, found):
        if len(positions) < len(found.variables):
            raise BadValueError(
                "this transformation ties all parameters together, so some cannot start afresh. Reset all of "
                "them, with optimizer.reset(model)."
            )
        settings = {slot: piece for slot, piece in kept[None].items() if _is_setting(slot)}
        owned[None] = new[None] | settings
        edited = Edited()
    return _with_owned(state, found, owned, edited)


def _is_setting(slot: str) -> bool:
    """Whether a slot holds what the user has set, which outlasts a reset."""
    return is_injected(slot) or own_slots.kind_of(slot).outlasts_reset


def _ties_parameters(state: OptimizerState, found: Parameters) -> bool:
    """Whether the transformation has state that describes all parameters together."""
    tx, names = state.tx, found.structure.paths
    if is_uniform(tx):
        return False
    skeleton, types = initial.described(tx, state.options, state.wide, names, found.values())
    types = {key: kind for key, kind in types.items() if key[0] not in own_slots.BY_NAME}
    answers = []  # The answer is no array, so the traced function cannot return it.

    def observe(values: list[jax.Array], pieces: list[jax.Array]) -> None:
        values = [working(value, state.wide) for value in values]
        groups = [GroupArrays((path,), value, value, True) for path, value in zip(names, values, strict=True)]
        arrays = {Bucket(slot, (owner,)): piece for (slot, owner), piece in zip(types, pieces, strict=True)}
        extra = trials.extras(tx, dict(zip(names, values, strict=True)))
        updated = Update(skeleton, groups, arrays, dict(state.options.counters)).run(tx, names, extra)
        answers.append(updated.couples or updated.joins)

    try:
        jax.eval_shape(observe, found.values(), list(types.values()))
    except (TypeError, ValueError):  # It needs an argument of the user's, so only its state can tell.
        return any(leaf.beside for leaf in skeleton.leaves)
    return answers[0]


def set_state(state: OptimizerState, path: str, given: Mapping[str, ArrayLike]) -> OptimizerState:
    """The state with some of one parameter's pieces replaced."""
    if not isinstance(given, Mapping):
        raise BadTypeError(f'set_state takes a dict such as {{"0/mu": array}}, got {describe(given)}.')
    require_not_held(state.store.arrays())
    state, found = followed(state, "set_state")
    if path not in found.structure.index:
        hint = paths.suggestion(str(path), found.structure.paths)
        raise BadKeyError(f"the optimizer has no parameter {path!r}.{hint}")
    variable = found.variables[found.structure.index[path]]
    fresh = migration.as_pieces({path: migration.fresh_state_of(state, path)})
    own = migration.by_owner(initial.placed(fresh, {path: variable}))[path]
    kept = state.store.pieces_of(path)
    if Masks.NAME in given:
        own[Masks.NAME] = placed_like(np.ones(variable.shape, bool), variable.get_raw_value())
    for slot, piece in own.items():
        if slot in given:
            own[slot] = _like(given[slot], piece, f"'{slot}' of '{path}'")
        elif slot in kept and kept[slot].shape in (piece.shape, initial.DEFERRED):
            own[slot] = kept[slot]
        elif slot not in own_slots.BY_NAME:
            raise BadValueError(
                f"'{path}' has changed, so set_state needs all of its state that no longer fits, and lacks "
                f"'{slot}'. To start the rest afresh, call optimizer.reset({path!r}) first."
            )
    for slot in given:
        if slot not in own:
            raise BadKeyError(f"'{path}' has no state {slot!r}. It has {sorted(own)}.")
    later = own_slots.added_later(Signature.of(found))
    fitting = {slot: piece for slot, piece in kept.items() if later.get((slot, path)) == piece.shape}
    return _with_owned(state, found, {path: fitting | own}, state.edited)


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


def _with_owned(
    state: OptimizerState, found: Parameters, owned: Mapping[str | None, migration.Own], edited: Edited
) -> OptimizerState:
    """The state in which some parameters, or with None all together, have these pieces and no others."""
    pieces = migration.as_pieces(migration.by_owner(dict(state.store.pieces())) | dict(owned))
    # Only these parameters take their present shapes. Another that was resized stays stranded.
    shapes = list(state.signature.shapes)
    present = Signature.of(found).shapes
    for number, path in enumerate(found.structure.paths):
        if path in owned:
            shapes[number] = present[number]
    signature = dataclasses.replace(state.signature, shapes=tuple(shapes))
    state = state.with_pieces(pieces, signature=signature, edited=edited)
    if edited.stranded and state.link:  # This may have been the last stranded parameter.
        return following.follow_leniently(state, state.link).state
    return state
