"""The table of rewrites. Each gives the result of one equation, and goes by that equation alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerseq.compiler.rewrites import bits, convolutions, pools
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import Equation, Jaxpr


class Rewrite(NamedTuple):
    """What gives an equation's result from its operands, and for which equations."""

    compute: Callable[[Equation, Sequence[jax.Array]], jax.Array]
    suits: Callable[[Equation], bool]


def _has_floats(equation: Equation) -> bool:
    return all(jnp.issubdtype(kind.dtype, jnp.floating) for kind in jaxprs.types_of(equation.invars))


def _is_small_pool(equation: Equation) -> bool:
    return _has_floats(equation) and pools.has_small_window(equation)


# Beside each is a step of `fit` without it and with it, on models of benchmarks/models.py.
REWRITES = {
    # CNN: 96 to 5.1 ms. Depthwise: 2,990 to 23 ms.
    "conv_general_dilated": Rewrite(convolutions.convolution, _has_floats),
    # CNN: 11.3 to 5.1 ms. The pools themselves gain nothing from slices.
    "select_and_scatter_add": Rewrite(pools.pool_gradient, _is_small_pool),
    # Small MLP with dropout: 0.22 to 0.14 ms, for these three together.
    "random_bits": Rewrite(bits.random_bits, bits.is_threefry),
    "random_fold_in": Rewrite(bits.random_fold_in, bits.is_threefry),
    "random_split": Rewrite(bits.random_split, bits.is_threefry),
}


def rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr with the same results, which is quicker on a CPU. It must not be differentiated."""
    if not jaxprs.contains(jaxpr, _has_rewrite):
        return jaxpr
    return jax.make_jaxpr(lambda *inputs: _evaluate(jaxpr, list(inputs)))(*jaxpr.in_avals)


def _has_rewrite(equation: Equation) -> bool:
    rewrite = REWRITES.get(equation.primitive.name)
    if rewrite is None:
        return False
    kinds = jaxprs.types_of([*equation.invars, *equation.outvars])
    return all(map(jaxprs.is_plain, kinds)) and rewrite.suits(equation)


def _evaluate(jaxpr: Jaxpr, inputs: list[jax.Array]) -> list[jax.Array]:
    return jaxprs.Body.of(jaxpr).pruned().interpret(inputs, _apply)


def _apply(equation: Equation, operands: list[jax.Array]) -> list[jax.Array]:
    if _has_rewrite(equation):
        result = REWRITES[equation.primitive.name].compute(equation, list(map(jnp.asarray, operands)))
        return [jaxprs.with_weak_type(result, jaxprs.types_of(equation.outvars)[0])]
    bodies = control_flow.final_bodies_of(equation)
    if not any(jaxprs.contains(body, _has_rewrite) for body in bodies):
        return jaxprs.bind(equation, operands)
    return control_flow.with_final_bodies(equation, _evaluate, operands)
