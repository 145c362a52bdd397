"""`Program`: a rolled jaxpr with its compiled forms. Equal traces share one."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from layerseq.compiler.keys import Key, key_for
from layerseq.compiler.rolling.tokens import Tokens
from layerseq.compiler.runtime import lifetimes
from layerseq.compiler.runtime.holding import is_large
from layerseq.compiler.runtime.passes import attempt
from layerseq.paths import is_node
from layerseq.upstream import jaxprs, traces
from layerseq.upstream.jaxprs import ArrayType, Jaxpr
from layerseq.upstream.primitives import diverted
from layerseq.upstream.xla import compiler_options

Variant = TypeVar("Variant")

_MOST_RECENT = 64
_MOST_RECENT_EQUATIONS = 60_000  # A step of a ResNet-18 has about 4,000.
_MOST_BYTES_OF_A_RECENT = 64 << 10


class Program:
    """A jaxpr from a state's groups, the leaves of a call and its numbers, to new groups and leaves.

    `tokens` has read the jaxpr. If it is None, that has failed, and the program may do anything.
    """

    def __init__(self, jaxpr: Jaxpr, name: str, tokens: Tokens | None):
        self.jaxpr = jaxpr
        self._name = name
        self._variants: dict[Hashable, Any] = {}
        self._was_read = tokens is not None
        self.size = tokens.size if tokens else 0
        self.is_personal = tokens.is_personal if tokens else True
        # Whether Python may run, and raise, in the middle of it. Arrays that were donated would be lost then.
        self._may_raise = tokens.has_callback or tokens.has_opaque_setting if tokens else True
        self._user_objects = tokens.user_objects if tokens else [jaxpr]  # its callbacks and derivative rules
        self.alarms = tokens.alarms if tokens else []
        self._turn = threading.RLock()
        _ALIVE.add(self)

    def can_donate(self, types: Iterable[ArrayType]) -> bool:
        """Whether a call is to overwrite a state of these types, and not to write the new one beside it."""
        return is_large(types) and not self._may_raise

    def is_like(self, other: "Program") -> bool:
        """Whether both compute the same, whatever their callbacks close over."""
        if self is other:
            return True
        if not (self._was_read and other._was_read):
            return False
        return Tokens(by_code=True).jaxpr(self.jaxpr, 0) == Tokens(by_code=True).jaxpr(other.jaxpr, 0)

    def keeps_alive_any(self, ids: Collection[int]) -> bool:
        """Whether it may refer to one of the modules with these ids, as a callback to its layer does."""
        kept = lifetimes.kept_alive_by(self._user_objects)
        if kept is None:
            return True
        modules = {id(item) for item in kept if is_node(item)}
        return not modules.isdisjoint(ids)

    def keeps_data_alive(self) -> bool:
        """Whether it may refer to a module or an array of the user's, besides its constants."""
        kept = lifetimes.kept_alive_by(self._user_objects)
        if kept is None or any(type(constant) is jax.Ref for constant in self.jaxpr.consts):
            return True
        return any(is_node(item) or isinstance(item, jax.Array | np.ndarray) for item in kept)

    def variant(self, key: Hashable, make: Callable[[], Variant]) -> Variant:
        """Something that is made once from the program, and lives as long as it does."""
        variants = self._variants  # Another thread may drop them meanwhile.
        if key not in variants:
            variants[key] = make()
        return variants[key]

    def drop_variants(self) -> None:
        """Frees its compiled forms. They are made again when they are needed."""
        self._variants = {}

    def jitted(self, donated: tuple[int, ...] = ()) -> jax.stages.Wrapped:
        """The program under `jax.jit`."""
        jaxpr = self.jaxpr  # A function that closed over `self` would keep the program in a cycle.

        def function(*arrays: jax.Array) -> list[jax.Array]:
            return jaxprs.evaluate(jaxpr, arrays)

        # Inside another transform it has no compiler options.
        return self.variant((donated, traces.is_tracing()), lambda: self._jit(function, donated))

    def writing_into(self, positions: tuple[int, ...]) -> jax.stages.Wrapped:
        """The program under `jax.jit`, with a first argument: the arrays that these outputs overwrite."""
        jaxpr = self.jaxpr

        def function(spares: list[jax.Array], *arrays: jax.Array) -> list[jax.Array]:
            outputs = jaxprs.evaluate(jaxpr, arrays)
            for position, spare in zip(positions, spares, strict=True):
                # JAX drops a donated argument that the result does not depend on.
                outputs[position] = jax.lax.dynamic_update_slice(spare, outputs[position], [0] * spare.ndim)
            return outputs

        return self.variant(("into", positions), lambda: self._jit(function, (0,)))

    def _jit(self, function: Callable[..., list[jax.Array]], donated: tuple[int, ...]) -> jax.stages.Wrapped:
        function.__name__ = self._name  # For profiles and JAX's logs.
        return jax.jit(function, donate_argnums=donated, compiler_options=compiler_options())

    @contextlib.contextmanager
    def catching_alarms(self) -> Iterator[list[Exception]]:
        """Lists the errors of the checks that fail in a run. The block must wait for that run to end."""
        if not self.alarms:
            yield []
            return
        # An alarm cannot tell whose run it is in, so threads take turns.
        with self._turn, diverted(self.alarms) as errors:
            yield errors


