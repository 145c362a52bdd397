"""Saves arrays that are spread over several processes, of which none can write them whole.

They go through Orbax, into a folder beside the file. Each save has a folder with a new random tag, so the old
file keeps its arrays until it has been replaced.
"""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.checkpoint.drafts import flush_file, flush_folder
from layerseq.checkpoint.tensors import JsonObject
from layerseq.errors import CheckpointError

_TAG = re.compile("[0-9a-f]{16}")


def _folder(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.name}.shards-{tag}")


def wait_for_all(name: str) -> None:
    """Returns when every process has got here."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"layerseq {name}")


def write(path: Path, arrays: dict[str, jax.Array]) -> JsonObject:
    """Saves `arrays` to a new folder, and returns the record that finds them again."""
    import orbax.checkpoint as ocp  # Slow to import, and seldom needed.

    noise = np.random.default_rng().integers(256, size=8, dtype=np.uint8)
    tag = np.asarray(multihost_utils.broadcast_one_to_all(noise), np.uint8).tobytes().hex()
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(_folder(path, tag), {str(i): array for i, array in enumerate(arrays.values())})
    _flush(_folder(path, tag))
    wait_for_all("flushed")
    return {"tag": tag, "tensors": list(arrays)}


def _flush(folder: Path) -> None:
    for entry in folder.rglob("*"):
        if entry.is_dir():
            flush_folder(entry)
        else:
            flush_file(entry)
    flush_folder(folder)
    flush_folder(folder.parent)


def read(path: Path, record: JsonObject) -> dict[str, np.ndarray]:
    """The arrays of a record, whole, so that they suit any number of devices."""
    import orbax.checkpoint as ocp

    if not _TAG.fullmatch(record["tag"]):
        raise ValueError("the name of the shard folder is not one that layerseq writes")
    folder = _folder(path, record["tag"])
    if not folder.is_dir():
        raise CheckpointError(
            f"'{path}' keeps its sharded arrays in '{folder}', which is missing. Copy both."
        )
    wanted = {str(i): ocp.RestoreArgs(restore_type=np.ndarray) for i in range(len(record["tensors"]))}
    # Each process reads by itself, so none waits for the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=None, active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        arrays = checkpointer.restore(folder, args=ocp.args.PyTreeRestore(restore_args=wanted))
    return {name: arrays[str(i)] for i, name in enumerate(record["tensors"])}


def remove_old(path: Path, record: JsonObject | None) -> None:
    """Deletes the shard folders of earlier saves to `path`."""
    prefix = _folder(path, "").name
    current = record["tag"] if record else None
    for entry in path.parent.iterdir():
        tag = entry.name.removeprefix(prefix)
        if entry.name.startswith(prefix) and _TAG.fullmatch(tag) and tag != current:
            shutil.rmtree(entry, ignore_errors=True)
