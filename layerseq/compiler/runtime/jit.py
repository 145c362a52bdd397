"""`ls.jit`."""

import contextlib
import functools
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.numpy as jnp

from layerseq.compiler.graph.batches import apply_writes, is_batch
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.rolling import scope
from layerseq.compiler.runtime import lifetimes, turns
from layerseq.compiler.runtime.call import Call
from layerseq.compiler.runtime.executor import Launch, Outcome, prepare
from layerseq.compiler.runtime.hold import suspended
from layerseq.compiler.runtime.holding import HeldError
from layerseq.compiler.runtime.static_arguments import Names, Positions, Static
from layerseq.compiler.runtime.tracker import Tracker, Trackers
from layerseq.errors import BadTypeError, UsageError
from layerseq.packing import Pack, require_pack
from layerseq.paths import Keywords
from layerseq.upstream import flax
from layerseq.upstream.signals import uninterrupted
from layerseq.upstream.traces import eagerly, is_on, is_tracing

_PLACING = frozenset({"backend", "device", "in_shardings", "out_shardings"})


def _refuse_options(options: Collection[str]) -> None:
    """Raises for any of the other options of `nnx.jit`."""
    placing = sorted(_PLACING.intersection(options))
    if placing:
        raise BadTypeError(
            f"ls.jit takes no {placing[0]}: it computes where its arguments lie. Place the model and the "
            "data with jax.device_put, and a result with jax.lax.with_sharding_constraint."
        )
    if options:
        raise BadTypeError(f"ls.jit has no option {min(options)}. Leave it out, or see help(ls.jit).")


Arguments = ParamSpec("Arguments")
Rest = ParamSpec("Rest")
Result = TypeVar("Result")
Done = TypeVar("Done")


class _SharedBatchError(Exception):
    """The function also reaches a batch in another way than as that argument. Nothing has run yet."""


