"""The arrays of like members, stacked so that one program trains them all."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerseq.arrays import PyTree, Spread, kind_of, spread_of
from layerseq.compiler.graph.difference import difference
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.loop.model_arrays import Member, ModelArrays, Ready, StepFunction, call_of
from layerseq.compiler.loop.placement import Placement
from layerseq.compiler.packs import storage
from layerseq.compiler.runtime.tracing import has_same_numbers
from layerseq.devices import put, through_host
from layerseq.errors import BadValueError, StructureError
from layerseq.upstream.signals import uninterrupted


class EnsembleArrays:
    """As `ModelArrays`, with a leading axis of `width` members. The first member fills any spare rows."""

    def __init__(self, members: Sequence[Member], placement: Placement):
        self.members = members
        self.placement = placement
        self.width = math.ceil(len(members) / placement.members_multiple) * placement.members_multiple
        self._each = [ModelArrays(member, Placement(), holds=True) for member in members]
        self._arrays: list[jax.Array] = []
        self._shardings: list[Spread] = []
        self._changed: set[int] = set()  # the groups in which the stacks are ahead of the models

    def each(self) -> list[ModelArrays]:
        """The arrays of each member by itself."""
        return self._each

    def ready(self, step: StepFunction, batch: PyTree) -> Ready:
        """Traces a step, which must be the same for all."""
        calls = [call_of(member, step, batch) for member in self.members]
        with Graph.LOCK:
            own = [one.read(call) for one, call in zip(self._each, calls, strict=True)]
            first = self._each[0]
            key_before = first.state.key
            traced = first.tracker.trace(calls[0], own[0])
            for number, one in enumerate(self._each[1:], 1):
                if not self._arrays and list(map(kind_of, own[number])) != list(map(kind_of, own[0])):
                    raise self._unlike(number)
                # Like members that are traced at one moment read the same, whatever is not watched.
                if one.state.key in (key_before, first.state.key):
                    continue
                other = one.tracker.trace(calls[number], own[number]).trace
                if (
                    other.program is not traced.trace.program
                    or not has_same_numbers(other, traced.trace)
                    or other.effects.changed != traced.trace.effects.changed
                ):
                    raise self._unlike(number)
            if not self._arrays:
                self._stack(own)
        return Ready(traced, list(self._arrays), self._shardings)

    def _stack(self, own: list[list[jax.Array]]) -> None:
        padded = own + own[:1] * (self.width - len(own))
        stacks = [storage.stack(rows) for rows in zip(*padded, strict=True)]
        self._shardings = self.placement.state(stacks)
        for number, sharding in enumerate(self._shardings):
            if sharding is not None:
                stacks[number] = put(stacks[number], sharding)
        self._arrays = stacks

    def _unlike(self, number: int) -> StructureError:
        found = difference(Graph(self.members[0].model), Graph(self.members[number].model))
        found = found or (
            "their optimizers differ (to vary a rate, use optax.inject_hyperparams, or call "
            "optimizer.scale on every one)"
        )
        return StructureError(
            f'members 0 and {number} are not alike: {found}. Use method="sequential" for unlike members.'
        )

    def claim(self, ready: Ready, donate: bool) -> None:
        """Holds the arrays that a step changes. The stacks are copies already, and may be donated."""
        changed = ready.trace.effects.changed
        if self._changed.issuperset(changed):
            return
        if len(self._each) > 1:
            first, second = (one.state for one in self._each[:2])
            if any(first.node_of(number) is second.node_of(number) for number in changed):
                raise BadValueError(
                    "the loss changes a Variable that all members share, such as an nnx.Rngs that it closes "
                    'over. Give each member its own, or use method="sequential".'
                )
        for one in self._each:
            one.claim(ready, donate=False)

    def note_callbacks(self, ready: Ready) -> None:
        """Tells that a step has run. All members run the first one's trace."""
        self._each[0].note_callbacks(ready)

    def keep(self, groups: Sequence[int], arrays: Sequence[jax.Array]) -> None:
        """Takes the new stacks of these groups."""
        self._changed.update(groups)
        for number, array in zip(groups, arrays, strict=True):
            self._arrays[number] = array

    def give_back(self, check: bool = True, briefly: bool = False) -> None:
        """Makes the models and the optimizers current."""
        with Graph.LOCK:
            try:
                self._unstack()
                for one in self._each:
                    one.give_back(check, briefly)
            finally:
                if not self._changed:  # Otherwise the models would get old weights, and look current.
                    for one in self._each:
                        one.release()

    def _unstack(self) -> None:
        with uninterrupted():
            groups = sorted(number for number in self._changed if not self._arrays[number].is_deleted())
            shares = self.shares([self._arrays[number] for number in groups])
            for one, share in zip(self._each, shares, strict=False):
                one.keep(groups, share)
            self._arrays = []
            self._changed = set()

    def shares(self, arrays: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """Each member's row of each array."""
        rows = [storage.unstack(self._local(array)) for array in arrays]
        return list(map(list, zip(*rows, strict=True)))

    def _local(self, array: jax.Array) -> jax.Array:
        """Members that were spread over devices come back as `fit` would leave them, on the default one."""
        replicated = self.placement.replicated([spread_of(array)])
        if replicated is None:
            return array
        return through_host(put(array, replicated), jnp.asarray)


# The arrays that one compiled program works on.
MemberArrays = ModelArrays | EnsembleArrays
