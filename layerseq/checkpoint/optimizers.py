"""Saves and restores an optimizer.

An Optax transformation is code, so the user passes it again at the load. The file has its state, and enough
about it to catch a wrong one. The state is saved in *pieces*, so that a file does not depend on how arrays
are stacked in memory. A piece has a *slot*, which is its place in the Optax state, such as `0/mu`, and an
*owner*, which is the path of its parameter, or None if it belongs to no single one.
"""

import dataclasses
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq import devices, paths
from layerseq.arrays import Array, Shape, Spread, is_array_type, is_key, require_not_held, spread_of
from layerseq.autodiff.structure import Structure
from layerseq.checkpoint.tensors import Json, JsonObject, parse_dtype
from layerseq.checkpoint.upgrade import UNKNOWN
from layerseq.compiler import unstack
from layerseq.devices import row_sharding
from layerseq.errors import CheckpointError, LayerseqError, StructureError
from layerseq.optim import following, initial, own_slots
from layerseq.optim.optimizer import Optimizer, adopt, state_in
from layerseq.optim.optimizer_state import MISSING, Link
from layerseq.optim.own_slots import Accumulator, Average
from layerseq.optim.settings import Edited, Options, Signature
from layerseq.optim.slots import PieceKey, Skeleton
from layerseq.optim.store import Store
from layerseq.paths import Node
from layerseq.upstream.optax import names as names_in

_FIX = "Pass the transformation that it was trained with."
_WEIGHT = (Accumulator.WEIGHT, None)


def sync_all(root: Node) -> None:
    """Brings each optimizer under `root` up to date with its model, and links it to that model."""
    places = dict(paths.walk(root))
    for optimizer in places.values():
        if not isinstance(optimizer, Optimizer):
            continue
        state = state_in(optimizer)
        model = following.copy_among(state, _outermost(places)) if state.link is None else state.link.model
        if model is not None:
            optimizer.sync(model)


def _outermost(places: Mapping[paths.Parts, Node]) -> list[nnx.Module]:
    """The modules that lie in no other."""
    modules = {parts: node for parts, node in places.items() if isinstance(node, nnx.Module)}
    outermost = []
    for parts, module in modules.items():
        is_inside = any(parts[:length] in modules for length in range(len(parts)))
        if not is_inside:
            outermost.append(module)
    return outermost


def guess_unknown_models(records: list[JsonObject], nodes: dict[int, Node]) -> None:
    """Links each optimizer whose model is unknown to the one outermost module that has its parameters.

    The JSON alone cannot tell which that is: only its class says whether a record is a module.
    """
    unlinked = []
    for number, node in nodes.items():
        if isinstance(node, Optimizer) and records[number]["optimizer"]["model"] == UNKNOWN:
            unlinked.append(node)
    if not unlinked:
        return
    by_path = {str(records[number]["path"]): node for number, node in nodes.items()}
    models = _outermost_by_path(by_path)
    for optimizer in unlinked:
        state = state_in(optimizer)
        links = []
        for path, model in models.items():
            variables = _variables_under(path, state.signature, by_path)
            if variables is not None:
                links.append(Link(model, variables))
        if len(links) == 1:
            adopt(optimizer, state.with_clock().replace(link=links[0]))


def _outermost_by_path(by_path: dict[str, Node]) -> dict[str, nnx.Module]:
    modules = {path: node for path, node in by_path.items() if isinstance(node, nnx.Module)}
    if "" in modules:
        return {"": modules[""]}
    outermost = {}
    last = None
    # In this order, all that lies in a module comes right after it.
    for path in sorted(modules, key=lambda path: path.split("/")):
        if last is None or not path.startswith(f"{last}/"):
            outermost[path] = modules[path]
            last = path
    return outermost


def _variables_under(
    prefix: str, signature: Signature, by_path: dict[str, Node]
) -> tuple[nnx.Variable[jax.Array], ...] | None:
    """The signature's parameters in the module at `prefix`; None if one is missing or has another shape."""
    variables = []
    for path, (shape, _) in zip(signature.structure.paths, signature.shapes, strict=True):
        variable = by_path.get(f"{prefix}/{path}" if prefix else path)
        if not isinstance(variable, nnx.Variable):
            return None
        value = variable.get_raw_value()
        if not is_array_type(type(value)) or np.shape(value) != shape:
            return None
        variables.append(variable)
    return tuple(variables)


