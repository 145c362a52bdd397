"""`CompiledLoop`: runs a traced step on many batches of a chunk in one call."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from layerseq.arrays import PyTree, bytes_of, spread_of
from layerseq.compiler.graph.specs import decode
from layerseq.compiler.loop.chunk import Chunk
from layerseq.compiler.loop.ensemble_arrays import MemberArrays
from layerseq.compiler.loop.loop_program import Check, LoopOptions, LoopState, first_progress, make_loop
from layerseq.compiler.loop.model_arrays import Ready
from layerseq.compiler.runtime.passes import attempt
from layerseq.compiler.runtime.program import Program
from layerseq.upstream import jaxprs
from layerseq.upstream.traces import with_present_settings

# Is told every so often for how many seconds a compilation has been waited for, and then None.
OnWait = Callable[[float | None], None]

_SECONDS_BETWEEN_REPORTS = 0.5


class Compilation:
    """One program that compiles in a thread. Once it is through, calling its `jax.jit` finds it.

    XLA does not hold the GIL, so a run's programs compile side by side.
    """

    def __init__(self, lowered: jax.stages.Lowered):
        self._done = threading.Event()
        work = with_present_settings(functools.partial(self._compile, lowered))
        threading.Thread(target=work, name="layerseq compile").start()

    def _compile(self, lowered: jax.stages.Lowered) -> None:
        try:
            lowered.compile()
        except Exception:  # The call compiles again, and raises it where the user can see it.
            pass
        finally:
            self._done.set()

    def wait(self, on_wait: OnWait) -> None:
        """Returns when it is through. Ctrl-C works meanwhile."""
        if self._done.is_set():
            return
        began = time.monotonic()
        while not self._done.wait(_SECONDS_BETWEEN_REPORTS):
            on_wait(time.monotonic() - began)
        on_wait(None)


_MOST_LOG_BYTES = 16 << 20
# Off the CPU: the steps of one launch, of which fewer than this many are wasted at the end of a call.
_STRIDE = 16
_MOST_BYTES_IN_STRIDES = 16 << 20


class Started(NamedTuple):
    """A call that the device is working on."""

    state: LoopState
    failures: list[Exception]  # It fills with the checks that fail in compiled code.
    began: float
    start: int  # the chunk's batch that it begins with


class Finished(NamedTuple):
    """A call that has ended."""

    arrays: list[jax.Array]  # the new value of each group that the step changes
    logs: list[np.ndarray]
    steps: int
    finite: np.ndarray  # for each member
    failure: Exception | None
    seconds: float
    start: int


class CompiledLoop:
    """The loop for one step and one chunk. Making it starts its `compilation`, if need be."""

    def __init__(self, arrays: MemberArrays, ready: Ready, chunk: Chunk, check: Check):
        self._arrays = arrays
        self._ready = ready
        self.chunk = chunk
        program, changed = ready.trace.program, ready.trace.effects.changed
        step_bytes = (arrays.width or 1) * sum(map(bytes_of, program.jaxpr.out_avals[len(changed) :]))
        self.room = max(1, min(chunk.room, _MOST_LOG_BYTES // max(1, step_bytes)))
        # The room is part of the compiled program, and so the same for a trace that serves once.
        self.most_steps = self.room if ready.is_repeatable else 1
        options = LoopOptions(
            changed=changed,
            check=check,
            room=self.room,
            stride=_stride(program, min(self.room, chunk.steps)),
            has_members=arrays.width is not None,
            shardings=tuple(ready.shardings[number] for number in changed),
            replicated=arrays.placement.replicated(ready.shardings),
        )
        self._options = options
        self._function = program.variant(options, lambda: make_loop(program.jaxpr, options))
        rows_shape = None if chunk.rows is None else chunk.rows.shape
        data_types = [(leaf.shape, leaf.dtype, spread_of(leaf)) for leaf in chunk.leaves]
        key = options, arrays.width, rows_shape, *data_types
        self.compilation = program.variant(key, self._compile)

    def _compile(self) -> Compilation:
        with self._context():
            return Compilation(self._function.lower(*self._arguments(0, 0)))

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        with (
            self._arrays.placement.context(),
            # Those two switches would blame the whole loop.
            jax.debug_nans(False),
            jax.debug_infs(False),
            # A few indices go with each call. As NumPy arrays they are sooner there than by `jax.device_put`.
            jax.transfer_guard_host_to_device("allow"),
        ):
            yield

    def _arguments(self, start: int, steps: int) -> tuple[Any, ...]:
        chunk, members = self.chunk, self._arrays.members
        fixed = dict(enumerate(self._ready.arrays))
        changing = [fixed.pop(number) for number in self._options.changed]
        seeds = self._per_member([member.seed for member in members], members[0].seed)
        alive = self._per_member([not member.stopped for member in members], False)
        span = np.array([start, start + steps, chunk.first + start], np.int32)
        progress = None
        if self._options.stride:
            progress = first_progress(self._ready.trace.program.jaxpr, self._options, alive)
        numbers = self._ready.trace.numbers
        return changing, progress, list(fixed.values()), numbers, seeds, chunk.leaves, chunk.rows, span, alive

    def _per_member(self, values: list[Any], padding: object) -> np.ndarray:
        if self._arrays.width is None:
            return np.array(values[0])
        return np.array(values + [padding] * (self._arrays.width - len(values)))

    @contextlib.contextmanager
    def running(self, start: int, steps: int) -> Iterator[Started]:
        """Starts so many steps, from the chunk's batch `start`. The block ends with `finish`."""
        with self._ready.trace.program.catching_alarms() as failures:
            began = time.perf_counter()
            with self._context():
                changing, progress, *rest = self._arguments(start, steps)
                stride = self._options.stride
                launches = math.ceil(steps / stride) if stride else 1
                if launches > 1:  # The indices would go to the device with each.
                    rest = jax.tree.map(_on_device, rest)
                for _ in range(launches):  # None waits for the one before it.
                    state = self._function(changing, progress, *rest)
                    changing, progress = state.arrays, state.progress
            yield Started(state, failures, began, start)

    def finish(self, started: Started) -> Finished:
        """Waits for a call."""
        state = started.state
        logs, steps, finite = jax.device_get((state.logs, state.steps, state.finite))
        finite = np.reshape(finite, -1)[: len(self._arrays.members)]
        self._arrays.note_callbacks(self._ready)
        failure = next(iter(started.failures), None)
        seconds = time.perf_counter() - started.began
        return Finished(state.arrays, logs, int(steps), finite, failure, seconds, started.start)

    def results(self, call: Finished) -> list[PyTree]:
        """For each member, what the step returned, with a row for each step of the call."""
        logs = [log[: call.steps] for log in call.logs]
        spec = self._ready.trace.effects.changes.result
        if self._arrays.width is None:
            return [decode(spec, iter(logs), ())]
        return [decode(spec, (log[:, number] for log in logs), ()) for number in range(len(call.finite))]


