"""Brings the architecture of an old file to the current format.

A step edits the JSON in place, from one format to the next. It reads no tensor and finds no class. The JSON
may be hostile: whatever a step raises becomes a `CheckpointError`, but it must not allocate by a number
that it finds there.

What an old file does not tell is marked as unknown, and the code that reads it decides what to do:

- a class's entry in `assigned` is null, and so are `validated`, `given`, `sketches`, `identity`, `run` and
  `total` in a `progress`, and a stopper's `monitor`;
- an optimizer's `model` is `UNKNOWN`;
- an opaque entry ends in `INCOMPLETE` if its fingerprint may lack words.

What needs a tensor or a live object is left to its reader. `optimizers.py` makes a missing
`accumulate/weight` or `ema/updates`, in any format. `training/run/` reads format 2's `given` and
a stopper's `values`, and format 3's `sketches`. `OptimizerState.catch_up` finds format 1's `updates` in
Optax's step counts.

For a new format, append a step to `_STEPS`.
"""

import collections
from collections.abc import Callable, Iterator

from layerseq.checkpoint.tensors import Json, JsonObject

UNKNOWN = ["unknown"]
INCOMPLETE = "incomplete"


def _from_1_to_2(architecture: JsonObject) -> None:
    architecture["assigned"] = {name: None for name in architecture["names"] if ":" in name}
    for entry in _tagged_entries(architecture):
        # Under Python 3.11, a fingerprint left out comprehensions as well as inner functions.
        if entry[0] == "opaque":
            entry.append(INCOMPLETE)
    for record in architecture["nodes"]:
        if "optimizer" in record:
            _add_optimizer_fields(record["optimizer"])
            _count_for_each_parameter(record["optimizer"])
    _add_progress_fields(architecture["root"])


def _from_2_to_3(architecture: JsonObject) -> None:
    for record in architecture["nodes"]:
        if "optimizer" in record:
            record["optimizer"]["bookmark"] = [0, 0]
    for progress in _progress_entries(architecture["root"], _FORMAT_2_KEYS):
        _add_run_fields(progress)


def _from_3_to_4(architecture: JsonObject) -> None:
    architecture["slots"] = False
    for record in architecture["nodes"]:
        if "optimizer" in record:
            record["optimizer"]["own_steps"] = False
    root = architecture["root"]
    members = _progress_entries(root, _FORMAT_3_KEYS)
    if members:
        _extend(_items(root)["order"], {"last_batch": "short"})
    for progress in members:
        _, keys, _ = progress
        keys[keys.index("identity")] = "sketches"  # They were made in another way.
        _extend(progress, {"identity": None, "run": None, "earlier_steps": 0})


# The first step takes format 1, the second format 2, and so on.
_STEPS: tuple[Callable[[JsonObject], None], ...] = (_from_1_to_2, _from_2_to_3, _from_3_to_4)
FORMAT = len(_STEPS) + 1
READABLE = range(1, FORMAT + 1)


def to_current(architecture: JsonObject, number: int) -> None:
    """Turns an architecture of format `number` into one of the current format, in place."""
    for step in _STEPS[number - 1 :]:
        step(architecture)


def _tagged_entries(architecture: JsonObject) -> Iterator[list[Json]]:
    """Every value that has a tag. It follows the grammar, since a list of strings can look like one."""
    pending = [architecture["root"]]
    for record in architecture["nodes"]:
        if "value" in record:
            pending.append(record["value"])
            pending.extend(record["metadata"].values())
        elif "optimizer" in record:
            pending.append(record["optimizer"]["wrt"])
        else:
            pending.extend(record["attributes"].values())
            if "layers" in record:
                pending.extend(record["layers"])
    while pending:
        entry = pending.pop()
        if isinstance(entry, list):
            pending.extend(_values_in(entry))
            yield entry


def _values_in(entry: list[Json]) -> list[Json]:
    tag, *parts = entry
    if tag == "array":
        return []
    values = []
    if tag in ("bare", "partial", "pytree_partial"):
        function = parts.pop(0)
        values.append(function)
    for part in parts:
        if isinstance(part, list):
            values.extend(part)
        elif isinstance(part, dict):
            values.extend(part.values())
    return values


# From format 1 to 2: optimizers.

# The Optax states that had one step count for all parameters: the count's name, and the other fields.
_SHARED_COUNTS = (
    ("t", {"m", "v", "n", "g"}),  # Adan
    ("count_m2", {"count", "m1", "m2", "nu"}),  # AdEMAMix
    ("t", {"m", "n"}),  # simplified AdEMAMix
)


