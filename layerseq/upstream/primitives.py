"""layerseq's two primitives. Defining one takes JAX's interpreter tables."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# The identity, which marks a value as coming from a branch that may not have been chosen. It survives into
# the backward pass, where `autodiff.usage` reads its flag. Under vmap the flag is true if any example's is.
gate_p = Primitive("layerseq_gate")
# The identity on a flag. When compiled code finds the flag set, it raises `error(detail)` on the host.
alarm_p = Primitive("layerseq_alarm")

MakeError = Callable[[np.ndarray], Exception]
# Where the errors of some alarms go instead, by the id of their `error`. Callbacks run on any thread.
_DIVERTED: dict[int, list[Exception]] = {}


def gate(value: jax.Array, chosen: jax.Array) -> jax.Array:
    """`value`, marked if it can have a gradient."""
    return gate_p.bind(value, chosen) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def _transpose_gate(cotangent: jax.Array, value: jax.Array, chosen: jax.Array) -> tuple[Any, None]:
    if type(cotangent) is ad.Zero:
        return cotangent, None
    return gate_p.bind(cotangent, chosen), None


def _batch_gate(axis: Any, arguments: tuple[jax.Array, Any], dimensions: tuple[Any, Any]) -> tuple[Any, Any]:
    return gate_p.bind(arguments[0], jnp.any(arguments[1])), dimensions[0]


gate_p.def_impl(lambda value, chosen: value)
gate_p.def_abstract_eval(lambda value, chosen: value)
mlir.register_lowering(gate_p, lambda context, value, chosen: [value])
ad.defjvp(gate_p, lambda tangent, value, chosen: gate_p.bind(tangent, chosen), None)
ad.primitive_transposes[gate_p] = _transpose_gate
batching.fancy_primitive_batchers[gate_p] = _batch_gate


@contextlib.contextmanager
def diverted(alarms: Collection[MakeError]) -> Iterator[list[Exception]]:
    """Makes the errors of these alarms land in a list. Raising in compiled code would lose donated arrays."""
    errors: list[Exception] = []
    try:
        _DIVERTED.update(dict.fromkeys(map(id, alarms), errors))
        yield errors
    finally:
        for alarm in alarms:
            _DIVERTED.pop(id(alarm), None)


def _sound(failed: jax.Array, detail: jax.Array, *, error: MakeError) -> jax.Array:
    if np.any(failed):
        failure = error(np.asarray(detail)[np.asarray(failed)][0])
        if id(error) not in _DIVERTED:
            raise failure
        _DIVERTED[id(error)].append(failure)
    return failed


def _lower_alarm(context: Any, *operands: Any, **params: Any) -> Any:
    failed, detail = operands
    if context.module_context.lowering_parameters.for_export:  # An exported function cannot call Python.
        return [failed]

    def check(failed: jax.Array, detail: jax.Array) -> jax.Array:
        def call() -> jax.Array:
            flags = jax.ShapeDtypeStruct(failed.shape, bool)
            return jax.pure_callback(functools.partial(_sound, **params), flags, failed, detail)

        return failed | jax.lax.cond(failed.any(), call, lambda: jnp.zeros(failed.shape, bool))

    return mlir.lower_fun(_wholly_manual(check), multiple_results=False)(context, failed, detail)


def _wholly_manual(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """JAX refuses a callback where only some axes are manual, so this makes the others manual too."""

    def call(*flags: jax.Array) -> jax.Array:
        mesh = jax.sharding.get_abstract_mesh()
        others = set(mesh.axis_names) - set(mesh.manual_axes)
        if not mesh.manual_axes or not others:
            return function(*flags)
        whole = jax.sharding.PartitionSpec()
        if mesh.explicit_axes:
            flags = jax.reshard(flags, whole)
        mapped = jax.shard_map(function, in_specs=whole, out_specs=whole, axis_names=others, check_vma=False)
        return mapped(*flags)

    return call


def _batch_alarm(
    axis: Any, arguments: Sequence[jax.Array], dimensions: Sequence[int | None], **params: Any
) -> tuple[Any, int | None]:
    if all(dimension is None for dimension in dimensions):
        return alarm_p.bind(*arguments, **params), None
    pairs = zip(arguments, dimensions, strict=True)
    return alarm_p.bind(*(batching.bdim_at_front(*pair, axis.size) for pair in pairs), **params), 0


alarm_p.def_impl(_sound)
alarm_p.def_abstract_eval(lambda failed, detail, **params: failed)
mlir.register_lowering(alarm_p, _lower_alarm, cacheable=False)
batching.fancy_primitive_batchers[alarm_p] = _batch_alarm
