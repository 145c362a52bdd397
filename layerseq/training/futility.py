"""Warns of a run that trains nothing, or not as it was meant to."""

import warnings

from layerseq import paths
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.containers.modes import is_evaluating
from layerseq.optim import accumulate
from layerseq.training.members import Member


def warn_before(member: Member) -> None:
    """Warns of a model that is wholly frozen, or was left in eval mode."""
    link = member.optimizer and member.optimizer.link()
    served = link.variables if link else ()
    trained = {id(variable) for variable in served if not is_frozen(variable)}
    if served and not trained:
        warnings.warn("every parameter that the optimizer has is frozen, so nothing trains.", stacklevel=5)
    places = dict(paths.walk(member.model))
    modes = {parts: mode for parts, node in places.items() if (mode := is_evaluating(node)) is not None}
    for parts in modes if all(modes.values()) else ():
        # A part that does not train is often put in eval mode on purpose.
        above = (places[parts[:length]] for length in range(len(parts), -1, -1) if parts[:length] in places)
        nearest = next(filter(None, (Parameters(module, ...).variables for module in above)), [])
        if not trained.isdisjoint(map(id, nearest)):
            warnings.warn(
                f"the model is in eval mode, so '{paths.join(parts)}' ({paths.name_of(places[parts])}) does "
                "not act as in training. Call model.train() first.",
                stacklevel=5,
            )
            return


def warn_after(member: Member, steps: int) -> None:
    """Warns if all of a run's gradients are still waiting to be applied."""
    optimizer = member.optimizer
    if optimizer and 0 < steps < optimizer.accumulate and accumulate.waiting(optimizer._store) >= steps:
        warnings.warn(
            f"the run had {steps} batches, but accumulate={optimizer.accumulate}, so no update was applied "
            "and nothing has trained yet.",
            stacklevel=5,
        )
