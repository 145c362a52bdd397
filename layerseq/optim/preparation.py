"""What an optimizer does before a compiled call: it follows edits, and stacks its state as the packs are.

Either could happen in the trace. But then the first step after an edit would be a program of its own.
"""

import functools
from collections.abc import Sequence

import jax
from flax import nnx

from layerseq.autodiff.structure import Parameters
from layerseq.optim import following
from layerseq.optim.clock import updates_made
from layerseq.optim.fields import OptimizerFields, link_of, set_link
from layerseq.runtime.following import Action
from layerseq.runtime.holding import require_released


def following_edits(
    optimizer: OptimizerFields, roots: Sequence[object], parameters: Sequence[nnx.Variable[jax.Array]]
) -> Action | None:
    """What a call on `roots`, which reach `parameters`, needs of the optimizer first."""
    model = _model_to_follow(optimizer, roots)
    if model is not None:
        require_released(optimizer._store.variables)
        return functools.partial(_sync, optimizer, model, parameters)
    if _needs_role(optimizer, parameters):
        return functools.partial(_note_role, optimizer)
    return None


def _model_to_follow(optimizer: OptimizerFields, roots: Sequence[object]) -> nnx.Module | None:
    """The optimizer's own model if that was edited, or a copy of it. Any other model is left to `update`."""
    link = link_of(optimizer)
    if link is not None and link.model is not None and _is_among(link.model, roots):
        found = Parameters(link.model, optimizer.wrt)
        if following.is_up_to_date(optimizer, link, found):
            return None
        require_released(found.variables)
        return link.model
    if link is None or _is_among(optimizer, roots):
        return following.copy_among(optimizer, roots)
    return None


def _is_among(item: object, roots: Sequence[object]) -> bool:
    return any(root is item for root in roots)


def _sync(
    optimizer: OptimizerFields, model: nnx.Module, parameters: Sequence[nnx.Variable[jax.Array]]
) -> None:
    following.sync(optimizer, model)
    if _needs_role(optimizer, parameters):
        _note_role(optimizer)


def _needs_role(optimizer: OptimizerFields, parameters: Sequence[nnx.Variable[jax.Array]]) -> bool:
    """Whether `update` may be given a larger model, and ask if it has stepped. A trace cannot read that."""
    link = link_of(optimizer)
    if link is None or link.role is not None:
        return False
    known = set(map(id, link.variables))
    reaches_others = not known.issuperset(map(id, parameters))
    return reaches_others and updates_made(optimizer) > 0


def _note_role(optimizer: OptimizerFields) -> None:
    set_link(optimizer, optimizer._link._replace(role="whole"))


def stacking(optimizer: OptimizerFields, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]) -> Action | None:
    """What stacks the state as these Variables are stacked, if it is not."""
    link = link_of(optimizer)
    if link is None:
        return None
    path_of = dict(zip(map(id, link.variables), optimizer._signature.structure.paths, strict=True))
    named = [tuple(path_of[id(row)] for row in pack if id(row) in path_of) for pack in packs]
    groups = tuple(sorted(group for group in named if len(group) > 1))
    if groups == optimizer._store.index.groups:
        return None
    require_released(optimizer._store.variables)
    return functools.partial(optimizer._store.regroup, groups)
