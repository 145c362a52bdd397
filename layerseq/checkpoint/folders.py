"""Finds the weights in a folder, and reads a Hugging Face index of shards."""

import json
import os
from pathlib import Path, PurePosixPath

from layerseq.checkpoint import file
from layerseq.errors import BadValueError, CheckpointError, MissingFileError, StorageError

_SHOWN = 4


def located(path: str | bytes | os.PathLike[str]) -> Path:
    """The file at `path`, or the one file of weights or index in that folder.

    Links stay, because in Hugging Face's cache only the link has the file's name and lies beside the shards.
    """
    file.as_path(path)
    given = Path(os.fsdecode(path)).expanduser().absolute()
    if not given.is_dir():
        return given
    indices = sorted(given.glob("[!.]*.safetensors.index.json"))
    shards = {shard for index in indices for shard in shards_by_tensor(index).values()}
    found = indices + sorted(set(given.glob("[!.]*.safetensors")) - shards)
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


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def shards_by_tensor(index: Path) -> dict[str, Path]:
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
