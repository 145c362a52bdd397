"""Refuses an update that would leave out parameters which it was meant to train."""

from collections.abc import Collection, Mapping

from flax import nnx

from layerseq import paths
from layerseq.autodiff.structure import Filter, Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent
from layerseq.errors import BadValueError, StructureError, UsageError
from layerseq.optim.fields import OptimizerFields, link_of


def require_something_trains(
    model: nnx.Module, tangent: Mapping[str, object], own: Parameters, wrt: Filter
) -> None:
    """Raises if no update of this kind can ever move anything."""
    if not own.variables and wrt is not nnx.Param and Parameters(model, nnx.Param).variables:
        raise BadValueError(
            f"wrt={wrt!r} matches no parameter of the model, so nothing would train. "
            "Add the layers that it is meant for first, or pass another filter."
        )
    if not isinstance(tangent, Tangent) or not tangent._is_of_constant:
        return
    for path, variable in zip(own.structure.paths, own.variables, strict=True):
        if id(variable) in tangent._closed_over and not is_frozen(variable):
            raise UsageError(
                f"the loss uses no parameter of the model that it is given, but it closes over '{path}', "
                "which is a constant there. So nothing would train. Call the loss's first argument, "
                "in place of a model from outside."
            )


def require_none_left_out(
    optimizer: OptimizerFields, model: nnx.Module, closed_over: Collection[int]
) -> None:
    """Raises if `model` is only a part of the optimizer's module, and not what an edit has made of that."""
    link = link_of(optimizer)
    if link is None or link.model is None or link.model is model:
        return
    is_submodule = id(model) in paths.ids_under(link.model)
    given = paths.ids_under(model)
    own = Parameters(link.model, optimizer.wrt)
    if not is_submodule and given.isdisjoint(map(id, own.variables)):  # A copy goes by its paths.
        return
    for path, variable in zip(own.structure.paths, own.variables, strict=True):
        if id(variable) in given or is_frozen(variable):
            continue
        if is_submodule or id(variable) in closed_over:
            raise StructureError(
                f"the optimizer has '{path}', but was given a {type(model).__name__} without it, so it "
                "would never train. Pass the module that the optimizer was built on, and let the loss take "
                "all its layers from its first argument. To train only this part, freeze the rest, or call "
                "optimizer.sync(part)."
            )
