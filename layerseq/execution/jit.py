"""`ls.jit`."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp

from layerseq.errors import BadTypeError, BadValueError
from layerseq.execution import packs
from layerseq.execution.arguments import Arguments, rebuild
from layerseq.execution.cache import Recent
from layerseq.execution.session import Session
from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Blueprint
from layerseq.graph.tracing import is_tracer, spread_of
from layerseq.packing import rows, storage
from layerseq.packing.rows import Layout, Parcel

_SESSIONS, _PROGRAMS = 8, 64


class _Program:
    """The compiled function for one structure of the arguments."""

    def __init__(self, name: str, layout: Layout):
        # Set before each call. Equal specs may hold different objects, and a trace must see the live ones.
        self.specs: tuple[Blueprint, Any]

        def run(arrays: list[Any], data: list[Any]) -> Parcel:
            blueprint, spec = self.specs
            with rows.packing(held_twice=True):
                copy = blueprint.build(layout.unpack(arrays))
                (args, kwargs), (function, static_args, static_kwargs) = rebuild(spec, data, copy.root)
                args = [static_args.get(index, arg) for index, arg in enumerate(args)]
                changes, leaves = copy.changes(function(*args, **kwargs, **static_kwargs), Mode.ARGUMENT)
                return Parcel([v if is_tracer(v) else jnp.asarray(v) for v in leaves], changes)

        run.__name__ = name
        self.compiled = jax.jit(run)


class Jitted:
    """A function compiled by `ls.jit`."""

    def __init__(self, function: Callable[..., Any], static_argnames: Iterable[str] | str):
        if not callable(function):
            raise BadTypeError(f"ls.jit takes a function, got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        self._static_positions = _positions(function, self._static) if self._static else []
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._programs: Recent[_Program] = Recent(_PROGRAMS)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, session, program, leaves, arrays = self._prepare(args, kwargs)
        parcel = program.compiled(arrays, call.leaves)
        if parcel.note.targets is not None:
            _keep_shardings(parcel, leaves)
        return session.apply(call.roots, parcel.note, parcel.open(packs.split))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The call, lowered and not run: for `.as_text()` and `.compile().memory_analysis()`."""
        call, _, program, _, arrays = self._prepare(args, kwargs)
        return program.compiled.lower(arrays, call.leaves)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        static_args = {index: args[index] for index in self._static_positions if index < len(args)}
        static_kwargs = {name: kwargs.pop(name) for name in sorted(self._static & kwargs.keys())}
        dynamic = [None if index in static_args else arg for index, arg in enumerate(args)]
        call = Arguments((dynamic, kwargs), (self._function, static_args, static_kwargs))
        key = tuple(map(id, call.roots))
        session = self._sessions.pop(key, None)
        leaves = session.leaves() if session else None
        try:
            arrays = session.layout.pack(leaves, packs.join) if session and leaves is not None else None
        except packs.UnlikeRowsError:
            arrays = None
        if session is None or arrays is None:
            session = Session(call.roots, functools.partial(self._sessions.pop, key))
            leaves = session.leaves() or []
            arrays = session.layout.pack(leaves, packs.join)
        self._sessions[key] = session
        if len(self._sessions) > _SESSIONS:
            del self._sessions[next(iter(self._sessions))]

        name, layout = getattr(self, "__name__", "function"), session.layout
        program = self._programs.get((session.key, call.spec), lambda: _Program(name, layout))
        program.specs = session.blueprint, call.spec
        return call, session, program, leaves, arrays


def jit(fn: Callable[..., Any] | None = None, static_argnames: Iterable[str] | str = ()) -> Any:
    """Compiles a function of modules, optimizers and arrays, scanning over runs of like layers.

    >>> @ls.jit
    ... def step(model, optimizer, x):
    ...     loss, tangent = ls.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    ...     optimizer.update(model, tangent)
    ...     return loss
    >>> model = ls.mlp([2, 8, 8, 8, 8, 8, 1], rngs=nnx.Rngs(0))
    >>> optimizer = ls.Optimizer(model, optax.sgd(0.1))
    >>> bool(step(model, optimizer, jnp.ones(2)) > step(model, optimizer, jnp.ones(2)))
    True

    Changes to modules are written back after every call. Strings, bools, None and functions are static by
    themselves. No array is donated, so packed weights are held twice; `ls.fit` holds them once.
    """
    if fn is None:
        return functools.partial(jit, static_argnames=static_argnames)
    return Jitted(fn, static_argnames)


def _positions(function: Callable[..., Any], names: set[str]) -> list[int]:
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()) and (
        unknown := names - parameters.keys()
    ):
        raise BadValueError(
            f"static_argnames has {sorted(unknown)}, but the function takes {list(parameters)}."
        )
    return [i for i, p in enumerate(parameters.values()) if p.name in names and p.kind < p.VAR_POSITIONAL]


def _keep_shardings(parcel: Parcel, old: list[Any]) -> None:
    """Puts new state back where its old value was, if the compiler chose otherwise."""
    changes = parcel.note
    for index, (part, array) in enumerate(zip(parcel.label.layout.parts, parcel.arrays, strict=True)):
        position = (part if isinstance(part, int) else part[0]) - changes.result_size
        if position < 0 or array is None or is_tracer(array):
            continue
        before = old[changes.targets[position]]
        if (sharding := spread_of(before)) is not None and before.shape == array.shape[
            not isinstance(part, int) :
        ]:
            wanted = sharding if isinstance(part, int) else storage.stacked_sharding(sharding)
            if wanted is not None and array.sharding != wanted:
                parcel.arrays[index] = jax.device_put(array, wanted)
