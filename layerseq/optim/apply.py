"""Takes one update from a model's Variables to the pure step, and back."""

import collections
from collections.abc import Hashable

import jax
import numpy as np
import optax

from layerseq import packing
from layerseq.arrays import bytes_of, is_on_host, kind_of, type_of
from layerseq.autodiff import marks
from layerseq.autodiff.structure import Parameters, Structure
from layerseq.autodiff.tangent import Used
from layerseq.compiler import Layout
from layerseq.devices import as_sharded
from layerseq.errors import BadValueError
from layerseq.optim import placing
from layerseq.optim.fields import OptimizerFields
from layerseq.optim.masks import Mask, as_vector, summarise
from layerseq.optim.step import Inputs, Settings, compiled_step, step
from layerseq.optim.store import Groups
from layerseq.paths import Keywords
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

# An eager update of more parameters than this stacks the like ones, or it would take long to compile.
_MOST_UNSTACKED = 64


def apply(
    optimizer: OptimizerFields, own: Parameters, gradients: list[jax.Array], used: list[Used], extra: Keywords
) -> None:
    """Updates the parameters and the optimizer's state."""
    names = own.structure.paths
    values = own.values()
    frozen = own.frozen()
    store = optimizer._store
    is_eager = not is_tracing()
    if is_eager and not store.index.groups and len(names) > _MOST_UNSTACKED:
        store.regroup(_like_groups(names, values, frozen))

    layout = _layout_for(store.index.groups or (), own.structure)
    inputs = _packed_inputs(layout, values, gradients, used, frozen)
    if is_eager and any(flag is None for flag in used):
        used = _read_from_values(layout, inputs, values, used)
    settings = _settings_for(optimizer, names, layout, _first_idle(optimizer, names, used, frozen))

    if is_eager:
        packs, state = _step_eagerly(settings, optimizer.tx, extra, inputs, store.arrays())
    else:
        with Layout.on_whole_packs("update"):
            packs, state = step(settings, optimizer.tx, extra, inputs, store.arrays())

    moved = layout.unpack(packs)
    with uninterrupted():
        for group, pack, given in zip(layout.groups, packs, inputs, strict=True):
            if pack is given.value:  # An idle group must not count as written to.
                continue
            for number in group:
                own.variables[number].set_raw_value(moved[number])
        store.assign(state)


def _like_groups(names: tuple[str, ...], values: list[jax.Array], frozen: list[bool]) -> Groups:
    """The groups of like parameters that are worth stacking."""
    alike: dict[tuple[Hashable, bool, int], list[str]] = collections.defaultdict(list)
    for path, value, is_frozen in zip(names, values, frozen, strict=True):
        if not is_on_host(value):
            alike[(kind_of(value), placing.of(value)), is_frozen, bytes_of(type_of(value))].append(path)
    groups = []
    for (_, _, size), paths in alike.items():
        if not packing.obstacle("auto", len(paths), size, 0, held_twice=True):
            groups.append(tuple(paths))
    return tuple(sorted(groups))


def _layout_for(stacked: Groups, structure: Structure) -> Layout:
    """The layout that stacks the parameters as their state is stacked."""
    lone = sorted(set(structure.paths).difference(*stacked))  # In the order of the store's step counts.
    groups = [tuple(structure.index[path] for path in paths) for paths in stacked]
    groups += [(structure.index[path],) for path in lone]
    return Layout(tuple(groups), len(structure.paths))


def _packed_inputs(
    layout: Layout, values: list[jax.Array], gradients: list[jax.Array], used: list[Used], frozen: list[bool]
) -> list[Inputs]:
    inputs = []
    for group, value, gradient in zip(
        layout.groups, layout.pack(values), layout.pack(gradients), strict=True
    ):
        used_rows = _used_rows([used[number] for number in group], gradient)
        frozen_rows = summarise([frozen[number] for number in group])
        inputs.append(Inputs(value, gradient, used_rows, frozen_rows))
    return inputs


def _used_rows(used: list[Used], gradient: jax.Array) -> Mask:
    """The flags of one group, read from its values where the tangent was rebuilt."""
    known = [flag for flag in used if flag is not None]
    if len(known) == len(used):
        return summarise(known)
    if len(used) > 1:
        return marks.rows_are_used(gradient)
    return marks.is_used(gradient)[None]


def _read_from_values(
    layout: Layout, inputs: list[Inputs], values: list[jax.Array], used: list[Used]
) -> list[Used]:
    """`used`, with True or False where only the values could tell. Outside a trace they can be read."""
    known = list(used)
    masks = jax.device_get([given.used for given in inputs])
    for group, mask in zip(layout.groups, masks, strict=True):
        flags = np.broadcast_to(mask, len(group)).tolist()
        for number, is_used in zip(group, flags, strict=True):
            # A lone zero may well be used, so it stays in doubt.
            if used[number] is None and (is_used or marks.can_mark(values[number])):
                known[number] = is_used
    return known


def _first_idle(
    optimizer: OptimizerFields, names: tuple[str, ...], used: list[Used], frozen: list[bool]
) -> str | None:
    """A parameter that is skipped, or that a Switch may skip. It raises if a counter makes that unclear."""
    if optimizer._options.unused != "skip":
        return None
    for path, flag, is_frozen in zip(names, used, frozen, strict=True):
        may_be_unused = flag is not True and flag is not None
        if is_frozen or may_be_unused:
            _require_declared_counters(optimizer, path)
            return path
    return None


def _require_declared_counters(optimizer: OptimizerFields, idle: str) -> None:
    undeclared = optimizer._skeleton.undeclared()
    if undeclared:
        raise BadValueError(
            f"'{idle}' is skipped, and the transformation has the counter '{undeclared[0]}', which may "
            f'count its steps or all steps. Say which: counters={{"{undeclared[0]}": "parameter"}} or '
            '"global".'
        )


def _settings_for(
    optimizer: OptimizerFields, names: tuple[str, ...], layout: Layout, idle: str | None
) -> Settings:
    return Settings(
        options=optimizer._options,
        skeleton=optimizer._skeleton,
        wide=optimizer._wide,
        edited=optimizer._edited,
        buckets=optimizer._store.index.buckets,
        order=names,
        groups=tuple(tuple(names[number] for number in group) for group in layout.groups),
        idle=idle,
    )


def _step_eagerly(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    inputs: list[Inputs],
    state: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """`step`, compiled by itself."""
    # Flags become arguments, so that a change of task compiles little.
    arguments = []
    for paths, given in zip(settings.groups, inputs, strict=True):
        used = as_vector(given.used, len(paths))
        frozen = as_vector(given.frozen, len(paths))
        arguments.append(given._replace(used=used, frozen=frozen))
    if len({placing.of(given.value) for given in inputs}) > 1:
        return _step_on_one_device(settings, tx, extra, arguments, state)
    # Wait, so that a step that fails raises before anything is written.
    packs, new_state = jax.block_until_ready(compiled_step(settings, tx, extra, arguments, state))
    return as_sharded(packs, [given.value for given in inputs]), as_sharded(new_state, state)


def _step_on_one_device(
    settings: Settings,
    tx: optax.GradientTransformation,
    extra: Keywords,
    inputs: list[Inputs],
    state: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The step for layers on several devices. A transformation may need them all at once, as for a norm."""
    old = [given.value for given in inputs], state
    extra, inputs, state = placing.gathered((extra, inputs, state), beside=inputs[0].value)
    new = compiled_step(settings, tx, extra, inputs, state)
    return jax.block_until_ready(jax.tree.map(placing.put_back, new, old))