def _add_optimizer_fields(optimizer: JsonObject) -> None:
    added: JsonObject = {
        "ema": None,
        "master": False,
        "counters": {},
        "wide": False,
        "reordered": False,
        "updates": 0,
        "model": UNKNOWN,
        "variables": None,
    }
    for name, value in added.items():
        optimizer.setdefault(name, value)


def _count_for_each_parameter(optimizer: JsonObject) -> None:
    """Replaces a step count that all parameters shared by one for each parameter of that Optax state."""
    # By the slot of an Optax state: those of its fields that are kept for each parameter, and the parameters.
    fields: dict[str, set[str]] = collections.defaultdict(set)
    owners: dict[str, dict[str, None]] = collections.defaultdict(dict)
    entries = {}
    for slot, owner, entry in optimizer["state"]:
        entries[slot, owner] = entry
        if owner is not None:
            holder, _, field = slot.rpartition("/")
            fields[holder].add(field)
            owners[holder][owner] = None

    state: list[Json] = []
    for (slot, owner), entry in entries.items():
        holder, _, field = slot.rpartition("/")
        if owner is None and (field, fields[holder]) in _SHARED_COUNTS:
            # All get the very same entry, so that its tensor is read once.
            state.extend([slot, path, entry] for path in owners[holder])
        else:
            state.append([slot, owner, entry])
    optimizer["state"] = state


# From format 1 to 2: the file of `fit`.


def _add_progress_fields(root: Json) -> None:
    members = _progress_entries(root, _FORMAT_1_KEYS)
    most_epochs = max((_items(progress)["epochs"] for progress in members), default=0)
    for progress in members:
        saved = _items(progress)
        _, losses = _items(saved["history"])["loss"]
        steps = losses["shape"][0]
        added = {
            "position": ["list", [0, steps]],  # Files were written only between epochs.
            "skipped": ["list", []],
            "validated": None,
            "stopped": saved["epochs"] < most_epochs,  # Each member counted its own epochs.
            "stopping": ["list", []],
            "given": None,
        }
        _extend(progress, added)


# From format 2 to 3: the file of `fit`.


def _add_run_fields(progress: Json) -> None:
    saved = _items(progress)
    _, (_, done) = saved["position"]
    added = {
        "origin": ["list", [0, 0, 0]],  # Every run began at the first batch.
        "paused_at": done,  # Files were written only at the end of a pause.
        "total": None,
        "finished": False,
        "identity": None,
        "states": ["list", []],
        "last": None,
    }
    _extend(progress, added)
    _, stoppers = saved["stopping"]
    for stopper in stoppers:
        _extend(stopper, {"monitor": None, "mode": None, "state": None})


# Saved dicts.

_FORMAT_1_KEYS = ["epochs", "history", "error"]
_FORMAT_2_KEYS = [*_FORMAT_1_KEYS, "position", "skipped", "validated", "stopped", "stopping", "given"]
_FORMAT_3_KEYS = [*_FORMAT_2_KEYS, "origin", "paused_at", "total", "finished", "identity", "states", "last"]
_OPTIONAL_KEYS = {"given", "logged"}


def _extend(entry: Json, added: JsonObject) -> None:
    _, keys, values = entry
    keys.extend(added.keys())
    values.extend(added.values())


def _progress_entries(root: Json, keys: list[str]) -> list[Json]:
    """The `progress` of each member, if `fit` wrote the file. A user's dict with like keys is left alone."""
    match root:
        case ["dict", ["order", "model", "optimizer", "progress"], [_, _, _, progress]]:
            found = [progress]
        case ["dict", ["order", "members"], [_, ["list", members]]]:
            found = [_items(member).get("progress") for member in members]
        case _:
            return []
    return [progress for progress in found if _is_progress(progress, keys)]


def _is_progress(entry: Json, keys: list[str]) -> bool:
    saved = _items(entry)
    match saved:
        case {"epochs": int(), "history": history} if saved.keys() ^ set(keys) <= _OPTIONAL_KEYS:
            match _items(history):
                case {"loss": ["array", {"shape": [int(), *_]}]}:
                    return True
    return False


def _items(entry: Json) -> JsonObject:
    """What a saved dict has under its string keys. Any other value has nothing."""
    match entry:
        case ["dict", list(keys), list(values)]:
            return {key: value for key, value in zip(keys, values, strict=True) if isinstance(key, str)}
    return {}
