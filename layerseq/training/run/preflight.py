"""Warns of a run that trains nothing, or not as it was meant to."""

import warnings

from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.containers.modes import is_evaluating
from layerseq.optim import accumulate
from layerseq.optim.fields import link_of
from layerseq.training.trainer.member import Member


def warn_before(member: Member) -> None:
    """Warns of a model that is wholly frozen, or was left in eval mode."""
    link = member.optimizer and link_of(member.optimizer)
    served = link.variables if link else ()
    trained = {id(variable) for variable in served if not is_frozen(variable)}
    if served and not trained:
        warnings.warn("every parameter that the optimizer has is frozen, so nothing trains.", stacklevel=5)
    nodes = {parts: node for parts, node in paths.walk(member.model) if isinstance(node, nnx.Pytree)}
    with_modes = [parts for parts, node in nodes.items() if is_evaluating(node) is not None]
    if not all(is_evaluating(nodes[parts]) for parts in with_modes):
        return
    for parts in with_modes:
        # A part that does not train is often put in eval mode on purpose.
        if not trained.isdisjoint(map(id, _nearest_parameters(nodes, parts))):
            warnings.warn(
                f"the model is in eval mode, so '{paths.join(parts)}' ({paths.name_of(nodes[parts])}) does "
                "not act as in training. Call model.train() first.",
                stacklevel=5,
            )
            return


def _nearest_parameters(nodes: dict[paths.Parts, nnx.Pytree], parts: paths.Parts) -> list[nnx.Variable]:
    """The floating Variables of a layer, or of the innermost module around it that has any."""
    for length in range(len(parts), -1, -1):
        if parts[:length] in nodes:
            variables = Parameters(nodes[parts[:length]], nnx.Not(nnx.Intermediate)).variables
            if variables:
                return variables
    return []


def warn_after(member: Member, steps: int) -> None:
    """Warns if all of a run's gradients are still waiting to be applied."""
    optimizer = member.optimizer
    if optimizer and 0 < steps < optimizer.accumulate and accumulate.waiting(optimizer._store) >= steps:
        warnings.warn(
            f"the run had {steps} batches, but accumulate={optimizer.accumulate}, so no update was applied "
            "and nothing has trained yet.",
            stacklevel=5,
        )
