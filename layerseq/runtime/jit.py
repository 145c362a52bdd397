"""`ls.jit`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, type_of
from layerseq.errors import BadTypeError, BadValueError, UsageError
from layerseq.graph.difference import difference
from layerseq.keys import Private
from layerseq.paths import Keywords
from layerseq.rolling import scope
from layerseq.rolling.runs import Pack, require_pack
from layerseq.runtime import cache
from layerseq.runtime.cache import Call, Trace
from layerseq.runtime.execute import execute, start_early
from layerseq.runtime.hold import suspended
from layerseq.runtime.state import HeldError, State
from layerseq.runtime.states import States
from layerseq.upstream.traces import is_on, is_tracing

Arguments = ParamSpec("Arguments")
Rest = ParamSpec("Rest")
Result = TypeVar("Result")

_MOST_TRACES_IN_A_ROW = 8


class Retraces(Private):
    """Warns when call after call is traced again because something outside has changed."""

    def __init__(self) -> None:
        self.count = 0

    def note(self, name: str, old: State | None, new: State, traced: bool) -> None:
        """Counts one call. `old` is the state that the call before it had, if that went out of date."""
        self.count = self.count + 1 if traced and old is not None else 0
        if old is not None and self.count == _MOST_TRACES_IN_A_ROW:
            warnings.warn(
                f"{name} is traced again on every call, which is slow, because something that it can reach "
                f"keeps changing: {difference(old.graph, new.graph) or old.restamped()}. "
                "Pass that as an argument, keep it in an nnx.Variable, or move it out of reach.",
                RuntimeWarning,
                stacklevel=2,
            )


class Jitted(Generic[Arguments, Result]):
    """A function compiled by `ls.jit`."""

    def __init__(
        self, function: Callable[Arguments, Result], static_argnames: Iterable[str] | str, pack: Pack
    ):
        if not callable(function):
            raise BadTypeError(f"ls.jit takes a function, got {type(function).__name__}.")
        require_pack(pack)
        functools.update_wrapper(self, function, updated=())
        self._function, self._pack = function, pack
        self._static = frozenset([static_argnames] if isinstance(static_argnames, str) else static_argnames)
        self._static_positions = _positions(function, self._static) if self._static else ()
        self._states, self._retraces = States(), Retraces()

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], Result]", instance: object, owner: Any = None
    ) -> Callable[Rest, Result]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_on("disable_jit"):
            with suspended():
                return self._inline(self._call(args, kwargs))
        call = self._call(args, kwargs)
        if scope.current() is not None:  # It becomes part of the trace around it.
            return self._inline(call)
        with cache.LOCK:
            try:
                return self._run(call, execute)
            except HeldError:
                pass
            with suspended():
                try:
                    return self._run(call, execute)
                except HeldError:
                    raise UsageError(
                        "this call changes the form of arrays that fit holds. Use a callback."
                    ) from None

    def lower(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> jax.stages.Lowered:
        """The call, lowered and not run: for `.as_text()` and `.compile().memory_analysis()`."""
        with cache.LOCK:
            lowered = self._run(self._call(args, kwargs), _lower)
        return _Stage(lowered, self)  # type: ignore[return-value]

    def _call(self, args: tuple[Any, ...], kwargs: Keywords) -> Call:
        static: dict[int | str, Any] = {i: args[i] for i in self._static_positions if i < len(args)}
        static.update((name, kwargs.pop(name)) for name in sorted(self._static & kwargs.keys()))
        dynamic = (
            tuple([None if index in static else arg for index, arg in enumerate(args)]) if static else args
        )
        return Call.of(self._function, dynamic, kwargs or None, static or None)

    def _inline(self, call: Call) -> Any:
        return call([leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in call.leaves])

    def _run(self, call: Call, action: Callable[..., Any]) -> Any:
        state, outputs = self._states.find(call.roots), None
        try:
            if state and state.is_large and action is execute and not is_tracing():
                # Looking for changes takes a while in a deep model, so the device starts on what is likely.
                outputs = start_early(state, call)
            arrays = state.read() if state else None
            old = None
            if state is None or arrays is None or not state.is_current():
                old, state, outputs = state, State(call.roots, self._pack), None
                arrays = state.read() or []
            arrays += call.leaves
            state, trace, traced = cache.lookup(state, call, list(map(type_of, arrays)))
            self._retraces.note(f"'{getattr(self, '__name__', 'the function')}'", old, state, traced)
            return action(state, trace, arrays, outputs)
        finally:
            if state is not None and is_tracing():
                state.attach(None)
            elif state is not None:
                self._states.keep(call.roots, state)


def _lower(state: State, trace: Trace, arrays: list[Leaf], outputs: None) -> jax.stages.Lowered:
    return trace.program.jitted().lower(*arrays)


class _Stage:
    """A lowered or compiled call. JAX's own takes flat arrays, so calling this one calls the function."""

    def __init__(self, stage: Any, function: Callable[..., Any]):
        self._stage, self._function = stage, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **kwargs), self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@overload
def jit(
    fn: Callable[Arguments, Result], static_argnames: Iterable[str] | str = (), *, pack: Pack = "auto"
) -> Jitted[Arguments, Result]: ...
@overload
def jit(
    fn: None = None, static_argnames: Iterable[str] | str = (), *, pack: Pack = "auto"
) -> Callable[[Callable[Arguments, Result]], Jitted[Arguments, Result]]: ...
def jit(fn: Any = None, static_argnames: Iterable[str] | str = (), *, pack: Pack = "auto") -> Any:
    """Compiles a function of modules, optimizers and arrays, with a scan for each loop over like layers.

    >>> @ls.jit
    ... def step(model, optimizer, x):
    ...     loss, tangent = ls.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    ...     optimizer.update(model, tangent)
    ...     return loss
    >>> model = ls.mlp([2, 8, 8, 8, 8, 8, 1], rngs=nnx.Rngs(0))
    >>> optimizer = ls.Optimizer(model, optax.sgd(0.1))
    >>> bool(step(model, optimizer, jnp.ones(2)) > step(model, optimizer, jnp.ones(2)))
    True

    Changes to any module that the function can reach are written back after every call. It is traced again
    when anything else that it can reach has changed. Outside `ls.hold`, packed weights are held twice.

    Args:
        fn: The function. Without it, the result is a decorator.
        static_argnames: The arguments whose numbers are not traced. Strings, bools, None and functions never
            are.
        pack: When to scan loops outside layerseq's containers: "auto" (where it pays), True or False.

    Returns:
        A function like `fn`, which also has `lower(*args)`.

    Raises:
        BadValueError: If `static_argnames` has a name that `fn` does not take.
    """
    if fn is None:
        return functools.partial(jit, static_argnames=static_argnames, pack=pack)
    return Jitted(fn, static_argnames, pack)


def _positions(function: Callable[..., Any], names: frozenset[str]) -> tuple[int, ...]:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and (unknown := names - parameters.keys()):
        raise BadValueError(
            f"static_argnames has {sorted(unknown)}, but the function takes {list(parameters)}."
        )
    return tuple(
        i for i, p in enumerate(parameters.values()) if p.name in names and p.kind < p.VAR_POSITIONAL
    )
