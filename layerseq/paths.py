"""Paths: the names of modules and Variables, by attribute and position, joined with `/`.

It also has the bases by which a walk over a model knows layerseq's own objects.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from layerseq.upstream.flax import BOOKKEEPING

Label = str | int
Parts = tuple[Label, ...]
# An NNX module or any other callable.
Layer = Callable[..., Any]
# A module, a Variable, or any other object with an identity.
Node = object
Child = tuple[Label, Any]
Keywords = dict[str, Any]

# The attribute in which a model that was trained on frames keeps the names of their columns.
COLUMNS = "_layerseq_columns"

_NODES = (nnx.Variable, nnx.Pytree)
_PLAIN = frozenset({type(None), bool, int, float, str, type, type(lambda: None)})


@jax.tree_util.register_static
class Bare:
    """A layer that is no module, wrapped so that JAX and Flax do not take it for an array."""

    __slots__ = ("function",)

    def __init__(self, function: Layer):
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bare) and self.function is other.function

    def __hash__(self) -> int:
        return id(self.function)

    def __deepcopy__(self, memo: object) -> "Bare":
        return self


class Container(nnx.Module):
    """The storage of a layer list, which never shows in a path."""

    _layers: list[Any]
    _names: tuple[str | None, ...]
    # One number per position, new whenever it gets another layer. They tell an edit from a copy
    # inside a transform, where identity cannot.
    _serials: tuple[int, ...]
    _issued: int


class Opened(NamedTuple):
    """A pytree's top level."""

    children: list[Any]
    static: object
    build: Callable[[list[Any]], Any]


class OwnPytree:
    """A pytree of ours that shows JAX and Flax another form than it has. It has no paths in it."""

    def _open(self) -> Opened | None:
        """What layerseq sees in its place. With None, that is its attributes, as of a module."""
        return None


class Immutable:
    """The base of layerseq's own descriptions, which never change and have an exact `==`."""


class Private:
    """The base of layerseq's caches, on whose contents no result depends."""


class Unseen(Private):
    """The base of what no traced code reads, so that it does not even matter which object it is."""


def is_node(value: object) -> bool:
    """Whether `value` is a module or a Variable."""
    return issubclass(type(value), _NODES)


def unwrapped(layer: "Layer | Bare") -> Any:
    """A layer as it was given to its container."""
    return layer.function if type(layer) is Bare else layer


def layers_of(container: Container) -> list[Any]:
    """The layers of a container, in order."""
    return list(map(unwrapped, container._layers))


def labels_of(container: Container) -> list[Label]:
    """Each layer's name, or its position where it has none."""
    return [index if name is None else name for index, name in enumerate(container._names)]


def join(parts: Iterable[object]) -> str:
    """The path with these parts."""
    return "/".join(map(str, parts))


