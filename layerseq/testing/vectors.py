"""A layer's call as a pure function, from its float inputs and parameters to one real vector.

In that form, one check of derivatives serves layers with any arguments, state and outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from layerseq import paths
from layerseq.arrays import Array, PyTree, is_inexact
from layerseq.compiler import Loan
from layerseq.testing import interpreter
from layerseq.testing.sites import Site, floats_in

Point = Sequence[Array]  # an array for each input and parameter
VectorFunction = Callable[[Point], Array]


def cpu() -> jax.Device:
    """The device for float64."""
    return jax.local_devices(backend="cpu")[0]


def as_vector(tree: PyTree) -> jax.Array:
    """All floats of a tree in a row. A complex number counts as two."""
    parts = []
    for leaf in floats_in(tree):
        parts += [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]
    if not parts:
        return jnp.zeros(0, jnp.float32)
    return jnp.concatenate(
        [part.ravel().astype(jnp.promote_types(part.dtype, jnp.float32)) for part in parts]
    )


class Pure:
    """The call at a site. Random layers draw the same numbers each time.

    Given `real`, it computes in that dtype on the CPU, as far as the layer lets it.
    """

    def __init__(self, site: Site, real: DTypeLike | None = None):
        self._site = site
        self._real = real
        self._graph = graph = site.graph()
        inputs = site.float_inputs()
        self._inputs = list(inputs)
        path_of = {id(variable): f"'{path}'" for path, variable in site.variables().items()}
        self.parameters = {
            index: variable
            for index, variable in graph.variables.items()
            if isinstance(variable, nnx.Param) and is_inexact(graph.leaves[index])
        }
        places = [
            path_of.get(id(variable)) or graph.place_of(graph.node_of_leaf[index])
            for index, variable in self.parameters.items()
        ]
        # `names` has each array's name in an error, and `origin` its value in the user's call.
        self.names = [*inputs, *(f"its parameter {place}" for place in places)]
        values = [*inputs.values(), *(graph.leaves[index] for index in self.parameters)]
        self.origin = [jnp.asarray(self._converted(value)) for value in values]
        self._leaves = list(map(self._converted, graph.leaves))
        arrays = {name: leaf for name, leaf in site.inputs().items() if isinstance(leaf, jax.Array)}
        self._arrays = {name: self._converted(leaf) for name, leaf in arrays.items()}

    def _converted(self, leaf: Any) -> Any:
        if self._real is None or not hasattr(leaf, "shape"):
            return leaf
        if isinstance(leaf, jax.Array) and not is_inexact(leaf):
            leaf = jax.device_put(leaf, cpu())
        return interpreter.with_floats(leaf, self._real)

    def __call__(self, point: Point) -> jax.Array:
        count = len(self._inputs)
        leaves = list(self._leaves)
        for index, value in zip(self.parameters, point[count:], strict=True):
            leaves[index] = value
        site = self._site.with_inputs(self._arrays | dict(zip(self._inputs, point, strict=False)))

        def call() -> jax.Array:
            if self._real is not None:
                set_dtypes(self._graph.nodes, self._real)
            return as_vector(site.call())

        return Loan(self._graph, leaves).run(call)


def set_dtypes(nodes: Sequence[paths.Node], real: DTypeLike) -> None:
    """Makes modules compute in `real` where they have one of Flax's two attributes for that."""
    for node in nodes:
        if not isinstance(node, nnx.Module):
            continue
        for name in ("dtype", "param_dtype"):
            dtype = vars(node).get(name)
            if isinstance(dtype, type | np.dtype) and jnp.issubdtype(dtype, jnp.inexact):
                vars(node)[name] = interpreter.like(dtype, real)


def pull(function: VectorFunction, point: Point, weights: Array) -> list[jax.Array]:
    """The gradient of the weighted output."""
    output, pullback = jax.vjp(function, list(point))
    return pullback(jnp.asarray(weights, output.dtype))[0]


def push(function: VectorFunction, point: Point, direction: Point) -> jax.Array:
    """The derivative of the output along a direction."""
    return jax.jvp(function, (list(point),), (list(direction),))[1]
