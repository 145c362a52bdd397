"""Finds an index that is out of range. JAX gives NaN for one, and that looks like a divergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.compiler import Graph
from layerseq.training.step.looking import own_leaves, trace_of
from layerseq.upstream import jaxprs
from layerseq.upstream.jaxprs import Body, Equation, Jaxpr


class _Index(NamedTuple):
    value: int
    size: int  # of its axis


def bad_index(model: nnx.Module, loss: Callable[[], jax.Array]) -> str | None:
    """Some sentences on an index that by itself makes `loss()` NaN, or None. It runs without compiling.

    Any other does no harm, as the label -100 behind a mask.
    """
    graph = Graph((model, loss), skip_data=True)
    jaxpr = trace_of(graph, loss)
    inputs: list[Any] = [graph.leaves[index] for index in own_leaves(graph)]
    mended = _Mending(spared=None)
    if not jaxprs.contains(jaxpr, _fills) or jnp.isnan(mended.evaluate(jaxpr, inputs)[0]):
        return None
    for index in mended.found:
        if jnp.isnan(_Mending(spared=index).evaluate(jaxpr, inputs)[0]):
            value, size = index
            if value < 0:  # JAX has added the size, to count from the end.
                value -= size
            return (
                f"The index {value} is out of range for an axis of size {size}, and JAX gives NaN for that. "
                f"Labels and ids must run from 0 to {size - 1}."
            )
    return None


def _fills(equation: Equation) -> bool:
    is_gather = equation.primitive.name == "gather"
    return is_gather and equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP


class _Mending:
    """Evaluates with 0 in place of each index that is out of range, but for the one that is `spared`."""

    def __init__(self, spared: _Index | None):
        self._spared = spared
        self.found: dict[_Index, None] = {}  # of each axis, the least and the greatest

    def evaluate(self, jaxpr: Jaxpr, inputs: list[jax.Array]) -> list[jax.Array]:
        return Body.of(jaxpr).interpret(inputs, self._apply)

    def _apply(self, equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        if not equation.outvars:  # The user's printing has happened already.
            return []
        called = jaxprs.called_by(equation)
        if called is not None:
            return self.evaluate(called, operands)
        if _fills(equation):
            table, indices = operands
            sizes = [np.shape(table)[axis] for axis in equation.params["dimension_numbers"].start_index_map]
            operands = [table, self._mended(np.array(indices), sizes)]
        return jaxprs.bind(equation, operands)

    def _mended(self, indices: np.ndarray, sizes: list[int]) -> jax.Array:
        for position, size in enumerate(sizes):
            starts = indices[..., position]
            is_bad = (starts < 0) | (starts >= size)
            if is_bad.any():
                ends = starts[is_bad].max(), starts[is_bad].min()
                self.found.update(dict.fromkeys(_Index(int(value), size) for value in ends))
            if self._spared is not None and self._spared.size == size:
                is_bad &= starts != self._spared.value
            starts[is_bad] = 0
        return jnp.asarray(indices)
