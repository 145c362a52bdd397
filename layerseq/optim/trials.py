"""Runs a transformation on small made-up parameters, to observe what it does."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq.optim.settings import Signature
from layerseq.paths import Keywords
from layerseq.upstream.optax import is_uniform, keywords

Shapes = dict[str, tuple[int, ...]]
ArraysByPath = dict[str, jax.Array]
Result = TypeVar("Result")


def on_small_parameters(
    trial: Callable[[Shapes], Result], tx: optax.GradientTransformation, signature: Signature
) -> Result:
    """`trial` of the smallest shapes that show what `tx` does to parameters with these paths."""
    pairs = zip(signature.structure.paths, signature.shapes, strict=True)
    shapes = {path: shape for path, (shape, _) in pairs}
    small = {path: tuple(min(size, 2) for size in shape) for path, shape in shapes.items()}
    if is_uniform(tx):
        small = {"weight": (2, 2)}
    with jax.debug_nans(False), jax.debug_infs(False), jax.default_matmul_precision("highest"):
        try:
            return trial(small)
        except (TypeError, ValueError):  # It holds arrays of the parameters' own shapes, such as masks.
            return trial(shapes)


def waves(shapes: Shapes, size: float, phase: int) -> ArraysByPath:
    """Arrays of about this size, which are the same on every machine."""
    arrays = {}
    for number, (path, shape) in enumerate(shapes.items()):
        angles = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape) ** 2 + number + phase
        arrays[path] = np.asarray(size * (0.5 + np.sin(angles)), np.float32)
    return jax.device_put(arrays)


def extras(tx: optax.GradientTransformation, gradients: ArraysByPath) -> Keywords:
    """The further arguments that `tx` takes."""
    offered: Keywords = {"value": jnp.ones(()), "grad": gradients, "value_fn": _bowl}
    return {name: offered[name] for name in keywords(tx)}


def _bowl(parameters: ArraysByPath) -> jax.Array:
    """A loss for a line search."""
    return jnp.asarray(sum(jnp.sum(array**2) for array in parameters.values()))
