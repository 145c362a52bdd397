"""`first_nonfinite`."""

from typing import Any

from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree
from layerseq.errors import UsageError
from layerseq.inspection import nonfinite
from layerseq.inspection.observe import require_callable
from layerseq.paths import Keywords
from layerseq.upstream.traces import is_tracing


def first_nonfinite(model: nnx.Module, x: PyTree, *inputs: Any, **kwargs: Any) -> str | None:
    """The path of the first layer whose output, or else whose gradient, has NaN or inf. Nothing changes.

    >>> ls.first_nonfinite(ls.Sequential(jnp.negative, jnp.sqrt, jnp.exp), jnp.ones(2))
    '1'
    >>> ls.first_nonfinite(ls.Sequential(jnp.negative, jnp.sqrt, jnp.exp), jnp.zeros(2))  # in the gradient
    '1'

    Args:
        model: A callable NNX module.
        x: Its input.
        *inputs: Further positional inputs.
        **kwargs: Keywords for the call.

    Returns:
        The path, which is "" if the fault is in the model's own code; or None if all is finite.

    Raises:
        UsageError: Inside a transform, where there are no values.
    """
    if is_tracing():
        raise UsageError("first_nonfinite needs values. Call it outside jit and other transforms.")
    require_callable(model)
    arguments = (x, *inputs), kwargs
    found = nonfinite.in_forward_pass(_call, model, arguments, forgives=False)
    if found is None:
        try:
            found = nonfinite.in_backward_pass(_call, model, arguments, nnx.Param, by_inputs=True)
        except Exception:  # The call has worked, so the model has no backward pass, as one with NumPy in it.
            return None
    if found is None:
        return None
    return paths.join(found.place.parts) if found.place else ""


def _call(model: Any, arguments: tuple[tuple[Any, ...], Keywords]) -> PyTree:
    args, kwargs = arguments
    return model(*args, **kwargs)
