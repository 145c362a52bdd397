"""Checks that a file's architecture is that of an existing object, and pairs their parts.

`load(into=)` must not put weights into a model that computes something else. The target is described as if it
were being saved, and the two descriptions are walked side by side, so an error can name the first path at
which they differ.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from layerseq import paths
from layerseq.autodiff.structure import FROZEN
from layerseq.checkpoint.encode import MAPPINGS, Description, has_inner_code
from layerseq.checkpoint.flax_versions import may_be_bare
from layerseq.checkpoint.optimizers import options_of, signature_of
from layerseq.checkpoint.tensors import Json, JsonObject, Shaped
from layerseq.checkpoint.upgrade import INCOMPLETE
from layerseq.containers.modes import MODE_FLAGS
from layerseq.errors import StructureError
from layerseq.paths import Node

# These are state, like weights: they are loaded, not compared.
RESTORED = (*MODE_FLAGS, "_serials", "_issued")
# These change speed and memory, never results: the target keeps its own.
_KEPT = ("pack", "remat")

ADVICE = (
    " Load into the architecture that was saved, load without into=, or take only the weights with "
    'ls.assign(model, path), or from a file of fit with ls.assign(model, path, under="model").'
)

Compare = Callable[[Json, Json, str], None]  # of the saved entry, the target's, and their path


def tag_of(entry: Json) -> str | None:
    """The tag of a compound entry."""
    return entry[0] if isinstance(entry, list) and entry else None


def holds(entry: Json, *tags: str) -> bool:
    """Whether an entry with one of these tags occurs in `entry`."""
    if isinstance(entry, dict):
        return any(holds(item, *tags) for item in entry.values())
    if not isinstance(entry, list):
        return False
    return (len(entry) > 1 and entry[0] in tags) or any(holds(item, *tags) for item in entry)


class Pairing:
    """For each node, name, array and opaque entry of a file, its counterpart in the target."""

    def __init__(self, architecture: JsonObject, target: Description):
        self._saved_records: list[JsonObject] = architecture["nodes"]
        self._target_records: list[JsonObject] = target.architecture["nodes"]
        self._target = target
        self.nodes: dict[int, int] = {}  # a record's number in the file -> its number in the target
        self.names: dict[str, Any] = {}  # a name in the file -> the target's class or function
        self.arrays: dict[str, Shaped] = {}  # a tensor's name in the file -> the target's array
        self.opaque: dict[int, Any] = {}  # the id of an opaque entry in the file -> the target's object
        self._taken: set[int] = set()
        self._pending: list[int] = []
        self._top(architecture["root"], target.architecture["root"], "")
        for number in self._pending:  # The list grows as it is read.
            self._record(number)
        # Last, so that a wrong model is reported by its layer and not by its optimizer.
        for number, other in self.nodes.items():
            record = self._target_records[other]
            if "optimizer" in record:
                self._optimizer(self._saved_records[number]["optimizer"], record["optimizer"], record["path"])

    def _fail(self, path: str, saved: str, target: str) -> NoReturn:
        place = f"at '{path}'" if path else "at the top level"
        raise StructureError(f"{place}, the file has {saved}, but the target has {target}.{ADVICE}")

    def _differ(self, path: str, saved: Json, target: Json) -> NoReturn:
        self._fail(path, _show(saved, self._saved_records), _show(target, self._target_records))

    def _top(self, saved: Json, target: Json, path: str) -> None:
        """Outside any module, a plain value is a placeholder for whatever the file has there."""
        if holds(target, "node", "array", "opaque") or holds(saved, "node"):
            self._value(saved, target, path, self._top)

    def _state(self, saved: Json, target: Json, path: str) -> None:
        """In a Variable, a number is state, and may have become a 0-d array."""
        are_scalars = _is_scalar(saved) and _is_scalar(target)
        are_arrays = tag_of(saved) == tag_of(target) == "array"
        if are_arrays or not are_scalars:
            self._value(saved, target, path, self._state)

    def _bare(self, saved: Json, target: Json, path: str) -> None:
        """Where Flax's versions differ, a Variable matches a bare array."""
        if tag_of(saved) == "node" and tag_of(target) == "array":
            saved = self._saved_records[saved[1]]["value"]
        elif tag_of(saved) == "array" and tag_of(target) == "node":
            target = self._target_records[target[1]]["value"]
        self._value(saved, target, path, self._bare)

    def _value(self, saved: Json, target: Json, path: str, inner: Compare | None = None) -> None:
        """Compares two entries exactly, and the values in them by `inner` if there is one."""
        if inner is None:
            inner = self._value
        tag = tag_of(saved)
        if tag != tag_of(target):
            self._differ(path, saved, target)
        if tag is None:
            if type(saved) is not type(target) or saved != target:  # By value alone, True equals 1.
                self._differ(path, saved, target)
        elif tag == "node":
            self._pair(saved[1], target[1], path)
        elif tag == "array":
            self._array(saved, target, path)
        elif tag in MAPPINGS:
            self._fields(_by_key(saved), _by_key(target), path, inner)
        elif tag in ("bare", "partial", "pytree_partial"):
            self._value(saved[1], target[1], path)
            self._parts(saved[2:], target[2:], path, inner)
        elif tag in ("name", "enum", "namedtuple", "initializer", "object"):
            self._name(saved[1], target[1], path)
            self._parts(saved[2:], target[2:], path, inner)
        elif tag == "opaque":
            self._opaque(saved, target, path, inner)
        else:
            self._builtin(saved, target, path, inner)

    def _array(self, saved: list[Json], target: list[Json], path: str) -> None:
        found, wanted = saved[1], target[1]
        if found["shape"] != wanted["shape"] or found["dtype"] != wanted["dtype"]:
            self._differ(path, saved, target)
        self.arrays[found["tensor"]] = self._target.arrays[wanted["tensor"]]

    def _opaque(self, saved: list[Json], target: list[Json], path: str, inner: Compare) -> None:
        code = self._target.opaque[id(target)]
        _, fingerprint, children, *marks = saved
        _, wanted, target_children = target
        if INCOMPLETE in marks and has_inner_code(code):
            is_same = set(fingerprint.split()) <= set(wanted.split())
        else:
            is_same = fingerprint == wanted
        if not is_same:
            self._differ(path, saved, target)
        self._parts([children], [target_children], path, inner)
        self.opaque[id(saved)] = code

    def _builtin(self, saved: list[Json], target: list[Json], path: str, inner: Compare) -> None:
        """A number, a dtype, a sequence or the like. If it differs outside its items, it is shown whole."""
        for saved_part, target_part in zip(saved, target, strict=True):
            if not isinstance(saved_part, list) and repr(saved_part) != repr(target_part):
                self._differ(path, saved, target)
        self._parts(saved[1:], target[1:], path, inner)

    def _parts(self, saved: list[Json], target: list[Json], path: str, inner: Compare) -> None:
        for a, b in zip(saved, target, strict=True):
            if isinstance(a, dict):
                self._fields(a, b, path, inner)
            elif isinstance(a, list):
                if len(a) != len(b):
                    self._fail(path, f"{len(a)} items", str(len(b)))
                self._fields(dict(enumerate(a)), dict(enumerate(b)), path, inner)
            elif repr(a) != repr(b):
                self._fail(path, repr(a), repr(b))

    def _fields(self, saved: dict[Any, Json], target: dict[Any, Json], path: str, inner: Compare) -> None:
        for name in {**saved, **target}:
            self._field(name, saved, target, path, inner)

    def _field(
        self, name: Json, saved: dict[Any, Json], target: dict[Any, Json], path: str, inner: Compare
    ) -> None:
        where = f"{path}/{name}".lstrip("/")
        if name not in saved or name not in target:
            self._differ(where, saved.get(name, ["missing"]), target.get(name, ["missing"]))
        inner(saved[name], target[name], where)

    def _name(self, saved: str, target: str, path: str) -> None:
        item = self._target.named[target]
        if _short(saved) != _short(target) or (":" in saved) != (":" in target):
            self._fail(path, _short(saved), _short(target))
        self.names[saved] = item

    def _pair(self, saved: int, target: int, path: str) -> None:
        """Pairs two nodes. Each has only one partner, or else the two sides share weights differently."""
        if saved not in self.nodes and target not in self._taken:
            self.nodes[saved] = target
            self._taken.add(target)
            self._pending.append(saved)
        elif self.nodes.get(saved) != target:
            self._fail(path, "one tie of weights", "another")

    def _record(self, number: int) -> None:
        other = self.nodes[number]
        saved = self._saved_records[number]
        target = self._target_records[other]
        path = target["path"]
        self._name(saved["class"], target["class"], path)
        if "value" in target:
            self._variable(saved, target, path)
        elif "attributes" in target:
            self._module(self._target.nodes[other], saved, target, path)

    def _variable(self, saved: JsonObject, target: JsonObject, path: str) -> None:
        self._state(saved["value"], target["value"], path)
        self._fields(_fixed_metadata(saved), _fixed_metadata(target), f"{path}/metadata", self._value)

    def _module(self, node: Node, saved: JsonObject, target: JsonObject, path: str) -> None:
        may_differ = set(RESTORED)
        if isinstance(node, paths.Container):
            self._layers(node, saved["layers"], target["layers"], path)
            may_differ.update(_KEPT)
        for name in {**saved["attributes"], **target["attributes"]}:
            if name == paths.COLUMNS:  # It goes with the weights, and either side may lack it.
                continue
            compare: Compare = self._value
            if name in may_differ:
                compare = _accept
            elif may_be_bare(node, name):
                compare = self._bare
            self._field(name, saved["attributes"], target["attributes"], path, compare)

    def _layers(self, container: paths.Container, saved: list[Json], target: list[Json], path: str) -> None:
        if len(saved) != len(target):
            self._fail(path, f"{len(saved)} layers", str(len(target)))
        labels = paths.labels_of(container)
        saved_layers = dict(zip(labels, saved, strict=True))
        target_layers = dict(zip(labels, target, strict=True))
        self._fields(saved_layers, target_layers, path, self._value)

    def _optimizer(self, saved: JsonObject, target: JsonObject, path: str) -> None:
        wanted = vars(options_of(target))
        for option, value in vars(options_of(saved)).items():
            if value != wanted[option] and option != "master":  # That is loaded, not compared.
                self._fail(path, f"an optimizer with {option}={value!r}", f"{option}={wanted[option]!r}")
        # The containers' serial numbers, which record edits, are loaded and not compared.
        saved_signature = signature_of({**saved, "serials": {}})
        target_signature = signature_of({**target, "serials": {}})
        mismatch = saved_signature.mismatch(target_signature, "the saved optimizer", "the target")
        if mismatch:
            raise StructureError(mismatch)


