"""`grad`, `value_and_grad`, `vjp` and `jvp` with respect to a model."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import Array, Leaf, PyTree, describe, is_array_type
from layerseq.autodiff.closures import variables_reached
from layerseq.autodiff.parameters import align, covered_by, zeros_for
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Origin, Tangent, Used
from layerseq.autodiff.usage import used_outputs
from layerseq.errors import BadTypeError, UsageError
from layerseq.graph import detours
from layerseq.graph.difference import place_of
from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Graph
from layerseq.graph.kinds import GENERATORS
from layerseq.graph.loan import Loan
from layerseq.graph.specs import Branch, Spec, nodes_in
from layerseq.packs import rows
from layerseq.packs.layout import Layout
from layerseq.paths import is_node
from layerseq.rolling import scope
from layerseq.rolling.derivatives import Differentiable, differentiated
from layerseq.runtime.lending import Lending, lend_and_discard
from layerseq.upstream import jaxprs

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")
Result = TypeVar("Result")


class _PureCall:
    """A call of `function` on a model, as a pure function of its unfrozen parameters.

    Those are differentiated in a copy, so that a function which closes over the model sees constants. All
    other state that the call can reach is the real one, and what the call does to it is written back.
    """

    def __init__(self, function: Callable[..., Any], model: nnx.Module, found: Parameters, arguments: Any):
        self.found = found
        self._values = found.values()
        self._origin = Origin.of(model, found)
        self._graph = _graph_of(function, model, arguments)
        is_frozen = found.frozen()
        self._active = [index for index, frozen in enumerate(is_frozen) if not frozen]
        self._frozen = [index for index, frozen in enumerate(is_frozen) if frozen]
        self._layout = Layout.of([self._values[index] for index in self._active])
        self._numbers = [self._graph.numbers[id(found.variables[index])] for index in self._active]
        self._copied = _nodes_to_copy(self._graph, self._numbers)
        self._is_rolled = True
        # Only in a trace that will be rolled may the function have to run twice.
        self._stamps = self._graph.stamps() if scope.current() else ()
        self._is_state: list[bool] = []

    def packed(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """The function's input for one array per parameter."""
        return self._layout.pack([values[index] for index in self._active])

    def transform(
        self,
        apply: Callable[[Differentiable, tuple[PyTree, ...]], tuple[Any, ...]],
        evaluate: Callable[..., tuple[PyTree, Any]],
        *more: PyTree,
        is_forward: bool = False,
    ) -> tuple[Any, ...]:
        """`apply(run, primals)`, whose last result is `run`'s second, with that replaced by `evaluate`'s own.

        `evaluate(model, arguments, *more)` gives a value to differentiate and a second result.
        """
        lending = Lending(self._graph, self._copied)

        def run(packs: list[jax.Array], *more: PyTree) -> tuple[PyTree, list[jax.Array]]:
            leaves = _leaves_with(self._graph, self._numbers, self._layout.unpack(packs))
            returned = []

            def borrow(loan: Loan) -> tuple[PyTree, Any]:
                with detours.refused(self._graph, self._numbers, *_given_and_function(self._graph)):
                    value, result = evaluate(*_model_and_arguments(loan), *more)
                returned.append(result)
                return value, result

            value, arrays = lending.run(borrow, leaves)
            # Only flags are kept: the arrays are tracers, which must end with their trace.
            in_result = set(map(id, Graph(returned.pop(), Mode.TREE, skip_data=True).leaves))
            self._is_state = [id(array) not in in_result for array in arrays]
            return value, arrays

        primals = (self.packed(self._values), *more)
        *results, arrays = differentiated(apply, run, primals, is_forward, self)
        return *results, lending.finish(arrays)

    def is_state(self) -> list[bool]:
        """For each array that the last run let out, whether it is no part of its second result."""
        return self._is_state

    def start_over(self) -> None:
        """Undoes what the last run did in Python, before the function is differentiated unrolled."""
        self._graph.undo_outside()
        for number, before, now in zip(self._graph.stamped, self._stamps, self._graph.stamps(), strict=True):
            is_generator = isinstance(self._graph.nodes[number], GENERATORS)  # The runtime checks those.
            if now != before and not is_generator:
                raise UsageError(
                    "the function has a derivative rule that reads a variable, so it must be traced twice, "
                    f"but it advances or writes to {place_of(self._graph, number)}, which cannot be undone. "
                    "Do that outside the function, or bind the rule's variables as defaults, as in "
                    "lambda g, scale=scale: ..."
                )
        self._is_rolled = False

    def pull(self, pullback: Callable[..., Any], cotangent: PyTree, conjugate: bool) -> tuple[Any, ...]:
        """The Tangent, and the cotangents of any further primals."""
        # The backward pass is traced first, because its jaxpr tells what is unused.
        jaxpr, shape = jax.make_jaxpr(pullback, return_shape=True)(cotangent)
        inputs = jax.tree.leaves(cotangent)
        row_counts = [None if len(group) == 1 else len(group) for group in self._layout.groups]
        # The backward pass of an unrolled function is left for the outer trace to roll.
        with scope.finished("backward") if self._is_rolled else contextlib.nullcontext():
            outputs = jaxprs.evaluate(jaxpr, inputs)
            used = used_outputs(jaxpr, inputs, row_counts)
        packs, *rest = jax.tree.unflatten(jax.tree.structure(shape), outputs)
        if conjugate:
            packs = [_conjugated(pack) for pack in packs]
        flags = self._layout.unpack(list(map(_or_nonzero, used, packs)), _split_flags)
        return self._tangent(self._layout.unpack(packs), flags), *rest

    def _tangent(self, gradients: list[jax.Array], flags: list[Used]) -> Tangent:
        """The Tangent with these entries for the active parameters, and unused zeros for the frozen."""
        zeros = zeros_for([self._values[index] for index in self._frozen])
        array_at = dict(zip(self._active + self._frozen, gradients + zeros, strict=True))
        flag_at = dict(zip(self._active, flags, strict=True))
        indices = range(len(self._values))
        arrays = [array_at[index] for index in indices]
        used = [flag_at.get(index, False) for index in indices]
        tangent = Tangent(self.found.structure, arrays, used, self._origin)
        tangent._is_of_constant = all(flag is False for flag in flags)
        _, function = _given_and_function(self._graph)
        tangent._closed_over = variables_reached(self._graph, nodes_in(function))
        return tangent


