"""The step before a new state is used: optimizers follow edits of the model, and then its packs."""

from collections.abc import Callable, Iterable, Sequence

import jax
from flax import nnx

from layerseq.arrays import is_held
from layerseq.compiler.runtime import lifetimes
from layerseq.compiler.runtime.holding import HeldError
from layerseq.compiler.runtime.state import State
from layerseq.packing import Pack
from layerseq.upstream.traces import is_tracing

Action = Callable[[], None]


class Follower:
    """The base of an object that keeps state for each parameter of a model.

    The first two methods change nothing, and return what must be done, or None.
    """

    __slots__ = ()

    def _following_edits(self, roots: Sequence[object]) -> Action | None:
        """What brings it up to date for a call on `roots`."""
        raise NotImplementedError

    def _stacking(self, packs: Sequence[Sequence[nnx.Variable[jax.Array]]]) -> Action | None:
        """What stacks its state as these Variables are stacked."""
        raise NotImplementedError

    def _stacked_variables(self) -> Sequence[nnx.Variable[jax.Array]]:
        """Those of its Variables whose first axis goes over layers."""
        raise NotImplementedError

    @staticmethod
    def _require_released(variables: Iterable[nnx.Variable[jax.Array]]) -> None:
        """For work that cannot be done while these are held. If one is, `ls.hold` pauses and asks again."""
        if any(is_held(variable.get_raw_value()) for variable in variables):
            raise HeldError


@lifetimes.collector_paused
def state_after_following(roots: Sequence[object], pack: Pack, held_twice: bool) -> State:
    """A new state of `roots`, once every follower that they reach is up to date."""
    state = State(roots, pack, held_twice)
    if is_tracing():
        return state
    for actions_for in (_following_edits, _stacking):
        actions = actions_for(state, roots)
        if actions:
            del state  # It would keep all of the old optimizer state alive while the new is made.
            for action in actions:
                action()
            state = State(roots, pack, held_twice)
    return state


def _followers(state: State) -> list[Follower]:
    return [node for node in state.graph.nodes if isinstance(node, Follower)]


def _following_edits(state: State, roots: Sequence[object]) -> list[Action]:
    actions = [follower._following_edits(roots) for follower in _followers(state)]
    return list(filter(None, actions))


def _stacking(state: State, roots: Sequence[object]) -> list[Action]:
    packs = list(filter(None, map(state.variables_of, range(len(state.layout.packs)))))
    actions = [follower._stacking(packs) for follower in _followers(state)]
    return list(filter(None, actions))
