"""A primitive that marks a value as coming from a branch that may not have been chosen.

It is the identity. It survives into the backward pass, where `autodiff.usage` reads its flag to learn
at run time which parameters a step used. Under vmap the flag is true if any example chose the branch.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

gate_p = Primitive("layerseq_gate")


def gate(value: Any, chosen: Any) -> Any:
    """`value`, marked if it can have a gradient."""
    return gate_p.bind(value, chosen) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def _transpose(cotangent: Any, value: Any, chosen: Any) -> tuple[Any, None]:
    return (cotangent if type(cotangent) is ad.Zero else gate_p.bind(cotangent, chosen)), None


def _batch(arguments: tuple[Any, Any], axes: tuple[Any, Any]) -> tuple[Any, Any]:
    value, chosen = arguments
    return gate_p.bind(value, jnp.any(chosen)), axes[0]


gate_p.def_impl(lambda value, chosen: value)
gate_p.def_abstract_eval(lambda value, chosen: value)
mlir.register_lowering(gate_p, lambda context, value, chosen: [value])
ad.defjvp(gate_p, lambda tangent, value, chosen: gate_p.bind(tangent, chosen), None)
ad.primitive_transposes[gate_p] = _transpose
batching.primitive_batchers[gate_p] = _batch
