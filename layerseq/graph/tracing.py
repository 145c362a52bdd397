"""Questions about traces and array types."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a JAX transform is active."""
    return get_opaque_trace_state() != _EAGER


def is_tracer(value: Any) -> bool:
    """Whether `value` is an array inside a JAX transform."""
    return isinstance(value, jax.core.Tracer)


def type_of(leaf: Any) -> Any:
    """A leaf's JAX type: its shape, dtype and weak type, and its sharding under Explicit axes."""
    return jax.typeof(leaf)


def spread_of(leaf: Any) -> Any:
    """A concrete array's sharding if it spans several devices, else None."""
    if is_tracer(leaf) or not isinstance(leaf, jax.Array):
        return None
    return leaf.sharding if leaf.sharding.num_devices > 1 else None


def kind_of(leaf: Any) -> Hashable:
    """What two leaves must share to be rows of one array."""
    return type_of(leaf), spread_of(leaf)


def describe(value: Any) -> str:
    """A value's shapes and dtypes in short: `float32[8, 4]`, `(int32[8], 'train')`."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{', '.join(map(str, np.shape(value)))}]"
    if isinstance(value, dict):
        brackets, items = "{}", [f"{key}: {describe(item)}" for key, item in list(value.items())[:7]]
    elif isinstance(value, tuple | list):
        brackets, items = "()" if isinstance(value, tuple) else "[]", [describe(item) for item in value[:7]]
    else:
        return repr(value)[:40] if isinstance(value, int | float | str | None) else type(value).__name__
    return brackets[0] + ", ".join(items[:6] + ["..."] * (len(items) > 6)) + brackets[1]


def is_inexact(value: Any) -> bool:
    """Whether `value` is a floating or complex number or array."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return jax.dtypes.issubdtype(value.dtype, np.inexact)
    return isinstance(value, float | complex)


def is_key(array: Any) -> bool:
    """Whether `array` holds typed random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
