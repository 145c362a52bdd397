"""One Optax update over packed parameters and state, leaving out the parameters that are idle."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq.arrays import on_device, type_of
from layerseq.optim.evaluate import Evaluation
from layerseq.optim.program import Counted, Program, SharedCountError, StandInError, Value
from layerseq.optim.slots import PieceKey, Skeleton, outline
from layerseq.optim.store import Bucket
from layerseq.paths import Keywords
from layerseq.upstream.jaxprs import ArrayType, Jaxpr
from layerseq.upstream.optax import GATHERING, is_uniform

# True, False, or a Boolean array with an entry for each row.
Mask = Any


class Group(NamedTuple):
    """One parameter, or the stacked rows of several."""

    paths: tuple[str, ...]
    value: jax.Array
    gradient: jax.Array
    active: Mask  # True, False, or a Boolean array with one entry per path


class Result(NamedTuple):
    """The new array of each group and bucket."""

    values: list[jax.Array]
    state: list[jax.Array]
    couples: bool  # whether the transformation ties parameters together, so that none can be left out
    joins: bool  # whether it lays them end to end in one array


class Traced(NamedTuple):
    """The jaxpr of `tx.update`. It takes the gradients and values of `names`, then the state's leaves."""

    jaxpr: Jaxpr
    names: tuple[str, ...]
    skeleton: Skeleton


# A program, with its step for each parameter and its new value for each piece of state.
Analysis = tuple[Program, dict[str, Value], dict[PieceKey, Value]]


def where_active(active: Mask, new: jax.Array, old: jax.Array, stacked: bool) -> jax.Array:
    """`new` in the active rows, and `old` with its bits in the others."""
    if isinstance(active, bool):
        return new if active else old
    mask = active.reshape((-1, *[1] * (new.ndim - 1)) if stacked else ())
    return jnp.where(mask, new, old)


