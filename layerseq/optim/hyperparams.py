"""Reads and sets the values that `optax.inject_hyperparams` keeps in an optimizer's state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerseq.arrays import spread_of
from layerseq.compiler import current_value, set_current_value
from layerseq.errors import BadKeyError, BadValueError
from layerseq.optim.slots import name_of
from layerseq.optim.store import Store


class Hyperparams(Mapping[str, Any]):
    """Injected hyperparameters by name. A name that occurs twice is prefixed by its place in the state."""

    def __init__(self, present_store: Callable[[], Store]):
        self._present_store = present_store  # An optimizer gets a new store when it follows an edit.

    @property
    def _store(self) -> Store:
        return self._present_store()

    @property
    def _global_slots(self) -> list[str]:
        return [bucket.slot for bucket in self._store.index.buckets if bucket.is_global]

    @property
    def _slots(self) -> dict[str, str]:
        return _by_name([slot for slot in self._global_slots if is_injected(slot)])

    def _slot(self, name: str) -> str:
        if name in self._slots:
            return self._slots[name]
        hint = "Wrap the optimizer in optax.inject_hyperparams."
        if self._slots:
            hint = f"It has {list(self)}."
        raise BadKeyError(f"the optimizer has no hyperparameter {name!r}. {hint}")

    def _has_schedule(self, slot: str) -> bool:
        """Whether Optax keeps the state of a schedule for this value, under `hyperparams_states`."""
        before, _, after = slot.rpartition("hyperparams")
        schedule = f"{before}hyperparams_states{after}/"
        return any(f"{other}/".startswith(schedule) for other in self._global_slots)

    def __getitem__(self, name: str) -> jax.Array:
        return current_value(self._store.variable(self._slot(name)))

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        slot = self._slot(name)
        variable = self._store.variable(slot)
        old = current_value(variable)
        if self._has_schedule(slot):
            raise BadValueError(
                f"'{name}' follows a schedule, which would overwrite it. Inject a number instead."
            )
        new = jnp.asarray(value)
        if new.shape != old.shape:
            raise BadValueError(f"'{name}' has shape {old.shape}, got {np.shape(value)}.")
        set_current_value(variable, _made_like(new, old))

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"'{name}': {value}" for name, value in self.items()) + "}"


def is_injected(slot: str) -> bool:
    """Whether a slot holds a value of `optax.inject_hyperparams`."""
    holder, _, _ = slot.rpartition("/")
    return name_of(holder) == "hyperparams"


def _by_name(slots: list[str]) -> dict[str, str]:
    """Each slot under the name that a user knows it by."""
    names = [name_of(slot) for slot in slots]
    found = {}
    for name, slot in zip(names, slots, strict=True):
        if names.count(name) == 1:
            found[name] = slot
        else:
            found[_qualified(slot)] = slot
    return found


def _qualified(slot: str) -> str:
    """A slot without the fields that Optax's wrappers add."""
    wrappers = ("inner_states", "inner_state", "hyperparams")
    return "/".join(field for field in slot.split("/") if field not in wrappers)


def _made_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` with the dtype and the sharding of `old`, so that a step need not compile again."""
    # An integer that was injected as a float's first value must not round what follows.
    would_round = jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact)
    if not would_round:
        new = new.astype(old.dtype)
    sharding = spread_of(old)
    if sharding is not None:
        new = jax.device_put(new, sharding)
    return new
