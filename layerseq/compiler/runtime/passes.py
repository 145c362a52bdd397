"""The passes that make a traced step quicker. None changes its results, so any of them may be left out.

A pass binds as it is each equation that it does not know. If it raises all the same, the step goes without
it, and its caller warns once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from layerseq.arrays import ArrayType, Shape
from layerseq.compiler.rewrites.table import rewritten
from layerseq.compiler.rolling import replay, scope
from layerseq.compiler.rolling.planner import Planner
from layerseq.compiler.rolling.scope import Scope
from layerseq.compiler.runtime import numbers
from layerseq.upstream.jaxprs import Jaxpr

Result = TypeVar("Result")


class Staged(NamedTuple):
    """A jaxpr between two passes."""

    jaxpr: Jaxpr
    settings: Scope
    numbers: tuple[np.ndarray, ...] = ()  # the values of its last inputs, which a pass has added


def _rolled(staged: Staged) -> Staged:
    if not staged.settings.rolls:
        return staged
    plan = Planner(staged.settings).plan(staged.jaxpr)
    if plan.is_plain:
        return staged

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return scope.within(staged.settings, lambda: replay.run(plan, arrays))

    return staged._replace(jaxpr=jax.make_jaxpr(function)(*staged.jaxpr.in_avals))


def _with_floats_as_arguments(staged: Staged) -> Staged:
    if staged.settings.order:  # Inside another transform, the caller of that one compiles.
        return staged
    jaxpr, vectors = numbers.lifted(staged.jaxpr)
    return staged._replace(jaxpr=jaxpr, numbers=vectors)


def _for_the_cpu(staged: Staged) -> Staged:
    if staged.settings.order or jax.default_backend() != "cpu":
        return staged
    return staged._replace(jaxpr=rewritten(staged.jaxpr))


ROLLING = "pack its layers"
# In the order in which they run, each with words that complete "layerseq could not ...".
PASSES: tuple[tuple[str, Callable[[Staged], Staged]], ...] = (
    (ROLLING, _rolled),
    ("make its floats an argument", _with_floats_as_arguments),
    ("use its quicker forms for a CPU", _for_the_cpu),
)


def optimized(staged: Staged, failures: list[str]) -> Staged:
    """The result of every pass. `failures` gets a line for each one that raises."""
    for purpose, rewrite in PASSES:
        staged = attempt(purpose, functools.partial(_checked, rewrite, staged), failures) or staged
    return staged


def _checked(rewrite: Callable[[Staged], Staged], staged: Staged) -> Staged:
    result = rewrite(staged)
    if _output_types(result.jaxpr) != _output_types(staged.jaxpr):
        raise TypeError("the pass changed the shape or dtype of a result")
    return result


def _output_types(jaxpr: Jaxpr) -> list[tuple[Shape, object]]:
    return [(kind.shape, kind.dtype) for kind in jaxpr.out_avals if isinstance(kind, ArrayType)]


def attempt(purpose: str, action: Callable[[], Result], failures: list[str]) -> Result | None:
    """`action()`, or None if that raises. Then `failures` gets a line that says what was left out and why."""
    try:
        return action()
    except Exception as error:  # Another library's primitive may raise anything.
        if not fails(action):
            raise
        failures.append(failure_to(purpose, error))
        return None


def fails(action: Callable[[], object]) -> bool:
    """Whether `action` raises. A pass fails every time, and a signal's handler, such as a timeout's, once."""
    try:
        action()
    except Exception:  # Of any class, as in the first try.
        return True
    return False


def failure_to(purpose: str, error: Exception) -> str:
    """Words for a pass that raised. The error itself would keep its whole trace alive."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{purpose} ({type(error).__name__}: {first_line})"
