"""Runs traced code in NumPy, so that a check hardly compiles. JAX takes each equation that has no rule.

It can also compute all floats in float64. Finite differences need that precision, and float64 inputs are not
enough: a layer may cast them to float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from layerseq.arrays import is_inexact, is_key
from layerseq.testing.numpy_rules import Rule, rule_for
from layerseq.upstream import control_flow, jaxprs
from layerseq.upstream.jaxprs import ArrayType, Body, Equation, Jaxpr
from layerseq.upstream.traces import is_tracer, is_tracing

Result = TypeVar("Result")
# From the operands of an equation to a sequence of its results.
Operation = Callable[..., Sequence[Any]]
_JAXS_OWN = frozenset(map(id, [*vars(jax.lax).values(), *vars(jax.lax.linalg).values()]))
_SMALLEST = np.finfo(np.float32).tiny


def computed(function: Callable[[], Result]) -> Result:
    """`function()`, with its arrays computed in NumPy. It must change nothing, as it may be called twice."""
    # The result may have other leaves than arrays, so the traced function cannot return it.
    seen: list[Any] = []

    def tracers() -> list[jax.Array]:
        seen.extend(jax.tree.flatten(function()))
        return [leaf for leaf in seen[0] if is_tracer(leaf)]

    try:
        jaxpr = jax.make_jaxpr(tracers)()
    except Exception:  # The user's code may need values, and fail in any way without. Or it fails again now.
        jaxpr = None
    if jaxpr is None:
        return function()
    leaves, structure = seen
    arrays = map(_in_jax, Interpreter(jaxpr, widens=False)(), jaxpr.out_avals)
    return jax.tree.unflatten(structure, [next(arrays) if is_tracer(leaf) else leaf for leaf in leaves])


def _in_jax(array: Any, kind: ArrayType) -> jax.Array:
    if kind.weak_type and not kind.shape and kind.dtype == jnp.result_type(array.item()):
        return jax.device_put(array.item())
    return jaxprs.with_weak_type(jax.device_put(array), kind)


class _Step(NamedTuple):
    """An equation, with the numbers of the values that it reads and writes."""

    operation: Operation
    operands: list[int]
    results: list[int]
    has_effect: bool


class Interpreter:
    """A jaxpr as a flat list of steps. What depends on no input, such as a dropout mask, is computed once."""

    def __init__(self, jaxpr: Jaxpr, widens: bool):
        self._widens = widens
        self._values: list[Any] = []  # None for those that depend on an input
        self._steps: list[_Step] = []
        body = Body.of(jaxpr)
        self._inputs = self._new([None] * len(body.invars))
        with np.errstate(all="ignore"):
            self._outputs = self._inline(body, self._inputs)
        needed, kept = set(self._outputs), []
        for step in reversed(self._steps):
            if step.has_effect or not needed.isdisjoint(step.results):
                needed.update(step.operands)
                kept.append(step)
        self._steps = kept[::-1]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(self._values)
        for number, value in zip(self._inputs, inputs, strict=True):
            values[number] = self._on_host(value)
        with np.errstate(all="ignore"):
            for operation, operands, results, _ in self._steps:
                for number, result in zip(results, operation(*[values[n] for n in operands]), strict=True):
                    values[number] = result
        return [values[number] for number in self._outputs]

    def _new(self, values: Sequence[Any]) -> list[int]:
        self._values.extend(values)
        return list(range(len(self._values) - len(values), len(self._values)))

    def _inline(self, body: Body, operands: list[int]) -> list[int]:
        return body.pruned().interpret(
            operands, self._add, lambda value: self._new([self._on_host(value)])[0]
        )

    def _add(self, equation: Equation, operands: list[int]) -> list[int]:
        called = jaxprs.called_by(equation)
        if called is not None:  # The derivatives are taken already, so a custom rule has done its work.
            return self._inline(Body.of(called), operands)
        operation, has_effect = self._operation(equation), bool(equation.effects)
        known = [self._values[number] for number in operands]
        if not has_effect and all(value is not None for value in known):
            return self._new(operation(*known))
        results = self._new([None] * len(equation.outvars))
        self._steps.append(_Step(operation, operands, results, has_effect))
        return results

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, jax.Ref) or (isinstance(value, jax.Array) and is_key(value)):
            return value
        array = np.asarray(value, getattr(value, "dtype", None))
        return array.astype(self._dtype(array.dtype), copy=False)

    def _dtype(self, dtype: np.dtype) -> np.dtype:
        return _wide_dtype(dtype) if self._widens else dtype

    def _operation(self, equation: Equation) -> Operation:
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            branches = [Interpreter(branch, self._widens) for branch in params["branches"]]
            return lambda index, *operands: branches[min(max(int(index), 0), len(branches) - 1)](*operands)
        if name == "scan":
            return functools.partial(self._scan, equation, Interpreter(params["jaxpr"], self._widens))
        if name == "while":
            test, body = (Interpreter(params[part], self._widens) for part in ("cond_jaxpr", "body_jaxpr"))
            return functools.partial(_while, equation, test, body)
        rule = rule_for(equation)
        if rule is None:
            return functools.partial(self._by_jax, equation)
        dtypes = [self._dtype(kind.dtype) for kind in jaxprs.types_of(equation.outvars)]
        if self._widens and not equation.primitive.multiple_results:  # Most of a check's time goes here.
            return lambda *operands: (np.asarray(rule(*operands), dtypes[0]),)
        return functools.partial(_by_rule, rule, dtypes, equation.primitive.multiple_results)

    def _by_jax(self, equation: Equation, *operands: Any) -> list[Any]:
        if self._widens and _takes_any_floats(equation):
            params = {key: _wide_dtype(each) for key, each in equation.params.items()}
            equation, dtypes = equation.replace(params=params), [each.dtype for each in operands]
        else:  # It was made for its dtypes, and so rounds. The larger steps of a difference allow for that.
            dtypes = [getattr(kind, "dtype", None) for kind in jaxprs.types_of(equation.invars)]
        arrays = [
            jax.device_put(np.asarray(each, dtype)) if isinstance(each, np.ndarray | np.generic) else each
            for each, dtype in zip(operands, dtypes, strict=True)
        ]
        return list(map(self._on_host, jaxprs.bind(equation, arrays)))

    def _scan(self, equation: Equation, body: "Interpreter", *operands: Any) -> list[Any]:
        constants, carry, stacks = (operands[part] for part in control_flow.scan_parts(equation))
        order = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]
        if not order:
            return self._by_jax(equation, *operands)
        rows = {}
        for number in order:
            results = body(*constants, *carry, *(stack[number] for stack in stacks))
            carry, rows[number] = tuple(results[: len(carry)]), results[len(carry) :]
        columns = zip(*(rows[number] for number in sorted(rows)), strict=True)
        return [
            *carry,
            *(np.stack(each) if type(each[0]) is np.ndarray else jnp.stack(each) for each in columns),
        ]


def _takes_any_floats(equation: Equation) -> bool:
    """Another library's primitive may keep its types in any parameter."""
    is_jaxs = id(equation.primitive) in _JAXS_OWN
    return is_jaxs and equation.primitive.name != "bitcast_convert_type" and not jaxprs.jaxprs_in(equation)


