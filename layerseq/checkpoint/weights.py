"""The tensors of any safetensors file, by name. Nothing else in the file is decoded."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from layerseq.checkpoint import file, tensors
from layerseq.checkpoint.tensors import Json, JsonObject

# Safetensors's names of the dtypes that are not floats.
_DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
}
_NO_WEIGHTS = ("nnx.RngKey", "nnx.RngCount", "nnx.RngState", "nnx.Intermediate")


class Offer(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Any]


@contextlib.contextmanager
def offered(path: object) -> Iterator[dict[str, Offer]]:
    """The tensors of a file. Those of a layerseq checkpoint are checked, and its random streams left out."""
    source = file.as_path(path)
    with file.as_corrupt(source), file.opened_plain(source) as handle:
        if file.is_ours(handle):
            yield _described(file.Reader(source, handle))
        else:
            yield _foreign(handle)


def _foreign(handle: file.Handle) -> dict[str, Offer]:
    offers = {}
    names = handle.keys()
    for name in names:
        header = handle.get_slice(name)
        # An offer is matched by its kind of number alone, so one dtype serves for all floats.
        dtype = np.dtype(_DTYPES.get(header.get_dtype(), "float64"))
        offers[name] = Offer(tuple(header.get_shape()), dtype, functools.partial(handle.get_tensor, name))
    return offers


def _described(reader: file.Reader) -> dict[str, Offer]:
    def read(entry: JsonObject) -> np.ndarray:
        return tensors.from_tensor({**entry, "kind": "numpy"}, reader.tensor(entry["tensor"]), None)

    records = [record for record in reader.architecture["nodes"] if record["class"] not in _NO_WEIGHTS]
    offers = {}
    for entry in _array_entries([reader.architecture["root"], *records]):
        if entry["kind"] == "key":
            continue
        dtype = jnp.dtype(tensors.parse_dtype(entry["dtype"]))
        offers[entry["tensor"]] = Offer(tuple(entry["shape"]), dtype, functools.partial(read, entry))
    return offers


def _array_entries(json: Json) -> Iterator[JsonObject]:
    """The description of every array in a piece of the architecture."""
    pending = [json]
    while pending:
        match pending.pop():
            case ["array", {"tensor": str(), "kind": _, "shape": list()} as entry]:
                yield entry
            case list(items):
                pending.extend(items)
            case dict(fields):
                pending.extend(fields.values())
