"""Reads, sets and deletes what lies at a path, through containers, attributes, lists and dicts.

Each of these is edited in its own way, and a tuple can only be replaced as a whole. A `Location` hides that
from `model["a/b"]`, `ls.replace` and `ls.assign`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.errors import BadKeyError, BadTypeError
from layerseq.paths import Label, Node
from layerseq.upstream.flax import BOOKKEEPING, DATA_FLAGS, flags_of


class Location(NamedTuple):
    """A place in `holder`, which itself lies in `above`. For a container's layer, `label` is its position."""

    holder: Any  # a module, or a pytree of any class
    label: Label
    value: Any
    above: "Location | None"

    @property
    def is_layer_of_container(self) -> bool:
        return isinstance(self.holder, paths.Container) and isinstance(self.label, int)

    def current(self) -> "Location":
        """This location as it is now. A tuple is replaced when one of its items is set."""
        if self.above is None or isinstance(self.holder, list | dict | nnx.Pytree):
            return self
        above = self.above.current()
        found = child(above.holder, str(above.label))
        if found is None:
            return self._replace(above=above)
        return self._replace(holder=found.value, above=above)

    def set(self, value: Any) -> None:
        """Puts a layer or a Variable here."""
        holder = self.holder
        if self.is_layer_of_container or isinstance(holder, list | dict):
            holder[self.label] = value
        elif self._is_merge():  # Its container checks and wraps it.
            holder.merge = value
        elif isinstance(holder, nnx.Pytree):
            setattr(holder, str(self.label), self._as_attribute(value))
        else:
            self._replace_holder(with_child(holder, self.label, value))

    def delete(self) -> None:
        """Removes what is here. Later items of a list move up."""
        holder = self.holder
        if self.is_layer_of_container or isinstance(holder, list | dict):
            del holder[self.label]
        elif isinstance(holder, nnx.List) or type(holder) is tuple:  # Flax's own `del` loses items.
            kept = [item for position, item in enumerate(holder) if position != self.label]
            self._replace_holder(type(holder)(kept))
        elif self._is_merge():
            self.set(None)
        elif isinstance(holder, nnx.Pytree):
            delattr(holder, str(self.label))
        else:
            raise BadTypeError(
                f"'{self.label}' is a field of a {type(holder).__name__}, and cannot be deleted."
            )

    def _is_merge(self) -> bool:
        return isinstance(self.holder, paths.Container) and self.label == "merge"

    def _as_attribute(self, value: Any) -> Any:
        """`value`, marked as data or as static. Unmarked, Flax would treat it like the value before it."""
        if paths.is_node(value):
            return nnx.data(value)
        if nnx.has_data(value) and (callable(value) or self._is_data()):
            return nnx.data(value)
        return nnx.static(value)

    def _is_data(self) -> bool:
        flags = dict(flags_of(vars(self.holder)[DATA_FLAGS]))
        return flags.get(str(self.label), True)

    def _replace_holder(self, holder: Node) -> None:
        assert self.above is not None
        self.above.set(holder)

    def restorer(self) -> Callable[[], None]:
        """A function that undoes any `set` or `delete` of this location."""
        holder = self.holder
        if isinstance(holder, list):
            return functools.partial(holder.__setitem__, slice(None), list(holder))
        if isinstance(holder, dict):
            return functools.partial(holder.update, dict(holder))
        if isinstance(holder, nnx.Pytree):
            return functools.partial(vars(holder).update, dict(vars(holder)))
        # Any other holder is not changed, but replaced in its own.
        assert self.above is not None
        return self.above.restorer()


def with_child(holder: Node, label: Label, value: Any) -> Any:
    """A copy of a list, a dict, a tuple or another pytree, with one child replaced."""
    if type(holder) is dict:
        return {key: value if key == label else item for key, item in holder.items()}
    opened = paths.open_pytree(holder)
    assert opened is not None
    pairs, treedef = opened
    return treedef.unflatten([value if found == label else item for found, item in pairs])


def child(holder: Node, part: str, above: Location | None = None) -> Location | None:
    """The location of `holder` that one part of a path names, or None."""
    if isinstance(holder, paths.Container):
        position = _position_of(holder, part)
        if position is not None:
            return Location(holder, position, paths.unwrapped(holder._layers[position]), above)
    if isinstance(holder, nnx.Pytree):
        return _attribute(holder, part, above)
    if isinstance(holder, nnx.Variable):
        return None
    for label, value in paths.children(holder):
        if str(label) == part:
            return Location(holder, label, value, above)
    return None


def _position_of(container: paths.Container, part: str) -> int | None:
    if part in container._names:
        return container._names.index(part)
    if part.isdecimal() and int(part) < len(container._layers):
        return int(part)
    return None


def _attribute(module: nnx.Pytree, name: str, above: Location | None) -> Location | None:
    is_storage = isinstance(module, paths.Container) and name.startswith("_")
    if is_storage or name in BOOKKEEPING:
        return None
    value = vars(module).get(name)
    if isinstance(value, int | float | str | None):  # It is a setting, or is not there.
        return None
    if isinstance(module, nnx.List):  # Flax keeps its items in attributes named by their positions.
        return Location(module, int(name), value, above)
    return Location(module, name, value, above)


def find(root: Node, path: str) -> Location | None:
    """The location at a path, or None."""
    holder = root
    location = None
    for part in path.split("/"):
        location = child(holder, part, location)
        if location is None:
            return None
        holder = location.value
    return location


def at(root: Node, path: str) -> Location:
    """The location at a path, or an error that suggests the nearest."""
    if not isinstance(path, str):
        raise BadTypeError(f"a path is a string such as 'body/0', got {path!r}.")
    location = find(root, path)
    if location is None:
        raise BadKeyError(f"the model has nothing at '{path}'.{paths.suggestion(path, known_paths(root))}")
    return location


def known_paths(root: Node) -> Iterator[str]:
    """The paths of the modules, Variables and functions under `root`."""
    for parts, node in paths.walk(root):
        path = paths.join(parts)
        if path:
            yield path
        if isinstance(node, paths.Container):  # The walk leaves out functions.
            for label in paths.labels_of(node):
                yield paths.join((*parts, label))
