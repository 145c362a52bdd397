"""`Holder`: takes the arrays of some modules out of their Variables, and gives them back."""

from collections.abc import Callable, Iterable, Sequence

import jax
from flax import nnx

from layerseq.compiler.graph.watch import Watch
from layerseq.compiler.packs import beside, storage
from layerseq.compiler.runtime import pending
from layerseq.compiler.runtime.holding import Holding, is_large
from layerseq.compiler.runtime.state import State
from layerseq.compiler.runtime.tracker import LOCK
from layerseq.upstream import flax
from layerseq.upstream.signals import uninterrupted


class Holder:
    """Holds arrays that lie in `objects` themselves, and none that their code merely refers to."""

    def __init__(self, objects: Sequence[nnx.Pytree], name: str):
        pending.settle(pending.of_this_thread())  # `fit` in `ls.hold` must not begin on a failed step.
        self.objects = objects
        self._name = name
        self._holdings: list[Holding] = []
        self.found_copies = False  # whether a release has had to pass over a copied placeholder

    def take(self, state: State, groups: Iterable[int]) -> None:
        """Holds those of these groups that are its own, one at a time, so that none is ever there twice."""
        pending.settle(pending.behind(state))
        free = [number for number in groups if state.holding(number) is None]
        if not free:
            return
        own = state.groups_in(self.objects)
        with LOCK, uninterrupted():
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
        with uninterrupted():
            try:
                pending.settle(pending.of(self._holdings))
            finally:
                self._give_back(keep_packs)

    def _give_back(self, keep_packs: bool) -> None:
        with LOCK:
            while self._holdings:
                holding = self._holdings.pop()
                self.found_copies |= holding.has_copies()
                holding.release(keep_packs)


def _joined(variables: list[nnx.Variable[jax.Array]]) -> jax.Array:
    rows = list(map(flax.value_of, variables))
    return beside.join(rows) if len(rows) > 1 else rows[0]
