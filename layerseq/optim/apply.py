"""Takes one update from a model's Variables to the pure step, and back."""

import collections
from collections.abc import Callable, Hashable, Mapping

import jax
import numpy as np
import optax
from flax import nnx

from layerseq import packing
from layerseq.arrays import bytes_of, is_on_host, kind_of, type_of
from layerseq.autodiff import marks
from layerseq.autodiff.structure import Filter, Parameters, Structure, is_frozen
from layerseq.autodiff.tangent import Tangent, Used
from layerseq.compiler import Layout
from layerseq.devices import as_sharded
from layerseq.errors import BadValueError, UsageError
from layerseq.optim import placing
from layerseq.optim.flags import Flags, as_vector, summarise
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.step import Inputs, Settings, compiled_step, step
from layerseq.optim.store import Groups
from layerseq.paths import Keywords
from layerseq.upstream.traces import is_tracing

# An eager update of more parameters than this stacks the like ones, or it would take long to compile.
_MOST_UNSTACKED = 64


def prepare_update(
    state: OptimizerState, own: Parameters, gradients: list[jax.Array], used: list[Used], extra: Keywords
) -> Callable[[], None]:
    """Computes one update. The function returned writes it to the parameters and to the optimizer's store."""
    names = own.structure.paths
    values = own.values()
    frozen = own.frozen()
    store = state.store
    is_eager = not is_tracing()
    if is_eager and not store.index.groups and len(names) > _MOST_UNSTACKED:
        store.regroup(_like_groups(names, values, frozen))

    layout = _layout_for(store.index.groups or (), own.structure)
    inputs = _packed_inputs(layout, values, gradients, used, frozen)
    if is_eager and any(flag is None for flag in used):
        used = _read_from_values(layout, inputs, values, used)
    settings = _settings_for(state, names, layout, _first_idle(state, names, used, frozen))

    if is_eager:
        packs, arrays = _step_eagerly(settings, state.tx, extra, inputs, store.arrays())
    else:
        with Layout.on_whole_packs("update"):
            packs, arrays = step(settings, state.tx, extra, inputs, store.arrays())

    moved = layout.unpack(packs)

    def write() -> None:
        for group, pack, given in zip(layout.groups, packs, inputs, strict=True):
            if pack is given.value:  # An idle group must not count as written to.
                continue
            for number in group:
                own.variables[number].set_raw_value(moved[number])
        store.assign(arrays)
        state.set_count(state.count + 1)

    return write


def _like_groups(names: tuple[str, ...], values: list[jax.Array], frozen: list[bool]) -> Groups:
    """The groups of like parameters that are worth stacking."""
    alike: dict[tuple[Hashable, bool, int], list[str]] = collections.defaultdict(list)
    for path, value, stays in zip(names, values, frozen, strict=True):
        if not is_on_host(value):
            alike[(kind_of(value), placing.of(value)), stays, bytes_of(type_of(value))].append(path)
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


def _used_rows(used: list[Used], gradient: jax.Array) -> Flags:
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
    read = jax.device_get([given.used for given in inputs])
    for group, own in zip(layout.groups, read, strict=True):
        flags = np.broadcast_to(own, len(group)).tolist()
        for number, is_used in zip(group, flags, strict=True):
            # A lone zero may well be used, so it stays in doubt.
            if used[number] is None and (is_used or marks.can_mark(values[number])):
                known[number] = is_used
    return known


def _first_idle(
    state: OptimizerState, names: tuple[str, ...], used: list[Used], frozen: list[bool]
) -> str | None:
    """A parameter that is skipped, or that a Switch may skip. It raises if a counter makes that unclear."""
    if state.options.unused != "skip":
        return None
    for path, flag, stays in zip(names, used, frozen, strict=True):
        may_be_unused = flag is not True and flag is not None
        if stays or may_be_unused:
            _require_declared_counters(state, path)
            return path
    return None


def _require_declared_counters(state: OptimizerState, idle: str) -> None:
    undeclared = state.skeleton.undeclared()
    if undeclared:
        raise BadValueError(
            f"'{idle}' is skipped, and the transformation has the counter '{undeclared[0]}', which may "
            f'count its steps or all steps. Say which: counters={{"{undeclared[0]}": "parameter"}} or '
            '"global".'
        )


def _settings_for(
    state: OptimizerState, names: tuple[str, ...], layout: Layout, idle: str | None
) -> Settings:
    return Settings(
        options=state.options,
        skeleton=state.skeleton,
        wide=state.wide,
        edited=state.edited,
        buckets=state.store.index.buckets,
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


def require_something_trains(
    model: nnx.Module, tangent: Mapping[str, object], own: Parameters, wrt: Filter
) -> None:
    """Raises if no update of this kind can ever move anything."""
    if not own.variables and wrt is not nnx.Param and Parameters(model, nnx.Param).variables:
        raise BadValueError(
            f"wrt={wrt!r} matches no parameter of the model, so nothing would train. "
            "Add the layers that it is meant for first, or pass another filter."
        )
    if not isinstance(tangent, Tangent) or not tangent._closed_over:
        return
    for path, variable in zip(own.structure.paths, own.variables, strict=True):
        if id(variable) in tangent._closed_over and not is_frozen(variable):
            raise UsageError(
                f"the loss uses no parameter of the model that it is given, but it closes over '{path}', "
                "which is a constant there. So nothing would train. Call the loss's first argument, "
                "in place of a model from outside."
            )
