"""Replaces a file by way of a hidden draft, and removes the drafts that killed saves left.

A draft is a folder with a lock file beside it. The lock is taken before the folder is made, and it ends with
its process. So a draft whose lock can be had is abandoned.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".layerseq-draft-"
_OURS = re.compile(rf"({re.escape(_PREFIX)}[0-9a-f]{{32}})(\.lock)?")


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, which is removed after the block."""
    _remove_abandoned(parent)
    folder = parent / f"{_PREFIX}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, folder)
        # Some network file systems have no locks. There, nobody can take a draft for abandoned either.
        with contextlib.suppress(OSError):
            stack.enter_context(_locked(folder, wait=True))
        folder.mkdir()
        yield folder


def _remove_abandoned(parent: Path) -> None:
    matches = (_OURS.fullmatch(entry.name) for entry in parent.glob(f"{_PREFIX}*"))
    for name in {match[1] for match in matches if match}:
        # A lock that is taken raises `filelock.Timeout`, which is an `OSError`.
        with contextlib.suppress(OSError), _locked(parent / name, wait=False):
            _remove(parent / name)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    import filelock  # It takes 80 ms to import.

    with filelock.FileLock(_lock_file(folder), blocking=wait):
        yield


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        _lock_file(folder).unlink()


def flush_file(path: Path) -> None:
    """Returns when the contents of a file are on the disk."""
    with path.open("r+b") as file:  # Windows flushes only what is open for writing.
        os.fsync(file.fileno())


def flush_folder(path: Path) -> None:
    """Returns when the names in a folder are on the disk."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
