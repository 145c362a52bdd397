"""Recomputes activations in the backward pass, for loops and for scans."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from layerseq.arrays import Array, PyTree
from layerseq.packing import Remat
from layerseq.upstream.jaxprs import ELEMENTWISE

_FEWEST_LAYERS_IN_SEGMENTS = 4  # Fewer do not make two whole segments of two.


def policy_of(remat: Remat) -> Any:
    """The `jax.checkpoint` policy for a `remat` setting."""
    return remat if callable(remat) else None


def default_for_scan() -> Remat:
    """The `remat` of a scan that has none. On a CPU, storing an activation costs more than redoing it."""
    return _is_costly if jax.default_backend() == "cpu" else None


def _is_costly(primitive: Any, *arguments: Any, **parameters: Any) -> bool:
    return primitive.name not in ELEMENTWISE and primitive.name not in ("reshape", "transpose")


def segment_length(count: int) -> int:
    """How many of `count` layers go between two saved activations under "sqrt"."""
    return math.isqrt(count - 1) + 1 if count else 1


def scan(
    body: Callable[..., Any], carry: PyTree, packs: list[Array], count: int, remat: Remat
) -> tuple[Any, Any]:
    """`jax.lax.scan` under a `remat` setting."""
    if remat is not None:
        body = jax.checkpoint(body, policy=policy_of(remat), prevent_cse=False)
    if remat != "sqrt" or count < _FEWEST_LAYERS_IN_SEGMENTS:
        return jax.lax.scan(body, carry, packs, length=count)

    length = segment_length(count)
    segments, spare = divmod(count, length)
    whole = segments * length

    def segment(carry: PyTree, rows: list[Array]) -> tuple[Any, Any]:
        return jax.lax.scan(body, carry, rows, length=length)

    folded = [pack[:whole].reshape(segments, length, *pack.shape[1:]) for pack in packs]
    carry, outputs = jax.lax.scan(jax.checkpoint(segment, prevent_cse=False), carry, folded, length=segments)
    outputs = [output.reshape(whole, *output.shape[2:]) for output in outputs]
    if spare:
        carry, rest = jax.lax.scan(body, carry, [pack[whole:] for pack in packs], length=spare)
        outputs = [jnp.concatenate(pair) for pair in zip(outputs, rest, strict=True)]
    return carry, outputs