class Jitted(Generic[Arguments, Result]):
    """A function compiled by `ls.jit`."""

    def __init__(self, function: Callable[Arguments, Result], static: Static, pack: Pack):
        require_pack(pack)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._static = static
        name = getattr(function, "__name__", "the function")
        self._trackers = Trackers(f"'{name}'", pack, held_twice=True)

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], Result]", instance: object, owner: Any = None
    ) -> Callable[Rest, Result]: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            # A signal's handler that raises inside JAX can leave it in a trace. This block resets that.
            with contextlib.nullcontext() if is_tracing() else eagerly():
                return self._on_call(self._run, args, kwargs)
        except jax.errors.JAXTypeError as error:  # JAX's own advice names our flat list of arrays.
            if any(type(value) in (int, float) for value in (*args, *kwargs.values())):
                error.add_note("ls.jit traces a number that static_argnames or static_argnums does not list.")
            raise

    def lower(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> jax.stages.Lowered:
        """The call, lowered and not run: for `.as_text()` and `.compile().memory_analysis()`."""
        return self._on_call(self._lower, args, kwargs)

    def _on_call(self, action: Callable[[Call], Done], args: tuple[Any, ...], kwargs: Keywords) -> Done:
        """Does `action` with copies of the batches among the arguments, unless one of them is shared."""
        call = self._call(args, kwargs)
        if flax.ends_cached_partial(call.roots):
            raise UsageError(
                "nnx.cached_partial works only with Flax's own transforms. Call the ls.jit function with the "
                "model itself. To make each call cheaper, put the loop in `with ls.hold(model, optimizer):`."
            )
        is_passed_twice = len(set(map(id, call.batches))) < len(call.batches)
        if not is_passed_twice:
            with contextlib.suppress(_SharedBatchError):
                return action(call)
        # A copy would not see writes to the object itself, so the function gets the caller's own.
        return action(self._call(args, kwargs, opens_batches=False))

    def _lower(self, call: Call) -> jax.stages.Lowered:
        with (
            Graph.LOCK,
            self._trackers.of(call.roots) as tracker,
            tracker.trace(call, _read_state(tracker, call)) as traced,
        ):
            arguments = *traced.arrays, *call.leaves, *traced.trace.numbers
        lowered = traced.trace.program.jitted().lower(*arguments)
        return _Stage(lowered, self)  # type: ignore[return-value]

    def _call(self, args: tuple[Any, ...], kwargs: Keywords, opens_batches: bool = True) -> Call:
        positional, kwargs = list(args), dict(kwargs)
        static: dict[int | str, object] = {}
        positions = self._static.positions_among(len(args))
        # A method's `self` may look like a batch, but it counts by its identity.
        if args and self._is_method_of(args[0]) and is_batch(args[0]):
            positions.add(0)
        for position in sorted(positions):
            static[position] = args[position]
            positional[position] = None
        for name in sorted(self._static.names & kwargs.keys()):
            static[name] = kwargs.pop(name)
        call = Call.of(self._function, tuple(positional), kwargs or None, static or None, opens_batches)
        return call._replace(notes_writes=True) if call.batches else call

    def _is_method_of(self, instance: object) -> bool:
        return getattr(type(instance), getattr(self._function, "__name__", ""), None) is self

    def _run(self, call: Call) -> Any:
        return apply_writes(call.batches, self._result(call))

    def _result(self, call: Call) -> Any:
        if is_on("disable_jit"):
            with suspended():
                return _inline(call)
        if scope.current() is not None:  # It becomes part of the trace around it.
            return _inline(call)
        with contextlib.suppress(HeldError):
            return self._execute(call)
        with suspended(), contextlib.suppress(HeldError):
            return self._execute(call)
        raise UsageError(
            "this function edits a model, or gives its arrays other shapes or dtypes, while fit is training "
            "that model. Call it from one of fit's callbacks, or after fit has returned."
        )

    # Each held row gets a new placeholder before its old one goes. A collection then would age them.
    @lifetimes.collector_paused
    def _execute(self, call: Call) -> Any:
        try:
            launch = self._prepare(call)
            # The old arrays of a call in place are gone, so nothing may come between it and its commit.
            with uninterrupted() if launch.is_in_place else contextlib.nullcontext():
                return self._commit(call, launch, launch.run(may_return_early=True))
        finally:
            turns.end()

    def _prepare(self, call: Call) -> Launch:
        with Graph.LOCK:
            while True:
                with (
                    self._trackers.of(call.roots) as tracker,
                    tracker.trace(call, _read_state(tracker, call)) as traced,
                ):
                    launch = prepare(traced, call.leaves)
                    if turns.take(traced):
                        traced.keep()
                        return launch
                turns.wait()  # This lets go of the lock, so the state is read again.

    def _commit(self, call: Call, launch: Launch, outcome: Outcome) -> Any:
        with Graph.LOCK, outcome.state.attached(call.roots):
            if launch.traced.trace.is_personal and not is_tracing():
                with self._trackers.of(call.roots) as tracker:
                    tracker.note_callbacks(call.roots, launch.traced)
                outcome.state.attach(call.roots)  # It may be that tracker's, which has let go of them.
            return outcome.commit()


def _read_state(tracker: Tracker, call: Call) -> list[jax.Array]:
    """The arrays of the call's state, which must lead to none of its batches."""
    state = tracker.current(call.roots)
    if call.batches:
        _require_out_of_reach(call.batches, state.graph)
    return state.read()


def _require_out_of_reach(batches: list[object], graph: Graph) -> None:
    if any(id(batch) in graph.numbers for batch in batches):
        raise _SharedBatchError


def _inline(call: Call) -> Any:
    """The plain call, with JAX arrays where a compiled one would have them."""
    if call.batches:
        _require_out_of_reach(call.batches, Graph(tuple(call.roots), Mode.OUTSIDE, skip_data=True))
    return call(
        [leaf if isinstance(leaf, jax.Array | jax.Ref) else jnp.asarray(leaf) for leaf in call.leaves]
    )


class _Stage:
    """A lowered or compiled call. JAX's own takes flat arrays, so calling this one calls the function."""

    def __init__(self, stage: Any, function: Callable[..., Any]):
        self._stage = stage
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **kwargs), self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@overload
def jit(
    fn: Callable[Arguments, Result],
    static_argnames: Names = (),
    *,
    static_argnums: Positions = (),
    donate_argnums: Positions = (),
    donate_argnames: Names = (),
    pack: Pack = "auto",
) -> Jitted[Arguments, Result]: ...
@overload
def jit(
    fn: None = None,
    static_argnames: Names = (),
    *,
    static_argnums: Positions = (),
    donate_argnums: Positions = (),
    donate_argnames: Names = (),
    pack: Pack = "auto",
) -> Callable[[Callable[Arguments, Result]], Jitted[Arguments, Result]]: ...
def jit(
    fn: Any = None,
    static_argnames: Names = (),
    *,
    static_argnums: Positions = (),
    donate_argnums: Positions = (),
    donate_argnames: Names = (),
    pack: Pack = "auto",
    **others: object,
) -> Any:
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
    for a new model, and when anything else that it reads has changed. Outside `ls.hold`, packed weights are
    held twice.

    Args:
        fn: The function. Without it, the result is a decorator.
        static_argnames: The arguments whose numbers are not traced. Strings, bools, None and functions never
            are.
        static_argnums: The same, by position.
        donate_argnums: Taken as `nnx.jit` takes it, and ignored: no argument is ever deleted. `ls.hold`
            updates a large state in place.
        donate_argnames: Likewise.
        pack: When to scan loops outside layerseq's containers: "auto" (where it pays), True or False.
        **others: The other options of `nnx.jit`, such as `in_shardings`, are refused.

    Returns:
        A function like `fn`, which also has `lower(*args)`.

    Raises:
        BadValueError: If a static argument is one that `fn` does not take.
    """
    _refuse_options(others)
    if fn is None:
        return functools.partial(
            jit, static_argnames=static_argnames, static_argnums=static_argnums, pack=pack
        )
    if not callable(fn):
        raise BadTypeError(f"ls.jit takes a function, got {type(fn).__name__}.")
    return Jitted(fn, Static.of(fn, static_argnames, static_argnums), pack)
