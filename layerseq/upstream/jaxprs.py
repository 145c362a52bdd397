"""Reads and replays jaxprs in the same way on every supported JAX version."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params, primitives
from jax.extend.core import Jaxpr as OpenJaxpr

from layerseq.upstream.traces import eagerly

Equation = JaxprEqn
Jaxpr = ClosedJaxpr  # JAX 0.12 has one class for open and closed ones.
Atom = Var | Literal
ArrayType = jax.core.ShapedArray  # What `jax.typeof` gives.
Name = TypeVar("Name", bound=str)
Item = TypeVar("Item")

CUSTOM_RULES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}
_CALLS = frozenset({"jit", "closed_call", "remat2", *CUSTOM_RULES})
# Operations that XLA fuses into one pass over memory, and so cost little to repeat.
ELEMENTWISE = frozenset(
    "abs add broadcast_in_dim convert_element_type div erf exp integer_pow logistic max min mul neg "  # noqa: SIM905
    "rsqrt select_n sign sqrt square sub tanh".split()
)
# Operations that give zeros when all their floating operands are zeros.
LINEAR = frozenset(
    "add add_any all_gather broadcast_in_dim complex concatenate conj convert_element_type copy cumsum "  # noqa: SIM905
    "device_put dynamic_slice dynamic_update_slice fft imag layerseq_gate name neg pad psum psum_invariant "
    "pvary real reduce_precision reduce_sum reduce_window_sum reshape reshard rev scatter scatter-add "
    "select_n sharding_constraint slice split squeeze stack sub tile transpose unstack".split()
)
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
# Operations on floats whose derivative JAX knows to be zero.
WITHOUT_DERIVATIVE = frozenset({"stop_gradient", "floor", "ceil", "round", "sign"})
# Operations that hand their operands to one jaxpr, and have its derivative.
PLAIN_CALLS = frozenset({"closed_call", "jit", "remat2", "shard_map"})
_MOST_COPIED_BYTES = 64 << 10
_JAX_FOLDER = os.path.join(os.path.dirname(jax.__file__), "")


class Body(NamedTuple):
    """A jaxpr with its constants."""

    constants: dict[Atom, Any]
    invars: list[Atom]
    eqns: list[Equation]
    outvars: list[Atom]

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Body":
        inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
        values = getattr(jaxpr, "consts", None)
        if not values:  # Another library may keep a jaxpr apart from its constants. They are inputs then.
            return cls({}, [*inner.constvars, *inner.invars], inner.eqns, inner.outvars)
        return cls(dict(zip(inner.constvars, values, strict=True)), inner.invars, inner.eqns, inner.outvars)

    def pruned(self) -> "Body":
        """The same, with only the equations that an output or an effect depends on."""
        needed = {atom for atom in self.outvars if type(atom) is not Literal}
        kept = []
        for equation in reversed(self.eqns):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                kept.append(equation)
                needed.update([atom for atom in equation.invars if type(atom) is not Literal])
        return self._replace(eqns=kept[::-1])

    def interpret(
        self,
        arguments: Sequence[Item],
        apply: Callable[[Equation, list[Item]], Iterable[Item]],
        constant: Callable[[Any], Item] = lambda array: array,
        literal: Callable[[Any], Item] | None = None,
    ) -> list[Item]:
        """The outputs, if `apply` gives those of each equation.

        `constant` gives the item for a captured array, and for a literal unless `literal` does.
        """
        known = {variable: constant(array) for variable, array in self.constants.items()}
        known.update(zip(self.invars, arguments, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Item]:
            return [(literal or constant)(a.val) if type(a) is Literal else known[a] for a in atoms]

        for equation in self.eqns:
            known.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
        return read(self.outvars)


def types_of(atoms: Sequence[Atom]) -> list[ArrayType]:
    """The type of each variable or literal."""
    return [cast(ArrayType, atom.aval) for atom in atoms]


def is_plain(kind: ArrayType) -> bool:
    """Whether a type is that of an array with a known size above zero, and says nothing of a mesh."""
    has_size = all(type(length) is int and length for length in kind.shape)
    return has_size and not any(kind.sharding.spec) and not kind.sharding.mesh.manual_axes


def is_jaxpr(value: object) -> bool:
    """Whether a parameter of an equation is a jaxpr."""
    return isinstance(value, OpenJaxpr | ClosedJaxpr)


def called_by(equation: Equation) -> Jaxpr | None:
    """The jaxpr that an equation does nothing but call, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def contains(jaxpr: Jaxpr | OpenJaxpr, test: Callable[[Equation], bool]) -> bool:
    """Whether an equation of `jaxpr`, at any depth, passes `test`."""
    return any(matches(equation, test) for equation in jaxpr.eqns)