def call_with(
    values: Mapping[str, jax.Array], found: Parameters, f: Callable[..., Any], model: nnx.Module, *args: Any
) -> Any:
    """`f(model, *args)` for a copy of the model with other values of its parameters. Nothing is changed."""
    graph = _graph_of(f, model, args)
    numbers = [graph.numbers[id(variable)] for variable in found.variables]
    arrays = found.values()
    for index, path in enumerate(found.structure.paths):
        if path in values:
            arrays[index] = values[path].astype(arrays[index].dtype)

    def call(loan: Loan) -> Any:
        copy, arguments = _model_and_arguments(loan)
        return f(copy, *arguments)

    return lend_and_discard(graph, call, _leaves_with(graph, numbers, arrays), _nodes_to_copy(graph, numbers))


def _graph_of(function: Callable[..., Any], model: nnx.Module, arguments: Any) -> Graph:
    """All that the call can reach. What the function is given comes apart from what it closes over."""
    return Graph(((model, arguments), function), Mode.TREE, skip_data=True)


def _model_and_arguments(loan: Loan) -> tuple[nnx.Module, Any]:
    given, _ = loan.root
    return given


def _nodes_to_copy(graph: Graph, variables: list[int]) -> set[int]:
    """The nodes on the way from the model and the arguments to the Variables with these numbers."""
    given, _ = _given_and_function(graph)
    return graph.leading_to(variables, given)


def _given_and_function(graph: Graph) -> tuple[Sequence[Spec], Sequence[Spec]]:
    assert isinstance(graph.root, Branch)
    return graph.root.children[:1], graph.root.children[1:]


def _leaves_with(graph: Graph, variables: list[int], values: Sequence[jax.Array]) -> list[Leaf]:
    """The leaves of `graph`, with `values` in the Variables with these numbers."""
    leaves = list(graph.leaves)
    for number, value in zip(variables, values, strict=True):
        leaves[graph.starts[number]] = value
    return leaves


