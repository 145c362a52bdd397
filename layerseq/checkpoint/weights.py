"""The tensors of any safetensors file, or of a set of shards, by name. Nothing else in a file is decoded."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.checkpoint import file, folders, tensors
from layerseq.checkpoint.tensors import Json, JsonObject
from layerseq.errors import CheckpointError

# By safetensors's names.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8  # A file begins with the length of its header.
_NO_WEIGHTS = ("nnx.RngKey", "nnx.RngCount", "nnx.RngState", "nnx.Intermediate")


class Offer(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Array]


@contextlib.contextmanager
def offered(path: str | bytes | os.PathLike[str]) -> Iterator[dict[str, Offer]]:
    """The tensors of a file, of an index's shards, or of the one of these in a folder."""
    source = folders.located(path)
    with contextlib.ExitStack() as open_files:
        if not folders.is_index(source):
            yield _in_file(source, open_files)
            return
        shards = folders.shards_by_tensor(source)
        contents = {shard: _in_file(shard, open_files) for shard in sorted(set(shards.values()))}
        for name, shard in shards.items():
            if name not in contents[shard]:
                raise CheckpointError(
                    f"'{source}' says that '{name}' is in '{shard.name}', which has no such tensor. "
                    "The index and the shards may be of different versions: fetch them all again."
                )
        yield {name: contents[shard][name] for name, shard in shards.items()}


def _in_file(path: Path, open_files: contextlib.ExitStack) -> dict[str, Offer]:
    """The tensors of one file. A layerseq checkpoint is checked, and its random streams are left out."""
    path = file.as_path(path)

    def read(offer: Offer) -> Array:
        with file.as_corrupt(path):
            return offer.read()

    with file.as_corrupt(path):
        handle = open_files.enter_context(file.opened_plain(path))
        if file.is_ours(handle):
            offers = _described(file.Reader(path, handle))
        else:
            offers = _Foreign(path, handle).offers()
    return {name: offer._replace(read=functools.partial(read, offer)) for name, offer in offers.items()}


class _Foreign:
    """A safetensors file that another program wrote."""

    def __init__(self, path: Path, handle: file.Handle):
        self._path = path
        self._handle = handle

    def offers(self) -> dict[str, Offer]:
        offers = {}
        for name in self._handle.offset_keys():
            header = self._handle.get_slice(name)
            shape, kind = tuple(header.get_shape()), header.get_dtype()
            # The kinds that are not listed are floats of under 8 bits. They are refused only if they are
            # read.
            dtype = jnp.dtype(_DTYPES.get(kind, "float32"))
            offers[name] = Offer(shape, dtype, functools.partial(self._read, name, shape, kind))
        return offers

    def _read(self, name: str, shape: tuple[int, ...], kind: str) -> np.ndarray:
        if kind not in _DTYPES:
            raise CheckpointError(
                f"'{name}' in '{self._path}' has the packed dtype {kind}, which layerseq does not read. "
                "Take the weights from before quantising."
            )
        if not kind.startswith("F8"):
            return self._handle.get_tensor(name)
        # safetensors looks for these dtypes in NumPy itself, which lacks them.
        raw = np.fromfile(self._path, np.uint8, math.prod(shape), offset=self._starts[name])
        return raw.view(jnp.dtype(_DTYPES[kind])).reshape(shape)

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        """Where each tensor's bytes begin. safetensors has checked the header, but does not tell."""
        with self._path.open("rb") as stream:
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        return {name: _LENGTH_BYTES + length + entry["data_offsets"][0] for name, entry in header.items()}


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
