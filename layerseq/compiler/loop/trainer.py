"""`Trainer`: takes the steps of a chunk, so that no failure loses a completed one.

A step and its entry in the history are kept together, in one `uninterrupted` block.

A call can go wrong in three ways: the device raises, as when it is out of memory; a check in compiled code
fails, such as a Switch's of its index (`failure`); or the new state is not `finite`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from layerseq.arrays import spread_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.loop.all_pairs import require_matching_targets
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.compiled_loop import CompiledLoop, Finished, OnWait, check_for, loop_for
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.finiteness import is_finite
from layerseq.compiler.loop.model_arrays import Ready, StepFunction
from layerseq.compiler.runtime.executor import Outcome
from layerseq.devices import put
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import is_on

# Takes a member's metrics, with a row for each of some steps, and whether the last of those was applied.
Recorder = Callable[[Any, Mapping[str, np.ndarray], bool], None]

# A call cannot be interrupted, so it is kept about this short.
_SECONDS_PER_CALL = 0.5
_MOST_STEPS_PER_CALL = 1 << 20


class _Pace:
    """How many steps of a program suit one call."""

    steps = 1

    def note(self, call: Finished, is_shared: bool) -> None:
        fitting = call.steps * _SECONDS_PER_CALL / max(call.seconds, 1e-6)
        steps = np.int32(min(fitting, _MOST_STEPS_PER_CALL))
        if is_shared:  # Processes must agree on every call, and their clocks do not.
            steps = multihost_utils.broadcast_one_to_all(steps)
        self.steps = max(1, int(steps))


class Trainer:
    """Trains one model, or the members of a vectorized ensemble.

    `meanwhile` is called with a number of steps while the device works on those.
    """

    def __init__(
        self,
        arrays: MemberArrays,
        step: StepFunction,
        record: Recorder,
        meanwhile: Callable[[int], None],
        on_wait: OnWait,
    ):
        self.arrays = arrays
        self.members = arrays.members
        self._step = step
        self._record = record
        self._meanwhile = meanwhile
        self._on_wait = on_wait

    @property
    def has_stopped(self) -> bool:
        """Whether every member has."""
        return all(member.stopped for member in self.members)

    def train(self, chunk: Chunk) -> Iterator[int]:
        """Takes the chunk's steps. After each call, it yields how many that were."""
        chunk = self.arrays.placement.chunk(chunk)
        start = 0
        while start < chunk.steps and not self.has_stopped:
            steps = self._next_steps(chunk, start)
            yield steps
            start += steps

    def _next_steps(self, chunk: Chunk, start: int) -> int:
        if is_on("disable_jit"):
            return self._single_step(chunk, start, eagerly=True)
        ready = self.arrays.ready(self._step, chunk.abstract_batch())
        with ready.traced:
            require_matching_targets(self.arrays, self._step, chunk, ready)
            check = check_for(ready)
            loop = loop_for(self.arrays, ready, chunk, check)
            if loop is not None:
                ready.traced.keep()
        if loop is None:
            return self._single_step(chunk, start, eagerly=False)
        loop.compilation.wait(self._on_wait)
        if check == "step":
            return self._donated_steps(loop, ready, chunk, start)
        return self._kept_steps(loop, ready, chunk, start)

    def _kept_steps(self, loop: CompiledLoop, ready: Ready, chunk: Chunk, start: int) -> int:
        """Steps that leave the old state as it is. A call that fails is dropped, and half of it tried."""
        steps = min(self._pace(ready).steps, loop.most_steps, chunk.steps - start)
        if ready.trace.program.jaxpr.effects:  # A second try would repeat them.
            steps = 1
        while steps > 1:
            if self._try_steps(loop, ready, start, steps):
                return steps
            steps //= 2
        with uninterrupted():
            call = self._call(loop, ready, start, 1, donate=False)
            if call.failure:
                raise call.failure
            if self._is_sound(call) or not (is_on("debug_nans") or is_on("debug_infs")):
                return self._accept(loop, ready, call)
        return self._single_step(chunk, start, eagerly=True)  # So that JAX names the operation.

    def _try_steps(self, loop: CompiledLoop, ready: Ready, start: int, steps: int) -> bool:
        """Takes all of these steps or none, and tells which."""
        with uninterrupted():
            try:
                call = self._call(loop, ready, start, steps, donate=False)
            except Exception:  # The step that raises it will come up by itself.
                return False
            if not self._is_sound(call):
                self._pace(ready).steps = steps // 2
                return False
            self._accept(loop, ready, call)
            return True

    def _donated_steps(self, loop: CompiledLoop, ready: Ready, chunk: Chunk, start: int) -> int:
        """Steps that overwrite the state. The loop itself checks each, and ends at one that fails."""
        steps = min(self._pace(ready).steps, loop.most_steps, chunk.steps - start)
        with uninterrupted():
            call = self._call(loop, ready, start, steps, donate=True)
            if call.failure is None:
                return self._accept(loop, ready, call)
            # The failed check spoilt the last step, and that is no divergence.
            self._record_call(loop, call._replace(steps=call.steps - 1, finite=np.ones_like(call.finite)))
            raise call.failure

    def _call(self, loop: CompiledLoop, ready: Ready, start: int, steps: int, donate: bool) -> Finished:
        self.arrays.claim(ready, donate)
        with loop.running(start, steps) as started:
            if donate:  # The old arrays are gone, whatever happens next.
                self.arrays.keep(ready.trace.effects.changed, started.state.arrays)
            self._meanwhile(steps)
            return loop.finish(started)

    def _is_sound(self, call: Finished) -> bool:
        pairs = zip(call.finite, self.members, strict=True)
        return call.failure is None and all(finite or member.stopped for finite, member in pairs)

    def _accept(self, loop: CompiledLoop, ready: Ready, call: Finished) -> int:
        """Keeps a call's state and its metrics. Returns how many steps it has."""
        if call.finite.any():
            self.arrays.keep(ready.trace.effects.changed, call.arrays)
        self._pace(ready).note(call, self.arrays.placement.is_shared)
        self._record_call(loop, call)
        return call.steps

    def _record_call(self, loop: CompiledLoop, call: Finished) -> None:
        for member, metrics, finite in zip(self.members, loop.results(call), call.finite, strict=True):
            if call.steps and not member.stopped:
                if not finite:
                    member.diverged_on = loop.chunk, call.start + call.steps - 1
                self._record(member, metrics, bool(finite))

    def _pace(self, ready: Ready) -> _Pace:
        return ready.trace.program.variant((_Pace, self.arrays.width), _Pace)

    def _single_step(self, chunk: Chunk, number: int, eagerly: bool) -> int:
        """One step that changes more than values, or is not compiled. Each member takes it by itself."""
        if self.arrays.width is not None:
            self.arrays.give_back()
            chunk = self.arrays.placement.local(chunk)
        for one in self.arrays.each():
            if one.member.stopped:
                continue
            with one.placement.context():
                outcome = one.run_once(self._step, chunk, number, eagerly)
                metrics, finite = self._judge(outcome)
                with Graph.LOCK, uninterrupted():
                    if finite:
                        outcome.commit()
                    else:
                        one.member.diverged_on = chunk, number
                    self._record(one.member, metrics, finite)
        return 1

    def _judge(self, outcome: Outcome) -> tuple[dict[str, np.ndarray], bool]:
        """The metrics of a single step, and whether all that it would write is finite."""
        metrics, written = outcome.preview()
        # NaN equals nothing, so no infinity passes as one that was there before.
        before_written = [np.nan] * len(written)
        finite = is_finite([*outcome.new, *written], [*outcome.old, *before_written], metrics["loss"])
        replicated = self.arrays.placement.replicated([spread_of(finite)])
        if replicated is not None:  # Each process must be able to read them.
            finite, metrics = jax.tree.map(lambda array: put(array, replicated), (finite, metrics))
        finite, metrics = jax.device_get((finite, metrics))
        return {name: np.asarray(value)[None] for name, value in metrics.items()}, bool(finite)
