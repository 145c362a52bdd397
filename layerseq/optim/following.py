"""Decides which parameters an optimizer serves, and lets its state follow them through edits and copies.

An optimizer belongs to the module that it was built on, and state to a Variable, known by its identity. In a
copy that Flax has made of the optimizer no identity is left, so there the paths must be the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from flax import nnx

from layerseq import paths
from layerseq.arrays import is_held
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.errors import StructureError
from layerseq.optim import migration, placing
from layerseq.optim.optimizer_state import MISSING, Link, OptimizerState
from layerseq.optim.settings import Signature
from layerseq.optim.store import Groups
from layerseq.upstream.traces import is_tracing

_IN_TRANSFORM = (
    " If the model was edited, call optimizer.sync(model) before the jitted function. An optimizer for a part"
    " needs that part and its own tangent there."
)
_UNRELATED = (
    " The optimizer cannot follow an edit of a copy: call optimizer.sync(model) after copying either,"
    " and before the edit. For another model, build another Optimizer."
)


class Followed(NamedTuple):
    """An optimizer's parameters as they are now, and its state for them."""

    state: OptimizerState
    found: Parameters


def synced(state: OptimizerState, model: nnx.Module) -> OptimizerState:
    """The state that serves all of `model`."""
    return _follow(state, model, Parameters(model, state.wrt)).state


def for_step(state: OptimizerState, model: nnx.Module, whole: Parameters) -> Followed:
    """What a step on `model` trains. `whole` has all of that model's parameters."""
    link = state.link
    if link is None or link.model is model:
        return _follow(state, model, whole)
    own = linked_parameters(state, link)
    _require_within(link, own, model)
    return _follow(state, link.model, own)


def linked_parameters(state: OptimizerState, link: Link) -> Parameters:
    """The present parameters of the optimizer's own module."""
    if link.model is None:
        return Parameters.known(state.signature.structure, link.variables)
    return Parameters(link.model, state.wrt)


def _require_within(link: Link, own: Parameters, model: nnx.Module) -> None:
    """Raises unless `model` holds all that the optimizer trains."""
    given = paths.ids_under(model)
    if id(link.model) in given:
        return
    if given.isdisjoint(map(id, own.variables)):
        raise StructureError(
            f"the optimizer was built on another model than this {type(model).__name__}, and its state "
            "belongs to that one. Build a new Optimizer. If this is a copy that should go on with that "
            "state, call optimizer.sync(model)."
        )
    for path, variable in zip(own.structure.paths, own.variables, strict=True):
        if id(variable) not in given and not is_frozen(variable):
            raise StructureError(
                f"the optimizer has '{path}', but was given a {type(model).__name__} without it, so it "
                "would never train. Pass the module that the optimizer was built on, and let the loss take "
                "all its layers from its first argument. To train this module in its place, call "
                "optimizer.sync(model), or freeze the rest."
            )


def follow_leniently(state: OptimizerState, link: Link) -> Followed:
    """Follows edits of the optimizer's module. State that does not fit its parameter is left stranded."""
    return _follow(state, link.model, linked_parameters(state, link), is_lenient=True)


def follow_unseen_edits(state: OptimizerState) -> OptimizerState:
    """Follows an edit that leaves all paths and shapes as they were, such as a swap of two attributes.

    In another library's transform, where identity is gone, nothing would show it.
    """
    link = state.link
    if link is None or link.model is None or state.tx is MISSING:
        return state
    if is_tracing() or any(map(is_held, state.store.arrays())):
        return state
    found = Parameters(link.model, state.wrt)
    if not link.is_of(found.variables) and Signature.of(found) == state.signature:
        return synced(state, link.model)
    return state


def _follow(
    state: OptimizerState, model: nnx.Module | None, found: Parameters, is_lenient: bool = False
) -> Followed:
    """Makes `found` the optimizer's parameters."""
    state.require_transformation()
    link = state.link
    is_own_model = link is not None and link.model is model
    sources = _old_positions(link, found)
    is_copy = not is_own_model and all(source is None for source in sources)
    unmoved: list[int | None] = list(range(len(sources)))
    if is_copy:
        require_copy(state, found)
        sources = unmoved
    # In another library's transform the model is a copy, whose functions all lead to the original.
    if model is not None and not (is_copy and is_tracing()):
        require_paths(model, state.wrt, "never train")

    old, new = state.signature, Signature.of(found)
    is_same = sources == unmoved and (new.structure.paths, new.shapes) == (old.structure.paths, old.shapes)
    if not is_same or state.edited.stranded or migration.has_thawed(state, found):
        state = migration.migrate(state, found, sources, is_lenient)
    elif new != old:  # Only layers without parameters were edited.
        state = state.replace(signature=new)

    if is_copy and is_tracing():  # This copy ends with its transform.
        return Followed(state, found)
    if link is None or not is_own_model or not link.is_of(found.variables):
        state = state.with_clock().replace(link=Link(model, tuple(found.variables)))
    placing.follow_parameters(state, found)
    return Followed(state, found)


def _old_positions(link: Link | None, found: Parameters) -> list[int | None]:
    """Where each parameter stood among the linked ones, or None if it was not among them."""
    known = link.variables if link else ()
    positions = {id(variable): number for number, variable in enumerate(known)}
    return [positions.get(id(variable)) for variable in found.variables]


def _is_up_to_date(state: OptimizerState, link: Link, found: Parameters) -> bool:
    """Whether the state fits the present parameters of the optimizer's own module."""
    if not link.is_of(found.variables) or Signature.of(found) != state.signature:
        return False
    if state.edited.stranded or migration.has_thawed(state, found):
        return False
    return not placing.left_behind(state, found)


def require_copy(state: OptimizerState, found: Parameters) -> None:
    """Raises unless these parameters have the paths and shapes of the optimizer's."""
    mismatch = state.signature.mismatch(Signature.of(found), "the optimizer", "the model")
    if mismatch is None:
        return
    if is_tracing() and state.link is None:
        raise StructureError(mismatch + _IN_TRANSFORM)
    raise StructureError(mismatch + _UNRELATED)


def copy_among(state: OptimizerState, candidates: Sequence[object]) -> nnx.Module | None:
    """For an optimizer without a link, the one module among these that has the same parameters by path."""
    alike = []
    for candidate in candidates:
        if not isinstance(candidate, nnx.Module):
            continue
        if Signature.of(Parameters(candidate, state.wrt)) == state.signature:
            alike.append(candidate)
    if len(alike) != 1:
        return None
    return alike[0]


def to_follow(state: OptimizerState, roots: Sequence[object]) -> nnx.Module | None:
    """Before a compiled call on `roots`: the optimizer's model if that was edited, or the model of a copy.

    Any other is left to `update`. That could follow these too, but then the first step after an edit would be
    a program of its own.
    """
    link = state.link
    if link is None:
        return copy_among(state, roots)
    if link.model is None or not any(root is link.model for root in roots):
        return None
    if _is_up_to_date(state, link, Parameters(link.model, state.wrt)):
        return None
    return link.model


def groups_for(state: OptimizerState, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]) -> Groups | None:
    """The groups in which the state is stacked as these Variables are. None for a copy, which cannot tell."""
    if state.link is None:
        return None
    path_of = dict(zip(map(id, state.link.variables), state.paths, strict=True))
    named = [tuple(path_of[id(row)] for row in pack if id(row) in path_of) for pack in packs]
    return tuple(sorted(group for group in named if len(group) > 1))
