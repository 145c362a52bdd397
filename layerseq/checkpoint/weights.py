"""The tensors of any safetensors file, by name. Nothing else in the file is decoded."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from layerseq.checkpoint import file, tensors
from layerseq.checkpoint.tensors import JsonObject

# Safetensors's names of the dtypes that are not floats.
_DTYPES = {"BOOL": bool, "C64": np.complex64} | {
    f"{a}{n}": f"{b}{n}" for a, b in (("I", "int"), ("U", "uint")) for n in (8, 16, 32, 64)
}
_NO_WEIGHTS = ("nnx.RngKey", "nnx.RngCount", "nnx.RngState", "nnx.Intermediate")


class Offer(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Any]


@contextlib.contextmanager
def offered(path: Any) -> Iterator[dict[str, Offer]]:
    """The tensors of a file. Those of a layerseq checkpoint are checked, and its random streams left out."""
    source = file.as_path(path)
    with file.as_corrupt(source), file.opened_plain(source) as handle:
        if file.is_ours(handle):
            offers = _described(file.Reader(source, handle))
        else:
            slices = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118
            offers = {
                name: Offer(
                    tuple(s.get_shape()),
                    np.dtype(_DTYPES.get(s.get_dtype(), float)),
                    functools.partial(handle.get_tensor, name),
                )
                for name, s in slices.items()
            }
        yield offers


def _described(reader: file.Reader) -> dict[str, Offer]:
    def read(entry: JsonObject) -> np.ndarray:
        return tensors.from_tensor({**entry, "kind": "numpy"}, reader.tensor(entry["tensor"]), None)

    records = [record for record in reader.architecture["nodes"] if record["class"] not in _NO_WEIGHTS]
    offers, pending = {}, [reader.architecture["root"], *records]
    while pending:
        match pending.pop():
            case ["array", {"tensor": str(name), "kind": kind, "shape": list(shape)} as entry] if (
                kind != "key"
            ):
                dtype = jnp.dtype(tensors.parse_dtype(entry["dtype"]))
                offers[name] = Offer(tuple(shape), dtype, functools.partial(read, entry))
            case list(items):
                pending.extend(items)
            case dict(fields):
                pending.extend(fields.values())
    return offers
