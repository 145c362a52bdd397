"""One Optax update over packed parameters and state, leaving out the parameters that are idle."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq.arrays import PyTree, on_device, type_of
from layerseq.optim.evaluate import Evaluation
from layerseq.optim.flags import Flags, where_active
from layerseq.optim.merging import Counted, MergedUpdate, Operand, Output, SharedCountError, StandInError
from layerseq.optim.slots import PieceKey, Skeleton, StateLeaf, outline
from layerseq.optim.store import Bucket
from layerseq.paths import Keywords
from layerseq.upstream.jaxprs import ArrayType, Jaxpr
from layerseq.upstream.optax import GATHERING, is_uniform

# A function of a group's number and its step.
Adjust = Callable[[int, jax.Array], jax.Array]


class GroupArrays(NamedTuple):
    """One parameter, or the stacked rows of several."""

    paths: tuple[str, ...]
    value: jax.Array
    gradient: jax.Array
    active: Flags

    @property
    def stacked(self) -> bool:
        return len(self.paths) > 1


class Updated(NamedTuple):
    """The new array of each group and bucket."""

    values: list[jax.Array]
    state: list[jax.Array]
    couples: bool  # whether the transformation ties parameters together, so that none can be left out
    joins: bool  # whether it lays them end to end in one array


class TracedUpdate(NamedTuple):
    """The jaxpr of `tx.update`. It takes the gradients and values of `names`, then the state's leaves."""

    jaxpr: Jaxpr
    names: tuple[str, ...]
    skeleton: Skeleton


class MergedOutputs(NamedTuple):
    """A merged update, and which of its outputs are the results."""

    merged: MergedUpdate
    steps: dict[str, Output]  # what is added to each parameter
    pieces: dict[PieceKey, Output]  # the new value of each piece of state


