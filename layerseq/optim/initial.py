"""The state that an optimizer starts with."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.arrays import is_on_host, on_device, spread_of, type_of
from layerseq.optim import accumulate, copies
from layerseq.optim.settings import Options
from layerseq.optim.slots import PieceKey, Skeleton, dissect, working
from layerseq.paths import Node
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.optax import INJECTED
from layerseq.upstream.traces import is_tracer

Pieces = dict[PieceKey, jax.Array]


def needs_float32(
    tx: optax.GradientTransformation, options: Options, names: Sequence[str], values: list[jax.Array]
) -> bool:
    """Whether Optax must see bfloat16 weights as float32.

    It casts injected values, and 0.999 would become 1.
    """
    if options.master or not any(value.dtype == jnp.bfloat16 for value in values):
        return options.master
    return not INJECTED.isdisjoint(described(tx, options, False, names, values)[0].kinds)


def described(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
) -> tuple[Skeleton, Pieces]:
    """The skeleton, and the type of each piece of a fresh state. It needs only the types of the values."""
    skeleton, keys, jaxpr = _traced(tx, options, wide, names, values)
    return skeleton, dict(zip(keys, jaxpr.out_avals, strict=True))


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
    if not (deferred or is_abstract):
        return _state(tx, options, wide, names, values)
    skeleton, keys, jaxpr = _traced(tx, options, wide, names, values)
    kinds = dict(zip(keys, jaxpr.out_avals, strict=True))
    pieces: Pieces = {
        key: jnp.zeros(0, kind.dtype)
        for key, kind in kinds.items()
        if key[1] in deferred and _can_defer(kind)
    }
    if is_abstract:
        shapes = {
            key: jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for key, t in kinds.items()
        }
        return skeleton, shapes | pieces
    wanted = [number for number, key in enumerate(keys) if key not in pieces]
    pieces.update(zip([keys[number] for number in wanted], _some_outputs(jaxpr, values, wanted), strict=True))
    return skeleton, {key: pieces[key] for key in keys}


def _can_defer(kind: ArrayType) -> bool:
    return kind.size > 1 and jnp.issubdtype(kind.dtype, jnp.inexact)


def is_deferred(piece: jax.Array, shape: tuple[int, ...]) -> bool:
    """Whether a piece of state, for a parameter of this shape, is still to be made."""
    return type_of(piece).shape == (0,) and 0 not in shape


def placed(pieces: Pieces, variables: dict[str, Node]) -> Pieces:
    """The pieces, with those of a parameter's shape where its `optimizer_sharding` or its memory says."""
    for (slot, path), piece in pieces.items():
        if path is None or not isinstance(piece, jax.Array) or is_tracer(piece):
            continue
        variable, value = variables[path], variables[path].get_raw_value()
        if piece.shape != jnp.shape(value):
            continue
        if (wanted := variable.get_metadata("optimizer_sharding", None)) is not None:
            if not isinstance(wanted, NamedSharding):
                own = getattr(spread_of(value), "mesh", None)
                mesh = variable.get_metadata("mesh", None) or own or jax.sharding.get_mesh()
                wanted = NamedSharding(mesh, PartitionSpec(*wanted))
            pieces[slot, path] = jax.device_put(piece, wanted)
        elif is_on_host(value):
            pieces[slot, path] = jax.device_put(piece, value.sharding)
    return pieces


def _state(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
) -> tuple[Skeleton, Pieces]:
    own = dict(zip(names, map(on_device, values), strict=True))
    tree = {path: working(value, wide) for path, value in own.items()}
    skeleton, pieces = dissect(tx.init(tree), tuple(names), dict(options.counters))
    pieces |= accumulate.initial(tree) if options.accumulate > 1 else {}
    return skeleton, pieces | copies.initial(own, options)


def _traced(
    tx: optax.GradientTransformation,
    options: Options,
    wide: bool,
    names: Sequence[str],
    values: list[jax.Array],
) -> tuple[Skeleton, list[PieceKey], jaxprs.Jaxpr]:
    found = []

    def state(values: list[jax.Array]) -> list[Any]:
        skeleton, pieces = _state(tx, options, wide, names, values)
        found.append((skeleton, list(pieces)))
        return list(pieces.values())

    jaxpr = jax.make_jaxpr(state)(values)
    return *found[0], jaxpr


def _some_outputs(jaxpr: jaxprs.Jaxpr, inputs: list[jax.Array], wanted: list[int]) -> list[Any]:
    body = jaxprs.Body.of(jaxpr)
    body = body._replace(outvars=[body.outvars[number] for number in wanted])
    return list(map(jnp.asarray, body.pruned().interpret(inputs, jaxprs.bind)))