class Update:
    """The update that `tx` would make on the flat dict of parameters."""

    def __init__(
        self,
        skeleton: Skeleton,
        groups: Sequence[Group],
        state: Mapping[Bucket, jax.Array],
        counters: Mapping[str, str],
    ):
        self.counters = counters
        self.skeleton, self.groups, self.state = skeleton, groups, state
        self.paths = [path for group in groups for path in group.paths]
        self.owner: dict[Any, Any] = {None: None, **{path: k for k, path in enumerate(self.paths)}}
        self.group_of = [number for number, group in enumerate(groups) for _ in group.paths]
        self.row_of = [row for group in groups for row in range(len(group.paths))]
        self.bucket_of = {key: bucket for bucket in state for key in bucket.pieces()}

    def active(self, owners: Sequence[int]) -> Mask:
        """The active flags of some owners."""
        pieces = []
        for number, own in itertools.groupby(owners, self.group_of.__getitem__):
            group, picked = self.groups[number], [self.row_of[owner] for owner in own]
            is_whole = isinstance(group.active, bool) or picked == list(range(len(group.paths)))
            pieces.append((group.active if is_whole else group.active[np.array(picked)], len(picked)))
        first = pieces[0][0]
        if len(pieces) == 1 or (isinstance(first, bool) and all(flags is first for flags, _ in pieces)):
            return first
        return jnp.concatenate([jnp.broadcast_to(flags, count) for flags, count in pieces])

    def run(self, tx: optax.GradientTransformation, order: Sequence[str], extra: Keywords) -> Result:
        """Traces `tx` with the parameters in `order`, and applies it to the stacked arrays."""
        try:
            program, steps, pieces = self._program(tx, order, extra, self._stand_ins(tx))
        except StandInError:
            program, steps, pieces = self._program(tx, order, extra, {})
        results = Evaluation(program, [*steps.values(), *pieces.values()], self.active)

        def gather(values: list[Value]) -> Any:
            return on_device(results.many(values) if len(values) > 1 else results.one(values[0]))

        values = []
        for group in self.groups:
            step = gather([steps[path] for path in group.paths])
            moved = (group.value + step).astype(group.value.dtype)
            values.append(where_active(group.active, moved, group.value, len(group.paths) > 1))
        state = []
        for bucket, old in self.state.items():
            new = jnp.asarray(gather([pieces[key] for key in bucket.pieces()]))
            if bucket.owners[0] is not None:
                active = self.active([self.owner[path] for path in bucket.owners])
                new = where_active(active, new, old, bucket.stacked)
            state.append(new)
        return Result(values, state, program.couples, program.joins)

    def _stand_ins(self, tx: optax.GradientTransformation) -> dict[int, list[int]]:
        """Where it is safe, a group's second row stands for the rest: tracing every row takes seconds."""
        whole = {group.paths for group in self.groups} | {(None,), tuple(self.paths)}
        if not (is_uniform(tx) and all(bucket.owners in whole for bucket in self.state)):
            return {}
        rests = [[self.owner[path] for path in group.paths[1:]] for group in self.groups]
        return {rest[0]: rest for rest in rests if len(rest) > 1}

    def _program(
        self,
        tx: optax.GradientTransformation,
        order: Sequence[str],
        extra: Keywords,
        stands_for: dict[int, list[int]],
    ) -> Analysis:
        absent = {self.paths[owner] for owners in stands_for.values() for owner in owners[1:]}
        traced = self._trace(tx, tuple(path for path in order if path not in absent), extra)
        try:
            return self._analyse(Program(self.group_of, stands_for), traced, own_counts=True)
        except SharedCountError:
            return self._analyse(Program(self.group_of, stands_for), traced, own_counts=False)

    def _trace(self, tx: optax.GradientTransformation, names: tuple[str, ...], extra: Keywords) -> Traced:
        types = [(_one(g.gradient, g.paths), _one(g.value, g.paths)) for g in self.groups]
        gradients, values = ([types[self.group_of[self.owner[p]]][side] for p in names] for side in (0, 1))
        skeleton = (
            self.skeleton if len(names) == len(self.paths) else outline(tx, names, values, self.counters)
        )

        def update(gradients: list[jax.Array], values: list[jax.Array], leaves: list[jax.Array]) -> Any:
            trees = [dict(zip(names, arrays, strict=True)) for arrays in (gradients, values)]
            state = skeleton.treedef.unflatten(leaves)
            steps, state = optax.with_extra_args_support(tx).update(trees[0], state, trees[1], **extra)
            return [steps[path] for path in names], skeleton.treedef.flatten_up_to(state)

        samples = {bucket: _one(array, bucket.owners) for bucket, array in self.state.items()}
        keys = [(leaf.slot, leaf.counted[0] if leaf.counted else leaf.owner) for leaf in skeleton.leaves]
        jaxpr = jax.make_jaxpr(update)(gradients, values, [samples[self.bucket_of[key]] for key in keys])
        return Traced(jaxpr, names, skeleton)

    def _analyse(self, program: Program, traced: Traced, own_counts: bool) -> Analysis:
        jaxpr, names, skeleton = traced

        def inputs(array: jax.Array, paths: Sequence[str | None], stateful: bool) -> list[Value]:
            owners = [self.owner[path] for path in paths]
            owned = owners[0] is not None
            node = program.input(array, owners if owned else (), stateful and owned)
            return [Value(node, 0, owner) for owner in owners]

        gradients, values = [], []
        for group in self.groups:
            gradient = group.gradient
            gradient = where_active(group.active, gradient, jnp.zeros_like(gradient), len(group.paths) > 1)
            gradients += inputs(gradient, group.paths, False)
            values += inputs(group.value, group.paths, True)
        arguments: list[jax.Array] = [
            side[self.owner[path]] for side in (gradients, values) for path in names
        ]
        old: dict[PieceKey, Value] = {}
        for bucket, array in self.state.items():
            old.update(zip(bucket.pieces(), inputs(array, bucket.owners, True), strict=True))
        for leaf in skeleton.leaves:
            if not leaf.counted:
                arguments.append(old[leaf.slot, leaf.owner])
            elif own_counts:
                arguments.append(Counted(local={self.owner[p]: old[leaf.slot, p] for p in leaf.counted}))
            else:
                counts = [jnp.max(array) for bucket, array in self.state.items() if bucket.slot == leaf.slot]
                arguments += inputs(jnp.max(jnp.stack(counts)), [None], False)

        outputs = program.inline(jaxpr, arguments)
        program.couples |= not own_counts or not GATHERING.isdisjoint(skeleton.kinds)

        def settle(value: jax.Array, path: str | None) -> dict[Any, Value]:
            """The result for `path`, and for all that it stands for."""
            owner = self.owner[path]
            value = program.localised(value, owner)
            if owner is not None and value.owner == owner:
                return {self.paths[row.owner]: row for row in program.each(value) if row.owner is not None}
            if not program.stands_for.keys().isdisjoint((owner, value.owner)):
                raise StandInError
            program.couples |= owner is not None and value.owner is not None
            return {path: value}

        steps: dict[str, Value] = {}
        for name, value in zip(names, outputs, strict=False):
            steps.update(settle(value, name))
        pieces: dict[PieceKey, Value] = {}
        for leaf, value in zip(skeleton.leaves, outputs[len(names) :], strict=True):
            for path in leaf.counted or (leaf.owner,):
                pieces.update(((leaf.slot, owner), new) for owner, new in settle(value, path).items())
                if path is None and (new := pieces[leaf.slot, None]) != old[leaf.slot, None]:
                    program.couples |= new.node.tainted or leaf.beside
        return program, steps, pieces


def _one(array: jax.Array, owners: Sequence[str | None]) -> ArrayType:
    """The type of one owner's part of `array`."""
    return type_of(array[0] if len(owners) > 1 else array)
