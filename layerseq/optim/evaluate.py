"""Runs a `Program`: each node once, over the stacked rows of its owners."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.optim.program import Node, Program, Select, Value
from layerseq.upstream.jaxprs import bind, draws_from_one_key, matches

# For each fold: how to reduce an axis, how to join two results, and what an absent term counts as.
_FOLDS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[[Any], Any]]] = {
    "add": (jnp.sum, jnp.add, lambda dtype: 0),
    "mul": (jnp.prod, jnp.multiply, lambda dtype: 1),
    "max": (jnp.max, jnp.maximum, lambda dtype: _extreme(dtype, -1)),
    "min": (jnp.min, jnp.minimum, lambda dtype: _extreme(dtype, 1)),
    "and": (jnp.bitwise_and.reduce, jnp.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "or": (jnp.bitwise_or.reduce, jnp.bitwise_or, lambda dtype: 0),
}


def _extreme(dtype: Any, sign: int) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.inexact):
        return sign * np.inf
    return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min


class Evaluation:
    """The arrays of a program's nodes. One with several owners has a leading axis, in owner order."""

    def __init__(self, program: Program, wanted: Sequence[Value], active: Callable[[Sequence[int]], Any]):
        self._active = active
        self._arrays: dict[Node, list[jax.Array]] = {}
        self._rows: dict[Node, dict[int, int]] = {}
        needed = {value.node for value in wanted}
        terms: dict[Node, list[Value]] = {}
        for node in reversed(program.nodes):
            if node in needed or getattr(node.operation, "effects", None):
                needed.add(node)
                terms[node] = list(node.inputs)
                if node.kind == "fold":
                    terms[node] = [value for term in _terms(node) for value in program.each(term)]
                needed.update(value.node for value in terms[node])
        for node in program.nodes:
            if node in needed:
                self._rows[node] = {owner: row for row, owner in enumerate(sorted(node.owners))}
                self._arrays[node] = self._run(node, terms[node])

    def one(self, value: Value) -> jax.Array:
        """The array of one value."""
        return self._take(value, [value.owner]) if value.owner is not None else self._whole(value)

    def many(self, values: Sequence[Value]) -> jax.Array:
        """The arrays of several values, stacked."""
        places = _by_source(values)
        pieces = [self._stacked([values[i] for i in positions]) for positions in places]
        if len(pieces) == 1:
            return pieces[0]
        return jnp.concatenate(pieces)[np.argsort(np.concatenate(places))]

    def _whole(self, value: Value) -> jax.Array:
        return self._arrays[value.node][value.output]

    def _take(self, value: Value, owners: Sequence[Any]) -> jax.Array:
        """The rows of these owners; for one owner, without a leading axis."""
        array, rows = self._whole(value), self._rows[value.node]
        picked = [rows[owner] for owner in owners]
        if picked == list(range(len(rows))):
            return array
        if len(rows) == 1:
            return jax.lax.broadcast(array, (len(picked),))
        if picked == list(range(picked[0], picked[-1] + 1)):
            return array[picked[0]] if len(picked) == 1 else array[picked[0] : picked[-1] + 1]
        return array[np.array(picked)]

    def _stacked(self, values: Sequence[Value]) -> jax.Array:
        """Values of one output of one node, with a leading axis."""
        if values[0].owner is None or len(values) == 1:
            return jax.lax.broadcast(self.one(values[0]), (len(values),))
        return self._take(values[0], [value.owner for value in values])

    def _run(self, node: Node, inputs: list[Value]) -> list[jax.Array]:
        if node.kind == "input":
            return [node.operation]
        if node.kind == "fold":
            return [self._fold(node.operation, inputs)]

        def apply(*arrays: jax.Array) -> list[jax.Array]:
            return (
                [jax.lax.select_n(*arrays)]
                if type(node.operation) is Select
                else bind(node.operation, arrays)
            )

        if len(node.owners) <= 1:
            return apply(*map(self.one, inputs))
        owners = sorted(node.owners)
        arrays = [self._whole(v) if v.owner is None else self._take(v, owners) for v in inputs]
        if type(node.operation) is not Select and matches(node.operation, draws_from_one_key):
            own = {number: arrays[number] for number, value in enumerate(inputs) if value.owner is not None}
            return jax.lax.map(lambda row: apply(*(row.get(n, array) for n, array in enumerate(arrays))), own)
        return jax.vmap(apply, [None if v.owner is None else 0 for v in inputs])(*arrays)

    def _fold(self, name: str, terms: list[Value]) -> jax.Array:
        reduce, join, absent = _FOLDS[name]
        results = []
        for positions in _by_source(terms):
            values = sorted((terms[i] for i in positions), key=lambda value: value.owner or 0)
            array = self._stacked(values)
            if values[0].owner is not None and values[0].node.stateful:
                active = self._active([value.owner for value in values if value.owner is not None])
                if active is not True:
                    array = jnp.where(active, array, jnp.asarray(absent(array.dtype), array.dtype))
            results.append(reduce(array, axis=0).astype(array.dtype))
        return functools.reduce(join, results)


def _by_source(values: Sequence[Value]) -> list[list[int]]:
    """The positions of the values, grouped by the array that holds them."""
    places: dict[tuple[Node, int], list[int]] = {}
    for position, value in enumerate(values):
        places.setdefault((value.node, value.output), []).append(position)
    return list(places.values())


def _terms(fold: Node) -> list[Value]:
    """All that a chain of like folds combines."""
    terms, pending = [], list(fold.inputs)
    while pending:
        value = pending.pop()
        if value.node.kind == "fold" and value.node.operation == fold.operation:
            pending.extend(value.node.inputs)  # The last term comes out first.
        else:
            terms.append(value)
    # The chain began with `start + first term`, which looks like one parameter's value. The start is global.
    first = terms[-1].node
    if first.kind == "rows" and type(first.operation) is not Select:
        start = first.inputs[0]
        if first.operation.primitive.name == fold.operation and start.owner is None:
            terms[-1:] = [first.inputs[1]._replace(owner=terms[-1].owner), start]
    return terms[::-1]
