"""Takes one update from a model's Variables to the pure step, and back."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from layerseq.arrays import bytes_of, is_on_host, kind_of, type_of
from layerseq.autodiff import marks
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent, Used
from layerseq.optim.fields import OptimizerFields
from layerseq.optim.step import Inputs, Settings, compiled_step, step, summarise
from layerseq.optim.store import Groups
from layerseq.optim.update import Mask
from layerseq.packs import runs
from layerseq.packs.layout import Layout
from layerseq.paths import Keywords
from layerseq.rolling import scope
from layerseq.runtime.executor import as_sharded
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.notices import warn
from layerseq.upstream.traces import is_tracing

# An eager update of more parameters than this stacks the like ones, or it would take long to compile.
_MOST_UNSTACKED = 64


def apply(
    optimizer: OptimizerFields, own: Parameters, gradients: list[jax.Array], used: list[Used], extra: Keywords
) -> None:
    """Updates the parameters and the optimizer's state."""
    names, values, frozen, store = own.structure.paths, own.values(), own.frozen(), optimizer._store
    is_eager = not is_tracing()
    if is_eager and not store.index.groups and len(names) > _MOST_UNSTACKED:
        store.regroup(_like_groups(names, values, frozen))
    stacked, index = store.index.groups or (), own.structure.index
    apart = sorted(set(names).difference(*stacked))  # In the order of the store's step counts.
    members = [tuple(index[path] for path in group) for group in stacked] + [(index[path],) for path in apart]
    layout = Layout(tuple(members), len(names))
    packs, gradient_packs = layout.pack(values), layout.pack(gradients)
    flags = [
        _used_rows([used[i] for i in group], pack)
        for group, pack in zip(members, gradient_packs, strict=True)
    ]
    if is_eager and any(flag is None for flag in used):  # Only the values can tell, and they can be read.
        used = list(used)
        for group, rows in zip(members, jax.device_get(flags), strict=True):
            for i, is_used in zip(group, np.broadcast_to(rows, len(group)).tolist(), strict=True):
                if used[i] is None and (is_used or marks.can_mark(values[i])):
                    used[i] = is_used
    idle = _first_idle(optimizer, names, used, frozen)
    groups = tuple(tuple(names[i] for i in group) for group in members)
    settings = Settings(
        options=optimizer._options,
        skeleton=optimizer._skeleton,
        wide=optimizer._wide,
        edited=optimizer._edited,
        buckets=store.index.buckets,
        order=names,
        groups=groups,
        idle=idle,
    )
    inputs = [
        Inputs(value, gradient, flag, summarise([frozen[i] for i in group]))
        for group, value, gradient, flag in zip(members, packs, gradient_packs, flags, strict=True)
    ]
    if is_eager:  # Flags become arguments, so that a change of task compiles little.
        inputs = [
            given._replace(used=_as_array(given.used, len(group)), frozen=_as_array(given.frozen, len(group)))
            for given, group in zip(inputs, members, strict=True)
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


def _first_idle(
    optimizer: OptimizerFields, names: tuple[str, ...], used: list[Used], frozen: list[bool]
) -> str | None:
    """A parameter that is skipped, or that a Switch may skip. It warns if a counter makes that unclear."""
    triples = zip(names, used, frozen, strict=True)
    idle = [path for path, flag, is_frozen in triples if is_frozen or not (flag is True or flag is None)]
    if not idle or optimizer._options.unused != "skip":
        return None
    if undeclared := optimizer._skeleton.undeclared():
        warn(
            f"'{idle[0]}' is skipped, and the transformation has the counter '{undeclared[0]}', which may "
            f'count its steps or all steps. Say which: counters={{"{undeclared[0]}": "parameter"}} or '
            '"global".'
        )
    return idle[0]


def _as_array(flag: Mask, count: int) -> Any:
    return np.broadcast_to(flag, count) if isinstance(flag, bool) else flag


def _used_rows(used: list[Used], gradient: jax.Array) -> Any:
    """The flags of one group, read from its values where the tangent was rebuilt."""
    if all(flag is not None for flag in used):
        return summarise(used)
    return marks.rows_are_used(gradient) if len(used) > 1 else marks.is_used(gradient)[None]


def _like_groups(names: tuple[str, ...], values: list[jax.Array], frozen: list[bool]) -> Groups:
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
    elif isinstance(tangent, Tangent) and tangent._is_of_constant and not any(own.frozen()):
        warn(
            "the loss uses no parameter of the model that it is given, so nothing trains. "
            "Does it call a model that it closes over, in place of its first argument?"
        )