def _conjugated(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        return jnp.conj(array)
    return array


def _or_nonzero(flags: Used, gradient: jax.Array) -> Used:
    """A derivative rule may add to a gradient that no chosen branch reaches."""
    if not isinstance(flags, jax.Array):
        return flags
    axes_of_a_row = tuple(range(flags.ndim, gradient.ndim))
    return flags | jnp.any(jnp.abs(gradient) > 0, axes_of_a_row)


def _split_flags(flags: Array) -> list[Any]:
    if isinstance(flags, np.ndarray):
        return flags.tolist()
    return rows.unstack(flags)


def require_scalar(loss: Any, hint: str = "") -> None:
    """Raises unless `loss` is one real floating-point number. `hint` is the fix for a tuple."""
    is_scalar = is_array_type(type(loss)) and np.ndim(loss) == 0
    if is_scalar and jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        return
    fix = "Reduce it to one float, with .mean() for example."
    if hint and isinstance(loss, tuple):
        fix = hint
    raise BadTypeError(f"the loss must be a real scalar, got {describe(loss)}. {fix}")


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise BadTypeError(f"with has_aux=True the function returns (loss, aux), got {describe(result)}.")
    loss, aux = result
    return loss, aux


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
        args, kwargs = arguments
        loss, aux = _loss_and_aux(f(model, *args, **kwargs), has_aux)
        require_scalar(loss, "To return more than the loss, pass has_aux=True.")
        return jnp.asarray(loss), aux

    @functools.wraps(f)
    def gradient(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Tangent]:
        call = _PureCall(f, model, Parameters(model, wrt), (args, kwargs))

        def apply(run: Differentiable, primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
            loss, pullback, aux = jax.vjp(run, *primals, has_aux=True)
            (tangent,) = call.pull(pullback, jnp.ones_like(loss), conjugate=True)
            return loss, tangent, aux

        loss, tangent, aux = call.transform(apply, evaluate)
        if has_aux:
            return (loss, aux), tangent
        return loss, tangent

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
        if has_aux:
            _, aux = value
            return tangent, aux
        return tangent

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
    # The free arguments are primals beside the parameters. The fixed ones travel in the graph.
    free = {index: arg for index, arg in enumerate(args) if _is_differentiable(arg)}
    fixed = [None if index in free else arg for index, arg in enumerate(args)]
    call = _PureCall(f, model, Parameters(model, wrt), fixed)

    def evaluate(model: nnx.Module, fixed: list[Any], free: dict[int, PyTree]) -> tuple[PyTree, None]:
        arguments = [free.get(index, arg) for index, arg in enumerate(fixed)]
        return f(model, *arguments), None

    def apply(run: Differentiable, primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
        return jax.vjp(run, *primals, has_aux=True)

    value, pullback, _ = call.transform(apply, evaluate, free)

    def pull(cotangent: PyTree) -> tuple[Any, ...]:
        cotangent = jax.tree.map(_like, cotangent, value)
        tangent, cotangents = call.pull(pullback, cotangent, conjugate=False)
        return tangent, *(cotangents.get(index) for index in range(len(args)))

    return value, pull


def _is_differentiable(argument: Any) -> bool:
    return all(is_array_type(type(leaf)) for leaf in jax.tree.leaves(argument, is_leaf=is_node))


def _like(direction: jax.typing.ArrayLike, value: jax.Array) -> jax.typing.ArrayLike:
    """`direction` in the dtype of `value`, as JAX demands. That of an integer has a dtype of its own."""
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return jnp.asarray(direction, value.dtype)
    return direction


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
    call = _PureCall(f, model, covered_by(tangent, model), args)
    arrays, _ = align(tangent, model, call.found)
    along = call.packed(arrays)

    def evaluate(model: nnx.Module, args: tuple[Any, ...]) -> tuple[PyTree, None]:
        return f(model, *args), None

    def apply(run: Differentiable, primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
        (packs,) = primals
        directions = list(map(_like, along, packs))
        return jax.jvp(run, primals, (directions,), has_aux=True)

    value, derivative, _ = call.transform(apply, evaluate, is_forward=True)
    return value, derivative
