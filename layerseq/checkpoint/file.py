"""Writes and opens the safetensors file.

A save that is killed must leave the old file whole, and a damaged file must never load as wrong weights. So
a file is replaced in one step, and the architecture and each tensor have a checksum, which safetensors
itself lacks.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from layerseq.arrays import Array
from layerseq.checkpoint import shards, upgrade
from layerseq.checkpoint.drafts import draft_folder, flush_file, flush_folder
from layerseq.checkpoint.tensors import JsonObject, as_bytes
from layerseq.checkpoint.upgrade import FORMAT
from layerseq.errors import (
    BadTypeError,
    BadValueError,
    CheckpointError,
    LayerseqError,
    MissingFileError,
    StorageError,
)

Handle = safetensors.safe_open
MOST_HEADER_BYTES = 100_000_000
MOST_NESTING = 100
_STARTS_OF_TORCH_SAVE = (b"PK\x03\x04", b"\x80\x02")  # a zip archive, and its older pickle
_VERSION, _ARCHITECTURE, _CHECKSUM = "layerseq_format", "layerseq_architecture", "layerseq_checksum"
_NOTE = "layerseq_note"


def as_path(path: object) -> Path:
    """An absolute path, with `~` and links resolved."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise BadTypeError(f"the path comes first and is a str or a Path; got {type(path).__name__}.")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fsdecode(path)):
        raise BadValueError(
            f"'{text}' is a URL, and layerseq reads and writes only local files. Copy the file."
        )
    return Path(text).expanduser().resolve()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _crc(tensor: np.ndarray) -> int:
    return zlib.crc32(as_bytes(tensor).data, zlib.crc32(f"{tensor.dtype.name}{list(tensor.shape)}".encode()))


def _crcs(tensors: list[np.ndarray]) -> list[int]:
    try:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(_crc, tensors))
    except RuntimeError:  # In `atexit`, Python starts no more threads.
        return list(map(_crc, tensors))


def require_writable(path: Path) -> None:
    """Makes the folder of `path`, and raises unless a save to it can work."""
    try:
        if path.exists() and not path.is_file():
            raise OSError(
                f"it is {'a directory' if path.is_dir() else 'a pipe or a device'}, not a regular file"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise StorageError(f"cannot save to '{path}': {error}.") from error


def write(path: Path, architecture: JsonObject, tensors: dict[str, Array]) -> None:
    """Replaces `path` in one step, or leaves it as it was."""
    # A tensor that is still a JAX array lies on several processes, and cannot go into one file.
    spread = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, jax.Array)}
    local = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, np.ndarray)}
    require_writable(path)
    try:
        record = shards.write(path, spread) if spread else None
        if jax.process_index() == 0:
            checksums = dict(zip(local, _crcs(list(local.values())), strict=True))
            text = json.dumps({**architecture, "crc32": checksums, "shards": record}, separators=(",", ":"))
            _replace(path, local, {_VERSION: str(FORMAT), _ARCHITECTURE: text, _CHECKSUM: _digest(text)})
            shards.remove_old(path, record)
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(
            f"could not save '{path}': {error}. Any earlier file there is untouched."
        ) from error
    shards.wait_for_all("saved")


