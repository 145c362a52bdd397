"""Refuses an update that would leave out parameters which it was meant to train."""

from collections.abc import Mapping

from flax import nnx

from layerseq.autodiff.structure import Filter, Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent
from layerseq.errors import BadValueError, UsageError


def require_something_trains(
    model: nnx.Module, tangent: Mapping[str, object], own: Parameters, wrt: Filter
) -> None:
    """Raises if no update of this kind can ever move anything."""
    if not own.variables and wrt is not nnx.Param and Parameters(model, nnx.Param).variables:
        raise BadValueError(
            f"wrt={wrt!r} matches no parameter of the model, so nothing would train. "
            "Add the layers that it is meant for first, or pass another filter."
        )
    if not isinstance(tangent, Tangent) or not tangent._closed_over:
        return
    for path, variable in zip(own.structure.paths, own.variables, strict=True):
        if id(variable) in tangent._closed_over and not is_frozen(variable):
            raise UsageError(
                f"the loss uses no parameter of the model that it is given, but it closes over '{path}', "
                "which is a constant there. So nothing would train. Call the loss's first argument, "
                "in place of a model from outside."
            )
