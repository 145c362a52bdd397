"""Runs a `MergedUpdate`: each vertex once, over the stacked rows of its owners."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerseq.optim.masks import Mask
from layerseq.optim.program import MergedUpdate, Output, Select, Vertex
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
    return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min


class Evaluation:
    """The arrays of the vertices. One with several owners has a leading axis, in owner order."""

    def __init__(
        self, merged: MergedUpdate, wanted: Sequence[Output], active: Callable[[Sequence[int]], Mask]
    ):
        self._active = active
        self._arrays: dict[Vertex, list[jax.Array]] = {}
        self._rows: dict[Vertex, dict[int | None, int]] = {}
        needed = {value.vertex for value in wanted}
        terms: dict[Vertex, list[Output]] = {}
        for vertex in reversed(merged.vertices):
            if vertex in needed or getattr(vertex.operation, "effects", None):
                needed.add(vertex)
                terms[vertex] = list(vertex.inputs)
                if vertex.kind == "fold":
                    terms[vertex] = [value for term in _terms(vertex) for value in merged.each(term)]
                needed.update(value.vertex for value in terms[vertex])
        for vertex in merged.vertices:
            if vertex in needed:
                self._rows[vertex] = {owner: row for row, owner in enumerate(sorted(vertex.owners))}
                self._arrays[vertex] = self._run(vertex, terms[vertex])

    def one(self, value: Output) -> jax.Array:
        """The array of one value."""
        return self._take(value, [value.owner]) if value.owner is not None else self._whole(value)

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
        if picked == list(range(picked[0], picked[-1] + 1)):
            return array[picked[0]] if len(picked) == 1 else array[picked[0] : picked[-1] + 1]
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
        arrays = [self._whole(v) if v.owner is None else self._take(v, owners) for v in inputs]
        if isinstance(operation, Equation) and matches(operation, draws_from_one_key):
            own = {number: arrays[number] for number, value in enumerate(inputs) if value.owner is not None}
            return jax.lax.map(lambda row: apply(*(row.get(n, array) for n, array in enumerate(arrays))), own)
        return jax.vmap(apply, [None if v.owner is None else 0 for v in inputs])(*arrays)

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
