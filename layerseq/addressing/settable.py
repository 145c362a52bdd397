"""The arrays of a model that `assign` can set, under every path that a source might use for them.

That is more than `ls.parameters` gives: it has running statistics and arrays outside any Variable, and a tied
array at each of its paths.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import is_array_type, is_key, require_not_held


class Target:
    """One array of a model, under its first path. If it has no `variable`, a source need not have it."""

    def __init__(self, path: str, variable: nnx.Variable[Any] | None, value: Any):
        self.path = path
        self.variable = variable
        self.value = value

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.variable, nnx.Param)


def targets_of(model: nnx.Module) -> dict[str, Target]:
    """The arrays of a model by path. The paths of a tied Variable share one target."""
    found: dict[str, Target] = {}
    tied: dict[int, Target] = {}
    for visit in visits_of_arrays(model):
        node = visit.value
        path = paths.join(visit.parts)
        if isinstance(node, nnx.Variable):
            found[path] = tied.setdefault(id(node), Target(path, node, node.get_raw_value()))
        else:
            found[path] = Target(path, None, node)
    return found


def visits_of_arrays(model: nnx.Module) -> Iterator[paths.Visit]:
    """Each Variable or bare array, at each of its paths. Random streams and sown values are left out."""
    for visit in paths.traverse(model, _down_to_arrays, each_path=True):
        node = visit.value
        value = value_of(node)
        require_not_held([value])
        if isinstance(node, nnx.RngState | nnx.Intermediate):
            continue
        if isinstance(node, nnx.Variable):
            if is_array_type(type(value)):
                yield visit
        elif isinstance(node, jax.Array | np.ndarray) and not is_key(node):
            yield visit


def _down_to_arrays(visit: paths.Visit) -> list[paths.Child]:
    if isinstance(visit.value, nnx.Variable | jax.Array | np.ndarray):
        return []
    return paths.children(visit.value)


def value_of(node: object) -> Any:
    """What a Variable holds, and anything else as it is."""
    if isinstance(node, nnx.Variable):
        return node.get_raw_value()
    return node