def _while(equation: Equation, test: Interpreter, body: Interpreter, *operands: Any) -> Sequence[Any]:
    _, skipped, carried = control_flow.loop_parts(equation)
    constants, carry = operands[skipped:][: carried.start], operands[skipped:][carried]
    while True:
        (goes_on,) = test(*operands[:skipped], *carry)
        if not goes_on.any():
            return carry
        pairs = zip(body(*constants, *carry), carry, strict=True)
        carry = tuple(_where_going_on(goes_on, new, old) for new, old in pairs)


def _where_going_on(goes_on: np.ndarray, new: Any, old: Any) -> Any:
    """Under `vmap`, each example ends its loop by itself."""
    if goes_on.all():
        return new
    where = np.where if type(new) is np.ndarray else jnp.where
    return where(goes_on.reshape(goes_on.shape + (1,) * (new.ndim - goes_on.ndim)), new, old)


def _by_rule(
    rule: Rule, dtypes: list[np.dtype], are_several: bool, *operands: np.ndarray
) -> list[np.ndarray]:
    """As XLA on a CPU, it computes 16 bits in 32, and has no subnormal numbers: a small square is zero."""
    given = [each.astype(np.float32) if each.dtype.name.endswith("float16") else each for each in operands]
    results = rule(*given) if are_several else [rule(*given)]
    arrays = []
    for result, dtype in zip(results, dtypes, strict=True):
        if dtype.name in ("float32", "bfloat16"):
            result = np.asarray(result, np.float32)
            result = result * ~(abs(result) < _SMALLEST)
        arrays.append(np.asarray(result, dtype))
    return arrays


def with_floats(value: Any, real: DTypeLike) -> Any:
    """A floating array in the dtype `real`, a complex one in a matching dtype, and all else as it is."""
    if not is_inexact(value):
        return value
    dtype = like(jnp.result_type(value), real)
    if is_tracing():
        return jnp.asarray(value, dtype)
    return jax.device_put(np.asarray(value).astype(dtype))


def like(dtype: DTypeLike, real: DTypeLike) -> np.dtype:
    """`real`, or the complex dtype that holds it if `dtype` is complex."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jnp.promote_types(real, jnp.complex64)
    return np.dtype(real)


def _wide_dtype(value: Any) -> Any:
    if isinstance(value, np.dtype) and value != np.float64 and jnp.issubdtype(value, jnp.inexact):
        return like(value, np.float64)
    return value