def matches(equation: Equation, test: Callable[[Equation], bool]) -> bool:
    """Whether `equation`, or one inside it, passes `test`."""
    return test(equation) or any(contains(inner, test) for inner in jaxprs_in_params(equation.params))


def jaxprs_in(equation: Equation) -> list[Any]:
    """The jaxprs among an equation's parameters."""
    return list(jaxprs_in_params(equation.params))


def has_effect(equation: Equation) -> bool:
    """Whether an equation does more than give its outputs. JAX also lists the use of a named axis."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def is_callback(equation: Equation) -> bool:
    """Whether an equation calls Python on the host, with an effect or without."""
    return equation.primitive.name.endswith("_callback")


def is_reference(kind: object) -> bool:
    """Whether a type is that of a `jax.Ref`."""
    return isinstance(kind, jax.ref.AbstractRef)


def references_in(atoms: Sequence[Atom]) -> list[Atom]:
    """The variables that are a `jax.Ref`."""
    return [atom for atom in atoms if is_reference(atom.aval)]


def is_concrete_reference(value: object) -> bool:
    """Whether `value` is a `jax.Ref` from outside all traces."""
    return isinstance(value, jax.Ref) and not isinstance(value, jax.core.Tracer)


def describes_kernel(value: object) -> bool:
    """Whether a parameter is one of Pallas's records, whose `==` compares the jaxprs in it by identity."""
    return type(value).__module__.startswith("jax._src.pallas")


def keeps_zeros(equation: Equation) -> bool:
    """Whether an equation is known to give zeros when all its floating operands are zeros."""
    if equation.primitive.name == "gather":
        return (
            equation.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP
            or equation.params["fill_value"] == 0
        )
    return equation.primitive.name in LINEAR


def draws_from_one_key(equation: Equation) -> bool:
    """Whether `jax.vmap` would make the equation draw all its random numbers from the first key."""
    if equation.primitive.name in ("random_bits", "random_split", "random_fold_in"):
        return "rbg" in str(types_of(equation.invars)[0].dtype)
    return equation.primitive.name == "rng_bit_generator"


def bind(equation: Equation, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of an equation for these inputs, under its own named scopes and source line."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        outputs = equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(equation.params))
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def evaluate(jaxpr: Jaxpr, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """The outputs of a closed jaxpr."""
    return list(jaxpr_as_fun(jaxpr)(*arguments))


def with_own_constants(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with copies of its NumPy constants, and of small JAX ones.

    JAX reads the first when it lowers, which may be much later. The user may delete or donate the second.
    """
    copies, room = [], _MOST_COPIED_BYTES
    for constant in jaxpr.consts:
        if isinstance(constant, jax.core.Tracer) or is_concrete_reference(constant):
            copies.append(constant)
        elif not isinstance(constant, jax.Array):
            copies.append(np.array(constant))
        elif constant.nbytes <= room and constant.is_fully_addressable:
            room -= constant.nbytes
            with eagerly():
                copies.append(jax.device_put(constant, may_alias=False))
        else:
            copies.append(constant)
    if all(copy is constant for copy, constant in zip(copies, jaxpr.consts, strict=True)):
        return jaxpr
    shapes = [atom.aval for atom in Body.of(jaxpr).invars]
    return jax.make_jaxpr(lambda *arrays: jax.core.eval_jaxpr(jaxpr.jaxpr, copies, *arrays))(*shapes)


def scopes_of(equation: Equation, kind: type[Name]) -> tuple[Name, ...]:
    """The names of this class that `jax.named_scope` was given around an equation, outermost first."""
    return tuple([scope.name for scope in equation.source_info.name_stack.stack if type(scope.name) is kind])


def source_of(equation: Equation) -> str:
    """The place in the source, outside JAX, that an equation came from."""
    return source_info_util.summarize(equation.source_info)


def is_jaxs_own(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr is that of a function in JAX's library."""
    inner: Any = getattr(jaxpr, "jaxpr", jaxpr)
    return (inner.debug_info.func_filename or "").startswith(_JAX_FOLDER)


def with_weak_type(array: jax.Array, wanted: ArrayType) -> Any:
    """`array`, weak or strong as `wanted` is. Stacking and scanning do not keep that."""
    if jax.typeof(array).weak_type == wanted.weak_type:
        return array
    convert = primitives.convert_element_type_p
    return convert.bind(array, new_dtype=wanted.dtype, weak_type=wanted.weak_type, sharding=None)
