"""Takes one update from a model's Variables to the pure step, and back."""

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import Leaf, bytes_of, is_on_host, kind_of, type_of
from layerseq.autodiff import marks
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent, Used
from layerseq.optim.step import Inputs, Settings, compiled_step, step, summarise
from layerseq.optim.store import Groups
from layerseq.rolling import runs, scope
from layerseq.rolling.rows import Layout
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.jit import as_sharded
from layerseq.runtime.notices import warn
from layerseq.upstream.traces import is_tracing

if TYPE_CHECKING:
    from layerseq.optim.optimizer import Optimizer

# An eager update of more parameters than this stacks the like ones, or it would take long to compile.
_MOST_UNSTACKED = 64


def apply(
    optimizer: "Optimizer", own: Parameters, gradients: list[Leaf], used: list[Used], extra: dict[str, Any]
) -> None:
    """Updates the parameters and the optimizer's state."""
    names, values, frozen, store = own.structure.paths, own.values(), own.frozen(), optimizer._store
    is_eager = not is_tracing()
    if is_eager and not store.index.groups and len(names) > _MOST_UNSTACKED:
        store.regroup(_like_groups(names, values, frozen))
    stacked, index = store.index.groups or (), own.structure.index
    apart = sorted(set(names).difference(*stacked))  # In the order of the store's step counts.
    layout = Layout(
        (*(tuple(map(index.__getitem__, group)) for group in stacked), *map(index.__getitem__, apart)),
        len(names),
    )
    members = [(part,) if isinstance(part, int) else part for part in layout.parts]
    packs, gradient_packs = layout.pack(values), layout.pack(gradients)
    flags = [
        _used_rows([used[i] for i in group], pack)
        for group, pack in zip(members, gradient_packs, strict=True)
    ]
    if is_eager and any(
        flag is None for flag in used
    ):  # Only the values can tell, and here they can be read.
        used = list(used)
        for group, rows in zip(members, jax.device_get(flags), strict=True):
            for i, row in zip(group, np.broadcast_to(rows, len(group)), strict=True):
                used[i] = (
                    used[i]
                    if used[i] is not None
                    else True
                    if row
                    else False
                    if marks.can_mark(values[i])
                    else None
                )
    skip = optimizer.unused == "skip"
    idle = [
        p for p, u, f in zip(names, used, frozen, strict=True) if skip and (f or not (u is True or u is None))
    ]
    if idle and (undeclared := optimizer._skeleton.undeclared()):
        warn(
            f"'{idle[0]}' is skipped, and the transformation has the counter '{undeclared[0]}', which may "
            "count its "
            f'steps or all steps. Say which: counters={{"{undeclared[0]}": "parameter"}} or "global".'
        )
    groups = tuple(tuple(names[i] for i in group) for group in members)
    settings = Settings(
        optimizer._options,
        optimizer._skeleton,
        optimizer._wide,
        optimizer._edited,
        store.index.buckets,
        names,
        groups,
        idle[0] if idle else None,
    )
    inputs = [
        Inputs(value, gradient, flag, summarise([frozen[i] for i in group]))
        for group, value, gradient, flag in zip(members, packs, gradient_packs, flags, strict=True)
    ]
    if is_eager:  # Flags become arguments, so that a change of task compiles little.
        inputs = [
            own._replace(used=_as_array(own.used, len(group)), frozen=_as_array(own.frozen, len(group)))
            for own, group in zip(inputs, members, strict=True)
        ]
        new, state = jax.block_until_ready(
            compiled_step(settings, optimizer.tx, extra, inputs, store.arrays())
        )
        new, state = as_sharded(new, packs), as_sharded(state, store.arrays())
    else:
        with scope.finished("update"):
            new, state = step(settings, optimizer.tx, extra, inputs, store.arrays())
    moved = layout.unpack(new)
    with uninterrupted():
        for group, after, before in zip(members, new, packs, strict=True):
            for i in group if after is not before else ():
                own.variables[i].set_raw_value(moved[i])
        store.assign(state)


def _as_array(flag: Any, count: int) -> Any:
    return np.broadcast_to(flag, count) if isinstance(flag, bool) else flag


def _used_rows(used: list[Used], gradient: Leaf) -> Any:
    """The flags of one group, read from its values where the tangent was rebuilt."""
    if all(flag is not None for flag in used):
        return summarise(used)
    return marks.rows_are_used(gradient) if len(used) > 1 else marks.is_used(gradient)[None]


def _like_groups(names: tuple[str, ...], values: list[Any], frozen: list[bool]) -> Groups:
    alike = collections.defaultdict(list)
    for path, value, is_frozen in zip(names, values, frozen, strict=True):
        if not is_on_host(value):
            alike[kind_of(value), is_frozen, bytes_of(type_of(value))].append(path)
    worthwhile = [
        g for (_, _, size), g in alike.items() if not runs.obstacle("auto", len(g), size, 0, held_twice=True)
    ]
    return tuple(sorted(map(tuple, worthwhile)))


def warn_of_futility(model: nnx.Module, tangent: Mapping[str, Any], own: Parameters, wrt: Filter) -> None:
    """Warns if no update of this kind can ever move anything."""
    if not own.variables and wrt is not nnx.Param and Parameters(model, nnx.Param).variables:
        warn(f"wrt={wrt!r} matches no parameter of the model, so nothing trains.")
    elif isinstance(tangent, Tangent) and tangent.is_of_constant and not any(own.frozen()):
        warn(
            "the loss uses no parameter of the model that it is given, so nothing trains. "
            "Does it call a model that it closes over, in place of its first argument?"
        )
