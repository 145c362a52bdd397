"""One Optax update over packed parameters and state, leaving out the parameters that are idle."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from layerseq.graph.tracing import type_of
from layerseq.optim.evaluate import Evaluation
from layerseq.optim.program import Counted, Program, SharedCountError, Value
from layerseq.optim.slots import Key, Skeleton, working
from layerseq.optim.store import Bucket

# They gather gradients over several calls on one clock, which an idle parameter cannot pause.
_GATHERING = ("MultiStepsState", "ApplyEvery")


class Group(NamedTuple):
    """One parameter, or the stacked rows of several."""

    paths: tuple[str, ...]
    value: Any
    gradient: Any
    active: Any  # True, False, or a Boolean array with one entry per path


class Result(NamedTuple):
    """The new array of each group and bucket."""

    values: list[Any]
    state: list[Any]
    couples: bool  # whether the transformation ties parameters together, so that none can be left out


def where_active(active: Any, new: Any, old: Any, stacked: bool) -> Any:
    """`new` in the active rows, and `old` with its bits in the others."""
    if isinstance(active, bool):
        return new if active else old
    mask = active.reshape((-1, *[1] * (new.ndim - 1)) if stacked else ())
    return jnp.where(mask, new, old)


class Update:
    """The update that `tx` would make on the flat dict of parameters."""

    def __init__(self, skeleton: Skeleton, groups: Sequence[Group], state: Mapping[Bucket, Any]):
        self.skeleton, self.groups, self.state = skeleton, groups, state
        self.paths = [path for group in groups for path in group.paths]
        self.owner: dict[Any, Any] = {None: None, **{path: k for k, path in enumerate(self.paths)}}
        self.group_of = [number for number, group in enumerate(groups) for _ in group.paths]
        self.row_of = [row for group in groups for row in range(len(group.paths))]
        self.bucket_of = {key: bucket for bucket in state for key in bucket.pieces()}

    def active(self, owners: Sequence[int]) -> Any:
        """The active flags of some owners of one group."""
        group = self.groups[self.group_of[owners[0]]]
        if isinstance(group.active, bool):
            return group.active
        picked = [self.row_of[owner] for owner in owners]
        return group.active if picked == list(range(len(group.paths))) else group.active[np.array(picked)]

    def run(self, tx: Any, order: Sequence[str], extra: dict[str, Any]) -> Result:
        """Traces `tx` with the parameters in `order`, and applies it to the stacked arrays."""
        jaxpr = self._trace(tx, order, extra)
        try:
            program, steps, pieces = self._analyse(jaxpr, own_counts=True)
        except SharedCountError:
            program, steps, pieces = self._analyse(jaxpr, own_counts=False)
        results = Evaluation(program, [*steps.values(), *pieces.values()], self.active)

        def gather(values: list[Value]) -> Any:
            return results.many(values) if len(values) > 1 else results.one(values[0])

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
        return Result(values, state, program.couples)

    def _trace(self, tx: Any, order: Sequence[str], extra: dict[str, Any]) -> Any:
        """The jaxpr of `tx.update`. Its inputs are gradients, parameters and state leaves."""

        def update(gradients: list[Any], values: list[Any], leaves: list[Any]) -> Any:
            trees = [{path: arrays[self.owner[path]] for path in order} for arrays in (gradients, values)]
            state = self.skeleton.treedef.unflatten(leaves)
            steps, state = optax.with_extra_args_support(tx).update(trees[0], state, trees[1], **extra)
            return [steps[path] for path in self.paths], self.skeleton.treedef.flatten_up_to(state)

        gradients, values = (
            [row for g in self.groups for row in [_one(working(g[side]), g.paths)] * len(g.paths)]
            for side in (2, 1)
        )
        samples = {bucket: _one(array, bucket.owners) for bucket, array in self.state.items()}
        keys = [(leaf.slot, leaf.counted[0] if leaf.counted else leaf.owner) for leaf in self.skeleton.leaves]
        return jax.make_jaxpr(update)(gradients, values, [samples[self.bucket_of[key]] for key in keys])

    def _analyse(self, jaxpr: Any, own_counts: bool) -> tuple[Program, dict[str, Value], dict[Key, Value]]:
        program = Program(self.group_of)

        def inputs(array: Any, paths: Sequence[Any], stateful: bool) -> list[Value]:
            owners = [self.owner[path] for path in paths]
            owned = owners[0] is not None
            node = program.input(array, owners if owned else (), stateful and owned)
            return [Value(node, 0, owner) for owner in owners]

        arguments: list[Any] = []
        for group in self.groups:
            gradient = working(group.gradient)
            gradient = where_active(group.active, gradient, jnp.zeros_like(gradient), len(group.paths) > 1)
            arguments += inputs(gradient, group.paths, False)
        for group in self.groups:
            arguments += inputs(working(group.value), group.paths, True)
        old: dict[Key, Value] = {}
        for bucket, array in self.state.items():
            old.update(zip(bucket.pieces(), inputs(array, bucket.owners, True), strict=True))
        for leaf in self.skeleton.leaves:
            if not leaf.counted:
                arguments.append(old[leaf.slot, leaf.owner])
            elif own_counts:
                arguments.append(Counted(local={self.owner[p]: old[leaf.slot, p] for p in leaf.counted}))
            else:
                counts = [jnp.max(array) for bucket, array in self.state.items() if bucket.slot == leaf.slot]
                arguments += inputs(jnp.max(jnp.stack(counts)), [None], False)

        outputs = program.inline(jaxpr, arguments)
        program.couples |= not own_counts or any(kind in _GATHERING for kind in self.skeleton.kinds)

        def settle(value: Any, path: str | None) -> Value:
            value = program.localised(value, self.owner[path])
            program.couples |= path is not None and value.owner not in (None, self.owner[path])
            return value

        steps = {path: settle(value, path) for path, value in zip(self.paths, outputs, strict=False)}
        pieces: dict[Key, Value] = {}
        for leaf, value in zip(self.skeleton.leaves, outputs[len(self.paths) :], strict=True):
            for path in leaf.counted or (leaf.owner,):
                pieces[leaf.slot, path] = new = settle(value, path)
                if path is None and new != old[leaf.slot, None]:
                    program.couples |= new.node.tainted or leaf.beside
        return program, steps, pieces


def _one(array: Any, owners: Sequence[Any]) -> Any:
    """The type of one owner's part of `array`."""
    kind = type_of(array[0] if len(owners) > 1 else array)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)
