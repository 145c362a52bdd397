"""`Program`: a rolled jaxpr with its compiled forms. Equal traces share one."""

import collections
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from layerseq.keys import Key, key_for
from layerseq.paths import is_node
from layerseq.rolling.tokens import Tokens
from layerseq.runtime import lifetimes
from layerseq.runtime.numbers import JaxprNumbers, with_numbers_as_arguments
from layerseq.upstream import jaxprs, traces
from layerseq.upstream.jaxprs import Jaxpr
from layerseq.upstream.xla import compiler_options

Variant = TypeVar("Variant")

_MOST_RECENT = 64
_MOST_BYTES_OF_A_RECENT = 64 << 10


class Program:
    """A jaxpr from a state's groups, the leaves of a call and its numbers, to new groups and leaves."""

    def __init__(self, jaxpr: Jaxpr, name: str, user_objects: Sequence[object]):
        self.jaxpr = jaxpr
        self._user_objects = user_objects  # its callbacks and derivative rules
        self._name = name
        self._variants: dict[Hashable, Any] = {}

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
        if key not in self._variants:
            self._variants[key] = make()
        return self._variants[key]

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


_PROGRAMS: weakref.WeakValueDictionary[Key, Program] = weakref.WeakValueDictionary()
# A program lives as long as a trace uses it. The recent ones that hold nothing of the user's live longer, so
# that the next model of a sweep compiles nothing.
_RECENT: collections.OrderedDict[Key, Program] = collections.OrderedDict()


def shared_program(jaxpr: Jaxpr, numbers: JaxprNumbers, tokens: Tokens, order: int, name: str) -> Program:
    """The one program for all jaxprs that differ only in `numbers`, with derivatives up to `order`."""
    key = key_for((tokens.jaxpr(jaxpr, order), name, traces.configuration()))
    program = _PROGRAMS.get(key)
    if program is None:
        jaxpr = jaxprs.with_own_constants(with_numbers_as_arguments(jaxpr, numbers))
        program = _PROGRAMS[key] = Program(jaxpr, name, tokens.user_objects)
    if tokens.constant_bytes <= _MOST_BYTES_OF_A_RECENT and not program.keeps_data_alive():
        _RECENT[key] = program
        _RECENT.move_to_end(key)
        if len(_RECENT) > _MOST_RECENT:
            _RECENT.popitem(last=False)
    return program
