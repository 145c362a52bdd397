"""Models that train in one compiled program: a single model, or the members of a vectorized ensemble."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.arrays import Leaf, spread_of
from layerseq.containers import checks
from layerseq.graph.specs import decode
from layerseq.rolling import storage
from layerseq.runtime import cache
from layerseq.runtime.cache import Trace
from layerseq.runtime.execute import finish
from layerseq.runtime.hold import is_large
from layerseq.runtime.interrupts import uninterrupted
from layerseq.training.alone import Alone, Ready
from layerseq.training.batches import Chunk
from layerseq.training.members import Member, Step
from layerseq.training.meshes import Placement, put
from layerseq.training.runner import Check, Options, Ran, is_finite, make_runner, room_for
from layerseq.training.stacked import Stacked
from layerseq.training.step import train_step
from layerseq.training.trial import Trial
from layerseq.upstream.traces import is_on

# A call cannot be interrupted, so it is kept about this short.
_SECONDS_PER_CALL = 0.5


class _Pace:
    """How many steps of a program suit one call."""

    stride = 1

    def note(self, steps: int, seconds: float, is_shared: bool) -> None:
        stride = np.int32(min(steps * _SECONDS_PER_CALL / max(seconds, 1e-6), 1 << 20))
        # Processes must agree on every call, and their clocks do not.
        self.stride = max(1, int(multihost_utils.broadcast_one_to_all(stride) if is_shared else stride))


_as_arrays = jax.jit(lambda *arrays: arrays)


def _sent(*indices: np.ndarray | None) -> tuple[jax.Array | None, ...]:
    """Small arrays on the device, several times sooner than by `jax.device_put`."""
    with jax.transfer_guard_host_to_device("allow"):
        return _as_arrays(*indices)


class Team:
    """Trains its members on the chunks that it is given. It holds their arrays until `give_back`."""

    def __init__(self, members: list[Member], placement: Placement, is_stacked: bool = False):
        self.members, self.placement, self._is_stacked = members, placement, is_stacked
        self._held = Stacked(members, placement) if is_stacked else Alone(members[0], placement)
        self._width = self._held.width if isinstance(self._held, Stacked) else 1
        self._seeds = self._column([member.seed for member in members], members[0].seed)

    def give_back(self, check: bool = True, for_long: bool = True) -> None:
        """Makes the models and optimizers current. Unless it is `for_long`, taking them again is quick."""
        with cache.LOCK:
            self._held.give_back(check, for_long)

    def ready(self, step: Step, chunk: Chunk, replaced: Mapping[int, Leaf] | None = None) -> Ready:
        """Traces a step for the batches of a chunk.

        `replaced` has arrays of the same types for some parts.
        """
        with cache.LOCK:
            ready = self._held.ready(step, chunk.form())
        for number, array in (replaced or {}).items():
            ready.arrays[number] = array
        return ready

    def names(self, step: Step, chunk: Chunk) -> list[str]:
        """The names of the metrics that a step gives."""
        return list(decode(self.ready(step, chunk).trace.changes.result, itertools.repeat(None), ()))

    def trial(self, step: Step) -> Trial:
        """A pass of `step` that leaves the members as they are."""
        return Trial(self, step)

    def apart(self, arrays: list[Leaf]) -> list[tuple[Alone, list[Leaf]]]:
        """Each member, with its own share of the team's arrays."""
        if isinstance(self._held, Alone):
            return [(self._held, arrays)]
        return list(zip(self._held.each, self._held.shares(arrays), strict=False))

    def train(
        self, chunk: Chunk, on_steps: Callable[[int, float], None], meanwhile: Callable[[int], None]
    ) -> None:
        """Takes the chunk's steps. `meanwhile` is called with their number while the device works."""
        chunk, start = self.placement.chunk(chunk), 0
        while start < chunk.steps and not all(member.stopped for member in self.members):
            ready = None if is_on("disable_jit") else self.ready(train_step, chunk)
            if ready is None or not ready.is_regular:
                steps, loss = 1, self._step_apart(chunk, start)
            else:
                steps, loss = self._steps(ready, chunk, start, meanwhile)
            on_steps(steps, loss)
            start += steps

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        # Those two switches would blame the whole loop.
        with self.placement.context(), jax.debug_nans(False), jax.debug_infs(False):
            yield

    def _column(self, values: list[Any], padding: Any) -> np.ndarray:
        return np.array(values + [padding] * (self._width - len(values)) if self._is_stacked else values[0])

    def result(self, trace: Trace, logs: list[np.ndarray], steps: int, member: int) -> Any:
        """What a step returned for one member, with a row for each of some steps."""
        rows = [log[:steps, member] if self._is_stacked else log[:steps] for log in logs]
        return decode(trace.changes.result, iter(rows), ())

    def runner(self, ready: Ready, chunk: Chunk, check: Check) -> tuple[Callable[[int, int], Ran], int]:
        """A compiled function of the first step in the chunk and a number of steps, and its most steps."""
        program, changed = ready.trace.program, ready.trace.changed
        room = room_for(program.jaxpr, len(changed), self._width, chunk.room)
        shardings = tuple(ready.shardings[number] for number in changed)
        options = Options(
            changed, check, room, self._is_stacked, shardings, self.placement.replicated(ready.shardings)
        )
        runner = program.variant(options, functools.partial(make_runner, options=options))
        alive = self._column([not member.stopped for member in self.members], False)

        def arguments(start: int, steps: int) -> tuple[Any, ...]:
            arrays = dict(enumerate(ready.arrays))
            span = np.array([start, start + steps, chunk.first + start], np.int32)
            changing = [arrays.pop(number) for number in changed]
            indices = self._seeds, chunk.rows, span, alive
            seeds, *others = indices if options.replicated else _sent(*indices)
            return changing, list(arrays.values()), seeds, chunk.leaves, *others

        def run(start: int, steps: int) -> Ran:
            with self._context():
                return runner(*arguments(start, steps))

        def warm(_: Any) -> bool:  # Compiling takes long, so it is done where Ctrl-C works.
            with self._context():
                return bool(runner.lower(*arguments(0, 0)).compile())

        if not is_on("disable_jit"):
            forms = [(leaf.shape, leaf.dtype, spread_of(leaf)) for leaf in chunk.leaves]
            program.variant((options, self._width, np.shape(chunk.rows), *forms), warm)
        return run, room

    def _steps(
        self, ready: Ready, chunk: Chunk, start: int, meanwhile: Callable[[int], None]
    ) -> tuple[int, float]:
        """Takes as many steps as suit one call. Returns their number and the last loss."""
        trace = ready.trace
        donate = is_large(trace.program.jaxpr.out_avals[: len(trace.changed)])
        run, room = self.runner(ready, chunk, "step" if donate else "end")
        pace = trace.program.variant((_Pace, self._width), lambda _: _Pace())
        # A failed call is taken again in shorter pieces, which would repeat its effects.
        steps = (
            1 if trace.program.jaxpr.effects and not donate else min(pace.stride, room, chunk.steps - start)
        )
        while True:
            with uninterrupted(), checks.collecting() as failures:
                self._held.claim(ready, donate)
                began = time.perf_counter()
                try:
                    ran = run(start, steps)
                    if donate:
                        self._held.keep(trace.changed, ran.arrays)
                    meanwhile(steps)
                    logs, done, finite = jax.device_get(ran[1:])
                except Exception:
                    if donate or steps == 1:
                        raise
                    steps //= 2
                    continue
                finite = np.reshape(finite, -1)[: len(self.members)]
                is_sound = not failures and all(
                    ok or m.stopped for ok, m in zip(finite, self.members, strict=True)
                )
                if not is_sound and not donate and steps > 1:
                    pace.stride = steps = steps // 2
                    continue
                if not (is_sound or failures or donate) and (is_on("debug_nans") or is_on("debug_infs")):
                    return 1, self._step_apart(chunk, start, eager=True)  # So that JAX names the operation.
                if not donate and not failures and finite.any():
                    self._held.keep(trace.changed, ran.arrays)
                pace.note(int(done), time.perf_counter() - began, self.placement.is_shared)
                if failures:
                    done, finite = done - 1, np.ones_like(finite)
                losses = [
                    member.record(self.result(trace, logs, done, index), finite[index])
                    for index, member in enumerate(self.members)
                    if done and not member.stopped
                ]
            if failures:
                raise failures[0]
            return int(done), sum(losses) / len(losses)

    def _step_apart(self, chunk: Chunk, number: int, eager: bool = False) -> float:
        """One step that changes more than arrays, or is not compiled. It goes through the models."""
        eager = eager or is_on("disable_jit")
        if isinstance(self._held, Stacked):
            self.give_back()
            chunk = self.placement.local(chunk)
        losses = []
        for alone in self._held.each if isinstance(self._held, Stacked) else [self._held]:
            if alone.member.stopped:
                continue
            with cache.LOCK, alone.context():
                call = alone.member.call(train_step, chunk.form())
                given = [alone.member.seed, np.int32(chunk.first + number), *chunk.batch(number)]
                if eager:
                    arrays = alone.read(call)
                    outputs, trace = cache.observe(
                        alone.state, call, list(map(jax.numpy.asarray, arrays + given))
                    )
                else:
                    trace, arrays, _ = alone.ready(train_step, chunk.form())
                    outputs = trace.program.jitted()(*arrays, *given)
                count = len(trace.changed)
                leaves = trace.restore(outputs[count:], storage.unstack)
                metrics = decode(trace.changes.result, iter(leaves), ())
                others = [leaf for leaf in leaves[len(metrics) :] if isinstance(leaf, jax.Array)]
                old = [*(arrays[part] for part in trace.changed), *[np.nan] * len(others)]
                finite = is_finite([*outputs[:count], *others], old, metrics["loss"])
                if replicated := self.placement.replicated([spread_of(finite)]):
                    finite, metrics = jax.tree.map(lambda array: put(array, replicated), (finite, metrics))
                finite, metrics = jax.device_get((finite, metrics))
                with uninterrupted():
                    alone.release()
                    if finite:
                        finish(alone.state, trace, outputs)
                    losses.append(
                        alone.member.record({n: np.asarray(v)[None] for n, v in metrics.items()}, finite)
                    )
        return sum(losses) / len(losses)
