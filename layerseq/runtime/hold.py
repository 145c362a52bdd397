"""`ls.hold`."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from flax import nnx

from layerseq.arrays import bytes_of, describe, type_of
from layerseq.errors import BadTypeError, UsageError
from layerseq.rolling import storage
from layerseq.runtime.cache import LOCK
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.packs import Holding
from layerseq.runtime.state import State
from layerseq.runtime.states import States
from layerseq.upstream.jaxprs import ArrayType
from layerseq.upstream.traces import is_tracing

# Up to this size, a call leaves the old state beside the new, so that a failure on the device loses nothing.
MOST_BYTES_KEPT = 256 << 20

_Block = tuple[Sequence[nnx.Pytree], list[Holding]]
_STATES = States()
_BLOCKS: list[_Block] = []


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
    objects are current.

    Args:
        *objects: Any NNX modules and optimizers.

    Raises:
        UsageError: In the block, where a held array is read outside an `ls.jit` function.
    """
    for item in objects:
        if not isinstance(item, nnx.Pytree):
            raise BadTypeError(f"hold takes modules and optimizers, got {describe(item)}.")
    if is_tracing():
        raise UsageError("hold cannot run inside jit or another transform. Put it around the calls.")
    block: _Block = objects, []
    try:
        try:
            _BLOCKS.append(block)
            _take(*block)
            yield
        finally:
            _end(block)
    except BaseException:
        _end(block)  # The exception may be a signal's that came during the first attempt.
        raise


def _end(block: _Block) -> None:
    _BLOCKS[:] = [other for other in _BLOCKS if other is not block]
    release(block[1])


def _take(objects: Sequence[nnx.Pytree], holdings: list[Holding]) -> None:
    with LOCK, uninterrupted():
        state = _STATES.find(objects)
        if state is None or not state.is_current() or not state.fits():
            state = State(objects, held_twice=False)
        take(state, parts_in(state, state_under(state, objects)), "ls.hold", holdings)
        _STATES.keep(objects, state)


def is_large(types: Iterable[ArrayType]) -> bool:
    """Whether a state of these types is too large to be kept beside its next version."""
    return sum(map(bytes_of, types)) > MOST_BYTES_KEPT


def has_large_packs(holdings: Iterable[Holding]) -> bool:
    """Whether the packs among these are too large to be kept beside their rows."""
    return is_large(type_of(holding.array) for holding in holdings if holding.is_pack)


def state_under(state: State, objects: Sequence[nnx.Pytree]) -> list[int]:
    """The nodes that lie in `objects` themselves, and not in something that their code refers to."""
    return state.graph.state_under([state.graph.numbers[id(item)] for item in objects])


def parts_in(state: State, nodes: Sequence[int]) -> list[int]:
    """The parts that these nodes have."""
    wanted = set(nodes)
    return [number for number, part in enumerate(state.parts) if state.graph.owners[part[0]] in wanted]


def take(state: State, parts: Sequence[int], holder: str, holdings: list[Holding]) -> None:
    """Holds these parts of a state, and lists them in `holdings`."""
    state.hold(parts, holder, holdings)
    if has_large_packs(holdings):
        storage.return_freed_memory()


def release(holdings: list[Holding], keep_packs: bool = False) -> None:
    """Makes the Variables current, and empties the list."""

    def empty() -> None:
        with LOCK, uninterrupted():
            while holdings:
                holdings.pop().release(keep_packs)

    try:
        empty()
    finally:
        if holdings:  # A signal came before it could be held back.
            empty()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Ends every `hold` for the time of the block."""
    blocks = list(_BLOCKS)
    for _, holdings in blocks:
        release(holdings)
    try:
        yield
    finally:
        for block in blocks:
            _take(*block)
