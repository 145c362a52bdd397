"""The state that `fit` holds: that of one model, or that of several, stacked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import Leaf, kind_of, type_of
from layerseq.errors import BadValueError, DivergenceError, StructureError, UsageError
from layerseq.graph.difference import difference
from layerseq.graph.graph import Graph
from layerseq.graph.watch import Watch
from layerseq.optim.optimizer import Optimizer
from layerseq.rolling import storage
from layerseq.rolling.runs import Pack
from layerseq.runtime import cache, hold
from layerseq.runtime.cache import Call, Trace
from layerseq.runtime.interrupts import uninterrupted
from layerseq.runtime.jit import Retraces
from layerseq.runtime.packs import Holding
from layerseq.runtime.state import State
from layerseq.training.history import Log
from layerseq.training.meshes import Placement, on_host, put
from layerseq.training.step import Loss

# `train_step` or another function of that form.
Step = Callable[..., Any]

_MOST_SKIPS = 100


def seed_of(seed: int, member: int) -> np.ndarray:
    """The data of the key that a member's other keys come from."""
    return np.random.SeedSequence([seed, member]).generate_state(2)


@dataclasses.dataclass(eq=False)
class Member:
    """One model in training."""

    model: nnx.Module
    optimizer: Optimizer | None
    loss_fn: Loss
    seed: np.ndarray
    pack: Pack = "auto"
    skips: bool = False  # whether it goes on after a step that is not finite
    log: Log = dataclasses.field(default_factory=Log)
    stopped: bool = False
    error: DivergenceError | None = None

    def record(self, metrics: dict[str, np.ndarray], is_finite: bool) -> float:
        """Logs some steps, and returns the last loss.

        Unless it `is_finite`, the last step was not applied.
        """
        loss, count = float(metrics["loss"][-1]), len(metrics["loss"]) - (not is_finite)
        self.log.add_steps({name: values[:count].copy() for name, values in metrics.items()})
        if not is_finite:
            position, skipped = self.log.steps + len(self.log.skipped), self.log.skipped
            if not self.skips or skipped[1 - _MOST_SKIPS :] == list(
                range(position + 1 - _MOST_SKIPS, position)
            ):
                self._diverge(loss)
            else:
                skipped.append(position)
        return loss

    def _diverge(self, loss: float) -> None:
        cause = (
            f"the loss is {loss}" if not np.isfinite(loss) else "the loss is finite, but its update is not"
        )
        cause += f", for the {_MOST_SKIPS}th time in a row" * self.skips
        self.stopped = True
        self.error = DivergenceError(
            f"training diverged at step {self.log.steps}: {cause}. The model and the optimizer are as they "
            "were before it. Try a lower learning rate or gradient clipping, and check the data for NaN.",
            self.log.steps,
            self.log.history(),
        )

    def call(self, step: Step, batch: Any) -> Call:
        """The call of a step. Its leaves are the seed, the number of the batch, and the batch's own."""
        return Call.of(step, (self.model, self.optimizer, self.loss_fn, (self.seed, np.int32(0)), batch))


class Ready(NamedTuple):
    """A traced step, with the arrays to run it on."""

    trace: Trace
    arrays: list[Leaf]
    shardings: list[Any]  # None where an array is on one device

    @property
    def is_regular(self) -> bool:
        """Whether the step changes nothing but the values of arrays, so that it can run in a
        compiled loop.
        """
        changes = self.trace.changes
        return not (changes.edits or changes.targets or changes.created)


