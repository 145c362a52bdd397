"""Keeps an update's arrays together: state follows a moved model, and several devices meet on one."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from layerseq.arrays import is_key, is_on_host
from layerseq.autodiff.structure import Parameters
from layerseq.devices import stacked_sharding
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.upstream.traces import is_tracer, is_tracing

Tree = TypeVar("Tree")


def of(array: jax.Array) -> frozenset[jax.Device]:
    """The devices that a concrete array lies on."""
    return frozenset(array.sharding.device_set)


def _is_committed(value: object) -> bool:
    return isinstance(value, jax.Array) and not is_tracer(value) and value.committed


def _replicated(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def left_behind(state: OptimizerState, found: Parameters) -> list[nnx.Variable[jax.Array]]:
    """The state that is committed to other devices than those that all parameters are committed to."""
    if is_tracing():
        return []
    values = [variable.get_raw_value() for variable in found.variables]
    if not all(map(_is_committed, values)):
        return []
    homes = set(map(of, values))
    if len(homes) != 1:
        return []
    variables = list(state.store.variables)
    if state.clock is not None:
        variables.append(state.clock)
    committed = [variable for variable in variables if _is_committed(variable.get_raw_value())]
    return [variable for variable in committed if of(variable.get_raw_value()) not in homes]


def follow_parameters(state: OptimizerState, found: Parameters) -> None:
    """Moves the state that is `left_behind`. What has its parameter's shape is split as that is."""
    variables = left_behind(state, found)
    if not variables:
        return
    store = state.store
    parameters = dict(zip(found.structure.paths, found.values(), strict=True))
    buckets = dict(zip(map(id, store.variables), store.index.buckets, strict=True))
    for variable in variables:
        array = variable.get_raw_value()
        bucket = buckets.get(id(variable))
        owners = [parameters[path] for path in bucket.paths] if bucket else []
        target = _sharding_for(array, owners, anywhere=next(iter(parameters.values())))
        if is_on_host(array) and array.sharding.memory_kind:
            target = target.with_memory_kind(array.sharding.memory_kind)
        variable.set_raw_value(jax.device_put(array, target))


def _sharding_for(
    state: jax.Array, owners: Sequence[jax.Array], anywhere: jax.Array
) -> jax.sharding.Sharding:
    if len(owners) == 1 and state.shape == owners[0].shape:
        return owners[0].sharding
    if owners and state.shape == (len(owners), *owners[0].shape):
        return stacked_sharding(owners[0].sharding) or owners[0].sharding
    return _replicated(anywhere.sharding)


def gathered(tree: Tree, beside: jax.Array) -> Tree:
    """`tree` with every array on the devices of `beside`."""
    target = _replicated(beside.sharding)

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
