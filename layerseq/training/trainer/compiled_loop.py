"""`CompiledLoop`: runs a traced step on many batches of a chunk in one call."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import PyTree, bytes_of, spread_of
from layerseq.containers import checks
from layerseq.errors import LayerseqError
from layerseq.graph.specs import decode
from layerseq.training.data.chunks import Chunk
from layerseq.training.trainer.ensemble_arrays import MemberArrays
from layerseq.training.trainer.loop_program import Check, LoopOptions, LoopState, make_loop
from layerseq.training.trainer.model_arrays import Ready

_MOST_LOG_BYTES = 16 << 20


class Started(NamedTuple):
    """A call that the device is working on."""

    state: LoopState
    failures: list[LayerseqError]  # It fills with the checks that fail in compiled code.
    began: float


class Finished(NamedTuple):
    """A call that has ended."""

    arrays: list[jax.Array]  # the new value of each group that the step changes
    logs: list[np.ndarray]
    steps: int
    finite: np.ndarray  # for each member
    failure: LayerseqError | None
    seconds: float


class CompiledLoop:
    """The loop for one step and one chunk. Making it compiles, if need be, so that Ctrl-C works meanwhile."""

    def __init__(self, arrays: MemberArrays, ready: Ready, chunk: Chunk, check: Check):
        self._arrays = arrays
        self._ready = ready
        self._chunk = chunk
        program, changed = ready.trace.program, ready.trace.effects.changed
        step_bytes = (arrays.width or 1) * sum(map(bytes_of, program.jaxpr.out_avals[len(changed) :]))
        self.room = max(1, min(chunk.room, _MOST_LOG_BYTES // max(1, step_bytes)))
        # The room is part of the compiled program, and so the same for a trace that serves once.
        self.most_steps = self.room if ready.is_repeatable else 1
        self._options = options = LoopOptions(
            changed=changed,
            check=check,
            room=self.room,
            has_members=arrays.width is not None,
            shardings=tuple(ready.shardings[number] for number in changed),
            replicated=arrays.placement.replicated(ready.shardings),
        )
        self._function = program.variant(options, lambda: make_loop(program.jaxpr, options))
        rows_shape = None if chunk.rows is None else chunk.rows.shape
        data_types = [(leaf.shape, leaf.dtype, spread_of(leaf)) for leaf in chunk.leaves]
        program.variant((options, arrays.width, rows_shape, *data_types), self._compile)

    def _compile(self) -> None:
        with self._context():
            self._function.lower(*self._arguments(0, 0)).compile()

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        # Those two switches would blame the whole loop.
        with self._arrays.placement.context(), jax.debug_nans(False), jax.debug_infs(False):
            yield

    def _arguments(self, start: int, steps: int) -> tuple[Any, ...]:
        chunk, members = self._chunk, self._arrays.members
        fixed = dict(enumerate(self._ready.arrays))
        changing = [fixed.pop(number) for number in self._options.changed]
        seeds = self._per_member([member.seed for member in members], members[0].seed)
        alive = self._per_member([not member.stopped for member in members], False)
        span = np.array([start, start + steps, chunk.first + start], np.int32)
        indices: Sequence[Any] = seeds, chunk.rows, span, alive
        if self._options.replicated is None:
            indices = _sent(*indices)
        return changing, list(fixed.values()), indices[0], chunk.leaves, *indices[1:]

    def _per_member(self, values: list[Any], padding: object) -> np.ndarray:
        if self._arrays.width is None:
            return np.array(values[0])
        return np.array(values + [padding] * (self._arrays.width - len(values)))

    @contextlib.contextmanager
    def running(self, start: int, steps: int) -> Iterator[Started]:
        """Starts so many steps, from the chunk's batch `start`. The block ends with `finish`."""
        with checks.collecting() as failures:
            began = time.perf_counter()
            with self._context():
                state = self._function(*self._arguments(start, steps))
            yield Started(state, failures, began)

    def finish(self, started: Started) -> Finished:
        """Waits for a call."""
        state = started.state
        logs, steps, finite = jax.device_get((state.logs, state.steps, state.finite))
        finite = np.reshape(finite, -1)[: len(self._arrays.members)]
        self._arrays.note_callbacks(self._ready)
        failure = next(iter(started.failures), None)
        return Finished(state.arrays, logs, int(steps), finite, failure, time.perf_counter() - started.began)

    def results(self, call: Finished) -> list[PyTree]:
        """For each member, what the step returned, with a row for each step of the call."""
        logs = [log[: call.steps] for log in call.logs]
        spec = self._ready.trace.effects.changes.result
        if self._arrays.width is None:
            return [decode(spec, iter(logs), ())]
        return [decode(spec, (log[:, number] for log in logs), ()) for number in range(len(call.finite))]


_as_arrays = jax.jit(lambda *arrays: arrays)


def _sent(*indices: np.ndarray | None) -> tuple[jax.Array | None, ...]:
    """Small arrays on the device, several times sooner than by `jax.device_put`."""
    with jax.transfer_guard_host_to_device("allow"):
        return _as_arrays(*indices)