def describe(optimizer: Optimizer, encode: Callable[..., Json], saved: Container[int]) -> JsonObject:
    """The record of an optimizer.

    `encode(value, *path)` gives a value's JSON. `saved` has the ids of the modules and Variables that are
    being saved: the record refers to the optimizer's model only if that is among them.
    """
    state = state_in(optimizer)
    state.require_transformation()
    signature, options, link = state.signature, state.options, state.link
    # Nodes and names are listed in the order in which they are encoded.
    pieces = _described_state(state.store, encode)
    wrt = encode(optimizer.wrt, "wrt")
    model = None
    if link is not None and id(link.model) in saved:
        model = encode(link.model)
    variables = None
    if link is not None and all(id(variable) in saved for variable in link.variables):
        variables = encode(link.variables)
    parameters = []
    for path, (shape, dtype) in zip(signature.structure.paths, signature.shapes, strict=True):
        parameters.append([path, list(shape), dtype])
    return {
        "wrt": wrt,
        "unused": options.unused,
        "accumulate": options.accumulate,
        "ema": options.ema,
        "master": options.master,
        "counters": dict(options.counters),
        "wide": state.wide,
        "grown": state.edited.grown,
        "reordered": state.edited.reordered,
        "updates": state.updates_made,
        "bookmark": [state.bookmark.offset, state.bookmark.epoch_length],
        "own_steps": state.bookmark.has_own_steps,
        "model": model,
        "variables": variables,
        "parameters": parameters,
        "serials": signature.structure.serials,
        "optax": optax.__version__,
        "steps": names_in(optimizer.tx),
        "state": pieces,
    }


def _described_state(store: Store, encode: Callable[..., Json]) -> list[Json]:
    """The slot, the owner and the entry of each piece, whether or not it is stacked with others."""
    require_not_held(store.arrays())
    state = []
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        pieces = _rows(array) if bucket.stacked else [array]
        for (slot, owner), piece in zip(bucket.pieces(), pieces, strict=True):
            place = (slot, owner) if owner else (slot,)
            entry = encode(piece, *place)
            if isinstance(piece, np.ndarray):  # Only a view of a row: it must load as a JAX array.
                entry[1]["kind"] = "weak" if array.weak_type else "jax"
            state.append([slot, owner, entry])
    return state


def _rows(array: jax.Array) -> Sequence[Array]:
    if is_key(array) or not array.is_fully_addressable:
        return unstack(array)
    whole = np.asarray(array)  # Views of one array, so that nothing is copied.
    return [whole[row, ...] for row in range(len(whole))]


def options_of(record: JsonObject) -> Options:
    """The options of a saved optimizer."""
    try:
        return Options.checked(
            record["unused"], record["accumulate"], record["ema"], record["master"], record["counters"]
        )
    except LayerseqError as error:
        raise CheckpointError(f"the file's optimizer is corrupt: {error}") from None


def signature_of(record: JsonObject) -> Signature:
    """The parameters that a saved optimizer has state for."""
    serials = {str(path): tuple(map(int, numbers)) for path, numbers in record["serials"].items()}
    names = []
    shapes = []
    for path, shape, dtype in record["parameters"]:
        names.append(str(path))
        shapes.append((tuple(map(int, shape)), parse_dtype(dtype).name))
    return Signature(Structure(names, serials), tuple(shapes))


def restore(optimizer: Optimizer, record: JsonObject, decode: Callable[[Json], Any]) -> Callable[[], None]:
    """Checks a record against the optimizer's transformation. The function returned puts the state in."""
    before = state_in(optimizer)
    signature = signature_of(record)
    wide = record["wide"] is True
    # The file decides whether there are master weights, since the dtype of its moments depends on that.
    options = dataclasses.replace(before.options, master=options_of(record).master)
    entries = {(slot, owner): entry for slot, owner, entry in record["state"]}
    if not all(entry[0] == "array" for entry in entries.values()):
        raise ValueError("an optimizer's state has something other than arrays")

    if optimizer.tx is MISSING:
        skeleton = Skeleton(None, (), ())
    else:
        skeleton, shapes = _expected_state(optimizer.tx, options, signature, wide)
        _allow_optional_slots(shapes, entries, signature)
        _require_same_shapes(entries, shapes)
        _require_same_steps(record, optimizer.tx)
    pieces = _decoded(entries, decode)
    _add_missing_counts(pieces)
    updates = jnp.int32(operator.index(record["updates"]))
    offset, epoch_length = map(operator.index, record["bookmark"])
    edited = Edited(grown=bool(record["grown"]), reordered=record["reordered"] is True)

    link = before.link
    if link is not None:
        _place_as_before(pieces, before.store)
    elif record["variables"] is not None:
        link = _saved_link(record, signature, decode)

    def put_in() -> None:
        state = before.with_clock().with_pieces(
            pieces,
            options=options,
            wide=wide,
            signature=signature,
            skeleton=skeleton,
            edited=edited,
            link=link,
        )
        adopt(optimizer, state)
        state.set_count(updates)
        state.bookmark.offset = offset
        state.bookmark.epoch_length = epoch_length
        state.bookmark.has_own_steps = record["own_steps"] is True

    return put_in


