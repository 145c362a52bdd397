"""Raises errors that depend on values, which under `jit` are known only when the compiled code runs.

Python's `if` cannot test a tracer, so the test is staged as a primitive that calls back to the host.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, is_key
from layerseq.errors import LayerseqError
from layerseq.upstream.primitives import alarm_p
from layerseq.upstream.traces import is_tracer


def checked(
    value: Any,
    failed: bool | np.bool_ | Array,
    error: type[LayerseqError],
    message: str,
    detail: jax.typing.ArrayLike,
) -> Any:
    """`value`, but raises `error(message.format(detail))` if `failed`, now or when compiled code runs."""
    if not is_tracer(failed):
        if failed:
            raise error(message.format(detail))
        return value
    failed = alarm_p.bind(failed, jnp.asarray(detail), error=functools.partial(_error, error, message))

    # Raising in compiled code would lose donated arrays, so a caller may collect the error and let the code
    # run on. The NaN then keeps that training step from being applied.
    def blank_if_failed(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or is_key(leaf):
            return leaf
        blank = np.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return jnp.where(failed, jax.lax.full_like(leaf, blank), leaf)

    return jax.tree.map(blank_if_failed, value)


def _error(error: type[LayerseqError], message: str, detail: np.ndarray) -> LayerseqError:
    return error(message.format(detail))
