"""`fit(watch=)`, which sees the model as it was before a step and has no effect on it, and `layer_stats`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import describe, on_device
from layerseq.autodiff.parameters import covered_by
from layerseq.autodiff.tangent import Tangent
from layerseq.compiler import Graph, Layout, Loan
from layerseq.errors import BadTypeError
from layerseq.training.step.metrics import NamedNumbers

GRADIENT, RATIO = "grad_norm", "update_ratio"


def layer_stats(model: nnx.Module, tangent: Tangent, update: Tangent) -> dict[str, Mapping[str, jax.Array]]:
    """Each layer's gradient norm, and the norm of its update over that of its weights. It is for `watch`.

    >>> model, x = ls.mlp([2, 4, 1], rngs=nnx.Rngs(0)), jnp.ones((8, 2))
    >>> list(ls.fit(model, lambda model, x: model(x).mean(), (x,), optax.sgd(0.1), watch=ls.layer_stats))
    ['loss', 'grad_norm/0', 'grad_norm/2', 'update_ratio/0', 'update_ratio/2']

    A layer is what holds parameters, and a tied one counts only for its first. The ratio is NaN while a
    layer's weights are all zero.

    Args:
        model: The model before the step.
        tangent: The gradient.
        update: The change that the step makes.

    Returns:
        Under "grad_norm" and "update_ratio", a mapping from each layer's path to a number.
    """
    layer_paths = [path.rpartition("/")[0] for path in tangent]
    layers = {path: number for number, path in enumerate(dict.fromkeys(layer_paths))}
    segments = np.array([layers[path] for path in layer_paths], int)
    gradient = _norms(list(tangent.values()), segments, len(layers))
    change = _norms([update[path] for path in tangent], segments, len(layers))
    weights = _norms(covered_by(tangent, model).values(), segments, len(layers))
    ratio = jnp.where(weights > 0, change / jnp.where(weights > 0, weights, 1), jnp.nan)
    return {GRADIENT: NamedNumbers(list(layers), gradient), RATIO: NamedNumbers(list(layers), ratio)}


def _norms(arrays: Sequence[jax.Array], segments: np.ndarray, count: int) -> jax.Array:
    """The norm of the arrays in each segment. A pack takes one reduction, whatever its depth."""
    layout = Layout.of(arrays)
    squares = [jnp.zeros(0, jnp.float32)]
    for group, pack in zip(layout.groups, layout.pack(arrays), strict=True):
        wide = on_device(pack).astype(jnp.promote_types(pack.dtype, jnp.float32))
        first_axis = 1 if len(group) > 1 else 0  # A pack keeps its axis of layers.
        axes = tuple(range(first_axis, wide.ndim))
        squares.append(jnp.sum((wide * wide.conj()).real, axes).reshape(-1))
    order = np.array([index for group in layout.groups for index in group], int)
    return jnp.sqrt(jax.ops.segment_sum(jnp.concatenate(squares), segments[order], count))


def split_name(name: str) -> tuple[str, str] | None:
    """The statistic and the layer's path in a name such as "grad_norm/body/3"; None for any other name."""
    parts = name.split("/")
    for position, part in enumerate(parts[:-1], 1):
        if part in (GRADIENT, RATIO):
            return "/".join(parts[:position]), "/".join(parts[position:])
    return None


WatchFunction = Callable[[Any, Tangent, Tangent], Mapping[str, Any]]


class ValuesBeforeStep:
    """The values of a model's Variables at the start of a step."""

    def __init__(self, model: nnx.Module):
        self._model = model
        graph = Graph(model, skip_data=True)
        # Each Variable is kept alive too, so that no other gets its id.
        self._values = {
            id(variable): (variable, graph.leaves[index]) for index, variable in graph.variables.items()
        }

    def watched(self, watch: WatchFunction, tangent: Tangent) -> Mapping[str, Any]:
        """The metrics of `watch`, once the step is taken."""
        found = covered_by(tangent, self._model)
        after = found.values()
        graph = Graph((self._model, watch), skip_data=True)
        leaves = list(graph.leaves)
        for index, variable in graph.variables.items():
            if id(variable) in self._values:
                _, leaves[index] = self._values[id(variable)]

        def before_the_step() -> object:
            before = found.values()
            changes = Layout.map(lambda old, new: on_device(new) - on_device(old), before, after)
            update = Tangent(found.structure, changes, list(map(operator.is_not, after, before)), None)
            return watch(self._model, tangent, update)

        metrics = Loan(graph, leaves).run(before_the_step)
        if not isinstance(metrics, Mapping):
            raise BadTypeError(f"watch returns a dict of metrics, got {describe(metrics)}.")
        return metrics
