"""`grad`, `value_and_grad`, `vjp` and `jvp` with respect to a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import PyTree, describe, is_array_type, on_device
from layerseq.autodiff.parameters import align, covered_by
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Origin, Tangent, Used
from layerseq.autodiff.usage import used_outputs
from layerseq.errors import BadTypeError
from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Graph
from layerseq.graph.loan import Loan
from layerseq.packs import rows
from layerseq.packs.layout import Layout, map_rows, traced_arrays
from layerseq.paths import is_node
from layerseq.rolling import scope
from layerseq.rolling.derivatives import differentiated
from layerseq.upstream import jaxprs

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")
Result = TypeVar("Result")


class _Differentiable:
    """A call of `function` on a model, as a pure function of its unfrozen parameters.

    Those are differentiated in a copy, so that a function which closes over the model sees constants. All
    other state that the call can reach is the real one, and what the call does to it is written back.
    """

    def __init__(self, function: Any, model: nnx.Module, found: Parameters, arguments: Any):
        self.found, self.values, self.origin = found, found.values(), Origin.of(model, found)
        self.graph = Graph(((model, arguments), function), Mode.TREE)
        self.active = [index for index, frozen in enumerate(found.frozen()) if not frozen]
        self.layout = Layout.of([self.values[index] for index in self.active])
        self._numbers = [self.graph.numbers[id(found.variables[index])] for index in self.active]
        self._copied = self.graph.leading_to(self._numbers, self.graph.root.children[:1])

    def packed(self, values: Sequence[jax.Array]) -> list[Any]:
        """The function's input for one array per parameter."""
        return self.layout.pack([values[index] for index in self.active])

    def transform(
        self, apply: Callable[..., Any], evaluate: Callable[..., tuple[Any, Any]], *more: Any
    ) -> Any:
        """`apply(run, primals)`, whose last result is `run`'s second, with that replaced by `evaluate`'s own.

        `evaluate(model, arguments, *more)` gives a value to differentiate and a second result.
        """
        done = []

        def run(packs: list[jax.Array], *more: Any) -> tuple[Any, list[Any]]:
            leaves = list(self.graph.leaves)
            for number, value in zip(self._numbers, self.layout.unpack(packs), strict=True):
                leaves[self.graph.starts[number]] = value
            with Loan(self.graph, leaves, self._copied) as loan:
                value, aux = evaluate(*loan.root[0], *more)
                changes, new = loan.changes(aux)
            arrays, restore = traced_arrays(new)
            done.append((changes, restore))
            return value, arrays

        *results, arrays = differentiated(apply, run, (self.packed(self.values), *more))
        changes, restore = done[-1]
        return *results, changes.apply(self.graph, restore(arrays))

    def pull(self, pullback: Callable[..., Any], cotangent: PyTree, conjugate: bool) -> tuple[Any, ...]:
        """The Tangent, and the cotangents of any further primals."""
        jaxpr, shape = jax.make_jaxpr(pullback, return_shape=True)(cotangent)
        inputs = jax.tree.leaves(cotangent)
        with scope.finished("backward"):
            outputs = jaxprs.evaluate(jaxpr, inputs)
            used = used_outputs(jaxpr, inputs, [None if len(p) == 1 else len(p) for p in self.layout.groups])
        packs, *rest = jax.tree.unflatten(jax.tree.structure(shape), outputs)
        if conjugate:
            packs = [jnp.conj(pack) if jnp.iscomplexobj(pack) else pack for pack in packs]
        flags = self.layout.unpack(list(map(_or_nonzero, used, packs)), _split_flags)
        found = dict(zip(self.active, zip(self.layout.unpack(packs), flags, strict=True), strict=True))
        frozen = [index for index in range(len(self.values)) if index not in found]
        zeros = map_rows(
            lambda value: jnp.zeros_like(on_device(value)), [self.values[index] for index in frozen]
        )
        found.update((index, (zero, False)) for index, zero in zip(frozen, zeros, strict=True))
        arrays, used = ([found[index][side] for index in range(len(found))] for side in (0, 1))
        tangent = Tangent(self.found.structure, arrays, used, self.origin)
        tangent._is_of_constant = bool(flags) and not frozen and all(flag is False for flag in flags)
        return tangent, *rest


