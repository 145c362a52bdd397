"""Reads the weights that an optimizer has for evaluation: a moving average, or a schedule-free one's own."""

from collections.abc import Iterator

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import type_of
from layerseq.autodiff.structure import Parameters
from layerseq.optim import copies
from layerseq.optim.fields import OptimizerFields, link_of
from layerseq.optim.following import require_copy
from layerseq.optim.slots import name_of, working
from layerseq.upstream.optax import SCHEDULE_FREE, SCHEDULE_FREE_FIELDS, evaluation_point

_Average = tuple[nnx.Variable[jax.Array], jax.Array]


def has_average(optimizer: OptimizerFields) -> bool:
    """Whether the optimizer has other weights for evaluation than those that it trains."""
    return optimizer._options.ema is not None or bool(_schedule_free_places(optimizer))


def averages(optimizer: OptimizerFields, model: nnx.Module) -> Iterator[_Average]:
    """Each Variable of `model` that has an average, with that in its own dtype."""
    if not has_average(optimizer):
        return
    variables = _variables_by_path(optimizer, model)
    if optimizer._options.ema is None:
        found = _evaluation_points(optimizer, variables)
    else:
        stored = _pieces(optimizer, copies.AVERAGE, variables)
        found = ((variable, copies.started(piece, variable.get_raw_value())) for variable, piece in stored)
    for variable, average in found:
        yield variable, average.astype(type_of(variable.get_raw_value()).dtype)


def _variables_by_path(optimizer: OptimizerFields, model: nnx.Module) -> dict[str, nnx.Variable[jax.Array]]:
    """Those of the optimizer's parameters that the model has, itself or as a copy."""
    link = link_of(optimizer)
    variables = link.variables if link else ()
    present = paths.ids_under(model)
    if present.isdisjoint(map(id, variables)):
        found = Parameters(model, optimizer.wrt)
        require_copy(optimizer, found)
        variables = tuple(found.variables)
    named = zip(optimizer._signature.structure.paths, variables, strict=False)
    return {path: variable for path, variable in named if id(variable) in present}


def _pieces(
    optimizer: OptimizerFields, slot: str, variables: dict[str, nnx.Variable[jax.Array]]
) -> Iterator[_Average]:
    """What each Variable has in a slot. One that has been frozen from the start has nothing yet."""
    for (_, path), piece in optimizer._store.pieces(slot):
        variable = variables.get(str(path))
        if variable is not None and piece.shape == type_of(variable.get_raw_value()).shape:
            yield variable, piece


def _evaluation_points(
    optimizer: OptimizerFields, variables: dict[str, nnx.Variable[jax.Array]]
) -> Iterator[_Average]:
    for place in _schedule_free_places(optimizer):
        b1 = optimizer._store.variable(f"{place}b1").get_raw_value()
        for variable, z in _pieces(optimizer, f"{place}z", variables):
            yield variable, evaluation_point(b1, z, working(variable.get_raw_value(), wide=True))


def _schedule_free_places(optimizer: OptimizerFields) -> list[str]:
    """What the slots of each schedule-free state begin with. Under `optax.partition` there may be several."""
    if SCHEDULE_FREE not in optimizer._skeleton.kinds:
        return []
    slots = {leaf.slot for leaf in optimizer._skeleton.leaves}
    places = sorted(slot.removesuffix("z") for slot in slots if name_of(slot) == "z")
    return [place for place in places if all(place + field in slots for field in SCHEDULE_FREE_FIELDS)]
