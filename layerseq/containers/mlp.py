"""`mlp`: a multilayer perceptron as a flat Sequential."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx

from layerseq.containers.sequential import Sequential
from layerseq.errors import BadTypeError, BadValueError, require_count


def mlp(
    sizes: Iterable[int],
    *,
    rngs: nnx.Rngs,
    activation: Callable[..., Any] = nnx.relu,
    dropout: float = 0.0,
    norm: Callable[..., Any] | None = None,
) -> Sequential:
    """Linear, norm, activation and dropout for each hidden size, then a bare `nnx.Linear`.

    >>> ls.mlp([4, 16, 2], rngs=nnx.Rngs(0))
    Sequential(
      0: Linear(4 -> 16)
      1: relu
      2: Linear(16 -> 2)
    )

    Args:
        sizes: The input size, any hidden sizes, and the output size.
        rngs: Where the initial weights and the dropout masks come from.
        activation: The function after each hidden layer.
        dropout: The rate of a Dropout after each activation; none is added for 0.
        norm: A class such as `nnx.LayerNorm`, for a layer before each activation.

    Returns:
        A flat Sequential.

    Raises:
        BadValueError: If there are fewer than two sizes.
    """
    widths = [require_count("each of sizes", size) for size in sizes]
    if len(widths) < 2:
        raise BadValueError(f"sizes needs an input size and an output size, got {widths}.")
    if not 0 <= dropout < 1:
        raise BadValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
    if not isinstance(rngs, nnx.Rngs):
        raise BadTypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}.")
    if isinstance(norm, nnx.Module):
        raise BadTypeError(f"norm must be a class, such as nnx.{type(norm).__name__}, not an instance.")
    layers: list[Any] = []
    for fan_in, fan_out in itertools.pairwise(widths[:-1]):
        layers.append(nnx.Linear(fan_in, fan_out, rngs=rngs))
        if norm is not None:
            layers.append(norm(fan_out, rngs=rngs))
        layers.append(activation)
        if dropout:
            layers.append(nnx.Dropout(dropout, rngs=rngs))
    return Sequential(*layers, nnx.Linear(widths[-2], widths[-1], rngs=rngs))
