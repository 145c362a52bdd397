"""A module graph as flat records and leaves: copy it into a transform, and bring its changes out.

graph = Graph(root)                       # outside
copy = graph.blueprint.build(leaves)      # inside, with tracers as the leaves
changes, new = copy.changes(result)       # inside
result = graph.apply(changes, new)        # outside
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq.errors import BadTypeError
from layerseq.graph.encoder import Encoder, Mode
from layerseq.graph.specs import LEAF, Branch, Spec, decode

_VARIABLE_FIELDS = ("value", "metadata")
# The part of Flax's bookkeeping that ties a module to a trace. A copy gets a new one.
_TRACE = next(name for name, value in vars(nnx.Module()).items() if not jax.tree.leaves(value))


class Record(NamedTuple):
    """One module or Variable: its class, and a spec for each of its fields."""

    cls: type
    names: tuple[str, ...]
    specs: tuple[Spec, ...]

    @property
    def is_variable(self) -> bool:
        return self.names is _VARIABLE_FIELDS


class Edit(NamedTuple):
    """A field's new spec, or None if the field was deleted."""

    node: int
    name: str
    spec: Spec


class Changes(NamedTuple):
    """What a function returned, and what it did to a copy. Its leaves travel separately."""

    result: Spec
    result_size: int
    edits: tuple[Edit, ...]
    created: tuple[type, ...]
    # The leaves of the original that the new ones replace; None if anything but arrays changed.
    targets: tuple[int, ...] | None


class Blueprint(NamedTuple):
    """All of a graph but its arrays."""

    root: Spec
    records: tuple[Record, ...]

    def build(self, leaves: Sequence[Any]) -> "Copy":
        """A copy that holds `leaves` and may be changed in the present trace."""
        nodes = _blanks([record.cls for record in self.records])
        supply = iter(leaves)
        root = decode(self.root, supply, nodes)
        for node, record in zip(nodes, self.records, strict=True):
            values = [decode(spec, supply, nodes) for spec in record.specs]
            if record.is_variable:
                node.set_raw_value(values[0])
                _set_metadata(node, values[1])
            else:
                vars(node).update(zip(record.names, values, strict=True))
        return Copy(root, nodes, self, list(leaves))


class Graph:
    """The modules, Variables and arrays reachable from `root`, with ties kept."""

    def __init__(self, root: Any, mode: Mode = Mode.ATTRIBUTE, known: Sequence[Any] = ()):
        encoder = Encoder(known)
        self.nodes, self.leaves, self.watch = encoder.nodes, encoder.leaves, encoder.watch
        root_spec = encoder.encode(root, mode)
        records = []
        # The leaves of node i are leaves[starts[i]:starts[i + 1]]; those of the root come first.
        self.starts = [len(self.leaves)]
        for node in self.nodes:  # Grows as it goes, so depth costs no recursion.
            records.append(_record(node, encoder))
            self.starts.append(len(self.leaves))
        self.blueprint = Blueprint(root_spec, tuple(records))

    def copy(self) -> "Copy":
        """A copy with the same arrays."""
        return self.blueprint.build(self.leaves)

    def places(self) -> list[tuple[int, int] | None]:
        """For each leaf, the id of its node and its number there; None for the root's own leaves."""
        found: list[tuple[int, int] | None] = [None] * self.starts[0]
        for node, start, stop in zip(self.nodes, self.starts, self.starts[1:], strict=False):
            found.extend((id(node), offset) for offset in range(stop - start))
        return found

    def fields(self) -> list[Edit | None]:
        """For each leaf, the field that holds it; None for the root's own leaves."""
        found: list[Edit | None] = [None] * self.starts[0]
        for number, record in enumerate(self.blueprint.records):
            for name, spec in zip(record.names, record.specs, strict=True):
                found.extend([Edit(number, name, spec)] * _size(spec))
        return found

    def apply(self, changes: Changes, leaves: Sequence[Any]) -> Any:
        """Makes the same changes to the original, and returns the function's result."""
        return apply(changes, leaves, self.nodes)

    def as_copy(self) -> "Copy":
        """The graph itself, ready to report what is changed in it from now on."""
        return Copy(None, self.nodes, self.blueprint, self.leaves)