def call_with(
    values: Mapping[str, jax.Array], found: Parameters, f: Callable[..., Any], model: nnx.Module, *args: Any
) -> Any:
    """`f(model, *args)` for a copy of the model with other values of its parameters. Nothing is changed."""
    graph = Graph(((model, args), f), Mode.TREE)
    numbers, leaves = [graph.numbers[id(variable)] for variable in found.variables], list(graph.leaves)
    for number, path, old in zip(numbers, found.structure.paths, found.values(), strict=True):
        leaves[graph.starts[number]] = values[path].astype(old.dtype) if path in values else old
    with Loan(graph, leaves, graph.leading_to(numbers, graph.root.children[:1])) as loan:
        copy, args = loan.root[0]
        return f(copy, *args)


def _or_nonzero(flags: Used, gradient: jax.Array) -> Used:
    """A derivative rule may add to a gradient that no chosen branch reaches."""
    if not isinstance(flags, jax.Array):
        return flags
    return flags | jnp.any(jnp.abs(gradient) > 0, tuple(range(flags.ndim, gradient.ndim)))


def _split_flags(flags: Used) -> list[Used]:
    return flags.tolist() if isinstance(flags, np.ndarray) else rows.unstack(flags)


def require_scalar(loss: jax.Array, hint: str = "") -> None:
    """Raises unless `loss` is one real floating-point number."""
    if (
        not is_array_type(type(loss))
        or np.ndim(loss)
        or not jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        fix = (
            hint if isinstance(loss, tuple) and hint else "Reduce it to one float, with .mean() for example."
        )
        raise BadTypeError(f"the loss must be a real scalar, got {describe(loss)}. {fix}")


@overload
def value_and_grad(
    f: Callable[Arguments, Any], has_aux: Literal[False] = False, wrt: Filter = nnx.Param
) -> Callable[Arguments, tuple[jax.Array, Tangent]]: ...
@overload
def value_and_grad(
    f: Callable[Arguments, tuple[Any, Aux]], has_aux: Literal[True], wrt: Filter = nnx.Param
) -> Callable[Arguments, tuple[tuple[jax.Array, Aux], Tangent]]: ...
@overload
def value_and_grad(
    f: Callable[Arguments, Any], has_aux: bool, wrt: Filter = nnx.Param
) -> Callable[Arguments, Any]: ...


def value_and_grad(
    f: Callable[..., Any], has_aux: bool = False, wrt: Filter = nnx.Param
) -> Callable[..., Any]:
    """A function that gives `f(model, *args)` and its gradient, a `Tangent`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> loss, tangent = ls.value_and_grad(lambda model, x: model(x).sum())(model, jnp.zeros(2))
    >>> float(loss), tangent["bias"].tolist()
    (0.0, [1.0])

    State that `f` changes, such as running statistics, is written back. Complex gradients are conjugated, so
    that minus the tangent descends.

    Args:
        f: A function of `(model, *args, **kwargs)` that gives a real scalar.
        has_aux: Whether `f` gives `(loss, aux)`.
        wrt: An NNX filter for the Variables that count as parameters.

    Returns:
        A function of `f`'s arguments that gives `(loss, tangent)`, or `((loss, aux), tangent)`.

    Raises:
        BadTypeError: From the function, if the loss is not a real scalar.
    """

    def evaluate(model: nnx.Module, arguments: Any) -> tuple[Any, Any]:
        result = f(model, *arguments[0], **arguments[1])
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise BadTypeError(f"with has_aux=True the function returns (loss, aux), got {describe(result)}.")
        loss, aux = result if has_aux else (result, None)
        require_scalar(loss, "To return more than the loss, pass has_aux=True.")
        return jnp.asarray(loss), aux

    @functools.wraps(f)
    def gradient(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Tangent]:
        call = _Differentiable(f, model, Parameters(model, wrt), (args, kwargs))

        def apply(run: Callable[..., Any], primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
            loss, pullback, aux = jax.vjp(run, *primals, has_aux=True)
            return loss, *call.pull(pullback, jnp.ones_like(loss), conjugate=True), aux

        loss, tangent, aux = call.transform(apply, evaluate)
        return ((loss, aux) if has_aux else loss), tangent

    return gradient


@overload
def grad(
    f: Callable[Arguments, Any], has_aux: Literal[False] = False, wrt: Filter = nnx.Param
) -> Callable[Arguments, Tangent]: ...
@overload
def grad(
    f: Callable[Arguments, tuple[Any, Aux]], has_aux: Literal[True], wrt: Filter = nnx.Param
) -> Callable[Arguments, tuple[Tangent, Aux]]: ...
@overload
def grad(f: Callable[Arguments, Any], has_aux: bool, wrt: Filter = nnx.Param) -> Callable[Arguments, Any]: ...


def grad(f: Callable[..., Any], has_aux: bool = False, wrt: Filter = nnx.Param) -> Callable[..., Any]:
    """Like `value_and_grad`, but gives only the `Tangent`, or `(tangent, aux)` with `has_aux`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> ls.grad(lambda model: model(jnp.ones(2)).sum())(model)["kernel"].tolist()
    [[1.0], [1.0]]

    Args:
        f: A function of `(model, *args, **kwargs)` that gives a real scalar.
        has_aux: Whether `f` gives `(loss, aux)`.
        wrt: An NNX filter for the Variables that count as parameters.

    Raises:
        BadTypeError: From the function, if the loss is not a real scalar.
    """
    both = value_and_grad(f, has_aux, wrt)

    @functools.wraps(f)
    def gradient(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        value, tangent = both(model, *args, **kwargs)
        return (tangent, value[1]) if has_aux else tangent

    return gradient


def vjp(
    f: Callable[..., Result], model: nnx.Module, *args: Any, wrt: Filter = nnx.Param
) -> tuple[Result, Callable[[Result], tuple[Any, ...]]]:
    """`f(model, *args)` and its pullback, which gives a `Tangent` and a cotangent for each argument.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> y, pullback = ls.vjp(lambda model, x: model(x), model, jnp.ones(2))
    >>> tangent, dx = pullback(jnp.ones(1))
    >>> dx.shape
    (2,)

    Args:
        f: A function of `(model, *args)` that gives any pytree of arrays.
        model: Any NNX module.
        *args: The other arguments. One that is not made of arrays and floats, such as a string or a module,
            has the cotangent None.
        wrt: An NNX filter for the Variables that count as parameters.

    Returns:
        The value, and a function from its cotangent to `(tangent, *cotangents)`.
    """
    free = {index: arg for index, arg in enumerate(args) if _is_differentiable(arg)}
    call = _Differentiable(
        f, model, Parameters(model, wrt), [None if i in free else arg for i, arg in enumerate(args)]
    )

    def evaluate(model: nnx.Module, fixed: list[Any], free: dict[int, Any]) -> tuple[Any, None]:
        return f(model, *(free.get(index, arg) for index, arg in enumerate(fixed))), None

    value, pullback, _ = call.transform(
        lambda run, primals: jax.vjp(run, *primals, has_aux=True), evaluate, free
    )

    def pull(cotangent: PyTree) -> tuple[Any, ...]:
        tangent, cotangents = call.pull(pullback, jax.tree.map(_like, cotangent, value), conjugate=False)
        return tangent, *(cotangents.get(index) for index in range(len(args)))

    return value, pull


def _is_differentiable(argument: Any) -> bool:
    return all(is_array_type(type(leaf)) for leaf in jax.tree.leaves(argument, is_leaf=is_node))


def _like(array: jax.Array, value: jax.Array) -> Any:
    return jnp.asarray(array, value.dtype) if jnp.issubdtype(value.dtype, jnp.inexact) else array


def jvp(
    f: Callable[..., Result], model: nnx.Module, tangent: Mapping[str, Any], *args: Any
) -> tuple[Result, Result]:
    """`f(model, *args)` and its derivative along `tangent`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> direction = {"bias": jnp.ones(1), "kernel": jnp.zeros((2, 1))}
    >>> ls.jvp(lambda model, x: model(x), model, direction, jnp.ones(2))[1].tolist()
    [1.0]

    Args:
        f: A function of `(model, *args)` that gives any pytree of arrays.
        model: Any NNX module.
        tangent: The direction: a Tangent, or a mapping like `ls.parameters(model)`.
        *args: The other arguments, which are held fixed.

    Raises:
        StructureError: If the tangent's paths or shapes are not the model's.
    """
    call = _Differentiable(f, model, covered_by(tangent, model), args)
    along = call.packed(align(tangent, model, call.found)[0])

    def apply(run: Callable[..., Any], primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
        return jax.jvp(run, primals, (list(map(_like, along, primals[0])),), has_aux=True)

    return call.transform(apply, lambda model, args: (f(model, *args), None))[:2]
