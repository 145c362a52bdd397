"""Matches the columns of data frames by name, since a model knows them only by position.

The names that a model was trained on are an attribute of it, as in scikit-learn. So they go wherever the
model goes: into its copies and its files.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.containers.sequential import Sequential
from layerseq.errors import BadValueError
from layerseq.paths import COLUMNS
from layerseq.training.data.conversion import labels_of

Labels = tuple[str | int, ...]
FramePath = tuple[str | int, ...]  # the positions and keys that lead to an array or a frame in a batch

_BY_POSITION = "To go by position instead, pass frame.to_numpy()."


class Columns:
    """The order of the columns for one call on some models."""

    def __init__(self, models: Iterable[object]):
        self._earlier = [dict(known) for known in map(names_of, models) if known]
        self._learnt: dict[FramePath, Labels] = {}  # from this call's training data
        self._seen: dict[FramePath, Labels] = {}  # from its other data, where nothing else decides
        # Reads a training batch, if none has been read: validation data may be opened before the first.
        self.look_at_training: Callable[[], object] | None = None

    def matched(self, batch: PyTree, name: str, trains: bool) -> PyTree:
        """The arguments in a batch, with the columns of each frame in the order that the models know."""
        if trains:
            self.look_at_training = None

        items = list(_items_in(batch, ()))
        _require_same_index([item for _, item in items], name)
        reordered = {}
        for number, (place, item) in enumerate(items):
            given = labels_of(item)
            # One column has no order. Unless it is the first array, it is a target, under whatever name.
            if given is None or (len(given) == 1 and number > 0):
                continue
            labels = tuple(map(_plain, given))
            wanted = self._order(labels, place, name, trains)
            if wanted != labels:
                positions = list(map(labels.index, wanted))
                reordered[place] = (
                    item.iloc[:, positions] if hasattr(item, "iloc") else item.select(list(wanted))
                )
        return _with_items(batch, reordered, ()) if reordered else batch

    @property
    def has_frames(self) -> bool:
        """Whether it has met any."""
        return bool(self._learnt or self._seen)

    def is_new_to(self, model: object) -> bool:
        """Whether the training data has frames, with other names than the model knows."""
        return bool(self._learnt) and tuple(self._learnt.items()) != names_of(model)

    def teach(self, model: object) -> Callable[[], None]:
        """Gives a model the names in the training data. The function returned takes that back."""
        for place, labels in names_of(model):
            # Any other order was matched. These names came later, with the file of a run that is resumed.
            if labels != self._learnt.get(place) and _is_permutation(labels, self._learnt.get(place, ())):
                raise BadValueError(
                    f"the run in the file takes the columns in the order {list(labels)}. Pass them so."
                )
        before = [(keeper, vars(keeper).get(COLUMNS, ())) for keeper in _keepers_of(model)]
        give_names(model, tuple(self._learnt.items()))
        return functools.partial(_set_names, before)

    def _order(self, labels: Labels, place: FramePath, name: str, trains: bool) -> Labels:
        if trains:
            if place not in self._learnt:
                self._learnt[place] = self._earlier_order(labels, place, name, may_differ=True)
            return _order_in({place: self._learnt[place]}, labels, place, name, may_differ=False)
        if self.look_at_training is not None:
            self.look_at_training()
        if self._learnt:
            wanted = _order_in(self._learnt, labels, place, name, may_differ=False)
        else:
            wanted = self._earlier_order(labels, place, name, may_differ=False)
        first = self._seen.setdefault(place, wanted)
        return _order_in({place: first}, wanted, place, name, may_differ=False)

    def _earlier_order(self, labels: Labels, place: FramePath, name: str, may_differ: bool) -> Labels:
        orders = {_order_in(known, labels, place, name, may_differ) for known in self._earlier}
        if len(orders) > 1:
            raise BadValueError(
                f"the members were trained on the columns {list(labels)} of {name} in different orders, "
                f"and now get the same batches. Fit each by itself. {_BY_POSITION}"
            )
        return next(iter(orders), labels)


Names = tuple[tuple[FramePath, Labels], ...]


def _keepers_of(model: object) -> Iterator[nnx.Pytree]:
    """The modules that have the attribute: the model, and then the layers that its input reaches first.

    So `model[:-1]` and `model + [head]` know the names too. An `nnx.Dict` would take them for an item.
    """
    modules = (node for _, node in paths.walk(model) if isinstance(node, nnx.Pytree))
    keeper = next((module for module in modules if not isinstance(module, Mapping)), None)
    while keeper is not None:
        yield keeper
        layers = keeper if isinstance(keeper, Sequential) else ()
        keeper = next((layer for layer in layers if isinstance(layer, nnx.Pytree)), None)


def names_of(model: object) -> Names:
    """The columns of each frame that a model was last trained on."""
    return next((vars(keeper)[COLUMNS] for keeper in _keepers_of(model) if COLUMNS in vars(keeper)), ())


def input_layer_of(model: object) -> nnx.Pytree | None:
    """The innermost module that is known to get the model's whole input."""
    keepers = list(_keepers_of(model))
    return keepers[-1] if keepers else None


