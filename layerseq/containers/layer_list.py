"""The list behaviour that all containers share.

Every edit ends in `_commit`, after all its checks, so one that fails leaves the container as it was.
"""

import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

from flax import nnx

from layerseq import paths
from layerseq.containers import locations
from layerseq.containers.display import list_repr
from layerseq.containers.keywords import Router
from layerseq.errors import BadIndexError, BadKeyError, BadTypeError, BadValueError, UsageError
from layerseq.paths import Layer, unwrapped
from layerseq.upstream import pickling
from layerseq.upstream.packages import is_torch_module
from layerseq.upstream.traces import is_tracing, trace_id

pickling.register()

# Containers built inside a transform, which may be edited there: nothing outside misses the edit.
_BUILT_IN_TRACE: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# For each container, how many were built before it. A copy that Flax or a file has made has no entry.
_BIRTHS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_births = itertools.count()


def is_built_after(container: object, other: object) -> bool:
    """Whether both are containers that were built, and the first later."""
    are_lists = isinstance(container, LayerList) and isinstance(other, LayerList)
    return are_lists and _BIRTHS.get(container, -1) > _BIRTHS.get(other, math.inf)


def stored(layer: object, place: str) -> Any:
    """`layer` in the form in which a module can hold it, or an error that names `place`."""
    if isinstance(layer, type):
        raise BadTypeError(f"{place} is the class {layer.__name__}. Pass an instance: {layer.__name__}(...).")
    if is_torch_module(layer):
        raise BadTypeError(f"{place} is PyTorch's {type(layer).__name__}. Port it with ls.from_torch first.")
    if not callable(layer):
        raise BadTypeError(
            f"{place} is not callable: got {type(layer).__name__}. A layer is an NNX module or a function."
        )
    if isinstance(layer, nnx.Pytree) or nnx.has_data(layer):
        return layer
    return paths.Bare(layer)


def require_settable(location: locations.Location, value: Any, path: str) -> None:
    """Raises unless `value` is the kind of thing that may lie at a path."""
    if isinstance(location.value, nnx.Variable):
        if not isinstance(value, nnx.Variable):
            raise BadTypeError(
                f"'{path}' is a Variable, got {type(value).__name__}. To set its array, use ls.assign."
            )
    elif location.is_layer_of_container or not isinstance(value, nnx.Module):
        stored(value, f"the layer for '{path}'")


class _NoLayers:
    """Tells code that was written for `nnx.Sequential` what to write. A subclass may still set the name."""

    def __get__(self, container: object, cls: type) -> NoReturn:
        raise AttributeError(
            f"a {cls.__name__} has no attribute 'layers', because it is itself the list. Write model[i], "
            "len(model), model.append(layer) or `for layer in model`."
        )