def _decoded(entries: dict[PieceKey, Json], decode: Callable[[Json], jax.Array]) -> dict[PieceKey, jax.Array]:
    # Pieces may share one entry, and the reader gives out each tensor only once.
    arrays: dict[int, jax.Array] = {}
    pieces = {}
    for key, entry in entries.items():
        if id(entry) not in arrays:
            arrays[id(entry)] = decode(entry)
        pieces[key] = arrays[id(entry)]
    return pieces


def _add_missing_counts(pieces: dict[PieceKey, jax.Array]) -> None:
    """In an older file, an average goes on at its last rate, and each accumulated gradient weighs 1."""
    for slot, owner in list(pieces):
        if slot == Average.NAME and (Average.UPDATES, owner) not in pieces:
            pieces[Average.UPDATES, owner] = devices.full((), Average.MOST_UPDATES, np.float32)
    calls = pieces.get((Accumulator.CALLS, None))
    # With abstract=True the count is only a shape.
    if _WEIGHT not in pieces and isinstance(calls, jax.Array):
        pieces[_WEIGHT] = calls.astype(jnp.float32)


def _saved_link(record: JsonObject, signature: Signature, decode: Callable[[Json], Any]) -> Link:
    model = decode(record["model"])
    variables = decode(record["variables"])
    are_its_parameters = (
        type(variables) is tuple
        and len(variables) == len(signature.shapes)
        and all(isinstance(variable, nnx.Variable) for variable in variables)
    )
    is_model = isinstance(model, nnx.Pytree | None)
    if not (is_model and are_its_parameters):
        raise ValueError("an optimizer is linked to something other than its parameters")
    return Link(model, variables)


def _place_as_before(pieces: dict[PieceKey, jax.Array], store: Store) -> None:
    """Moves loaded pieces to the devices and the memory where the optimizer has its own."""
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        if not getattr(array, "committed", False):  # An abstract array has no such attribute.
            continue
        shape = array.shape
        place: Spread = array.sharding
        if bucket.stacked:
            shape = shape[1:]
            if spread_of(array) is not None:
                place = row_sharding(spread_of(array))
        for key in bucket.pieces():
            piece = pieces.get(key)
            # A piece that is committed already went where `device=` said.
            if piece is not None and not piece.committed and piece.shape == shape:
                pieces[key] = jax.device_put(piece, place)


def _expected_state(
    tx: optax.GradientTransformation, options: Options, signature: Signature, wide: bool
) -> tuple[Skeleton, dict[PieceKey, Shape]]:
    """The skeleton, and the shape of each piece, that the optimizer's transformation would make."""
    values = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in signature.shapes]
    skeleton, types = initial.described(tx, options, wide, signature.structure.paths, values)
    return skeleton, {key: kind.shape for key, kind in types.items()}


def _allow_optional_slots(
    expected: dict[PieceKey, Shape], saved: Container[PieceKey], signature: Signature
) -> None:
    """Makes `expected` follow the file in state that a new optimizer lacks, or that an older file does."""
    later = own_slots.added_later(signature)
    had = {(own_slots.kind_of(slot), owner) for slot, owner in later if (slot, owner) in saved}
    for (slot, owner), shape in later.items():
        if (own_slots.kind_of(slot), owner) in had:  # One kind's pieces come together.
            expected[slot, owner] = shape
    for key in list(expected):
        if key[0] in (Accumulator.WEIGHT, Average.UPDATES) and key not in saved:
            del expected[key]


def _require_same_shapes(entries: dict[PieceKey, Json], expected: dict[PieceKey, Shape]) -> None:
    saved = {key: tuple(entry[1]["shape"]) for key, entry in entries.items()}
    for key in {**saved, **expected}:
        _, owner = key
        found = saved.get(key)
        wanted = expected.get(key)
        # State that a parameter has not needed yet is saved empty.
        is_deferred = owner is not None and wanted is not None and found == initial.DEFERRED
        if found != wanted and not is_deferred:
            name = "/".join(filter(None, key))
            raise StructureError(
                f"for the optimizer state '{name}', the file has {_show(found)}, but tx has {_show(wanted)}. "
                f"{_FIX}"
            )


def _show(shape: Shape | None) -> str:
    if shape is None:
        return "nothing"
    return f"shape {shape}"


def _require_same_steps(record: JsonObject, tx: optax.GradientTransformation) -> None:
    if record["optax"] != optax.__version__:  # Another version may build the same optimizer of other parts.
        return
    steps = names_in(tx)
    if record["steps"] != steps:
        raise StructureError(
            f"the saved optimizer was made of {record['steps']}, but tx is made of {steps}. {_FIX}"
        )
