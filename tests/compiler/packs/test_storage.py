"""Stacking and unstacking concrete arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerseq.compiler.packs import storage

ROWS = {
    "float32": lambda i: jnp.arange(3.0) + i,
    "bfloat16": lambda i: jnp.full((2, 2), i, jnp.bfloat16),
    "bool": lambda i: jnp.array(i % 3 == 0),
    "weak": lambda i: jnp.asarray(float(i)),
    "keys": jax.random.key,
    "on another device": lambda i: jax.device_put(np.float32([i]), jax.devices()[-1]),
}


@pytest.mark.parametrize("kind", ROWS)
def test_rows_come_back_with_their_values_types_and_devices(kind):
    rows = [ROWS[kind](i) for i in range(19)]
    for new, old in zip(storage.unstack(storage.stack(rows)), rows, strict=True):
        assert (jax.typeof(new), new.devices(), new.committed) == (
            jax.typeof(old),
            old.devices(),
            old.committed,
        )
        assert (new == old).all()
