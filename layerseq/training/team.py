"""Models that train in one compiled program: a single model, or the members of a vectorized ensemble."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from layerseq.containers import checks
from layerseq.errors import DivergenceError
from layerseq.execution.cache import Recent
from layerseq.graph.specs import Spec
from layerseq.graph.tracing import spread_of
from layerseq.optim.optimizer import Optimizer
from layerseq.training.batches import MOST_STEPS, Chunk
from layerseq.training.history import Log
from layerseq.training.interrupts import uninterrupted
from layerseq.training.meshes import Placement
from layerseq.training.runner import make_runner
from layerseq.training.state import State
from layerseq.training.step import Reshaped, Steps

# A call cannot be interrupted, so it is kept about this short.
_SECONDS_PER_CALL = 0.5
_STEPS: Recent[tuple[Steps, dict[Any, Any]]] = Recent(32)


@dataclasses.dataclass(eq=False)
class Member:
    """One model in training."""

    model: Any
    optimizer: Optimizer
    log: Log = dataclasses.field(default_factory=Log)
    epochs: int = 0  # completed
    stopped: bool = False
    error: DivergenceError | None = None

    def diverge(self, loss: float) -> None:
        """Stops the member at its next step, which is not applied."""
        cause = (
            f"the loss is {loss}" if not np.isfinite(loss) else "the loss is finite, but its update is not"
        )
        self.stopped = True
        self.error = DivergenceError(
            f"training diverged at step {self.log.steps}: {cause}. The model and the optimizer are as they "
            "were before it. Try a lower learning rate or gradient clipping, and check the data for NaN.",
            self.log.steps,
            self.log.history(),
        )


class Team:
    """Trains its members on the chunks that it is given. It holds their arrays until `give_back`."""

    def __init__(
        self, members: list[Member], loss_fn: Callable[..., Any], placement: Placement, ensemble: bool
    ):
        self.members, self._loss_fn, self._placement, self._ensemble = members, loss_fn, placement, ensemble
        self._state: State | None = None
        self._compiled: dict[Any, Any] = {}
        self._stride = 1

    def take(self) -> State:
        """The members' packed state."""
        if self._state is None:
            roots = [(member.model, member.optimizer, self._loss_fn) for member in self.members]
            self._state = State(roots, self._placement, self._ensemble)
        return self._state

    def give_back(self, check: bool = True) -> None:
        """Makes the models and optimizers current."""
        with uninterrupted():
            state, self._state = self._state, None
            if state is not None:
                state.restore()
        if state is not None and check:
            state.require_untouched()

    def train(self, chunk: Chunk, on_steps: Callable[[int, float], None]) -> None:
        """Takes the chunk's steps."""
        leaves, start = [self._placement.batch(leaf) for leaf in chunk.leaves], 0
        while start < chunk.steps and not all(member.stopped for member in self.members):
            state = self.take()
            signature = (
                state.signature,
                chunk.spec,
                *((leaf.shape, leaf.dtype, spread_of(leaf)) for leaf in leaves),
            )
            if signature not in self._compiled:
                self._compiled[signature] = self._compile(state, chunk.spec, leaves)
            runner, changing = self._compiled[signature]
            stop = start + 1 if runner is None else min(chunk.steps, start + self._stride)
            if runner is None:
                loss = self._reshape(state, chunk.spec, [leaf[min(start, len(leaf) - 1)] for leaf in leaves])
            else:
                loss = self._run(state, runner, changing, leaves, start, stop)
            on_steps(stop - start, loss)
            start = stop

    def validate(self, chunk: Chunk) -> list[dict[str, np.ndarray]]:
        """Each member's sum of each metric over the chunk's batches."""
        state = self.take()
        steps, variants = self._steps(state, chunk.spec)
        if "validate" not in variants:
            variants["validate"] = jax.jit(jax.vmap(steps.validate, (0, None)))
        evaluate = variants["validate"] if self._ensemble else steps.validate
        totals: dict[str, Any] = {}
        for number in range(chunk.steps):
            batch = [self._placement.batch(leaf[number : number + 1]) for leaf in chunk.leaves]
            with self._placement.context():
                metrics = state.fetch(evaluate(state.arrays, [leaf[0] for leaf in batch]))
            for name, value in metrics.items():
                totals[name] = totals.get(name, 0) + np.asarray(
                    value, np.result_type(value.dtype, np.float64)
                )
        return [
            {name: self._of(total, index) for name, total in totals.items()}
            for index in range(len(self.members))
        ]

    def _of(self, array: Any, member: int) -> Any:
        return array[member] if self._ensemble else array

    def _steps(self, state: State, spec: Spec) -> tuple[Steps, dict[Any, Any]]:
        holding = state.holdings[0]
        steps, variants = _STEPS.get((holding.key, spec), lambda: (Steps(holding.layout), {}))
        steps.specs = holding.graph.blueprint, spec
        return steps, variants

    def _alive(self, state: State) -> np.ndarray:
        flags = [not member.stopped for member in self.members]
        return np.array(flags + [False] * (state.width - len(flags)) if self._ensemble else flags[0])

    def _compile(self, state: State, spec: Spec, leaves: list[Any]) -> tuple[Any, list[int]]:
        """The compiled runner (None if the step changes the state's form) and the arrays that it changes."""
        steps, variants = self._steps(state, spec)
        with self._placement.context():
            train = jax.vmap(steps.train, (0, None)) if self._ensemble else steps.train
            shape = jax.eval_shape(
                lambda arrays, leaves: train(arrays, [leaf[0] for leaf in leaves]), state.arrays, leaves
            )
            if isinstance(shape, Reshaped):
                return None, []
            changing = sorted(shape.arrays)
            shardings = {index: state.shardings[index] for index in changing}
            key = (self._ensemble, *shardings.items())
            if key not in variants:
                variants[key] = make_runner(steps.train, self._ensemble, shardings, state.replicated)
            arguments = (*state.split(changing), leaves, np.int32(0), np.int32(0), self._alive(state))
            return variants[key].lower(*arguments).compile(), changing

    def _run(
        self, state: State, runner: Any, changing: list[int], leaves: list[Any], start: int, stop: int
    ) -> float:
        with uninterrupted(), checks.collecting() as failures:
            state.own(changing)
            began, alive = time.perf_counter(), self._alive(state)
            ran = runner(*state.split(changing), leaves, np.int32(start), np.int32(stop), alive)
            state.replace(ran.arrays)
            metrics, applied = jax.device_get((ran.metrics, ran.applied))
            if jax.process_count() == 1:  # Processes must agree on every call, and their clocks do not.
                seconds = max(time.perf_counter() - began, 1e-6) / (stop - start)
                self._stride = int(np.clip(_SECONDS_PER_CALL / seconds, 1, MOST_STEPS))
            columns = {
                name: np.moveaxis(rows, 1, 0) if self._ensemble else rows for name, rows in metrics.items()
            }
            loss = self._log(columns, applied, stop - start)
        if failures:
            raise failures[0]
        return loss

    def _log(self, metrics: dict[str, np.ndarray], applied: np.ndarray, wanted: int) -> float:
        """Records some steps, and returns the mean of the last losses."""
        losses = []
        for index, member in enumerate(self.members):
            if not member.stopped:
                count, rows = (
                    int(self._of(applied, index)),
                    {n: self._of(m, index) for n, m in metrics.items()},
                )
                member.log.add_steps({name: values[:count].copy() for name, values in rows.items()})
                losses.append(float(rows["loss"][min(count, wanted - 1)]))
                if count < wanted:
                    member.diverge(losses[-1])
        return sum(losses) / len(losses)

    def _reshape(self, state: State, spec: Spec, batch: list[Any]) -> float:
        """One step that changes the form of the state. It goes through the models, member by member."""
        steps, _ = self._steps(state, spec)
        results = []
        with self._placement.context():
            for index in range(len(self.members)):
                results.append(steps.train([self._of(array, index) for array in state.arrays], batch))
        fetched = state.fetch([(result.metrics, result.finite) for result in results])
        with uninterrupted():
            self.give_back()
            for member, holding, result, (_, finite) in zip(
                self.members, state.holdings, results, fetched, strict=True
            ):
                if finite and not member.stopped:
                    holding.graph.apply(result.parcel.note, result.parcel.open())
            rows = jax.tree.map(
                lambda *values: np.stack(values)[:, None], *[metrics for metrics, _ in fetched]
            )
            applied = np.array([finite for _, finite in fetched], int)
            if not self._ensemble:
                rows, applied = jax.tree.map(lambda array: array[0], (rows, applied))
            return self._log(rows, applied, 1)
