"""The state that an optimizer starts with."""

import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from layerseq import devices
from layerseq.arrays import is_on_host, on_device, spread_of
from layerseq.optim import own_slots
from layerseq.optim.settings import Options
from layerseq.optim.slots import ArrayOrStruct, PieceKey, Pieces, Skeleton, dissect, working
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.optax import INJECTED
from layerseq.upstream.traces import is_tracer

# The shape of state that a frozen parameter has not needed yet.
DEFERRED = (0,)


class _TracedInit(NamedTuple):
    """How a fresh state is made. The jaxpr takes the parameters, and gives the pieces in order."""

    skeleton: Skeleton
    types: dict[PieceKey, ArrayType]
    jaxpr: jaxprs.Jaxpr


def needs_float32(
    tx: optax.GradientTransformation, options: Options, names: Sequence[str], values: list[jax.Array]
) -> bool:
    """Whether Optax must see bfloat16 weights as float32.

    It casts injected values, and 0.999 would become 1.
    """
    if options.master:
        return True
    if not any(value.dtype == jnp.bfloat16 for value in values):
        return False
    skeleton, _ = described(tx, options, False, names, values)
    return not INJECTED.isdisjoint(skeleton.kinds)


def described(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: Sequence[ArrayOrStruct],
) -> tuple[Skeleton, dict[PieceKey, ArrayType]]:
    """The skeleton, and the type of each piece of a fresh state. It needs only the types of the values."""
    traced = _traced(tx, options, wide, names, values)
    return traced.skeleton, traced.types


def fresh(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
    deferred: Collection[str] = (),
) -> tuple[Skeleton, Pieces]:
    """A fresh state. The arrays of the parameters in `deferred` are left empty, and never computed."""
    is_abstract = any(isinstance(value, jax.ShapeDtypeStruct) for value in values)
    if not deferred and not is_abstract:
        return _whole(tx, options, wide, names, values)
    traced = _traced(tx, options, wide, names, values)
    pieces: Pieces = {}
    for (slot, path), kind in traced.types.items():
        if path in deferred and _can_defer(kind):
            pieces[slot, path] = devices.full(DEFERRED, 0, kind.dtype)
        elif is_abstract:
            pieces[slot, path] = jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
    if not is_abstract:
        pieces.update(_computed(traced, values, skipped=pieces))
    return traced.skeleton, {key: pieces[key] for key in traced.types}


def _whole(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
) -> tuple[Skeleton, Pieces]:
    """All of a fresh state. A trace shows which pieces are constants, and those need no compilation."""
    # Only outside a trace does `zeros_like` follow a parameter to the place that was chosen for it.
    if devices.is_eager() and all(map(devices.is_unplaced, values)):
        traced = None
        # An `init` may need concrete values. If it fails for another reason, it does so again below.
        with contextlib.suppress(Exception):
            traced = _traced(tx, options, wide, names, values)
        if traced is not None:
            return traced.skeleton, _computed(traced, values, skipped=())
    return _state(tx, options, wide, names, values)


def _can_defer(kind: ArrayType) -> bool:
    return kind.size > 1 and jnp.issubdtype(kind.dtype, jnp.inexact)


def is_deferred(piece_shape: tuple[int, ...], parameter_shape: tuple[int, ...]) -> bool:
    """Whether a piece of state is still to be made. That of an empty parameter is empty by right."""
    return piece_shape == DEFERRED and 0 not in parameter_shape


def placed(pieces: Pieces, variables: dict[str, nnx.Variable[jax.Array]]) -> Pieces:
    """The pieces, with those of a parameter's shape where its `optimizer_sharding` or its memory says."""
    for (slot, path), piece in pieces.items():
        if path is None or not isinstance(piece, jax.Array) or is_tracer(piece):
            continue
        variable = variables[path]
        if piece.shape != jnp.shape(variable.get_raw_value()):
            continue
        sharding = _state_sharding(variable)
        if sharding is not None:
            pieces[slot, path] = jax.device_put(piece, sharding)  # In place, which frees the old array.
    return pieces


def _state_sharding(variable: nnx.Variable[jax.Array]) -> jax.sharding.Sharding | None:
    """Where a parameter's state must lie; None if it may stay where Optax made it."""
    value = variable.get_raw_value()
    wanted = variable.get_metadata("optimizer_sharding", None)
    if isinstance(wanted, NamedSharding):
        return wanted
    if wanted is not None:
        own_mesh = getattr(spread_of(value), "mesh", None)
        mesh = variable.get_metadata("mesh", None) or own_mesh or jax.sharding.get_mesh()
        return NamedSharding(mesh, PartitionSpec(*wanted))
    if is_on_host(value):
        return value.sharding
    return None


def _state(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
) -> tuple[Skeleton, Pieces]:
    """Optax's state, with the optimizer's own."""
    weights = dict(zip(names, map(on_device, values), strict=True))
    tree = {path: working(value, wide) for path, value in weights.items()}
    skeleton, pieces = dissect(tx.init(tree), tuple(names), dict(options.counters))
    for kind in own_slots.ALL:
        pieces.update(kind.initial(weights, options, wide))
    return skeleton, pieces


def _traced(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: Sequence[ArrayOrStruct],
) -> _TracedInit:
    found = []  # The skeleton and the keys are no arrays, so the traced function cannot return them.

    def state(values: list[jax.Array]) -> list[ArrayOrStruct]:
        skeleton, pieces = _state(tx, options, wide, names, values)
        found.append((skeleton, list(pieces)))
        return list(pieces.values())

    jaxpr = jax.make_jaxpr(state)(values)
    skeleton, keys = found[0]
    return _TracedInit(skeleton, dict(zip(keys, jaxpr.out_avals, strict=True)), jaxpr)


def _computed(traced: _TracedInit, values: list[jax.Array], skipped: Collection[PieceKey]) -> Pieces:
    """The pieces that are not skipped. Only the equations that those need are run."""
    body = jaxprs.Body.of(traced.jaxpr)
    wanted = {key: atom for key, atom in zip(traced.types, body.outvars, strict=True) if key not in skipped}
    body = body._replace(outvars=list(wanted.values())).pruned()
    outputs = body.interpret(values, _apply)
    return {key: _as_array(output, traced.types[key]) for key, output in zip(wanted, outputs, strict=True)}


def _apply(equation: jaxprs.Equation, arguments: list[jax.Array]) -> list[jax.Array]:
    """The outputs of an equation. One that only repeats a number, as `zeros_like` does, is not compiled."""
    if equation.primitive.name == "broadcast_in_dim" and equation.params["sharding"] is None:
        (kind,) = jaxprs.types_of(equation.outvars)
        if _is_plain_number(arguments[0], kind):
            return [devices.full(kind.shape, np.asarray(arguments[0]), kind.dtype)]
    return jaxprs.bind(equation, arguments)


def _as_array(output: jax.Array, kind: ArrayType) -> jax.Array:
    if _is_plain_number(output, kind):
        return devices.full((), np.asarray(output), kind.dtype)
    return jnp.asarray(output)


def _is_plain_number(value: object, kind: ArrayType) -> bool:
    """Whether `value` is a scalar literal, and NumPy can express the type that is made of it."""
    return not isinstance(value, jax.Array) and np.asarray(value).ndim == 0 and not kind.weak_type
