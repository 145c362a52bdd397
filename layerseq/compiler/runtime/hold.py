"""`ls.hold`, and the `Holder` that it shares with `fit`, which takes arrays out of their Variables."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from flax import nnx

from layerseq.arrays import describe
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.watch import Watch
from layerseq.compiler.packs import beside, storage
from layerseq.compiler.runtime import pending
from layerseq.compiler.runtime.holding import Holding, copy_error, is_large
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracker import Trackers
from layerseq.errors import BadTypeError, UsageError
from layerseq.upstream import flax
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import eagerly, is_tracing


class Holder:
    """Holds arrays that lie in `objects` themselves, and none that their code merely refers to."""

    def __init__(self, objects: Sequence[nnx.Pytree], name: str):
        pending.confirm(pending.of_this_thread())  # `fit` in `ls.hold` must not begin on a failed step.
        self.objects = objects
        self._name = name
        self._holdings: list[Holding] = []
        self.found_copies = False  # whether a release has had to pass over a copied placeholder

    def take(self, state: State, groups: Iterable[int]) -> None:
        """Holds those of these groups that are its own, one at a time, so that none is ever there twice."""
        pending.confirm(pending.behind(state))
        free = [number for number in groups if state.holding(number) is None]
        if not free:
            return
        own = state.groups_in(self.objects)
        with Graph.LOCK, uninterrupted():
            count = len(self._holdings)
            for number in free:
                variables = state.variables_of(number)
                if number in own and variables is not None:
                    self._holdings.append(Holding(variables, _joined(variables), self._name))
            if len(self._holdings) > count and self.has_large_packs():
                storage.return_freed_memory()

    def has_large_packs(self) -> bool:
        """Whether the packs that it holds are too large to be kept beside their rows."""
        return is_large(holding.type for holding in self._holdings if holding.is_pack)

    def watch(self, state: State) -> Watch:
        """A watch on its objects."""
        return state.graph.watch(state.nodes_in(self.objects))

    def is_intact(self) -> bool:
        """Whether nobody has written to a Variable that it holds."""
        return all(holding.is_intact() for holding in self._holdings)

    def move(self, place: Callable[[jax.Array], jax.Array]) -> None:
        """Replaces each array that it holds with `place` of it."""
        for holding in self._holdings:
            if isinstance(holding.array, jax.Array) and not holding.was_consumed():
                holding.array = place(holding.array)

    def release(self, keep_packs: bool = False) -> None:
        """Makes the Variables current. With `keep_packs`, taking them again stacks nothing.

        If a call that was still running fails, they get the step before it, and its error is raised.
        """
        # A signal may have left JAX in a trace, in which the weights would come back as tracers.
        with uninterrupted(), eagerly():
            try:
                pending.confirm(pending.of(self._holdings))
            finally:
                self._give_back(keep_packs)

    def _give_back(self, keep_packs: bool) -> None:
        with Graph.LOCK:
            while self._holdings:
                holding = self._holdings.pop()
                self.found_copies |= holding.has_copies()
                holding.release(keep_packs)


def _joined(variables: list[nnx.Variable[jax.Array]]) -> jax.Array:
    rows = list(map(flax.value_of, variables))
    return beside.join(rows) if len(rows) > 1 else rows[0]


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
    with Graph.LOCK, uninterrupted(), _TRACKERS.of(holder.objects) as tracker:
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