def _accept(saved: Json, target: Json, path: str) -> None:
    """The comparison for an attribute that both must have, with any value."""


def _fixed_metadata(record: JsonObject) -> JsonObject:
    """A Variable's metadata without the frozen flag, which is loaded."""
    return {name: entry for name, entry in record["metadata"].items() if name != FROZEN}


def _by_key(entry: list[Json]) -> dict[Json, Json]:
    _, keys, items = entry
    found = {}
    for key, item in zip(keys, items, strict=True):
        if isinstance(key, list):  # A compound key, which cannot be hashed.
            key = repr(key)
        found[key] = item
    return found


def _is_scalar(entry: Json) -> bool:
    tag = tag_of(entry)
    if tag == "array":
        return not entry[1]["shape"]
    return type(entry) in (int, bool) or tag in ("float", "complex")


def _short(name: str) -> str:
    """A name without its module or enclosing function, which differ from one program to the next."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]


def _show(entry: Json, records: list[JsonObject]) -> str:
    match entry:
        case ["missing"]:
            return "nothing"
        case ["node", number]:
            return _short(records[number]["class"])
        case ["array", description]:
            return f"{description['dtype']} of shape {tuple(description['shape'])}"
        case ["bare", inner]:
            return _show(inner, records)
        case ["name" | "opaque" | "object", name, *_]:
            return _short(name)
        case ["float", number]:
            return repr(number)
        case [tag, *_]:
            return f"a {tag}"
    return repr(entry)
