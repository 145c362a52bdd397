"""Decides which parameters an optimizer serves, and lets its state follow them through edits and copies.

State belongs to a Variable, known by its identity. In a copy of the model or of the optimizer no identity is
left, so there the paths must be the same.
"""

from collections.abc import Collection, Sequence

from flax import nnx

from layerseq import paths
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.structure import Parameters
from layerseq.errors import StructureError
from layerseq.optim import migration
from layerseq.optim.clock import updates_made
from layerseq.optim.fields import Link, OptimizerFields, all_or_nothing, clock_of, link_of, set_link
from layerseq.optim.omissions import require_none_left_out
from layerseq.optim.settings import Signature
from layerseq.runtime.holding import current_value
from layerseq.runtime.notices import warn
from layerseq.upstream.traces import is_tracer, is_tracing

_IN_TRANSFORM = (
    " If the model was edited, call optimizer.sync(model) before the jitted function. An optimizer for a part"
    " needs that part and its own tangent there."
)
_UNRELATED = (
    " The optimizer cannot follow an edit of a copy: call optimizer.sync(model) after copying either,"
    " and before the edit. For another model, build another Optimizer."
)


def sync(optimizer: OptimizerFields, model: nnx.Module) -> None:
    """Makes the optimizer serve all of `model`."""
    with all_or_nothing(optimizer):
        _follow(optimizer, model, Parameters(model, optimizer.wrt))


def parameters_to_train(
    optimizer: OptimizerFields, model: nnx.Module, whole: Parameters, closed_over: Collection[int] = ()
) -> Parameters:
    """The optimizer's share of `model`, of which `whole` has all parameters. The state follows them.

    `closed_over` has the ids of the Variables that the loss reaches by itself.
    """
    link = link_of(optimizer)
    if link is None or link.model is model:
        return _follow(optimizer, model, whole)
    own = _linked_parameters(optimizer, link)
    if not _is_part(link, own, model, whole):
        require_none_left_out(optimizer, model, closed_over)
        return _follow(optimizer, model, whole)
    if _has_stepped_alone(optimizer, link):
        warn(
            "this optimizer has stepped its own module, and now trains all of a larger model that holds "
            "it. Call optimizer.sync(model) first if you mean that; to train only the part, "
            "build a new Optimizer."
        )
        return _follow(optimizer, model, whole)
    if link.role is None:
        set_link(optimizer, link._replace(role="part"))
    return _follow(optimizer, link.model, own)


def _linked_parameters(optimizer: OptimizerFields, link: Link) -> Parameters:
    if link.model is None:
        return Parameters.known(optimizer._signature.structure, link.variables)
    return Parameters(link.model, optimizer.wrt)


def _is_part(link: Link, own: Parameters, model: nnx.Module, whole: Parameters) -> bool:
    """Whether the optimizer's own parameters are a part of `model`."""
    own_ids = set(map(id, own.variables))
    if not own_ids or not own_ids <= paths.ids_under(model):
        return False
    return link.role == "part" or own_ids != set(map(id, whole.variables))


def _has_stepped_alone(optimizer: OptimizerFields, link: Link) -> bool:
    """Whether the optimizer made updates before it was ever given a larger model."""
    if link.role is not None:
        return link.role == "whole"
    if is_tracer(current_value(clock_of(optimizer))):
        return False
    return updates_made(optimizer) > 0


def _follow(optimizer: OptimizerFields, model: nnx.Module | None, found: Parameters) -> Parameters:
    """Makes `found` the optimizer's parameters, and returns them."""
    link = link_of(optimizer)
    is_own_model = link is not None and link.model is model
    sources = _old_positions(link, found)
    is_copy = not is_own_model and all(source is None for source in sources)
    unmoved: list[int | None] = list(range(len(sources)))
    if is_copy:
        require_copy(optimizer, found)
        sources = unmoved
    # In another library's transform the model is a copy, whose functions all lead to the original.
    if model is not None and not (is_copy and is_tracing()):
        require_paths(model, optimizer.wrt, "never train")

    old, new = optimizer._signature, Signature.of(found)
    is_same = sources == unmoved and (new.structure.paths, new.shapes) == (old.structure.paths, old.shapes)
    if not is_same or migration.has_thawed(optimizer, found):
        migration.migrate(optimizer, found, sources)
    elif new != old:  # Only layers without parameters were edited.
        optimizer._signature = new

    if is_copy and is_tracing():  # This copy ends with its transform.
        return found
    if link is None or not is_own_model:
        set_link(optimizer, Link(model, tuple(found.variables)))
    elif not link.is_of(found.variables):
        set_link(optimizer, link._replace(variables=tuple(found.variables)))
    return found


def _old_positions(link: Link | None, found: Parameters) -> list[int | None]:
    """Where each parameter stood among the linked ones, or None if it was not among them."""
    known = link.variables if link else ()
    positions = {id(variable): number for number, variable in enumerate(known)}
    return [positions.get(id(variable)) for variable in found.variables]


def is_up_to_date(optimizer: OptimizerFields, link: Link, found: Parameters) -> bool:
    """Whether the state fits the present parameters of the optimizer's own module."""
    if not link.is_of(found.variables) or Signature.of(found) != optimizer._signature:
        return False
    return not migration.has_thawed(optimizer, found)


def require_copy(optimizer: OptimizerFields, found: Parameters) -> None:
    """Raises unless these parameters have the paths and shapes of the optimizer's."""
    mismatch = optimizer._signature.mismatch(Signature.of(found), "the optimizer", "the model")
    if mismatch is None:
        return
    if is_tracing() and link_of(optimizer) is None:
        raise StructureError(mismatch + _IN_TRANSFORM)
    raise StructureError(mismatch + _UNRELATED)


def copy_among(optimizer: OptimizerFields, candidates: Sequence[object]) -> nnx.Module | None:
    """The one module among these that has the same parameters by path, if none has any by identity."""
    link = link_of(optimizer)
    alike = []
    for module in candidates:
        if not isinstance(module, nnx.Module):
            continue
        found = Parameters(module, optimizer.wrt)
        if any(position is not None for position in _old_positions(link, found)):
            return None
        if Signature.of(found) == optimizer._signature:
            alike.append(module)
    return alike[0] if len(alike) == 1 else None
