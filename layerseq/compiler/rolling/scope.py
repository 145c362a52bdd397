"""What a trace that will be rolled knows while it is made: its settings, and where its layers begin."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax

from layerseq.packing import Pack, Remat
from layerseq.upstream.signals import while_set
from layerseq.upstream.traces import trace_id

Result = TypeVar("Result")


class Scope(NamedTuple):
    """The settings of the trace in progress."""

    pack: Pack  # for loops outside our containers
    held_twice: bool  # whether the model keeps its own arrays beside the packs
    order: int  # how many times the result may be differentiated
    rolls: bool = True  # False once the roller has failed
    errors: list[Exception] | None = None  # gets those that `suspecting_the_roller` sees
    trace: object = None


_SCOPE: ContextVar[Scope | None] = ContextVar("layerseq_scope", default=None)
current: Callable[[], Scope | None] = _SCOPE.get


def within(scope: Scope, function: Callable[[], Result]) -> Result:
    """`function()`, with `scope` as that of the present JAX trace."""
    return while_set(_SCOPE, scope._replace(trace=trace_id()), function)


def is_direct() -> bool:
    """Whether operations go straight into a trace that will be rolled, with no other transform between."""
    scope = current()
    return scope is not None and scope.trace == trace_id()


@contextlib.contextmanager
def suspecting_the_roller() -> Iterator[None]:
    """Notes an error in the block, so that `tracing.trace` can make the trace again without rolling.

    The block cannot try again by itself: what it has put into the trace, effects included, stays there.
    """
    try:
        yield
    except Exception as error:  # Another library's derivative rule may raise anything.
        scope = current()
        if scope is not None and scope.errors is not None:
            scope.errors.append(error)
        raise


@dataclasses.dataclass(eq=False, frozen=True)
class FoldSettings:
    """One call of a list of layers. With `pack=None`, it is code in which nothing is left to roll."""

    pack: Pack | None
    remat: Remat = None
    length: int = 0


class LayerScope(str):
    """The name of a `jax.named_scope` that also tells the roller which layer of which call it is."""

    fold: FoldSettings

    def __new__(cls, name: str, fold: FoldSettings) -> "LayerScope":
        layer = super().__new__(cls, name)
        layer.fold = fold
        return layer

    __eq__, __hash__ = object.__eq__, object.__hash__  # JAX may share the scopes whose names are equal.


def finished(name: str) -> contextlib.AbstractContextManager[None]:
    """Marks operations that already work on whole packs."""
    return jax.named_scope(LayerScope(name, FoldSettings(None)))
