"""Reads an optimizer's moving average of the weights."""

from collections.abc import Iterator

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import type_of
from layerseq.autodiff.structure import Parameters
from layerseq.optim import copies
from layerseq.optim.fields import OptimizerFields, link_of
from layerseq.optim.following import require_copy


def averages(
    optimizer: OptimizerFields, model: nnx.Module
) -> Iterator[tuple[nnx.Variable[jax.Array], jax.Array]]:
    """Each Variable of `model` that has a moving average, with that in its own dtype."""
    if optimizer._options.ema is None:
        return
    link = link_of(optimizer)
    variables = link.variables if link else ()
    present = paths.ids_under(model)
    if present.isdisjoint(map(id, variables)):
        found = Parameters(model, optimizer.wrt)
        require_copy(optimizer, found)
        variables = tuple(found.variables)
    by_path = dict(zip(optimizer._signature.structure.paths, variables, strict=False))
    for (_, path), average in optimizer._store.pieces(copies.AVERAGE):
        variable = by_path[str(path)]
        kind = type_of(variable.get_raw_value())
        if id(variable) in present and average.shape == kind.shape:
            yield variable, average.astype(kind.dtype)
