"""Brings arrays from several devices together for an eager update, and takes the results back."""

from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.arrays import is_key

Tree = TypeVar("Tree")


def of(array: jax.Array) -> frozenset[jax.Device]:
    """The devices that a concrete array lies on."""
    return frozenset(array.sharding.device_set)


def gathered(tree: Tree, beside: jax.Array) -> Tree:
    """`tree` with every array on the devices of `beside`."""
    target = beside.sharding
    if isinstance(target, NamedSharding):
        target = NamedSharding(target.mesh, PartitionSpec())

    def move(leaf: object) -> object:
        if isinstance(leaf, jax.Array) and of(leaf) != of(beside):
            return jax.device_put(leaf, target)
        return leaf

    return jax.tree.map(move, tree)


def put_back(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` where `old` lies, and committed only if that is."""
    if old.committed or is_key(old):
        return jax.device_put(new, old.sharding)
    if not new.committed:
        return new
    # JAX has no way to free an array from its device but through the host.
    values = np.asarray(new)
    with jax.default_device(*of(old)):
        if jax.typeof(new).weak_type and not new.ndim:
            return jax.device_put(values.item())
        return jax.device_put(values)
