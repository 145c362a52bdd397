"""Finds custom derivative rules in equations, and the user's code in JAX's wrappers around them."""

import functools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.linear_util import WrappedFun

from layerseq.upstream import functions
from layerseq.upstream.jaxprs import CUSTOM_RULES, Equation, Jaxpr


class CustomRule(NamedTuple):
    """A call of a `custom_jvp` or `custom_vjp` function."""

    is_jvp: bool
    primal: Jaxpr
    constants: int  # how many of the first operands the function closes over
    settings: dict[str, Any]  # all that describes the call, apart from the rule
    forward: object  # holds the JVP rule, or `fwd`
    backward: object  # holds `bwd`


def rule_of(equation: Equation) -> CustomRule | None:
    """The custom derivative of an equation, or None."""
    name, params = equation.primitive.name, equation.params
    if name == "call_hi_primitive":
        return _upgraded_rule(params["_prim"])
    if name not in CUSTOM_RULES:
        return None
    settings = {key: value for key, value in params.items() if key not in CUSTOM_RULES[name]}
    forward = params[CUSTOM_RULES[name][0]]
    is_jvp = name == "custom_jvp_call"
    return CustomRule(
        is_jvp, params["call_jaxpr"], params["num_consts"], settings, forward, params.get("bwd")
    )


def _upgraded_rule(call: Any) -> CustomRule | None:
    """Under `jax_custom_jvp3` and `jax_custom_vjp3`, one object holds the function and its rules."""
    name = type(call).__name__
    if name not in ("CustomJVPTraced", "CustomVJPTraced"):
        return None
    primal = call.traced.jaxpr
    settings: dict[str, Any] = {key: value for key, value in call.params.items() if type(value) is bool}
    settings.update(kind=name, primal=primal)
    if name == "CustomJVPTraced":
        rule = call.jvp_rule if hasattr(call, "jvp_rule") else call.jvp_fun  # That is its name in JAX 0.11.
        return CustomRule(True, primal, len(jax.tree.leaves(call.in_avals[0])), settings, rule, None)
    return CustomRule(False, primal, len(jax.tree.leaves(call.in_avals[:2])), settings, call.fwd, call.bwd)


def users_parts(wrapper: object) -> list[object]:
    """The user's functions inside a framework's wrappers, and the arguments that those bind for them.

    It leaves out the `bwd` of a `custom_vjp` object, which no forward pass runs.
    """
    found: list[object] = []
    seen: set[int] = set()
    pending = [wrapper]
    for value in pending:
        if value is None or id(value) in seen:
            continue
        seen.add(id(value))
        inside = _wrapped_by(value)
        if inside is None:
            found.append(value)
        else:
            pending.extend(inside)
    return found


def _wrapped_by(value: Any) -> list[object] | None:
    """What a wrapper leads to. None if `value` is no wrapper."""
    if isinstance(value, WrappedFun):
        return [value.f, *_code_among(arguments for _, arguments in value.transforms)]
    if isinstance(value, functools.partial):
        arguments = [*value.args, *value.keywords.values()]
        if isinstance(value.func, types.FunctionType) and functions.is_framework(value.func):
            arguments = _code_among(arguments)
        return [value.func, *arguments]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return _code_among(functions.captured(value).values()) if functions.is_framework(value) else None
    if _is_static_argument(value):
        return [value.val]
    if isinstance(value, type):
        return [] if functions.is_framework(value) else None
    if isinstance(value, jax.stages.Traced):
        return []
    # A layer of Flax is callable too, but it is data.
    if callable(value) and functions.is_framework(type(value)) and not hasattr(value, "_pytree__state"):
        return _code_among(item for name, item in getattr(value, "__dict__", {}).items() if name != "bwd")
    return None


def _is_static_argument(value: object) -> bool:
    """Whether `value` is JAX's box around one of the `nondiff_argnums`."""
    return type(value).__name__ in ("Unhashable", "WrapHashably", "FTStatic") and hasattr(value, "val")


def _code_among(values: Iterable[Any]) -> list[object]:
    found: list[object] = []
    for value in values:
        if type(value) in (tuple, list):
            found += _code_among(value)
        elif type(value).__name__ == "FTTuple":  # The arguments of a call, under `jax_custom_jvp3`.
            found += _code_among(value.unpack())
        elif callable(value) or isinstance(value, WrappedFun) or _is_static_argument(value):
            found.append(value)
    return found
