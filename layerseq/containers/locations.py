"""Reads, sets and deletes what lies at a path, through containers, attributes, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flax import nnx

from layerseq import paths
from layerseq.errors import BadKeyError, BadTypeError
from layerseq.paths import Label, Node
from layerseq.upstream.flax import BOOKKEEPING, DATA_FLAGS, flags_of


class Location(NamedTuple):
    """A place in `holder`, which itself lies in `above`. For a container's layer, `label` is its position."""

    holder: Node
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
        return self._replace(holder=found.value if found else self.holder, above=above)

    def set(self, value: Any) -> None:
        """Puts a layer or a Variable here."""
        holder = self.holder
        if self.is_layer_of_container or isinstance(holder, list | dict):
            holder[self.label] = value
        elif isinstance(holder, paths.Container) and self.label == "merge":
            holder.merge = value  # type: ignore[attr-defined]
        elif isinstance(holder, nnx.Pytree):
            is_data = paths.is_node(value) or (nnx.has_data(value) and (callable(value) or self._is_data()))
            setattr(holder, str(self.label), nnx.data(value) if is_data else nnx.static(value))
        else:
            self._replace_holder(with_child(holder, self.label, value))

    def delete(self) -> None:
        """Removes what is here. Later items of a list move up."""
        holder = self.holder
        if self.is_layer_of_container or isinstance(holder, list | dict):
            del holder[self.label]
        elif isinstance(holder, nnx.List) or type(holder) is tuple:  # Flax's own `del` loses items.
            self._replace_holder(type(holder)([item for i, item in enumerate(holder) if i != self.label]))
        elif isinstance(holder, paths.Container) and self.label == "merge":
            self.set(None)
        elif isinstance(holder, nnx.Pytree):
            delattr(holder, str(self.label))
        else:
            raise BadTypeError(
                f"'{self.label}' is a field of a {type(holder).__name__}, and cannot be deleted."
            )

    def _is_data(self) -> bool:
        return dict(flags_of(vars(self.holder)[DATA_FLAGS])).get(str(self.label), True)

    def _replace_holder(self, holder: Node) -> None:
        assert self.above is not None
        self.above.set(holder)

    def restorer(self) -> Callable[[], None]:
        """A function that undoes any `set` or `delete` of this location."""
        holder = self.holder
        if isinstance(holder, list):
            return lambda old=list(holder): holder.__setitem__(slice(None), old)  # type: ignore[misc]
        if isinstance(holder, dict | nnx.Pytree):
            contents = holder if isinstance(holder, dict) else vars(holder)
            return lambda old=dict(contents): contents.update(old)  # type: ignore[misc]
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
        position = (
            holder._names.index(part) if part in holder._names else int(part) if part.isdecimal() else -1
        )
        if 0 <= position < len(holder._layers):
            return Location(holder, position, paths.unwrapped(holder._layers[position]), above)
    if isinstance(holder, nnx.Pytree):
        value = vars(holder).get(part)
        is_shown = part not in BOOKKEEPING and not (isinstance(holder, paths.Container) and part[:1] == "_")
        if is_shown and not isinstance(value, int | float | str | None):
            return Location(holder, int(part) if isinstance(holder, nnx.List) else part, value, above)
        return None
    found = [] if isinstance(holder, nnx.Variable) else paths.children(holder)
    return next((Location(holder, label, value, above) for label, value in found if str(label) == part), None)


def find(root: Node, path: str) -> Location | None:
    """The location at a path, or None."""
    location = None
    for part in path.split("/"):
        if (location := child(root if location is None else location.value, part, location)) is None:
            return None
    return location


def at(root: Node, path: str) -> Location:
    """The location at a path, or an error that suggests the nearest."""
    if not isinstance(path, str):
        raise BadTypeError(f"a path is a string such as 'body/0', got {path!r}.")
    if (location := find(root, path)) is None:
        raise BadKeyError(f"the model has nothing at '{path}'.{paths.suggestion(path, known_paths(root))}")
    return location


def known_paths(root: Node) -> Iterator[str]:
    """The paths of the modules, Variables and functions under `root`."""
    for parts, node in paths.walk(root):
        labels = paths.labels_of(node) if isinstance(node, paths.Container) else []
        yield from filter(None, (paths.join(parts), *(paths.join((*parts, label)) for label in labels)))
