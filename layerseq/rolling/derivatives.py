"""Rolls a function before it is differentiated, so that the backward pass is made of scans too."""

from collections.abc import Callable
from typing import Any

import jax

from layerseq.arrays import PyTree
from layerseq.rolling import scope
from layerseq.rolling.planner import Planner
from layerseq.rolling.run import run

# A function of pytrees of arrays that gives a value to differentiate, and a list of other arrays.
Differentiable = Callable[..., tuple[Any, list[jax.Array]]]


def differentiated(
    apply: Callable[[Differentiable, tuple[Any, ...]], Any], function: Differentiable, primals: PyTree
) -> Any:
    """`apply(function, primals)`. In a trace that will be rolled, `function` is traced and rolled first."""
    outer = scope.current()
    if outer is None:
        return apply(function, primals)
    # A transform between the two traces may differentiate too.
    inner = outer._replace(order=outer.order + (1 if scope.is_direct() else 2))

    def traced(*primals: PyTree) -> Any:
        with scope.entered(inner):
            return function(*primals)

    def rolled(*primals: PyTree) -> Any:
        return jax.tree.unflatten(jax.tree.structure(shape), run(plan, jax.tree.leaves(primals)))

    jaxpr, shape = jax.make_jaxpr(traced, return_shape=True)(*primals)
    planner = Planner(inner)
    plan = planner.plan(jaxpr, len(jax.tree.leaves(shape[0])))
    if planner.tokens.has_open_rule:  # It must run before the trace that it refers to has ended.
        return apply(function, primals)
    with scope.finished("derivative"):
        return apply(rolled, primals)