_ALIVE: weakref.WeakSet[Program] = weakref.WeakSet()
_SHARED: weakref.WeakValueDictionary[Key, Program] = weakref.WeakValueDictionary()
# A program lives as long as a trace uses it. The recent ones that hold nothing of the user's live longer, so
# that the next model of a sweep compiles nothing.
# An OrderedDict hashes its keys as it is iterated, and turns a Ctrl-C at that moment into a KeyError.
_RECENT: dict[Key, Program] = {}


def shared_program(jaxpr: Jaxpr, order: int, name: str, failures: list[str]) -> Program:
    """The one program for all equal jaxprs, with equal derivatives up to `order`.

    The key is read from the very jaxpr that is compiled, after every pass, so the two cannot disagree.
    """
    tokens = Tokens()

    def read() -> Key:
        return key_for((tokens.jaxpr(jaxpr, order), name, traces.configuration()))

    key = attempt("share its program with other calls", read, failures)
    if key is None:
        return _new_program(jaxpr, name, None)
    if tokens.has_opaque_setting:  # The same object may say something else when the next trace is compiled.
        return _new_program(jaxpr, name, tokens)
    program = _SHARED.get(key)
    if program is None:
        program = _SHARED[key] = _new_program(jaxpr, name, tokens)
    if tokens.constant_bytes <= _MOST_BYTES_OF_A_RECENT and not program.keeps_data_alive():
        _keep_as_recent(key, program)
    return program


def _new_program(jaxpr: Jaxpr, name: str, tokens: Tokens | None) -> Program:
    if _is_short_of_memory_maps():
        _RECENT.clear()
        gc.collect()  # Compiled code lies in cycles, and so may the models that were dropped.
        if _is_short_of_memory_maps():
            for program in list(_ALIVE):
                program.drop_variants()
    return Program(jaxprs.with_own_constants(jaxpr), name, tokens)


def _keep_as_recent(key: Key, program: Program) -> None:
    _RECENT.pop(key, None)
    _RECENT[key] = program
    while len(_RECENT) > _MOST_RECENT or sum(kept.size for kept in _RECENT.values()) > _MOST_RECENT_EQUATIONS:
        _RECENT.pop(next(iter(_RECENT)), None)


def _is_short_of_memory_maps() -> bool:
    """Each compiled kernel takes a few maps. Linux allows a process only so many, and XLA aborts then."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:  # Other systems have no such limit.
        return False
    return used > 0.75 * limit
