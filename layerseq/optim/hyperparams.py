"""Reads and sets the values that `optax.inject_hyperparams` keeps in an optimizer's state."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import spread_of
from layerseq.errors import BadKeyError, BadValueError
from layerseq.optim.store import Store
from layerseq.runtime.holding import current_value, set_current_value


class Hyperparams(Mapping[str, Any]):
    """Injected hyperparameters by name. A name that occurs twice is prefixed by its place in the state."""

    def __init__(self, store: Store):
        self._store = store
        self._all = [bucket.slot for bucket in store.index.buckets if bucket.owners == (None,)]
        slots = [slot for slot in self._all if slot.split("/")[-2:-1] == ["hyperparams"]]
        names = [slot.rpartition("/")[2] for slot in slots]
        self._slots = {
            name if names.count(name) == 1 else _qualified(slot): slot
            for name, slot in zip(names, slots, strict=True)
        }

    def _slot(self, name: str) -> str:
        if name not in self._slots:
            hint = (
                f"It has {list(self)}." if self._slots else "Wrap the optimizer in optax.inject_hyperparams."
            )
            raise BadKeyError(f"the optimizer has no hyperparameter {name!r}. {hint}")
        return self._slots[name]

    def __getitem__(self, name: str) -> jax.Array:
        return current_value(self._store.variable(self._slot(name)))

    def __setitem__(self, name: str, value: jax.Array) -> None:
        slot = self._slot(name)
        old = current_value(self._store.variable(slot))
        schedule = "hyperparams_states".join(slot.rsplit("hyperparams", 1)) + "/"
        if any((other + "/").startswith(schedule) for other in self._all):
            raise BadValueError(
                f"'{name}' follows a schedule, which would overwrite it. Inject a number instead."
            )
        new = jnp.asarray(value)
        if new.shape != old.shape:
            raise BadValueError(f"'{name}' has shape {old.shape}, got {np.shape(value)}.")
        # An integer that was injected as a float's first value must not round what follows.
        if jnp.issubdtype(old.dtype, jnp.inexact) or not jnp.issubdtype(new.dtype, jnp.inexact):
            new = new.astype(old.dtype)
        if sharding := spread_of(old):
            new = jax.device_put(new, sharding)
        set_current_value(self._store.variable(slot), new)

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"'{name}': {value}" for name, value in self.items()) + "}"


def _qualified(slot: str) -> str:
    return "/".join(
        part for part in slot.split("/") if part not in ("inner_states", "inner_state", "hyperparams")
    )