class LayerList(paths.Container, Router, MutableSequence[Any]):
    """An editable list of layers, some of which may have names."""

    if not TYPE_CHECKING:
        layers = _NoLayers()

    def __init__(self, *layers: Any):
        if len(layers) == 1 and _is_collection(layers[0]):
            names, items = _parse(layers[0])
        else:
            names, items = _parse(layers)
        _check_names(names)
        wrapped = [stored(layer, f"the layer at position {i}") for i, layer in enumerate(items)]
        self._layers = nnx.data(wrapped)
        self._names = tuple(names)
        # Each layer that is put in gets a new serial number, by which tangents and optimizers notice edits.
        self._serials = tuple(range(len(items)))
        self._issued = len(items)
        _BIRTHS[self] = next(_births)
        if is_tracing():
            _BUILT_IN_TRACE[self] = trace_id()

    def _empty(self) -> Any:
        """An empty container with the same settings, for slices and sums."""
        raise NotImplementedError

    def _receivers(self) -> list[Any]:
        return paths.layers_of(self)

    @property
    def names(self) -> tuple[str | None, ...]:
        """The name at each position, or None where it has none."""
        return self._names

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(paths.layers_of(self))

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return locations.find(self, item) is not None
        return item in paths.layers_of(self)

    @overload
    def __getitem__(self, key: int | str) -> Any: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return self._like(self._names[key], paths.layers_of(self)[key])
        if isinstance(key, str):
            return self._location(key).value
        return unwrapped(self._layers[self._position(key)])

    def __setitem__(self, key: int | str | slice, value: Any) -> None:
        if isinstance(key, str):
            location = self._location(key)
            require_settable(location, value, key)
            location.set(value)
        elif isinstance(key, slice):
            self._set_slice(key, value)
        else:
            position = self._position(key)
            self._splice(slice(position, position + 1), [self._names[position]], [value])

    def _set_slice(self, key: slice, value: object) -> None:
        if not isinstance(value, Iterable):
            raise BadTypeError(f"a slice takes an iterable of layers, got {type(value).__name__}.")
        names, layers = _parse(value)
        kept = self._names[key]
        if key.step not in (None, 1) and len(kept) != len(layers):
            raise BadValueError(f"an extended slice of {len(kept)} layers cannot take {len(layers)}.")
        if not isinstance(value, Mapping):  # A name belongs to its position.
            names = _names_for(len(layers), kept)
        self._splice(key, names, layers)

    def __delitem__(self, key: int | str | slice) -> None:
        if isinstance(key, str):
            self._location(key).delete()
            return
        if not isinstance(key, slice):
            position = self._position(key)
            key = slice(position, position + 1)
        columns = list(self._layers), list(self._names), list(self._serials)
        for column in columns:
            del column[key]
        self._commit(*columns, self._issued)

    def insert(self, index: int | str, value: Layer, *, name: str | None = None) -> None:
        """Puts a layer before another.

        Args:
            index: A position or a name.
            value: The layer.
            name: A name for it, which is unique in the container, has no `/` and is not a number.

        Raises:
            BadTypeError: If `value` is not callable.
            BadValueError: If the name cannot be used.
        """
        position = self._position(index) if isinstance(index, str) else _integer(index)
        self._splice(slice(position, position), [name], [value])

    def append(self, value: Layer, *, name: str | None = None) -> None:
        """Puts a layer at the end.

        Args:
            value: The layer.
            name: A name for it, as for `insert`.
        """
        self.insert(len(self), value, name=name)

    def extend(self, values: Iterable[Layer] | Mapping[str, Layer]) -> None:
        """Puts layers at the end.

        Args:
            values: The layers. They keep their names if they come in a dict or a container.
        """
        self._splice(slice(len(self), None), *_parse(values))

    def pop(self, index: int | str = -1) -> Any:
        """Removes a layer, and returns it.

        Args:
            index: A position, a name or a path.

        Raises:
            BadIndexError: If the position is out of range.
            BadKeyError: If the name or the path is unknown.
        """
        layer = self[index]
        del self[index]
        return layer

    def copy(self) -> Self:
        """A new container with the same layers, which it shares."""
        return self[:]

    def reverse(self) -> None:
        """Reverses the layers. Names stay with their positions."""
        self[:] = paths.layers_of(self)[::-1]

    def clear(self) -> None:
        """Removes every layer."""
        del self[:]

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The first position of a layer, or the position with a name.

        Args:
            value: A layer or a name.
            start: Where to begin the search.
            stop: Where to end it.

        Raises:
            BadValueError: If it is not there.
        """
        items = self._names if isinstance(value, str) else paths.layers_of(self)
        try:
            return items.index(value, start, len(self) if stop is None else stop)
        except ValueError:
            shown = repr(value) if isinstance(value, str) else f"this {paths.name_of(value)}"
            raise BadValueError(f"{shown} is not in the {paths.name_of(self)}.") from None

    def __add__(self, other: Iterable[Layer]) -> Self:
        if not isinstance(other, Iterable):
            return NotImplemented
        names, layers = _parse(other)
        return self._like([*self._names, *names], [*self, *layers])

    def __radd__(self, other: Iterable[Layer]) -> Self:
        if not isinstance(other, Iterable):
            return NotImplemented
        return self[:0] + other + self

    def __mul__(self, count: int) -> Self:
        if not hasattr(count, "__index__"):
            return NotImplemented
        layers = list(self) * count
        return self._like(_names_for(len(layers), self._names), layers)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        self[:] = list(self) * count
        return self

    def __repr__(self) -> str:
        return list_repr(self)

    __str__ = __repr__

    def _like(self, names: Iterable[str | None], layers: list[Any]) -> Any:
        made = self._empty()
        made._splice(slice(None), list(names), layers)
        return made

    def _location(self, path: str) -> locations.Location:
        if "/" not in path and locations.find(self, path) is None:
            self._position(path)  # It raises, with an error that lists the names.
        return locations.at(self, path)

    def _position(self, key: Any) -> int:
        if isinstance(key, str):
            if key not in self._names:
                known = [name for name in self._names if name is not None]
                raise BadKeyError(
                    f"no layer is named '{key}'; the names are {known}."
                    f"{paths.suggestion(key, map(str, paths.labels_of(self)))} "
                    "To add one, use append(layer, name=...)."
                )
            return self._names.index(key)
        index = _integer(key)
        if not -len(self) <= index < len(self):
            raise BadIndexError(f"position {index} is out of range for {len(self)} layers.")
        return index % len(self)

    def _splice(self, where: slice, new_names: list[str | None], new: list[Any]) -> None:
        """Puts `new` in place of a slice. A layer that stays at its position keeps its serial number."""
        start, _, step = where.indices(len(self))
        wrapped = [stored(layer, f"the layer at position {start + i * step}") for i, layer in enumerate(new)]
        layers, names, serials = list(self._layers), list(self._names), list(self._serials)
        old, old_serials = layers[where], serials[where]
        issued = self._issued
        new_serials = []
        for i, layer in enumerate(new):
            if i < len(old) and unwrapped(old[i]) is layer:
                new_serials.append(old_serials[i])
            else:
                new_serials.append(issued)
                issued += 1
        layers[where] = wrapped
        names[where] = new_names
        serials[where] = new_serials
        if any(name is not None for name in new_names):
            _check_names(names)
        self._commit(layers, names, serials, issued)

    def _commit(self, layers: list[Any], names: list[Any], serials: list[int], issued: int) -> None:
        if is_tracing() and _BUILT_IN_TRACE.get(self) != trace_id():
            raise UsageError(
                f"a {paths.name_of(self)} cannot be edited inside jit, grad or another transform, "
                "which may drop the edit. Edit it between calls, or edit a slice: model[:]."
            )
        # One update, past Flax's checks of every item, which would make n appends cost n squared.
        vars(self).update(_layers=layers, _names=tuple(names), _serials=tuple(serials), _issued=issued)


def _is_collection(value: object) -> bool:
    """Whether a lone argument holds the layers. A container can be called, so it is itself a layer."""
    if isinstance(value, nnx.List | nnx.Dict):
        return True
    return isinstance(value, Iterable) and not callable(value) and not isinstance(value, str)


def _parse(layers: Any) -> tuple[list[str | None], list[Any]]:
    if isinstance(layers, LayerList):
        return list(layers.names), list(layers)
    if isinstance(layers, Mapping):
        return list(layers), list(layers.values())
    if isinstance(layers, set | frozenset):
        raise BadTypeError("a set has no order. Pass the layers in a list.")
    items = list(layers)
    return [None] * len(items), items


def _names_for(count: int, names: Sequence[str | None]) -> list[str | None]:
    """`names`, cut to `count` positions, or filled up with None."""
    missing = max(count - len(names), 0)
    return [*names[:count], *[None] * missing]


def _integer(key: Any) -> int:
    try:
        return operator.index(key)
    except TypeError:
        raise BadTypeError(
            f"layers are indexed by int, name or slice, got {type(key).__name__}. "
            "To choose a layer by a traced index, use ls.Switch."
        ) from None


def _check_names(names: list[Any]) -> None:
    given = [name for name in names if name is not None]
    for name in given:
        if not isinstance(name, str):
            raise BadTypeError(f"a layer's name must be a string, got {name!r}.")
        if not name or "/" in name or name.isdecimal():
            raise BadValueError(f"{name!r} cannot stand in a path: a name has no '/' and is not a number.")
    for name, count in Counter(given).most_common(1):
        if count > 1:
            raise BadValueError(f"two layers would be named '{name}'. Names must be unique in a container.")
