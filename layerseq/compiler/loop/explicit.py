"""Calls the user's code with the Explicit axes of their mesh, in a step whose own axes are Auto.

Most models do not say how their outputs are sharded, and need Auto axes. One that passes `out_sharding=`, or
calls `jax.reshard`, needs Explicit ones.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from layerseq.arrays import Leaf, PyTree, type_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Lending, Loan
from layerseq.paths import Keywords


class Way(NamedTuple):
    """The axes that are Explicit for the user's code, and whether it sees the batch split over them."""

    axes: tuple[str, ...]
    splits_batch: bool


_WAY: contextvars.ContextVar[Way | None] = contextvars.ContextVar("way", default=None)


def ways_for(mesh: Mesh) -> list[Way | None]:
    """The ways to call code on a mesh, the best first. None stands for Auto axes."""
    axes = tuple(mesh.explicit_axes)
    if not axes:
        return [None]
    return [None, Way(axes, splits_batch=True), Way(axes, splits_batch=False)]


@contextlib.contextmanager
def calling(way: Way | None) -> Iterator[None]:
    """Makes `call` use this way."""
    token = _WAY.set(way)
    try:
        yield
    finally:
        _WAY.reset(token)


def call(function: Callable[..., Any], model: nnx.Module, batch: PyTree, keywords: Keywords) -> Any:
    """`function(model, *batch, **keywords)`, in the present way."""
    way = _WAY.get()
    if way is None:
        return function(model, *batch, **keywords)

    # The graph's own leaves come first, in the order of its root: those of the batch lead.
    graph = Graph((batch, keywords, function, model), skip_data=True)
    batch_leaves = Graph(batch, skip_data=True).starts[0]
    specs = [PartitionSpec()] * len(graph.leaves)
    if way.splits_batch:
        specs[:batch_leaves] = [_split(leaf, way.axes) for leaf in graph.leaves[:batch_leaves]]
    lending = Lending(graph)

    def borrow(loan: Loan) -> tuple[None, Any]:
        own_batch, own_keywords, _, _ = loan.root
        return None, function(model, *own_batch, **own_keywords)

    def run(leaves: list[Leaf]) -> list[jax.Array]:
        return lending.run(borrow, leaves)[1]

    # Rolling does not enter a `jit` with shardings. It would make scans with Auto axes of what is in there.
    whole = jax.jit(run, in_shardings=(specs,))
    with_axes = jax.sharding.explicit_axes(whole, axes=way.axes, in_sharding=(specs,))
    return lending.finish(with_axes(list(map(jnp.asarray, graph.leaves))))


def _split(leaf: Leaf, axes: tuple[str, ...]) -> PartitionSpec:
    """Splits the examples of an array, if the devices divide them."""
    sizes = jax.sharding.get_abstract_mesh().shape
    shape = type_of(leaf).shape
    if shape and shape[0] % np.prod([sizes[axis] for axis in axes]) == 0:
        return PartitionSpec(axes)
    return PartitionSpec()
