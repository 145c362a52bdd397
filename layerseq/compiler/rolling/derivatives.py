"""Rolls a function before it is differentiated, so that the backward pass is made of scans too."""

from collections.abc import Callable
from typing import Any, Protocol

import jax

from layerseq.arrays import PyTree
from layerseq.compiler.rolling import flow, scope
from layerseq.compiler.rolling.planner import Planner
from layerseq.compiler.rolling.replay import run
from layerseq.upstream import traces

# A function of pytrees of arrays that gives a value to differentiate, and a list of other arrays.
Differentiable = Callable[..., tuple[Any, list[jax.Array]]]


class Caller(Protocol):
    """What knows the objects that a `Differentiable` works on."""

    def is_state(self) -> list[bool]:
        """For each of the other arrays of the last run, whether it was written to the objects."""

    def start_over(self) -> None:
        """Forgets the last run. The next is differentiated unrolled."""


def differentiated(
    apply: Callable[[Differentiable, tuple[Any, ...]], Any],
    function: Differentiable,
    primals: PyTree,
    is_forward: bool,
    caller: Caller,
) -> Any:
    """`apply(function, primals)`. In a trace that will be rolled, `function` is traced and rolled first.

    If the trace turns out to be of no use, `function` runs again, unrolled.
    """
    outer = scope.current()
    if outer is None or not outer.rolls:
        return apply(function, primals)
    # A transform between the two traces may differentiate too.
    inner = outer._replace(order=outer.order + (1 if scope.is_direct() else 2))

    def traced(*primals: PyTree) -> Any:
        with scope.entered(inner):
            return function(*primals)

    def rolled(*primals: PyTree) -> Any:
        return jax.tree.unflatten(jax.tree.structure(shape), run(plan, jax.tree.leaves(primals)))

    jaxpr, shape = jax.make_jaxpr(traced, return_shape=True)(*primals)
    if inner.order > 1:
        seeds = flow.for_any(jaxpr, caller.is_state())._replace(by_inputs=True)
    elif is_forward:
        seeds = flow.for_forward(jaxpr)
    else:
        seeds = flow.for_reverse(jaxpr, len(jax.tree.leaves(shape[0])))
    planner = Planner(inner)
    with scope.suspecting_the_roller():
        plan = planner.plan(jaxpr, seeds)
    if planner.tokens.has_open_rule:
        caller.start_over()
        with traces.fresh_caches():  # JAX has kept what the rules gave when they ran late.
            return apply(function, primals)
    with scope.suspecting_the_roller(), scope.finished("derivative"):
        return apply(rolled, primals)
