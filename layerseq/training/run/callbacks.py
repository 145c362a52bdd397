"""Calls a run's callbacks. The stoppers come last, so that they can monitor what the others log."""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

from layerseq.compiler import Graph
from layerseq.training.data.state import has_state
from layerseq.training.run.log import Log
from layerseq.training.run.member_snapshot import Snapshot
from layerseq.training.run.schedule import Callback
from layerseq.training.run.stopping import CallContext, EarlyStopping
from layerseq.training.step.member import Member


class Callbacks:
    """The callbacks of one run. Its `stoppers` include those that another callback may call."""

    def __init__(self, callbacks: Sequence[Callback]):
        self.listed_stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]
        self.others: list[Callback] = [call for call in callbacks if not isinstance(call, EarlyStopping)]
        self.with_state = list(filter(has_state, self.others))
        self.stoppers = list(self.listed_stoppers)
        for node in Graph(tuple(self.others), skip_data=True).nodes:
            # `isinstance` would run the code of a proxy.
            if issubclass(type(node), EarlyStopping) and not any(node is known for known in self.stoppers):
                self.stoppers.append(cast(EarlyStopping, node))

    def begin(self) -> None:
        """Makes the stoppers forget their last run."""
        for stopper in self.stoppers:
            stopper._memory.states.clear()

    def call(self, count: int, log: Log, validated: Snapshot | None, may_lack_metric: bool) -> bool:
        """Calls every callback for one member, and tells whether one returned True."""
        model = log.member.model
        try:
            for stopper in self.stoppers:
                assert validated is not None
                stopper._memory.contexts[id(model)] = CallContext(validated, may_lack_metric)
            in_order: list[Callback] = [*self.others, *self.listed_stoppers]
            results = []
            for callback in in_order:
                history = log.history(is_writable=False)
                history._on_log = functools.partial(self._note_score, log.member)
                try:
                    # Once for each callback: the next must find the statistics under the paths that it sees.
                    with log.following_edits():
                        results.append(callback(count, model, history))
                        log.take_logged(history)
                finally:
                    history._is_closed, history._on_log = True, None
        finally:
            for stopper in self.stoppers:
                stopper._memory.contexts.clear()
        return any(map(_is_true, results))

    def _note_score(self, member: Member, name: str) -> None:
        """A score that a callback logs is that of the model as it is then, after any edits."""
        for stopper in self.stoppers:
            if stopper.monitor == name:
                contexts = stopper._memory.contexts
                contexts[id(member.model)] = contexts[id(member.model)]._replace(
                    scored=Snapshot(*member.pair)
                )

    def restore_best(self, members: Sequence[Member]) -> None:
        """Gives each member its best state. Of several stoppers, the last decides."""
        for stopper in self.stoppers:
            for member in members:
                state = stopper._memory.state_of(member.model)
                if stopper.restore_best and state.snapshot:
                    stopper.restore(member.model)


def _is_true(result: object) -> bool:
    """Only a Boolean stops a run: a logger's last expression may give anything."""
    if not isinstance(result, bool | np.bool_ | jax.Array):
        return False
    flags = np.asarray(result)
    return flags.dtype == bool and bool(flags.all())
