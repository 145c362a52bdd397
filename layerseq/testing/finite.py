"""Whether a layer's output and gradients are finite at the very input, in its own dtypes."""

import contextlib

import numpy as np

from layerseq.inspection.nonfinite import is_finite
from layerseq.testing import precision
from layerseq.testing.sites import NEEDS_VALUES, Site
from layerseq.testing.vectors import Pure, as_vector, pullback_of


def fault_of(site: Site) -> str | None:
    """What is not finite, or None."""
    function = Pure(site)
    output = as_vector(site.output())
    if not is_finite(output):
        spoilt = [
            name for name, value in zip(function.names, function.origin, strict=True) if not is_finite(value)
        ]
        cause = "a division by zero, an overflow, or a root or logarithm of a negative number"
        if spoilt:
            cause = f"that {spoilt[0]} is not finite"
        return f"gives an output that is not finite. The likely cause is {cause}"
    if not function.origin:
        return None
    weights = np.random.default_rng(0).normal(size=output.shape).astype(np.float32)
    gradient = pullback_of(function)
    try:
        with contextlib.suppress(*NEEDS_VALUES):
            gradient = precision.traced(gradient, (function.origin, weights), widens=False)
        arrays = gradient(function.origin, weights)
    except NEEDS_VALUES as error:
        return f"has no gradient: {summary_of(error)}. The likely cause is NumPy in place of jax.numpy"
    except Exception as error:
        return f"cannot be differentiated in reverse mode: {summary_of(error)}"
    for name, array in zip(function.names, arrays, strict=True):
        if not is_finite(array):
            return (
                f"has a gradient by {name} that is not finite at this input. The likely cause is a root, a "
                "norm or a division at zero, or a `where` whose other branch is not finite there. Make the "
                "argument safe before that operation"
            )
    return None


def summary_of(error: Exception) -> str:
    """An error's class and first line."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line.rstrip('.')}"
