"""Makes small arrays with NumPy, where JAX would compile a program of 20 to 60 ms for each shape."""

import jax
import numpy as np
from jax.typing import DTypeLike

from layerseq.upstream.traces import is_tracer, is_tracing

# Above this, a transfer for each array soon costs more than one compilation for all of a shape.
MOST_BYTES = 4 << 20


def is_eager() -> bool:
    """Whether a new array is concrete and lies on the default device: there is no transform, and no mesh."""
    return not is_tracing() and jax.sharding.get_abstract_mesh().empty


def is_unplaced(value: object) -> bool:
    """Whether `value` is a concrete array for which nobody chose a device, a sharding or a memory."""
    return isinstance(value, jax.Array) and not is_tracer(value) and not value.committed


def full(shape: tuple[int, ...], value: float | np.ndarray, dtype: DTypeLike) -> jax.Array:
    """What `jax.lax.full` gives."""
    number = np.array(value, dtype)  # A copy, since on a CPU the result may share its memory.
    view = np.broadcast_to(number, shape)
    if is_eager() and view.nbytes <= MOST_BYTES:
        return jax.device_put(view)
    return jax.lax.full(shape, value, dtype)
