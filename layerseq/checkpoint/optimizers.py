"""Optimizers in a file: state by slot and path, and enough about the transformation to catch a wrong one."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import paths
from layerseq.arrays import is_key
from layerseq.autodiff.structure import Structure
from layerseq.checkpoint.tensors import parse_dtype
from layerseq.errors import StructureError, UsageError
from layerseq.optim.optimizer import Optimizer, Subject, copy_among, link_of
from layerseq.optim.slots import Skeleton
from layerseq.rolling import storage
from layerseq.upstream import optax as parts


def sync_all(root: Any) -> None:
    """Brings each optimizer under `root` up to date with its model, and links it to that model."""
    places = dict(paths.walk(root))
    nodes = list(places.values())
    for optimizer in (node for node in nodes if isinstance(node, Optimizer)):
        modules = {place for place, node in places.items() if isinstance(node, nnx.Module)}
        outermost = [places[p] for p in modules if not any(p[:n] in modules for n in range(len(p)))]
        link = link_of(optimizer)
        is_saved = link and any(node is link.model for node in nodes)
        model = None if is_saved else copy_among(optimizer, outermost)
        model = link.model if model is None and link else model
        if model is not None:
            optimizer.sync(model)


def describe(optimizer: Optimizer, encode: Callable[..., Any]) -> dict[str, Any]:
    """The record of an optimizer. `encode(value, *path)` gives a value's JSON."""
    state, store, subject = [], optimizer._store, optimizer._subject
    for bucket, array in zip(store.index.buckets, store.arrays(), strict=True):
        for (slot, owner), piece in zip(
            bucket.pieces(), _rows(array) if bucket.stacked else [array], strict=True
        ):
            entry = encode(piece, slot, *filter(None, [owner]))
            if isinstance(piece, np.ndarray):
                entry[1]["kind"] = "weak" if array.weak_type else "jax"
            state.append([slot, owner, entry])
    return {
        "wrt": encode(optimizer.wrt, "wrt"),
        "unused": optimizer.unused,
        "accumulate": optimizer.accumulate,
        "grown": optimizer._grown,
        "parameters": [
            [p, list(s), d] for p, (s, d) in zip(subject.structure.paths, subject.shapes, strict=True)
        ],
        "serials": subject.structure.serials,
        "optax": optax.__version__,
        "steps": parts.names(optimizer.tx),
        "state": state,
    }


def _rows(array: Any) -> list[Any]:
    if is_key(array) or not array.is_fully_addressable:
        return storage.unstack(array)
    whole = np.asarray(array)  # Views of one array, so that nothing is copied.
    return [whole[row, ...] for row in range(len(whole))]


def subject_of(record: dict[str, Any]) -> Subject:
    """The parameters that a saved optimizer has state for."""
    serials = {str(path): tuple(map(int, numbers)) for path, numbers in record["serials"].items()}
    shapes = tuple(
        (tuple(map(int, shape)), parse_dtype(dtype).name) for _, shape, dtype in record["parameters"]
    )
    return Subject(Structure([str(path) for path, _, _ in record["parameters"]], serials), shapes)


def restore(optimizer: Optimizer, record: dict[str, Any], decode: Callable[[Any], Any]) -> Callable[[], None]:
    """Checks a record against the optimizer's transformation. The function returned puts the state in."""
    subject = subject_of(record)
    skeleton = (
        Skeleton(None, (), ()) if optimizer.tx is MISSING else _checked_skeleton(optimizer, subject, record)
    )
    pieces = {(slot, owner): decode(entry) for slot, owner, entry in record["state"]}
    return lambda: optimizer._adopt(subject, skeleton, pieces, bool(record["grown"]))


def _checked_skeleton(optimizer: Optimizer, subject: Subject, record: dict[str, Any]) -> Skeleton:
    values = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in subject.shapes]
    skeleton, expected = optimizer._fresh(subject.structure.paths, values)
    saved = {(slot, owner): tuple(entry[1]["shape"]) for slot, owner, entry in record["state"]}
    shapes = {key: np.shape(piece) for key, piece in expected.items()}
    fix = "Pass the transformation that it was trained with."
    for key in {**saved, **shapes}:
        if saved.get(key) != shapes.get(key):
            ours, theirs = (f"shape {s[key]}" if key in s else "nothing" for s in (saved, shapes))
            name = "/".join(filter(None, key))
            raise StructureError(
                f"for the optimizer state '{name}', the file has {ours}, but tx has {theirs}. {fix}"
            )
    if record["optax"] == optax.__version__ and record["steps"] != (steps := parts.names(optimizer.tx)):
        raise StructureError(
            f"the saved optimizer was made of {record['steps']}, but tx is made of {steps}. {fix}"
        )
    return skeleton


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise UsageError("this optimizer was loaded with abstract=True and without tx=, so it cannot be used.")


# Stands in when only shapes are wanted.
MISSING = optax.GradientTransformation(_refuse, _refuse)
