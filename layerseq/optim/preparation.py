"""What an optimizer does before a compiled call: it follows edits, and stacks its state as the packs are.

Either could happen in the trace. But then the first step after an edit would be a program of its own.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from flax import nnx

from layerseq.autodiff.structure import Parameters
from layerseq.optim import following
from layerseq.optim.fields import OptimizerFields, link_of, register


def following_edits(optimizer: OptimizerFields, roots: Sequence[object]) -> Callable[[], None] | None:
    """What a call on `roots` needs of the optimizer first."""
    model = _model_to_follow(optimizer, roots)
    if model is None:
        return None
    optimizer._require_released(optimizer._store.variables)
    return functools.partial(following.sync, optimizer, model)


def _model_to_follow(optimizer: OptimizerFields, roots: Sequence[object]) -> nnx.Module | None:
    """The optimizer's own model if that was edited, or the model of a copy. Any other is left to `update`."""
    link = link_of(optimizer)
    if link is None:
        return following.copy_among(optimizer, roots)
    register(optimizer)  # One that a compiled function has returned was made without a constructor.
    if link.model is None or not any(root is link.model for root in roots):
        return None
    found = Parameters(link.model, optimizer.wrt)
    if following.is_up_to_date(optimizer, link, found):
        return None
    optimizer._require_released(found.variables)
    return link.model


def stacking(
    optimizer: OptimizerFields, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]
) -> Callable[[], None] | None:
    """What stacks the state as these Variables are stacked, if it is not."""
    link = link_of(optimizer)
    if link is None:
        return None
    path_of = dict(zip(map(id, link.variables), optimizer._signature.structure.paths, strict=True))
    named = [tuple(path_of[id(row)] for row in pack if id(row) in path_of) for pack in packs]
    groups = tuple(sorted(group for group in named if len(group) > 1))
    if groups == optimizer._store.index.groups:
        return None
    optimizer._require_released(optimizer._store.variables)
    return functools.partial(optimizer._store.regroup, groups)
