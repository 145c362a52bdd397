"""Optimizers in a file: state by slot and path, and enough about the transformation to catch a wrong one."""

import operator
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, is_array_type, is_key, require_not_held, spread_of
from layerseq.autodiff.structure import Structure
from layerseq.checkpoint.tensors import Json, JsonObject, parse_dtype
from layerseq.checkpoint.upgrade import UNKNOWN
from layerseq.errors import CheckpointError, LayerseqError, StructureError, UsageError
from layerseq.optim import clock, fields, following, initial
from layerseq.optim.fields import Link
from layerseq.optim.optimizer import Optimizer
from layerseq.optim.settings import Edited, Options, Subject
from layerseq.optim.slots import PieceKey, Skeleton
from layerseq.packs import storage
from layerseq.paths import Node
from layerseq.upstream.optax import names as names_in


def sync_all(root: Node) -> None:
    """Brings each optimizer under `root` up to date with its model, and links it to that model."""
    places = dict(paths.walk(root))
    nodes = set(map(id, places.values()))
    for optimizer in (node for node in places.values() if isinstance(node, Optimizer)):
        link, model = fields.link_of(optimizer), None
        if link is None or nodes.isdisjoint(map(id, (link.model, *link.variables))):
            modules = {place for place, node in places.items() if isinstance(node, nnx.Module)}
            outermost = [places[p] for p in modules if not any(p[:n] in modules for n in range(len(p)))]
            model = following.copy_among(optimizer, outermost)
        if (model := link.model if model is None and link else model) is not None:
            optimizer.sync(model)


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
        links = []
        for path, model in models.items():
            variables = _variables_under(path, optimizer._subject, by_path)
            if variables is not None:
                links.append(Link(model, variables))
        if len(links) == 1:
            fields.set_link(optimizer, links[0])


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
    prefix: str, subject: Subject, by_path: dict[str, Node]
) -> tuple[nnx.Variable[jax.Array], ...] | None:
    """The subject's parameters in the module at `prefix`; None if one is missing or has another shape."""
    variables = []
    for path, (shape, _) in zip(subject.structure.paths, subject.shapes, strict=True):
        variable = by_path.get(f"{prefix}/{path}" if prefix else path)
        if not isinstance(variable, nnx.Variable):
            return None
        value = variable.get_raw_value()
        if not is_array_type(type(value)) or np.shape(value) != shape:
            return None
        variables.append(variable)
    return tuple(variables)


def describe(optimizer: Optimizer, encode: Callable[..., Any], saved: Container[int]) -> dict[str, Any]:
    """The record of an optimizer.

    `encode(value, *path)` gives a value's JSON, and `saved` has the nodes' ids.
    """
    state, store, subject, options = [], optimizer._store, optimizer._subject, optimizer._options
    require_not_held(store.arrays())
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        for (slot, owner), piece in zip(
            bucket.pieces(), _rows(array) if bucket.stacked else [array], strict=True
        ):
            entry = encode(piece, slot, *filter(None, [owner]))
            if isinstance(piece, np.ndarray):
                entry[1]["kind"] = "weak" if array.weak_type else "jax"
            state.append([slot, owner, entry])
    link = fields.link_of(optimizer)
    is_with_model = link is not None and all(id(variable) in saved for variable in link.variables)
    return {
        "wrt": encode(optimizer.wrt, "wrt"),
        "unused": options.unused,
        "accumulate": options.accumulate,
        "ema": options.ema,
        "master": options.master,
        "counters": dict(options.counters),
        "wide": optimizer._wide,
        "grown": optimizer._edited.grown,
        "reordered": optimizer._edited.reordered,
        "updates": clock.updates_made(optimizer),
        "is_part": link is not None and link.role == "part",
        "model": encode(link.model) if link and id(link.model) in saved else None,
        "variables": encode(link.variables) if link and is_with_model else None,
        "parameters": [
            [p, list(s), d] for p, (s, d) in zip(subject.structure.paths, subject.shapes, strict=True)
        ],
        "serials": subject.structure.serials,
        "optax": optax.__version__,
        "steps": names_in(optimizer.tx),
        "state": state,
    }


def options_of(record: JsonObject) -> Options:
    """The options of a saved optimizer."""
    try:
        return Options.checked(
            record["unused"], record["accumulate"], record["ema"], record["master"], record["counters"]
        )
    except LayerseqError as error:
        raise CheckpointError(f"the file's optimizer is corrupt: {error}") from None


def _rows(array: Leaf) -> list[Any]:
    if is_key(array) or not array.is_fully_addressable:
        return storage.unstack(array)
    whole = np.asarray(array)  # Views of one array, so that nothing is copied.
    return [whole[row, ...] for row in range(len(whole))]


