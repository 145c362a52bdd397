"""Reads weights by name for `assign`, from files that layerseq may not have written.

It takes any safetensors file, a Hugging Face index of shards, or a folder with one of these. Only the
tensors that are asked for are read. No class or function that a file names is looked up, so unlike `load`
this needs no `allow=`.
"""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.checkpoint import file, tensors
from layerseq.checkpoint.decode import Decoder
from layerseq.checkpoint.names import Resolver
from layerseq.checkpoint.tensors import Json, JsonObject
from layerseq.errors import BadValueError, CheckpointError, MissingFileError, StorageError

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
# How Hugging Face names its files.
_INDEX = re.compile(r"(?P<stem>.+)\.safetensors\.index(?P<variant>\.[^.]+)?\.json")
_SHARD = re.compile(r".+-\d+-of-\d+(\.[^.]+)?\.safetensors")
_VARIANT = re.compile(r"\.(bf16|fp\d+)(?=\.safetensors$)")

_SHOWN = 4  # how many files an error names


class LazyArray(NamedTuple):
    """An array whose shape and dtype are known, and whose values are read only on demand."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Array]


@contextlib.contextmanager
def open_weights(path: str | bytes | os.PathLike[str]) -> Iterator[dict[str, LazyArray]]:
    """The tensors of a file, of an index's shards, or of the one of these in a folder."""
    source = _located(path)
    with contextlib.ExitStack() as open_files:
        if not _is_index(source):
            yield _in_file(source, open_files)
            return
        shards = _shards_by_tensor(source)
        contents = {shard: _in_file(shard, open_files) for shard in sorted(set(shards.values()))}
        for name, shard in shards.items():
            if name not in contents[shard]:
                raise CheckpointError(
                    f"'{source}' says that '{name}' is in '{shard.name}', which has no such tensor. "
                    "The index and the shards may be of different versions: fetch them all again."
                )
        yield {name: contents[shard][name] for name, shard in shards.items()}


def attribute_under(path: str | bytes | os.PathLike[str], under: str, name: str) -> Any:
    """A plain attribute of the first module that has it, at or under a path. None in another's file."""
    source = file.as_path(_located(path))
    if _is_index(_located(path)):
        return None
    with file.as_corrupt(source), file.opened_plain(source) as handle:
        if not file.is_ours(handle):
            return None
        reader = file.Reader(source, handle)
        for record in reader.architecture["nodes"]:
            is_under = not under or f"{record['path']}/".startswith(f"{under}/")
            if is_under and name in record.get("attributes", ()):
                return Decoder(reader, Resolver([], ()), False, None).plain(record["attributes"][name])
    return None


def _in_file(path: Path, open_files: contextlib.ExitStack) -> dict[str, LazyArray]:
    """The tensors of one file. A layerseq checkpoint is checked, and its random streams are left out."""
    path = file.as_path(path)

    def read(array: LazyArray) -> Array:
        with file.as_corrupt(path):
            return array.read()

    with file.as_corrupt(path):
        handle = open_files.enter_context(file.opened_plain(path))
        if file.is_ours(handle):
            arrays = _checkpoint_arrays(file.Reader(path, handle))
        else:
            arrays = _ForeignFile(path, handle).arrays()
    return {name: array._replace(read=functools.partial(read, array)) for name, array in arrays.items()}


class _ForeignFile:
    """A safetensors file that another program wrote."""

    def __init__(self, path: Path, handle: file.Handle):
        self._path = path
        self._handle = handle

    def arrays(self) -> dict[str, LazyArray]:
        arrays = {}
        for name in self._handle.offset_keys():
            header = self._handle.get_slice(name)
            shape, kind = tuple(header.get_shape()), header.get_dtype()
            # The kinds that are not listed are floats of under 8 bits. They are refused only if they are
            # read.
            dtype = jnp.dtype(_DTYPES.get(kind, "float32"))
            arrays[name] = LazyArray(shape, dtype, functools.partial(self._read, name, shape, kind))
        return arrays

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


