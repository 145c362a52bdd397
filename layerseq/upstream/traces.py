"""Which JAX trace is active, and what JAX's own caches are keyed by."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.extend.core import get_opaque_trace_state, set_current_trace, take_current_trace
from jax.sharding import NamedSharding

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()
    with take_current_trace() as trace:
        _EAGER_TRACE = trace

_EPOCH = jax.make_user_context()
_epochs = itertools.count()


def trace_id() -> object:
    """A value that is equal only within one level of one transform."""
    return get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a JAX transform is active."""
    return get_opaque_trace_state() != _EAGER


def active_trace() -> object:
    """The trace that operations go to now."""
    with take_current_trace() as trace:
        return trace


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Runs the block outside every transform.

    `jax.core.eval_context` is a generator. If a signal's handler leaves it unfinished, the collector ends it
    later, and with it whichever trace is active then.
    """
    return set_current_trace(_EAGER_TRACE)


def resumed(trace: object) -> contextlib.AbstractContextManager[None]:
    """Goes back into `trace` if none is active, as when `jax.jvp` flattens its function's result."""
    is_needed = trace is not None and (active_trace() is None or not is_tracing())
    return set_current_trace(trace) if is_needed else contextlib.nullcontext()


def is_tracer(value: object) -> bool:
    """Whether `value` is an array inside a JAX transform."""
    return isinstance(value, jax.core.Tracer)


def typeof(leaf: Any) -> jax.core.ShapedArray:
    """`jax.typeof`, without its cost for an array on one device: a call may have thousands."""
    is_plain = (
        isinstance(leaf, jax.Array) and not is_tracer(leaf) and not isinstance(leaf.sharding, NamedSharding)
    )
    return leaf.aval if is_plain and leaf.sharding.memory_kind == "device" else jax.typeof(leaf)


def jitted_function(jitted: Any) -> object:
    """The function under a `jax.jit`. One that was unpickled has no `__wrapped__`."""
    return getattr(jitted, "__wrapped__", None) or jitted.__getstate__()["fun"]


def is_on(switch: Literal["disable_jit", "debug_nans", "debug_infs", "debug_key_reuse"]) -> bool:
    """Whether one of JAX's debugging switches is set."""
    return getattr(jax.config, f"jax_{switch}")


def with_present_settings(function: Callable[[], None]) -> Callable[[], None]:
    """`function` for another thread, which by itself would not see this one's `with jax.enable_x64()`."""
    settings = dict(jax.config.values)
    mesh = jax.sharding.get_mesh()

    def run() -> None:
        with contextlib.ExitStack() as stack:
            for name, own in jax.config.values.items():
                # JAX exports each setting that a block can change under its name.
                setting = getattr(jax, name.removeprefix("jax_"), None)
                if setting is not None and settings.get(name, own) != own:
                    stack.enter_context(setting(settings[name]))
            if not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            function()

    return run


def fresh_caches() -> contextlib.AbstractContextManager[None]:
    """Makes JAX trace every function anew.

    JAX caches the trace of `jax.checkpoint(layer)` or of a branch of `cond` by the function's identity,
    with whatever weights and settings it read at the time.
    """
    return _EPOCH(next(_epochs))


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def configuration() -> object:
    """One object for each setting of JAX's options (64 bits, precision, mesh), until `jax.clear_caches`."""
    return _Token()
