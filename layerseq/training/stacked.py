"""How `fit_ensemble` holds the arrays of like models."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerseq.arrays import PyTree, kind_of
from layerseq.errors import BadValueError, StructureError
from layerseq.graph.difference import difference
from layerseq.graph.graph import Graph
from layerseq.rolling import storage
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training.alone import Alone, Ready
from layerseq.training.members import Member, Step
from layerseq.training.meshes import Placement, on_host, put


class Stacked:
    """Holds the arrays of like members, with a leading axis of members."""

    def __init__(self, members: list[Member], placement: Placement):
        self.each = [Alone(member, Placement()) for member in members]
        self._placement = placement
        self.width = -(-len(members) // placement.members_multiple) * placement.members_multiple
        self._arrays: list[jax.Array] = []
        self._changed: set[int] = set()

    def ready(self, step: Step, batch: PyTree) -> Ready:
        """Traces a step, which must be the same for all."""
        calls = [alone.member.call(step, batch) for alone in self.each]
        own = [alone.read(call) for alone, call in zip(self.each, calls, strict=True)]
        first = self.each[0]
        kinds, key = list(map(kind_of, own[0])), first.state.key
        trace = first.trace(calls[0], own[0])
        for number, (alone, call, arrays) in enumerate(zip(self.each, calls, own, strict=True)):
            if not self._arrays and list(map(kind_of, arrays)) != kinds:
                raise self._unlike(number)
            if (
                number
                and alone.state.key not in (key, first.state.key)
                and alone.trace(call, arrays)[:2] != trace[:2]
            ):
                raise self._unlike(number)
        if not self._arrays:
            self._arrays = [
                storage.stack([*rows, *rows[:1] * (self.width - len(rows))])
                for rows in zip(*own, strict=True)
            ]
            self._shardings = self._placement.state(
                self._arrays, [len(part) > 1 for part in first.state.parts]
            )
            self._arrays = [
                a if to is None else put(a, to) for a, to in zip(self._arrays, self._shardings, strict=True)
            ]
        return Ready(trace, list(self._arrays), self._shardings)

    def _unlike(self, number: int) -> StructureError:
        with_models = [Graph(self.each[i].member.model) for i in (0, number)]
        found = (
            difference(*with_models)
            or "their optimizers differ (to vary a rate, use optax.inject_hyperparams)"
        )
        return StructureError(
            f'members 0 and {number} are not alike: {found}. Use method="sequential" for unlike members.'
        )

    def claim(self, ready: Ready, donate: bool) -> None:
        """Takes the arrays that a step changes."""
        if self._changed.issuperset(ready.trace.changed):
            return
        graphs = [alone.state.graph for alone in self.each[:2]]
        for number in ready.trace.changed:
            index = self.each[0].state.parts[number][0]
            if (
                len(graphs) > 1
                and graphs[0].nodes[graphs[0].owners[index]] is graphs[1].nodes[graphs[1].owners[index]]
            ):
                raise BadValueError(
                    "the loss changes a Variable that all members share, such as an nnx.Rngs that it closes "
                    'over. Give each member its own, or use method="sequential".'
                )
        for alone in self.each:
            alone.claim(ready, donate=False)

    def keep(self, parts: Sequence[int], arrays: Sequence[jax.Array]) -> None:
        """Takes a step's new arrays."""
        self._changed.update(parts)
        for number, array in zip(parts, arrays, strict=True):
            self._arrays[number] = array

    def give_back(self, check: bool = True, for_long: bool = True) -> None:
        """Makes the models and the optimizers current."""
        try:
            with uninterrupted():
                parts = sorted(number for number in self._changed if not self._arrays[number].is_deleted())
                for alone, rows in zip(
                    self.each, self.shares([self._arrays[n] for n in parts]), strict=False
                ):
                    alone.keep(parts, rows)
                self._arrays, self._changed = [], set()
            for alone in self.each:
                alone.give_back(check, for_long)
        finally:
            for alone in self.each if not self._changed else ():
                alone.release()

    def shares(self, arrays: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """Each member's row of each array."""
        return list(map(list, zip(*(storage.unstack(self._local(array)) for array in arrays), strict=True)))

    def _local(self, array: jax.Array) -> jax.Array:
        """Members that were spread over devices come back as `fit` would leave them, on the default one."""
        if array.sharding.num_devices == 1:
            return array
        return on_host(put(array, self._placement.replicated([array.sharding])), jnp.asarray)
