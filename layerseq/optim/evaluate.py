"""Runs a `MergedUpdate`: each vertex once, over the stacked rows of its owners."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerseq.optim.flags import Flags
from layerseq.optim.merging import MergedUpdate, Output, Select, Vertex
from layerseq.upstream.jaxprs import Equation, bind, draws_from_one_key, matches

# For each fold: how to reduce an axis, how to join two results, and what an absent term counts as.
_FOLDS: dict[
    str, tuple[Callable[..., jax.Array], Callable[..., jax.Array], Callable[[np.dtype], ArrayLike]]
] = {
    "add": (jnp.sum, jnp.add, lambda dtype: 0),
    "mul": (jnp.prod, jnp.multiply, lambda dtype: 1),
    "max": (jnp.max, jnp.maximum, lambda dtype: _extreme(dtype, -1)),
    "min": (jnp.min, jnp.minimum, lambda dtype: _extreme(dtype, 1)),
    "and": (jnp.bitwise_and.reduce, jnp.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "or": (jnp.bitwise_or.reduce, jnp.bitwise_or, lambda dtype: 0),
}


def _extreme(dtype: np.dtype, sign: int) -> float:
    if jnp.issubdtype(dtype, jnp.inexact):
        return sign * np.inf
    if sign > 0:
        return jnp.iinfo(dtype).max
    return jnp.iinfo(dtype).min


class Evaluation:
    """The arrays of the vertices. One with several owners has a leading axis, in owner order."""

    def __init__(
        self, merged: MergedUpdate, wanted: Sequence[Output], active: Callable[[Sequence[int]], Flags]
    ):
        self._active = active
        self._arrays: dict[Vertex, list[jax.Array]] = {}
        self._rows: dict[Vertex, dict[int | None, int]] = {}
        inputs_of = _needed_inputs(merged, wanted)
        for vertex in merged.vertices:
            if vertex in inputs_of:
                self._rows[vertex] = {owner: row for row, owner in enumerate(sorted(vertex.owners))}
                self._arrays[vertex] = self._run(vertex, inputs_of[vertex])

    def one(self, value: Output) -> jax.Array:
        """The array of one value."""
        if value.owner is None:
            return self._whole(value)
        return self._take(value, [value.owner])

    def many(self, values: Sequence[Output]) -> jax.Array:
        """The arrays of several values, stacked."""
        places = _by_source(values)
        pieces = [self._stacked([values[i] for i in positions]) for positions in places]
        if len(pieces) == 1:
            return pieces[0]
        return jnp.concatenate(pieces)[np.argsort(np.concatenate(places))]

    def _whole(self, value: Output) -> jax.Array:
        return self._arrays[value.vertex][value.number]

    def _take(self, value: Output, owners: Sequence[int | None]) -> jax.Array:
        """The rows of these owners; for one owner, without a leading axis."""
        array, rows = self._whole(value), self._rows[value.vertex]
        picked = [rows[owner] for owner in owners]
        if picked == list(range(len(rows))):
            return array
        if len(rows) == 1:
            return jax.lax.broadcast(array, (len(picked),))
        if len(picked) == 1:
            return array[picked[0]]
        if picked == list(range(picked[0], picked[-1] + 1)):
            return array[picked[0] : picked[-1] + 1]
        return array[np.array(picked)]

    def _stacked(self, values: Sequence[Output]) -> jax.Array:
        """Values of one output of one vertex, with a leading axis."""
        if values[0].owner is None or len(values) == 1:
            return jax.lax.broadcast(self.one(values[0]), (len(values),))
        return self._take(values[0], [value.owner for value in values])

    def _run(self, vertex: Vertex, inputs: list[Output]) -> list[jax.Array]:
        operation = vertex.operation
        if isinstance(operation, str):  # A fold.
            return [self._fold(operation, inputs)]
        if not isinstance(operation, Equation | Select):  # An input.
            return [operation]

        def apply(*arrays: jax.Array) -> list[jax.Array]:
            if isinstance(operation, Select):
                return [jax.lax.select_n(*arrays)]
            return bind(operation, arrays)

        if len(vertex.owners) <= 1:
            return apply(*map(self.one, inputs))
        owners = sorted(vertex.owners)
        arrays = []
        axes: list[int | None] = []
        for value in inputs:
            if value.owner is None:
                arrays.append(self._whole(value))
                axes.append(None)
            else:
                arrays.append(self._take(value, owners))
                axes.append(0)
        if isinstance(operation, Equation) and matches(operation, draws_from_one_key):
            # Under `vmap`, it would draw all rows from the first row's key.
            return _row_by_row(apply, axes, arrays)
        return jax.vmap(apply, axes)(*arrays)

    def _fold(self, name: str, terms: list[Output]) -> jax.Array:
        reduce, join, absent = _FOLDS[name]
        results = []
        for positions in _by_source(terms):
            values = sorted((terms[i] for i in positions), key=lambda value: value.owner or 0)
            array = self._stacked(values)
            if values[0].owner is not None and values[0].vertex.stateful:
                active = self._active([value.owner for value in values if value.owner is not None])
                if active is not True:
                    array = jnp.where(active, array, jnp.asarray(absent(array.dtype), array.dtype))
            results.append(reduce(array, axis=0).astype(array.dtype))
        return functools.reduce(join, results)


def _needed_inputs(merged: MergedUpdate, wanted: Sequence[Output]) -> dict[Vertex, list[Output]]:
    """The inputs of each vertex that a wanted value or an effect needs. Those of a fold are all its terms."""
    needed = {value.vertex for value in wanted}
    inputs_of = {}
    for vertex in reversed(merged.vertices):
        has_effects = isinstance(vertex.operation, Equation) and vertex.operation.effects
        if vertex not in needed and not has_effects:
            continue
        inputs = list(vertex.inputs)
        if vertex.kind == "fold":
            inputs = [value for term in _terms(vertex) for value in merged.each(term)]
        inputs_of[vertex] = inputs
        needed.update(value.vertex for value in inputs)
    return inputs_of


def _row_by_row(
    function: Callable[..., list[jax.Array]], axes: Sequence[int | None], arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """What `jax.vmap(function, axes)` stands for, as a loop."""
    stacked = {number: array for number, array in enumerate(arrays) if axes[number] is not None}

    def on_row(row: dict[int, jax.Array]) -> list[jax.Array]:
        arguments = [row.get(number, array) for number, array in enumerate(arrays)]
        return function(*arguments)

    return jax.lax.map(on_row, stacked)


def _by_source(values: Sequence[Output]) -> list[list[int]]:
    """The positions of the values, grouped by the array that holds them."""
    places: dict[tuple[Vertex, int], list[int]] = {}
    for position, value in enumerate(values):
        places.setdefault((value.vertex, value.number), []).append(position)
    return list(places.values())


def _terms(fold: Vertex) -> list[Output]:
    """All that a chain of like folds combines."""
    terms, pending = [], list(fold.inputs)
    while pending:
        value = pending.pop()
        if value.vertex.kind == "fold" and value.vertex.operation == fold.operation:
            pending.extend(value.vertex.inputs)  # The last term comes out first.
        else:
            terms.append(value)
    # The chain began with `start + first term`, which looks like one parameter's value. The start is global.
    first = terms[-1].vertex
    if first.kind == "rows" and isinstance(first.operation, Equation):
        start = first.inputs[0]
        if first.operation.primitive.name == fold.operation and start.owner is None:
            terms[-1:] = [first.inputs[1]._replace(owner=terms[-1].owner), start]
    return terms[::-1]
