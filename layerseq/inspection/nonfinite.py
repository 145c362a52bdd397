"""`first_nonfinite`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, is_inexact
from layerseq.errors import UsageError
from layerseq.graph.graph import Graph
from layerseq.inspection.observe import Observation, observe
from layerseq.upstream.traces import is_tracer, is_tracing


def first_nonfinite(model: nnx.Module, x: PyTree, *inputs: Any, **kwargs: Any) -> str | None:
    """The path of the first layer whose output has NaN or inf, or None. It runs a copy of the model.

    >>> ls.first_nonfinite(ls.Sequential(jnp.negative, jnp.sqrt, jnp.exp), jnp.ones(2))
    '1'

    Args:
        model: A callable NNX module.
        x: Its input.
        *inputs: Further positional inputs.
        **kwargs: Keywords for the call.

    Returns:
        The path, which is "" if the fault is in the model's own code; or None if all is finite.

    Raises:
        UsageError: Inside a transform, where there are no values.
    """
    if is_tracing():
        raise UsageError("first_nonfinite needs values. Call it outside jit and other transforms.")
    found: list[paths.Parts] = []

    def check(call: Observation) -> None:
        if not found and not all(map(_is_finite, jax.tree.leaves(call.output))):
            found.append(call.parts)

    observe(check, *Graph((model, (x, *inputs), kwargs)).copy())
    return paths.join(found[0]) if found else None


def _is_finite(leaf: Leaf) -> bool:
    """Inside a layer's own jit or scan there are no values; that layer answers for what is in it."""
    if is_tracer(leaf) or not is_inexact(leaf):
        return True
    return bool((jnp if isinstance(leaf, jax.Array) else np).isfinite(leaf).all())
