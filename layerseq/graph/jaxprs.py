"""Reads jaxprs in the same way on every supported JAX version."""

from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

_CALLS = frozenset(
    {"jit", "closed_call", "core_call", "remat", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
)
# Operations that XLA fuses into one pass over memory, and so cost little to repeat.
ELEMENTWISE = frozenset(
    "abs add broadcast_in_dim convert_element_type div erf exp integer_pow logistic max min mul neg "  # noqa: SIM905
    "rsqrt select_n sign sqrt square sub tanh".split()
)


class Body(NamedTuple):
    """A jaxpr with its constants."""

    constants: dict[Any, Any]
    invars: list[Any]
    eqns: list[Any]
    outvars: list[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Body":
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        constants = dict(zip(inner.constvars, getattr(jaxpr, "consts", None) or (), strict=True))
        return cls(constants, inner.invars, inner.eqns, inner.outvars)


def called_by(equation: Any) -> Any:
    """The jaxpr that an equation does nothing but call, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def contains(jaxpr: Any, primitive: Any) -> bool:
    """Whether `primitive` occurs in `jaxpr`, at any depth."""
    return any(
        equation.primitive is primitive
        or any(contains(inner, primitive) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def bind(equation: Any, arguments: Any) -> list[Any]:
    """The outputs of an equation for these inputs."""
    with equation.ctx.manager:
        outputs = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(equation.params))
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def scan_parts(equation: Any) -> tuple[slice, slice, slice]:
    """Where a scan's constants, carry and rows lie among its inputs."""
    body = Body.of(equation.params["jaxpr"])

    def unstacked(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carried, fixed = unstacked(equation.outvars, body.outvars), unstacked(equation.invars, body.invars)
    return slice(fixed - carried), slice(fixed - carried, fixed), slice(fixed, None)
