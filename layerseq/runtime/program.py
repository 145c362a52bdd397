"""`Program`: a rolled jaxpr with its compiled forms. Equal traces share one."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from layerseq.keys import Key, key_for
from layerseq.upstream import jaxprs, traces
from layerseq.upstream.jaxprs import Jaxpr
from layerseq.upstream.xla import compiler_options

Variant = TypeVar("Variant")


class Program:
    """A jaxpr from the groups of a state and the leaves of a call, to new groups and other leaves."""

    def __init__(self, jaxpr: Jaxpr, name: str):
        self.jaxpr = jaxpr
        self._name = name
        self._variants: dict[Hashable, Any] = {}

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


# A program lives as long as a trace uses it.
_PROGRAMS: weakref.WeakValueDictionary[Key, Program] = weakref.WeakValueDictionary()


def shared_program(jaxpr: Jaxpr, token: Hashable, name: str) -> Program:
    """The one program for all jaxprs that have this token."""
    key = key_for((token, name, traces.configuration()))
    program = _PROGRAMS.get(key)
    if program is None:
        program = _PROGRAMS[key] = Program(jaxprs.with_own_constants(jaxpr), name)
    return program