def subject_of(record: JsonObject) -> Subject:
    """The parameters that a saved optimizer has state for."""
    serials = {str(path): tuple(map(int, numbers)) for path, numbers in record["serials"].items()}
    shapes = tuple(
        (tuple(map(int, shape)), parse_dtype(dtype).name) for _, shape, dtype in record["parameters"]
    )
    return Subject(Structure([str(path) for path, _, _ in record["parameters"]], serials), shapes)


def restore(optimizer: Optimizer, record: JsonObject, decode: Callable[[Any], Any]) -> Callable[[], None]:
    """Checks a record against the optimizer's transformation. The function returned puts the state in."""
    subject, wide = subject_of(record), record["wide"] is True
    entries = {(slot, owner): entry for slot, owner, entry in record["state"]}
    if not all(entry[0] == "array" for entry in entries.values()):
        raise ValueError("an optimizer's state has something other than arrays")
    skeleton = (
        Skeleton(None, (), ())
        if optimizer.tx is MISSING
        else _checked_skeleton(optimizer, subject, record, entries)
    )
    arrays = {id(entry): decode(entry) for entry in {id(entry): entry for entry in entries.values()}.values()}
    pieces = {key: arrays[id(entry)] for key, entry in entries.items()}
    link, updates = fields.link_of(optimizer), jnp.int32(operator.index(record["updates"]))
    if link is None and record["variables"] is not None:
        link = Link(decode(record["model"]), decode(record["variables"]))
        is_typed = isinstance(link.model, nnx.Pytree | None) and type(link.variables) is tuple
        if not is_typed or [isinstance(v, nnx.Variable) for v in link.variables] != [True] * len(
            subject.shapes
        ):
            raise ValueError("an optimizer is linked to something other than its parameters")
    elif link is not None:
        pieces = _placed_as_before(pieces, optimizer)

    def put_in() -> None:
        optimizer._wide = wide
        fields.replace_state(
            optimizer,
            subject,
            skeleton,
            pieces,
            Edited(bool(record["grown"]), record["reordered"] is True),
        )
        fields.clock_of(optimizer).set_raw_value(updates)
        if link is not None:
            fields.set_link(
                optimizer,
                link._replace(role="part" if record["is_part"] or link.role == "part" else None),
            )

    return put_in


def _placed_as_before(pieces: dict[PieceKey, Leaf], optimizer: Optimizer) -> dict[PieceKey, Any]:
    """Loaded pieces, on the devices and in the memory where the optimizer has its own."""
    for bucket, array in zip(optimizer._store.index.buckets, optimizer._store.arrays(), strict=True):
        if getattr(array, "committed", False):
            place = (
                storage.row_sharding(spread_of(array))
                if bucket.stacked and spread_of(array)
                else array.sharding
            )
            for key in bucket.pieces():
                if (
                    key in pieces
                    and not pieces[key].committed
                    and pieces[key].shape == array.shape[bucket.stacked :]
                ):
                    pieces[key] = jax.device_put(pieces[key], place)
    return pieces


def _checked_skeleton(
    optimizer: Optimizer, subject: Subject, record: JsonObject, entries: dict[PieceKey, Json]
) -> Skeleton:
    values = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in subject.shapes]
    wide = record["wide"] is True
    skeleton, expected = initial.described(
        optimizer.tx, optimizer._options, wide, subject.structure.paths, values
    )
    saved = {key: tuple(entry[1]["shape"]) for key, entry in entries.items()}
    shapes = {key: kind.shape for key, kind in expected.items()}
    fix = "Pass the transformation that it was trained with."
    for key in {**saved, **shapes}:
        is_deferred = key in shapes and key[1] is not None and saved.get(key) == (0,)
        if saved.get(key) != shapes.get(key) and not is_deferred:
            ours, theirs = (f"shape {s[key]}" if key in s else "nothing" for s in (saved, shapes))
            name = "/".join(filter(None, key))
            raise StructureError(
                f"for the optimizer state '{name}', the file has {ours}, but tx has {theirs}. {fix}"
            )
    if record["optax"] == optax.__version__ and record["steps"] != (steps := names_in(optimizer.tx)):
        raise StructureError(
            f"the saved optimizer was made of {record['steps']}, but tx is made of {steps}. {fix}"
        )
    return skeleton


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise UsageError("this optimizer was loaded with abstract=True and without tx=, so it cannot be used.")


# Stands in when only shapes are wanted.
MISSING = optax.GradientTransformation(_refuse, _refuse)