def _checkpoint_arrays(reader: file.Reader) -> dict[str, LazyArray]:
    """The arrays that a layerseq checkpoint's architecture lists, apart from keys and sown values."""

    def read(entry: JsonObject) -> np.ndarray:
        return tensors.from_tensor({**entry, "kind": "numpy"}, reader.tensor(entry["tensor"]), None)

    records = [record for record in reader.architecture["nodes"] if record["class"] not in _NO_WEIGHTS]
    arrays = {}
    for entry in _array_entries([reader.architecture["root"], *records]):
        if entry["kind"] == "key":
            continue
        dtype = jnp.dtype(tensors.parse_dtype(entry["dtype"]))
        arrays[entry["tensor"]] = LazyArray(tuple(entry["shape"]), dtype, functools.partial(read, entry))
    return arrays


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


def _located(path: str | bytes | os.PathLike[str]) -> Path:
    """The file at `path`, or the one file of weights or index in that folder.

    Links are not resolved: in Hugging Face's cache, only the link has the file's name and lies by the shards.
    """
    file.as_path(path)  # Only for its checks, since it resolves links.
    given = Path(os.fsdecode(path)).expanduser().absolute()
    if not given.is_dir():
        return given
    found = _sets_of_weights(given)
    if not found:
        raise MissingFileError(
            f"'{given}' is a directory with no file named *.safetensors or *.safetensors.index.json. Pass a "
            "safetensors file, or read another kind with its own library and pass the dict."
        )
    if len(found) > 1:
        names = ", ".join(entry.name for entry in found[:_SHOWN])
        raise BadValueError(
            f"'{given}' has {len(found)} sets of weights, such as {names}. Pass the path of one."
        )
    return found[0]


def _sets_of_weights(folder: Path) -> list[Path]:
    """The files and indices that each give a whole model. Of like ones, that which `from_pretrained` reads.

    It prefers the plain one to a variant such as fp16, and a file to an index, which may be an older one.
    """
    names = {path.name for path in folder.glob("[!.]*.safetensors*")}
    sets: dict[str, str] = {}  # by the name that each has, or would have, as a single file
    shards: set[str] = set()
    for index in filter(None, map(_INDEX.fullmatch, names)):
        shards.update(filter(_SHARD.fullmatch, names))
        single = f"{index['stem']}{index['variant'] or ''}.safetensors"
        if single not in names:
            sets[single] = index.string
            shards.update(shard.name for shard in _shards_by_tensor(folder / index.string).values())
    sets |= {name: name for name in names - shards if name.endswith(".safetensors")}

    def has_plain_twin(single: str) -> bool:
        plain = _VARIANT.sub("", single)
        return plain != single and plain in sets

    return sorted(folder / name for single, name in sets.items() if not has_plain_twin(single))


def _is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _shards_by_tensor(index: Path) -> dict[str, Path]:
    """The file of each tensor that an index lists."""
    contents = _parsed(index)
    names = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(
            f"'{index}' is no index of shards: it has no \"weight_map\" from each tensor's name to its file. "
            "Pass the folder, or its model.safetensors.index.json."
        )
    shards = {name: _beside(index, name) for name in set(names.values())}
    return {tensor: shards[name] for tensor, name in names.items()}


def _parsed(index: Path) -> object:
    if not index.is_file():
        raise MissingFileError(f"there is no index of shards at '{index}'.")
    if index.stat().st_size > file.MOST_HEADER_BYTES:
        raise CheckpointError(
            f"'{index}' is too large for an index; the limit is {file.MOST_HEADER_BYTES:,} bytes."
        )
    try:
        return json.loads(index.read_bytes())
    except OSError as error:
        raise StorageError(f"could not read '{index}': {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"'{index}' is no index of shards: it is not valid JSON ({error}).") from error


def _beside(index: Path, name: str) -> Path:
    relative = PurePosixPath(name.replace("\\", "/"))
    shard = index.parent / relative
    if ".." in relative.parts or not shard.is_relative_to(index.parent):
        raise CheckpointError(f"'{index}' names the shard '{name}', which lies outside its folder.")
    if not os.path.isfile(shard):
        raise MissingFileError(
            f"'{index}' names the shard '{name}', which is not there. Fetch or copy it too."
        )
    return shard
