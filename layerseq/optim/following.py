"""Decides which parameters an optimizer serves, and lets its state follow them through edits and copies.

An optimizer belongs to the module that it was built on, and state to a Variable, known by its identity. In a
copy that Flax has made of the optimizer no identity is left, so there the paths must be the same.
"""

from collections.abc import Sequence

from flax import nnx

from layerseq import paths
from layerseq.arrays import is_held
from layerseq.autodiff.closures import require_paths
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.errors import StructureError
from layerseq.optim import migration, placing
from layerseq.optim.fields import Link, OptimizerFields, all_or_nothing, link_of, set_link
from layerseq.optim.settings import Signature
from layerseq.upstream.traces import is_tracing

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


def parameters_to_train(optimizer: OptimizerFields, model: nnx.Module, whole: Parameters) -> Parameters:
    """The optimizer's parameters, for a step on `model`, of which `whole` has all. The state follows them."""
    link = link_of(optimizer)
    if link is None or link.model is model:
        return _follow(optimizer, model, whole)
    own = linked_parameters(optimizer, link)
    _require_within(link, own, model)
    return _follow(optimizer, link.model, own)


def linked_parameters(optimizer: OptimizerFields, link: Link) -> Parameters:
    """The present parameters of the optimizer's own module."""
    if link.model is None:
        return Parameters.known(optimizer._signature.structure, link.variables)
    return Parameters(link.model, optimizer.wrt)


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


def follow_leniently(optimizer: OptimizerFields, link: Link) -> Parameters:
    """Follows edits of the optimizer's module. State that does not fit its parameter is left stranded."""
    return _follow(optimizer, link.model, linked_parameters(optimizer, link), is_lenient=True)


def follow_unseen_edits(optimizer: OptimizerFields) -> None:
    """Follows an edit that leaves all paths and shapes as they were, such as a swap of two attributes.

    In another library's transform, where identity is gone, nothing would show it.
    """
    link = link_of(optimizer)
    if link is None or link.model is None or is_tracing() or any(map(is_held, optimizer._store.arrays())):
        return
    found = Parameters(link.model, optimizer.wrt)
    if not link.is_of(found.variables) and Signature.of(found) == optimizer._signature:
        sync(optimizer, link.model)


def _follow(
    optimizer: OptimizerFields, model: nnx.Module | None, found: Parameters, is_lenient: bool = False
) -> Parameters:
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
    if not is_same or optimizer._edited.stranded or migration.has_thawed(optimizer, found):
        migration.migrate(optimizer, found, sources, is_lenient)
    elif new != old:  # Only layers without parameters were edited.
        optimizer._signature = new

    if is_copy and is_tracing():  # This copy ends with its transform.
        return found
    if link is None or not is_own_model or not link.is_of(found.variables):
        set_link(optimizer, Link(model, tuple(found.variables)))
    placing.follow_parameters(optimizer, found)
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
    if optimizer._edited.stranded or migration.has_thawed(optimizer, found):
        return False
    return not placing.left_behind(optimizer, found)


def require_copy(optimizer: OptimizerFields, found: Parameters) -> None:
    """Raises unless these parameters have the paths and shapes of the optimizer's."""
    mismatch = optimizer._signature.mismatch(Signature.of(found), "the optimizer", "the model")
    if mismatch is None:
        return
    if is_tracing() and link_of(optimizer) is None:
        raise StructureError(mismatch + _IN_TRANSFORM)
    raise StructureError(mismatch + _UNRELATED)


def copy_among(optimizer: OptimizerFields, candidates: Sequence[object]) -> nnx.Module | None:
    """For an optimizer without a link, the one module among these that has the same parameters by path."""
    alike = []
    for candidate in candidates:
        if not isinstance(candidate, nnx.Module):
            continue
        if Signature.of(Parameters(candidate, optimizer.wrt)) == optimizer._signature:
            alike.append(candidate)
    if len(alike) != 1:
        return None
    return alike[0]