class Copy(NamedTuple):
    """A graph made from a blueprint."""

    root: Any
    nodes: list[Any]
    blueprint: Blueprint
    leaves: list[Any]

    def changes(self, result: Any = None, mode: Mode = Mode.CARRY) -> tuple[Changes, list[Any]]:
        """What has changed since it was built, and the leaves of `result` and of those changes."""
        after = Graph(result, mode, self.nodes)
        leaves = after.leaves[: after.starts[0]]
        edits, same_shape = [], len(after.nodes) == len(self.nodes)
        targets: list[int] = []
        old_fields = _spans(self.blueprint)
        for number, new in enumerate(_spans(after.blueprint)):
            old = next(old_fields, {})
            for name, (spec, span) in new.items():
                old_spec, old_span = old.pop(name, (None, span))
                values = after.leaves[span]
                if spec != old_spec:
                    same_shape = False
                elif all(a is b for a, b in zip(values, self.leaves[old_span], strict=True)):
                    continue
                edits.append(Edit(number, name, spec))
                leaves.extend(values)
                targets.extend(range(old_span.start, old_span.stop))
            edits.extend(Edit(number, name, None) for name in old)
            same_shape &= not old
        created = tuple(map(type, after.nodes[len(self.nodes) :]))
        known = tuple(targets) if same_shape else None
        return Changes(after.blueprint.root, after.starts[0], tuple(edits), created, known), leaves


def apply(changes: Changes, leaves: Sequence[Any], nodes: list[Any]) -> Any:
    """Makes `changes` to `nodes`, and returns the result that came with them."""
    if changes.created:
        nodes = nodes + _blanks(changes.created)
    supply = iter(leaves)
    result = decode(changes.result, supply, nodes)
    write(changes.edits, supply, nodes)
    return result


def write(edits: Sequence[Edit], leaves: Iterator[Any], nodes: Sequence[Any]) -> None:
    """Sets each edited field, taking its arrays from `leaves`."""
    for number, name, spec in edits:
        node = nodes[number]
        if name == "value" and issubclass(type(node), nnx.Variable):
            node.set_raw_value(next(leaves) if spec is LEAF else decode(spec, leaves, nodes))
        elif isinstance(node, nnx.Variable):
            _set_metadata(node, decode(spec, leaves, nodes))
        else:
            setattr(node, _TRACE, getattr(node, _TRACE))  # Lets Flax refuse a write from another trace.
            if spec is None:
                del vars(node)[name]
            else:
                vars(node)[name] = decode(spec, leaves, nodes)


def _record(node: Any, encoder: Encoder) -> Record:
    if isinstance(node, nnx.Pytree):
        attributes = vars(node)
        encoder.watch.dicts.append(attributes)
        # Sorted, as Flax's transforms leave them, except where the order is the meaning.
        order = attributes if isinstance(node, nnx.Dict) else sorted(attributes)
        names = tuple([name for name in order if name != _TRACE])
        return Record(
            type(node), names, tuple([encoder.encode(attributes[n], Mode.ATTRIBUTE) for n in names])
        )
    metadata = node.get_metadata()
    if metadata.get("ref"):
        raise BadTypeError("layerseq cannot trace a Variable made with ref=True. Use a plain Variable.")
    value = encoder.encode(node.get_raw_value(), Mode.ARGUMENT)
    encoder.watch.dict_readers.append(node.get_metadata)
    if value is not LEAF:
        encoder.watch.readers.append(node.get_raw_value)
    items = tuple(sorted(metadata.items()))
    return Record(type(node), _VARIABLE_FIELDS, (value, encoder.encode(items, Mode.CAPTURED)))


def _set_metadata(variable: Any, items: Any) -> None:
    variable.copy_from(type(variable).from_metadata(variable.get_raw_value(), dict(items)))


def _blanks(classes: Sequence[Any]) -> list[Any]:
    trace = vars(nnx.Module())[_TRACE]
    metadata = nnx.Variable(None).get_metadata()
    nodes = []
    for cls in classes:
        if issubclass(cls, nnx.Variable):
            nodes.append(cls.from_metadata(None, metadata))
        else:
            nodes.append(object.__new__(cls))
            vars(nodes[-1])[_TRACE] = trace
    return nodes


def _size(spec: Spec) -> int:
    return sum(_size(child) for child in spec.children) if type(spec) is Branch else int(spec is LEAF)


def _spans(blueprint: Blueprint) -> Iterator[dict[str, tuple[Spec, slice]]]:
    """For each node, the spec of each field and where its leaves lie."""
    stop = _size(blueprint.root)
    for record in blueprint.records:
        spans = {}
        for name, spec in zip(record.names, record.specs, strict=True):
            start, stop = stop, stop + _size(spec)
            spans[name] = spec, slice(start, stop)
        yield spans