class Alone:
    """Holds one member's arrays from its first step until `give_back`."""

    def __init__(self, member: Member, placement: Placement):
        self.member, self._placement = member, placement
        self._holdings: list[Holding] = []
        self._roots: list[Any] = []
        self._state: State | None = None
        self._own: set[int] = set()  # the parts of the state that lie in the model and the optimizer
        self._guard: Watch | None = None  # on the model, for as long as it is held
        self._retraces, self.context = Retraces(), placement.context

    @property
    def state(self) -> State:
        assert self._state is not None
        return self._state

    def read(self, call: Call) -> list[Leaf]:
        """The arrays for a call. Packs take the place of their rows, one after another."""
        self._require_untouched()
        is_same = list(map(id, call.roots)) == list(map(id, self._roots))
        if not (is_same and self.state.is_current() and (arrays := self.state.read()) is not None):
            self._start(State(call.roots, self.member.pack, held_twice=self.member.optimizer is None), call)
            self._hold([number for number, part in enumerate(self.state.parts) if len(part) > 1])
            return self.state.read() or []
        return arrays

    def _start(self, state: State, call: Call) -> None:
        self._state, self._roots = state, call.roots
        self._nodes = hold.state_under(
            state, [o for o in (self.member.model, self.member.optimizer) if o is not None]
        )
        self._own = set(hold.parts_in(state, self._nodes))

    def _hold(self, parts: Sequence[int]) -> None:
        if self.member.optimizer is None:  # Nothing is trained, so the model keeps its arrays.
            return
        if parts := [number for number in parts if number in self._own and not self.state.holding(number)]:
            with uninterrupted():
                hold.take(self.state, parts, "fit", self._holdings)
        if self._guard is None:
            self._guard = self.state.graph.watch(self._nodes)

    def trace(self, call: Call, arrays: Sequence[Leaf], old: State | None = None) -> Trace:
        """The trace of a call on arrays like these."""
        state, trace, is_new = cache.lookup(self.state, call, list(map(type_of, [*arrays, *call.leaves])))
        if state is not self._state:
            self._start(state, call)
        self._retraces.note("the loss", old, state, is_new)
        return trace

    def ready(self, step: Step, batch: Any) -> Ready:
        """Traces a step, with the state on its devices."""
        call = self.member.call(step, batch)
        before = (
            self._state if self._guard and list(map(id, call.roots)) == list(map(id, self._roots)) else None
        )
        arrays = self.read(call)
        shardings = self._placement.state(arrays, [len(part) > 1 for part in self.state.parts])
        moved = [
            i
            for i, to in enumerate(shardings)
            if to is not None and getattr(arrays[i], "sharding", None) != to
        ]
        self._hold(moved)
        for number in moved:
            arrays[number] = put(arrays[number], shardings[number])
            if self.member.optimizer and (holding := self.state.holding(number)):
                holding.replace(arrays[number], is_owned=False)
        with self._placement.context():
            trace = self.trace(call, arrays, before if before is not self._state else None)
        return Ready(trace, arrays, shardings)

    def claim(self, ready: Ready, donate: bool) -> None:
        """Takes the arrays that a step changes. With `donate`, they become copies that nobody else has."""
        self._hold(ready.trace.changed)
        for number in ready.trace.changed if donate else ():
            if holding := self.state.holding(number):
                holding.own()
            ready.arrays[number] = (
                holding.array if holding else storage.copy(jnp.asarray(ready.arrays[number]))
            )

    def keep(self, parts: Sequence[int], arrays: Sequence[jax.Array]) -> None:
        """Takes a step's new arrays."""
        self.state.write(parts, arrays)()
        if any(self.state.parts[number][0] not in self.state.graph.variables for number in parts):
            self._guard = None  # A module's own attribute was written, and by us.

    def release(self, keep_packs: bool = False) -> None:
        """Makes the model and the optimizer current, as they lie on the devices now."""
        self._guard, self._retraces.count = None, 0
        hold.release(self._holdings, keep_packs)

    def give_back(self, check: bool = True, for_long: bool = True) -> None:
        """Makes the model and the optimizer current."""
        try:
            if check:
                self._require_untouched()
            with uninterrupted():
                for holding in self._holdings:
                    if isinstance(holding.array, jax.Array) and not holding.array.is_deleted():
                        holding.array = self._placement.final(holding.array)
        finally:
            self.release(keep_packs=not (for_long or hold.is_large(h.array for h in self._holdings)))

    def _require_untouched(self) -> None:
        if self._guard and (
            self._guard.changed() or not all(holding.is_intact() for holding in self._holdings)
        ):
            raise UsageError(
                "the model or its optimizer was changed while fit held it, by the data source or another "
                "thread. Make changes in a callback."
            )


class Stacked:
    """Holds the arrays of like members, with a leading axis of members."""

    def __init__(self, members: list[Member], placement: Placement):
        self.each = [Alone(member, Placement()) for member in members]
        self._placement = placement
        self.width = -(-len(members) // placement.members_multiple) * placement.members_multiple
        self._arrays: list[jax.Array] = []
        self._changed: set[int] = set()

    def ready(self, step: Step, batch: Any) -> Ready:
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
                    "over. "
                    'Give each member its own, or use method="sequential".'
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
