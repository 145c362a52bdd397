"""Matches the columns of data frames by name, since a model knows them only by position.

What a live model was trained on is kept here, outside the model: its traces, its state and its file do not
show it, and it is forgotten when the model dies.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from layerseq.arrays import PyTree
from layerseq.errors import BadValueError
from layerseq.training.data.conversion import labels_of

Labels = tuple[Hashable, ...]
FramePath = tuple[Hashable, ...]  # the positions and keys that lead to a frame in a batch

# By the model's id, since a module may define `==`.
_TRAINED_ON: dict[int, dict[FramePath, Labels]] = {}

_BY_POSITION = "To go by position instead, pass frame.to_numpy()."


class Columns:
    """The order of the columns for one call on some models."""

    def __init__(self, models: Iterable[object] = ()):
        self._earlier = [_TRAINED_ON[id(model)] for model in models if id(model) in _TRAINED_ON]
        self._learnt: dict[FramePath, Labels] = {}  # from this call's training data
        self._seen: dict[FramePath, Labels] = {}  # from its other data, where nothing else decides
        # Reads a training batch, if none has been read: validation data may be opened before the first.
        self.look_at_training: Callable[[], object] | None = None

    def matched(self, batch: PyTree, name: str, trains: bool) -> PyTree:
        """The arguments in a batch, with the columns of each frame in the order that the models know."""
        if trains:
            self.look_at_training = None

        def match(frame: Any, labels: Labels, place: FramePath) -> Any:
            wanted = self._order(labels, place, name, trains)
            if wanted == labels:
                return frame
            if hasattr(frame, "iloc"):
                return frame.iloc[:, [labels.index(label) for label in wanted]]
            return frame.select(list(wanted))

        return _map_frames(match, batch, (0,) if isinstance(batch, Mapping) else ())

    @property
    def has_frames(self) -> bool:
        """Whether it has met any."""
        return bool(self._learnt or self._seen)

    def remember(self, model: object) -> None:
        """Notes that a model has taken a step on the training data."""
        if not self._learnt:
            return
        if id(model) not in _TRAINED_ON:
            weakref.finalize(model, _TRAINED_ON.pop, id(model), None)
        _TRAINED_ON[id(model)] = dict(self._learnt)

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


def _map_frames(function: Callable[[Any, Labels, FramePath], Any], node: Any, place: FramePath) -> Any:
    """`node` with each frame replaced. A container in which nothing changes stays the same object."""
    children: dict[Any, Any]
    if isinstance(node, Mapping):
        children = dict(node)
    elif isinstance(node, tuple | list):
        if place and isinstance(node, list) and node and isinstance(node[0], int | float | str):
            return node  # A column of values, which may be long.
        children = dict(enumerate(node))
    else:
        labels = labels_of(node)
        return node if labels is None else function(node, labels, place)
    mapped = {key: _map_frames(function, child, (*place, key)) for key, child in children.items()}
    if all(mapped[key] is child for key, child in children.items()):
        return node
    if isinstance(node, Mapping):
        return mapped
    if hasattr(node, "_make"):  # A named tuple.
        return node._make(mapped.values())
    return type(node)(mapped.values())