def suggestion(path: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the known path which is nearest to `path`."""
    if "." in path:  # as PyTorch writes it
        return f" A path has slashes, as in '{path.replace('.', '/')}'."

    def nearness(other: str) -> tuple[float, int]:
        """Of two that are as near, the one that begins alike lies in the same block."""
        matcher = difflib.SequenceMatcher(None, other, path)
        return matcher.ratio(), sum(ours == theirs for ours, theirs in zip(path, other, strict=False))

    nearest = difflib.get_close_matches(path, list(known), 100, cutoff=0)
    return f" Did you mean '{max(nearest, key=nearness)}'?" if nearest else ""


def name_of(layer: Any) -> str:
    """A layer's function name or class name."""
    if isinstance(layer, nnx.Pytree):
        return type(layer).__name__
    return getattr(getattr(layer, "func", layer), "__name__", type(layer).__name__)


def key_part(key: Any) -> Label:
    """The path part for one of JAX's tree keys."""
    for field in ("key", "name", "idx"):
        if hasattr(key, field):
            part = getattr(key, field)
            return join(part) if isinstance(part, tuple) else part
    return str(key)


def open_pytree(value: Any) -> tuple[list[Child], Any] | None:
    """The labelled children and the treedef of a pytree's top level, or None for a leaf."""
    treedef: Any
    pairs, treedef = jax.tree.flatten_with_path(value, lambda keys, _: bool(keys), is_leaf_takes_path=True)
    if treedef.node_data() is None:
        return None
    return [(key_part(keys[0]), child) for keys, child in pairs], treedef


def children(value: Any) -> list[Child]:
    """The labelled children of a module or a pytree: layers in order, then attributes by name.

    Attributes are sorted because Flax's transforms sort them, and a path must not depend on that.
    """
    if type(value) is dict:  # JAX cannot sort keys of mixed types.
        return _by_label([(key_part(jax.tree_util.DictKey(key)), item) for key, item in value.items()])
    if isinstance(value, OwnPytree):
        return []
    if not isinstance(value, nnx.Pytree):
        opened = open_pytree(value)
        return opened[0] if opened else []
    attributes = {k: v for k, v in vars(value).items() if type(v) not in _PLAIN and k not in BOOKKEEPING}
    layers: list[Child] = []
    if isinstance(value, Container):
        for name in ("_layers", "_names", "_serials"):
            del attributes[name]
        layers = list(zip(labels_of(value), layers_of(value), strict=True))
    named = [
        (int(name) if name.isdecimal() else name, unwrapped(value)) for name, value in attributes.items()
    ]
    return layers + _by_label(named)


def _by_label(pairs: list[Child]) -> list[Child]:
    return sorted(pairs, key=lambda pair: (0, pair[0]) if isinstance(pair[0], int) else (1, str(pair[0])))


class Visit:
    """One object at one path. It is child `number` of the object `above`, which is None for the root."""

    __slots__ = ("above", "number", "parts", "value")

    def __init__(self, parts: Parts, value: Any, above: "Visit | None", number: int):
        self.parts = parts
        self.value = value
        self.above = above
        self.number = number

    def closes_cycle(self) -> bool:
        """Whether the object is also on the way to itself."""
        above = self.above
        while above is not None:
            if above.value is self.value:
                return True
            above = above.above
        return False


def traverse(root: Node, below: Callable[[Visit], Sequence[Child]], *, each_path: bool) -> Iterator[Visit]:
    """`root` and all that `below` leads to, each before its children. No path goes round a cycle.

    A tied object comes at each of its paths with `each_path`, and otherwise under its first alone.
    """
    seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used twice.
    pending = [Visit((), root, None, 0)]
    while pending:
        visit = pending.pop()
        identity = id(visit.value)
        if identity in seen and (not each_path or visit.closes_cycle()):
            continue
        seen[identity] = visit.value
        yield visit
        found = below(visit)
        if not found:
            continue
        number = len(found)
        for label, child in reversed(found):  # The last to be pushed is the next to be visited.
            number -= 1
            pending.append(Visit((*visit.parts, label), child, visit, number))


def walk(root: Node, visit: Callable[[Parts, Any], None] | None = None) -> Iterator[tuple[Parts, Node]]:
    """Every module and Variable under `root`, once, under its first path. `visit` sees all else."""
    for found in traverse(root, _down_to_variables, each_path=False):
        if issubclass(type(found.value), _NODES):
            yield found.parts, found.value
        elif visit:
            visit(found.parts, found.value)


def _down_to_variables(visit: Visit) -> Sequence[Child]:
    if issubclass(type(visit.value), nnx.Variable):
        return ()
    return children(visit.value)


def ids_under(root: Node) -> set[int]:
    """The id of every module and Variable under `root`."""
    return {id(node) for _, node in walk(root)}


def locate(root: Node, node: Node) -> Parts | None:
    """The first path of `node` under `root`, or None."""
    return next((parts for parts, found in walk(root) if found is node), None)


def visits(root: Node) -> Iterator[Visit]:
    """All that is under `root`, down to Variables and arrays, at each of its paths."""
    return traverse(root, _down_to_variables, each_path=True)
