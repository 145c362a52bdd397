"""Checks on values that are known only at run time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array, is_key
from layerseq.errors import LayerseqError
from layerseq.upstream.primitives import alarm_p
from layerseq.upstream.traces import is_tracer

# Not a context variable: JAX runs callbacks on threads of its own.
_collectors: list[list[LayerseqError]] = []


@contextlib.contextmanager
def collecting() -> Iterator[list[LayerseqError]]:
    """Makes failed checks in compiled code land in a list. Raising there would lose donated arrays."""
    failures: list[LayerseqError] = []
    _collectors.append(failures)
    try:
        yield failures
    finally:
        _collectors[:] = [other for other in _collectors if other is not failures]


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
    make_error = functools.partial(_error, error, message)
    report = functools.partial(_report, make_error)
    failed = alarm_p.bind(failed, jnp.asarray(detail), report=report, error=make_error)

    def spoil(leaf: object) -> object:  # While failures are collected, NaN keeps the step from being applied.
        if not isinstance(leaf, jax.Array) or is_key(leaf):
            return leaf
        blank = np.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return jnp.where(failed, jax.lax.full_like(leaf, blank), leaf)

    return jax.tree.map(spoil, value)


def _error(error: type[LayerseqError], message: str, detail: np.ndarray) -> LayerseqError:
    return error(message.format(detail))


def _report(make_error: Callable[[np.ndarray], LayerseqError], detail: np.ndarray) -> None:
    failure = make_error(detail)
    if not _collectors:
        raise failure
    _collectors[-1].append(failure)
