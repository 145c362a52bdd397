"""How many updates an optimizer has made."""

import jax.numpy as jnp
import numpy as np

from layerseq.compiler import current_value
from layerseq.optim.fields import OptimizerFields, clock_of


def updates_made(optimizer: OptimizerFields) -> int:
    """The optimizer's count of updates. It can be read while the arrays are held."""
    return int(current_value(clock_of(optimizer)).addressable_data(0))


def tick(optimizer: OptimizerFields) -> None:
    """Counts one update. A copy that Flax made for a transform has no clock, and cannot."""
    if hasattr(optimizer, "_clock"):
        optimizer._clock.set_raw_value(optimizer._clock.get_raw_value() + 1)


def catch_up(optimizer: OptimizerFields) -> None:
    """Sets the clock to Optax's own step counts if those are ahead, as after steps under `nnx.jit`."""
    store = optimizer._store
    slots = {leaf.slot for leaf in optimizer._skeleton.leaves if leaf.slot.endswith("count")}
    most = 0
    for bucket, variable in zip(store.index.buckets, store.variables, strict=True):
        if bucket.slot not in slots:
            continue
        counts = current_value(variable)
        if jnp.issubdtype(counts.dtype, jnp.integer):
            most = int(np.asarray(counts.addressable_data(0)).max(initial=most))
    if most > updates_made(optimizer):
        clock_of(optimizer).set_raw_value(jnp.int32(most))
