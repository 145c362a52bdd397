"""The hidden folder that a save writes into first, and the removal of those that killed saves left."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".layerseq-"


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. It is locked while it is in use, and a lock ends with its process."""
    with contextlib.ExitStack() as stack:
        with _locked(parent, wait=True):  # So that nobody sees a new folder before it is locked.
            for old in parent.glob(f"{_PREFIX}*"):
                with _locked(old, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(old, ignore_errors=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent)))
            stack.enter_context(_locked(folder, wait=False))
        yield folder


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Tells whether the lock was had. Windows and some network file systems cannot lock a folder."""
    with contextlib.ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_locked = True
        yield is_locked
