"""Reads the weights that an optimizer has for evaluation: a moving average, or a schedule-free one's own."""

from collections.abc import Iterator

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import type_of
from layerseq.autodiff.structure import Parameters
from layerseq.optim.following import require_copy
from layerseq.optim.optimizer_state import OptimizerState
from layerseq.optim.own_slots import Average
from layerseq.optim.slots import name_of, working
from layerseq.upstream.optax import SCHEDULE_FREE, SCHEDULE_FREE_FIELDS, evaluation_point

_Average = tuple[nnx.Variable[jax.Array], jax.Array]


def has_average(state: OptimizerState) -> bool:
    """Whether the optimizer has other weights for evaluation than those that it trains."""
    if state.options.ema is not None:
        return True
    state.require_transformation()
    return bool(_schedule_free_places(state))


def averages(state: OptimizerState, model: nnx.Module) -> Iterator[_Average]:
    """Each Variable of `model` that has an average, with that in its own dtype."""
    if not has_average(state):
        return
    variables = _variables_by_path(state, model)
    if state.options.ema is None:
        found = _evaluation_points(state, variables)
    else:
        stored = _pieces(state, Average.NAME, variables)
        found = ((variable, Average.started(piece, variable.get_raw_value())) for variable, piece in stored)
    for variable, average in found:
        yield variable, average.astype(type_of(variable.get_raw_value()).dtype)


def _variables_by_path(state: OptimizerState, model: nnx.Module) -> dict[str, nnx.Variable[jax.Array]]:
    """Those of the optimizer's parameters that the model has, itself or as a copy."""
    link = state.link
    variables = link.variables if link else ()
    present = paths.ids_under(model)
    if present.isdisjoint(map(id, variables)):
        found = Parameters(model, state.wrt)
        require_copy(state, found)
        variables = tuple(found.variables)
    named = zip(state.paths, variables, strict=False)
    return {path: variable for path, variable in named if id(variable) in present}


def _pieces(
    state: OptimizerState, slot: str, variables: dict[str, nnx.Variable[jax.Array]]
) -> Iterator[_Average]:
    """What each Variable has in a slot. One that has been frozen from the start has nothing yet."""
    for (_, path), piece in state.store.pieces(slot):
        variable = variables.get(str(path))
        if variable is not None and piece.shape == type_of(variable.get_raw_value()).shape:
            yield variable, piece


def _evaluation_points(
    state: OptimizerState, variables: dict[str, nnx.Variable[jax.Array]]
) -> Iterator[_Average]:
    for place in _schedule_free_places(state):
        b1 = state.store.variable(f"{place}b1").get_raw_value()
        for variable, z in _pieces(state, f"{place}z", variables):
            yield variable, evaluation_point(b1, z, working(variable.get_raw_value(), wide=True))


def _schedule_free_places(state: OptimizerState) -> list[str]:
    """What the slots of each schedule-free state begin with. Under `optax.partition` there may be several."""
    if SCHEDULE_FREE not in state.skeleton.kinds:
        return []
    slots = {leaf.slot for leaf in state.skeleton.leaves}
    places = sorted(slot.removesuffix("z") for slot in slots if name_of(slot) == "z")
    return [place for place in places if all(place + field in slots for field in SCHEDULE_FREE_FIELDS)]