def _replace(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with draft_folder(path.parent) as folder:
        draft = folder / "draft"
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # safetensors would make it private.
        safetensors.numpy.save_file(tensors, draft, metadata)
        flush_file(draft)  # Or a power cut could leave the new name on a file without its contents.
        with contextlib.suppress(OSError):  # Some mounts, such as those of Windows drives, have no modes.
            draft.chmod(mode & 0o777)
        draft.replace(path)
        flush_folder(path.parent)


def checksum_of(path: Path) -> str | None:
    """What tells the checkpoint at `path` from any other; None if there is no file."""
    if not path.exists():
        return None
    return _metadata_of(path).get(_CHECKSUM, "")


def note_of(path: Path) -> str:
    """What `add_note` has written, or an empty string."""
    return _metadata_of(path).get(_NOTE, "")


def add_note(path: Path, note: str) -> None:
    """Puts a sentence beside the contents of a checkpoint, until it is next saved."""
    with opened_plain(path) as handle:
        tensors = {name: handle.get_tensor(name) for name in handle.keys()}  # noqa: SIM118
    _replace(path, tensors, _metadata_of(path) | {_NOTE: note})


def _metadata_of(path: Path) -> dict[str, str]:
    with opened_plain(path) as handle:
        return handle.metadata() or {}


def is_ours(handle: Handle) -> bool:
    """Whether an open safetensors file claims to be a layerseq checkpoint."""
    return not (handle.metadata() or {}).keys().isdisjoint((_VERSION, _ARCHITECTURE, _CHECKSUM))


class Reader:
    """An open checkpoint whose architecture has passed its checksum, and is in the current format."""

    def __init__(self, path: Path, handle: Handle):
        self.path, self._handle = path, handle
        metadata = handle.metadata() or {}
        if not is_ours(handle):
            raise CheckpointError(
                f"'{path}' is a safetensors file, but not a layerseq checkpoint: it has no architecture. "
                "Take its weights with ls.assign(model, path), or read it with the safetensors library."
            )
        version = metadata.get(_VERSION, "")
        if version.isdecimal() and len(version) < 10 and int(version) > FORMAT:
            raise CheckpointError(
                f"'{path}' has format {version}, newer than this layerseq's format {FORMAT}. "
                "Upgrade layerseq."
            )
        text = metadata.get(_ARCHITECTURE, "")
        if version not in map(str, upgrade.READABLE) or metadata.get(_CHECKSUM) != _digest(text):
            raise CheckpointError(f"'{path}' is corrupt: its architecture does not match its checksum.")
        self.architecture: JsonObject = json.loads(text)
        upgrade.to_current(self.architecture, int(version))
        self._read: set[str] = set()
        if set(handle.keys()) != self.architecture["crc32"].keys():
            raise CheckpointError(f"'{path}' is corrupt: it has other tensors than its checksum covers.")
        self._shards: dict[str, np.ndarray] | None = None

    def tensor(self, name: str) -> np.ndarray:
        """One tensor, checked."""
        if name in self._read:  # A small file must not be able to ask for much memory.
            raise ValueError(f"it uses the tensor '{name}' twice")
        self._read.add(name)
        if name not in self.architecture["crc32"]:
            if self._shards is None:
                self._shards = shards.read(self.path, self.architecture["shards"])
            return self._shards.pop(name)
        tensor = self._handle.get_tensor(name)
        if _crc(tensor) != self.architecture["crc32"][name]:
            raise CheckpointError(
                f"'{self.path}' is corrupt: the tensor '{name}' does not match its checksum."
            )
        return tensor


@contextlib.contextmanager
def as_corrupt(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with the contents of a file into a `CheckpointError`."""
    try:
        yield
    except (LayerseqError, MemoryError, Warning, jax.errors.JaxRuntimeError):
        raise
    except RecursionError:
        raise CheckpointError(f"'{path}' nests values more than {MOST_NESTING} deep, the limit.") from None
    except Exception as error:  # The JSON may hold anything, so the code that reads it may fail in any way.
        raise CheckpointError(f"'{path}' cannot be loaded, and may be corrupt: {error!r}.") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Reader]:
    """A reader for the checkpoint at `path`."""
    with as_corrupt(path), opened_plain(path) as handle:
        yield Reader(path, handle)


@contextlib.contextmanager
def opened_plain(path: Path) -> Iterator[Handle]:
    """The handle of any safetensors file."""
    if path.is_fifo():
        raise StorageError(f"could not read '{path}': it is a pipe, not a regular file.")
    try:
        with path.open("rb") as file:
            start, size = file.read(9), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise MissingFileError(f"there is no checkpoint at '{path}'.") from None
    except OSError as error:
        raise StorageError(f"could not read '{path}': {error.strerror}.") from error
    header = int.from_bytes(start[:8], "little")
    if len(start) == 9 and start[8:] != b"{":
        raise CheckpointError(_not_safetensors(path, start))
    if header > MOST_HEADER_BYTES:
        raise CheckpointError(
            f"'{path}' is corrupt or too large: its header has {header:,} bytes; "
            f"the limit is {MOST_HEADER_BYTES:,}."
        )
    if size < 9 or size < 8 + header:
        raise CheckpointError(f"'{path}' is truncated: it ends inside its header, after {size:,} bytes.")
    try:
        handle = safetensors.safe_open(path, "np", backend="pread")
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"'{path}' is corrupt, or is truncated, or has bytes added ({error})."
        ) from error
    with handle:
        yield handle


def _not_safetensors(path: Path, start: bytes) -> str:
    if start.startswith(_STARTS_OF_TORCH_SAVE):
        return (
            f"'{path}' is not a layerseq checkpoint: it is no safetensors file, but an archive or a pickle. "
            "If PyTorch wrote it, read it with torch.load(path, weights_only=True), and give the result to "
            'ls.assign with layout="torch".'
        )
    return f"'{path}' is not a layerseq checkpoint, or is corrupt: it is no safetensors file."