def _on_device(leaf: object) -> object:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


def check_for(ready: Ready) -> Check:
    """When a loop that trains is to test that its state is finite."""
    program = ready.trace.program
    changed_types = program.jaxpr.out_avals[: len(ready.trace.effects.changed)]
    return "step" if program.can_donate(changed_types) else "end"


def loop_for(arrays: MemberArrays, ready: Ready, chunk: Chunk, check: Check) -> CompiledLoop | None:
    """The loop for a step, or None if each member must take its steps one by one.

    That is so if the step does more than give arrays new values, or if a primitive in it refuses to be in a
    loop or under `vmap`.
    """
    if not ready.trace.effects.changes_only_values:
        return None
    program = ready.trace.program
    failures: list[str] = program.variant((loop_for, arrays.width, check), list)
    if not failures:
        make = functools.partial(CompiledLoop, arrays, ready, chunk, check)
        loop = attempt("take many steps in one call", make, failures)
        if loop is not None:
            return loop
    arrays.each()[0].tracker.slowness.note_failures(failures)
    return None


def _stride(program: Program, steps: int) -> int | None:
    """The fixed number of steps in one launch; None on a CPU, where a loop may end when it is done.

    Elsewhere XLA waits for the device after each step of a loop whose length it does not know.
    """
    if jax.default_backend() == "cpu":
        return None
    jaxpr = program.jaxpr
    if program.alarms:  # It has a traced Switch, for whose branch XLA waits anyway.
        return None
    # A wasted step would repeat an effect. And beside a large step, a launch costs nothing.
    is_large = sum(map(bytes_of, jaxpr.in_avals)) > _MOST_BYTES_IN_STRIDES
    if steps < 4 * _STRIDE or is_large or jaxpr.effects or jaxprs.contains(jaxpr, jaxprs.is_callback):
        return 1
    return _STRIDE