def give_names(model: object, names: Names) -> None:
    """Lets a model know these columns, in place of any others."""
    _set_names((keeper, names) for keeper in _keepers_of(model))


def _set_names(keepers: Iterable[tuple[nnx.Pytree, Names]]) -> None:
    for keeper, names in keepers:
        vars(keeper).pop(COLUMNS, None)
        if names:
            vars(keeper)[COLUMNS] = names


def _plain(label: Hashable) -> str | int:
    """A label or a key in a form that a file can hold."""
    return int(label) if isinstance(label, int | np.integer) else str(label)


def _order_in(
    known: Mapping[FramePath, Labels], labels: Labels, place: FramePath, name: str, may_differ: bool
) -> Labels:
    """The order for a frame's columns. With `may_differ`, they may be new ones, to train on."""
    expected = known.get(place)
    if expected == labels:
        return labels
    if expected is not None and _is_permutation(expected, labels):
        return expected
    # A frame need not have its old place: `predict` takes the model's arguments, and `fit` the loss's.
    if labels in known.values() or _is_unnamed(labels):
        return labels
    orders = {other for other in known.values() if _is_permutation(other, labels)}
    if len(orders) == 1:
        return orders.pop()
    if expected is None:
        expected = next((other for other in known.values() if not set(other).isdisjoint(labels)), None)
    if expected is None or _is_unnamed(expected):
        return labels
    if may_differ and not _moves_a_column(expected, labels):
        return labels
    missing = [label for label in expected if label not in labels]
    unknown = [label for label in labels if label not in expected]
    fault = f"Missing: {missing}. Unknown: {unknown}."
    if not missing and not unknown:
        fault = "A name that occurs twice, in one frame or in several, cannot be matched."
    raise BadValueError(
        f"{name} has a frame with the columns {list(labels)}, where the model takes {list(expected)}. "
        f"{fault} Select or rename the columns. {_BY_POSITION}"
    )


def _is_permutation(a: Labels, b: Labels) -> bool:
    return len(a) == len(b) == len(set(a)) and set(a) == set(b)


def _is_unnamed(labels: Labels) -> bool:
    """Whether these are the labels that pandas gives when it is given none."""
    return labels == tuple(range(len(labels)))


def _moves_a_column(old: Labels, new: Labels) -> bool:
    """Whether a known column would meet the weights of another. Another width takes new weights."""
    if len(old) != len(new):
        return False
    return any(after != before and after in old for before, after in zip(old, new, strict=True))


def _require_same_index(items: list[Any], name: str) -> None:
    """Rows are paired by position. pandas would pair these by their labels, and so otherwise."""
    indexes = [item.index for item in items if hasattr(type(item), "iloc")]
    for one, other in itertools.pairwise(indexes):
        if (
            len(one) == len(other)
            and not one.equals(other)
            and one.isin(other).all()
            and other.isin(one).all()
        ):
            raise BadValueError(
                f"two frames in {name} have the same index labels in another order, and their rows would be "
                "paired by position. Align them, as in y.loc[x.index]. If the positions are right, pass "
                ".to_numpy(), or use reset_index(drop=True)."
            )


def _children(node: Any, place: FramePath) -> dict[Any, Any] | None:
    if isinstance(node, Mapping):
        return dict(node)
    is_column = place and isinstance(node, list) and node and isinstance(node[0], int | float | str)
    if isinstance(node, tuple | list) and not is_column:
        return dict(enumerate(node))
    return None


def _items_in(node: Any, place: FramePath) -> Iterator[tuple[FramePath, Any]]:
    """Each array, frame or other value in a batch."""
    children = _children(node, place)
    if children is None:
        yield place, node
        return
    for key, child in children.items():
        yield from _items_in(child, (*place, _plain(key)))


def _with_items(node: Any, new: Mapping[FramePath, object], place: FramePath) -> Any:
    """`node` with other items at these places. A container in which nothing changes stays the same object."""
    children = _children(node, place)
    if children is None or not any(other[: len(place)] == place for other in new):
        return new.get(place, node)
    mapped = {key: _with_items(child, new, (*place, _plain(key))) for key, child in children.items()}
    if isinstance(node, Mapping):
        return mapped
    if hasattr(node, "_make"):  # A named tuple.
        return node._make(mapped.values())
    return type(node)(mapped.values())
