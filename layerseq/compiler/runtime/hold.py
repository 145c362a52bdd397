"""`ls.hold`."""

import contextlib
from collections.abc import Iterator

from flax import nnx

from layerseq.arrays import describe
from layerseq.compiler.runtime.holder import Holder
from layerseq.compiler.runtime.holding import copy_error
from layerseq.compiler.runtime.tracker import LOCK, Trackers
from layerseq.errors import BadTypeError, UsageError
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_tracing

_TRACKERS = Trackers("ls.hold", "auto", held_twice=False)
_OPEN: list[Holder] = []  # one for each block that has not ended


@contextlib.contextmanager
def hold(*objects: nnx.Pytree) -> Iterator[None]:
    """Keeps the arrays of modules and optimizers packed between calls of `ls.jit` functions.

    >>> model, x = ls.mlp([2, 8, 1], rngs=nnx.Rngs(0)), jnp.ones(2)
    >>> optimizer = ls.Optimizer(model, optax.sgd(0.1))
    >>> step = ls.jit(lambda m, o: o.update(m, ls.grad(lambda m: m(x).sum())(m)))
    >>> with ls.hold(model, optimizer):
    ...     for _ in range(3):
    ...         step(model, optimizer)

    In the block, calls write nothing back and large weights are not held twice. On every way out of it, the
    objects are current. Off the CPU, a call returns while the device still works on it. If it then fails, the
    next call or the end of the block raises its error, and the objects have the step before.

    Args:
        *objects: Any NNX modules and optimizers.

    Raises:
        UsageError: Where a held array is read outside an `ls.jit` function, or a copy is used that was
            made outside one.
    """
    for item in objects:
        if not isinstance(item, nnx.Pytree):
            raise BadTypeError(f"hold takes modules and optimizers, got {describe(item)}.")
    if is_tracing():
        raise UsageError("hold cannot run inside jit or another transform. Put it around the calls.")
    holder = Holder(objects, "ls.hold")
    try:
        try:
            _OPEN.append(holder)
            _take_all(holder)
            yield
        finally:
            _end(holder)
    except BaseException:
        _end(holder)  # The exception may be a signal's that came before it could be held back.
        raise
    if holder.found_copies:
        raise copy_error("an array that was written to a held Variable, and is ignored,", "ls.hold")


def _take_all(holder: Holder) -> None:
    with LOCK, uninterrupted(), _TRACKERS.of(holder.objects) as tracker:
        state = tracker.current(holder.objects)
        holder.take(state, range(len(state.groups)))


def _end(holder: Holder) -> None:
    if holder in _OPEN:
        _OPEN.remove(holder)
    holder.release()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Ends every `hold` for the time of the block."""
    holders = list(_OPEN)
    try:
        for holder in holders:
            holder.release()
        yield
    finally:
        for holder in holders:
            _take_all(holder)