class Update:
    """The update that `tx` would make on the flat dict of parameters.

    An owner is the number of a parameter, counted through the groups.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        groups: Sequence[GroupArrays],
        state: Mapping[Bucket, jax.Array],
        counters: Mapping[str, str],
    ):
        self.skeleton = skeleton
        self.groups = groups
        self.state = state
        self.counters = counters
        self.paths = [path for group in groups for path in group.paths]
        self.owner = {path: number for number, path in enumerate(self.paths)}
        self.group_of = [number for number, group in enumerate(groups) for _ in group.paths]
        self.row_of = [row for group in groups for row in range(len(group.paths))]
        self.bucket_of = {key: bucket for bucket in state for key in bucket.pieces()}

    def active(self, owners: Sequence[int]) -> Flags:
        """The active flags of some owners."""
        flags, counts = [], []
        for number, neighbours in itertools.groupby(owners, self.group_of.__getitem__):
            picked = [self.row_of[owner] for owner in neighbours]
            flags.append(_active_rows(self.groups[number], picked))
            counts.append(len(picked))
        first = flags[0]
        is_constant = isinstance(first, bool) and all(own is first for own in flags)
        if len(flags) == 1 or is_constant:
            return first
        return jnp.concatenate(list(map(jnp.broadcast_to, flags, counts)))

    def run(
        self,
        tx: optax.GradientTransformation,
        order: Sequence[str],
        extra: Keywords,
        adjust: Adjust = lambda number, step: step,
    ) -> Updated:
        """Traces `tx` with the parameters in `order`, and applies it to the stacked arrays.

        `adjust` may change the step of each group.
        """
        try:
            merged, steps, pieces = self._merge(tx, order, extra, self._stand_ins(tx))
        except StandInError:
            merged, steps, pieces = self._merge(tx, order, extra, {})
        results = Evaluation(merged, [*steps.values(), *pieces.values()], self.active)

        values = []
        for number, group in enumerate(self.groups):
            step = _array_of(results, [steps[path] for path in group.paths])
            step = adjust(number, step)
            moved = (group.value + step).astype(group.value.dtype)
            values.append(where_active(group.active, moved, group.value, group.stacked))
        state = []
        for bucket, old in self.state.items():
            new = jnp.asarray(_array_of(results, [pieces[key] for key in bucket.pieces()]))
            if not bucket.is_global:
                active = self.active([self.owner[path] for path in bucket.paths])
                new = where_active(active, new, old, bucket.stacked)
            state.append(new)
        return Updated(values, state, merged.couples, merged.joins)

    def _stand_ins(self, tx: optax.GradientTransformation) -> dict[int, list[int]]:
        """The second row of each group, with the rows that it stands for; nothing where that is not safe.

        This second path hands Optax only two rows of a group. It about halves tracing in a deep model.
        """
        whole = {group.paths for group in self.groups} | {(None,), tuple(self.paths)}
        if not is_uniform(tx) or any(bucket.owners not in whole for bucket in self.state):
            return {}
        stands_for = {}
        for group in self.groups:
            rest = [self.owner[path] for path in group.paths[1:]]
            if len(rest) > 1:
                stands_for[rest[0]] = rest
        return stands_for

    def _merge(
        self,
        tx: optax.GradientTransformation,
        order: Sequence[str],
        extra: Keywords,
        stands_for: dict[int, list[int]],
    ) -> MergedOutputs:
        """Traces the update and merges it: with each parameter's own step count, or else with one for all."""
        absent = {self.paths[owner] for owners in stands_for.values() for owner in owners[1:]}
        names = tuple(path for path in order if path not in absent)
        traced = self._trace(tx, names, extra)
        try:
            return self._analyse(MergedUpdate(self.group_of, stands_for), traced, own_counts=True)
        except SharedCountError:
            return self._analyse(MergedUpdate(self.group_of, stands_for), traced, own_counts=False)

    def _trace(
        self, tx: optax.GradientTransformation, names: tuple[str, ...], extra: Keywords
    ) -> TracedUpdate:
        gradient_types, value_types = [], []
        for group in self.groups:
            gradient_types.append(_row_type(group.gradient, group.stacked))
            value_types.append(_row_type(group.value, group.stacked))
        numbers = [self.group_of[self.owner[path]] for path in names]
        gradients = [gradient_types[number] for number in numbers]
        values = [value_types[number] for number in numbers]
        skeleton = self.skeleton
        if len(names) != len(self.paths):
            skeleton = outline(tx, names, values, self.counters)

        def update(gradients: list[jax.Array], values: list[jax.Array], leaves: list[jax.Array]) -> PyTree:
            updates = dict(zip(names, gradients, strict=True))
            parameters = dict(zip(names, values, strict=True))
            state = skeleton.treedef.unflatten(leaves)
            steps, state = optax.with_extra_args_support(tx).update(updates, state, parameters, **extra)
            return [steps[path] for path in names], skeleton.treedef.flatten_up_to(state)

        state_types = {bucket: _row_type(array, bucket.stacked) for bucket, array in self.state.items()}
        leaves = [state_types[self.bucket_of[leaf.slot, leaf.owners[0]]] for leaf in skeleton.leaves]
        jaxpr = jax.make_jaxpr(update)(gradients, values, leaves)
        return TracedUpdate(jaxpr, names, skeleton)

    def _analyse(self, merged: MergedUpdate, traced: TracedUpdate, own_counts: bool) -> MergedOutputs:
        jaxpr, names, skeleton = traced
        arguments: list[Operand] = [*self._parameter_inputs(merged, names)]
        old: dict[PieceKey, Output] = {}
        for bucket, array in self.state.items():
            inputs = self._inputs(merged, array, bucket.paths, stateful=True)
            old.update(zip(bucket.pieces(), inputs, strict=True))
        for leaf in skeleton.leaves:
            if not leaf.counted:
                arguments.append(old[leaf.slot, leaf.owner])
            elif own_counts:
                arguments.append(Counted(local={self.owner[p]: old[leaf.slot, p] for p in leaf.counted}))
            else:
                arguments += self._inputs(merged, self._highest_count(leaf.slot), (), stateful=False)

        outputs = merged.inline(jaxpr, arguments)
        merged.couples |= not own_counts or not GATHERING.isdisjoint(skeleton.kinds)

        steps: dict[str, Output] = {}
        for name, value in zip(names, outputs[: len(names)], strict=True):
            steps.update(self._results_for(merged, value, name))
        pieces: dict[PieceKey, Output] = {}
        for leaf, value in zip(skeleton.leaves, outputs[len(names) :], strict=True):
            for path in leaf.owners:
                if path is None:
                    pieces[leaf.slot, None] = _shared_result(merged, value, leaf, old[leaf.slot, None])
                    continue
                for row_path, new in self._results_for(merged, value, path).items():
                    pieces[leaf.slot, row_path] = new
        return MergedOutputs(merged, steps, pieces)

    def _inputs(
        self, merged: MergedUpdate, array: jax.Array, paths: Sequence[str], stateful: bool
    ) -> list[Output]:
        """Adds an array, and returns its row for each path. Without paths it is one global value."""
        if not paths:
            return [Output(merged.input(array), 0, None)]
        owners = [self.owner[path] for path in paths]
        vertex = merged.input(array, owners, stateful)
        return [Output(vertex, 0, owner) for owner in owners]

    def _parameter_inputs(self, merged: MergedUpdate, names: Sequence[str]) -> list[Output]:
        """The gradients of `names`, with zeros for the idle, and then their values."""
        gradients, values = [], []
        for group in self.groups:
            zeros = jnp.zeros_like(group.gradient)
            gradient = where_active(group.active, group.gradient, zeros, group.stacked)
            gradients += self._inputs(merged, gradient, group.paths, stateful=False)
            values += self._inputs(merged, group.value, group.paths, stateful=True)
        owners = [self.owner[path] for path in names]
        return [gradients[owner] for owner in owners] + [values[owner] for owner in owners]

    def _highest_count(self, slot: str) -> jax.Array:
        counts = [jnp.max(array) for bucket, array in self.state.items() if bucket.slot == slot]
        return jnp.max(jnp.stack(counts))

    def _results_for(self, merged: MergedUpdate, value: Operand, path: str) -> dict[str, Output]:
        """The result for `path`, and for all that it stands for."""
        owner = self.owner[path]
        result = merged.localised(value, owner)
        if result.owner == owner:
            return {self.paths[row.owner]: row for row in merged.each(result) if row.owner is not None}
        if owner in merged.stands_for or result.owner in merged.stands_for:
            raise StandInError
        merged.couples |= result.owner is not None
        return {path: result}


def _shared_result(merged: MergedUpdate, value: Operand, leaf: StateLeaf, old: Output) -> Output:
    """The result for a leaf that belongs to no parameter."""
    result = merged.localised(value, None)
    if result.owner in merged.stands_for:
        raise StandInError
    if result != old:
        merged.couples |= result.vertex.tainted or leaf.beside
    return result


def _active_rows(group: GroupArrays, picked: list[int]) -> Flags:
    if isinstance(group.active, bool) or picked == list(range(len(group.paths))):
        return group.active
    return group.active[np.array(picked)]


def _array_of(results: Evaluation, outputs: list[Output]) -> jax.Array:
    """The array of one output, or those of several stacked."""
    if len(outputs) > 1:
        return on_device(results.many(outputs))
    return on_device(results.one(outputs[0]))


def _row_type(array: jax.Array, stacked: bool) -> ArrayType:
    """The type of what one owner has of `array`."""
    if stacked:
        return type_of(array[0])
    return type_of(array)
