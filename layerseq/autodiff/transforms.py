"""`grad`, `value_and_grad`, `vjp` and `jvp` with respect to models.

Unlike JAX's own, they keep what a call does to state, such as running statistics, and give each model's
gradient as a `Tangent`, which knows what the loss did not use.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import PyTree, describe, is_array_type, is_inexact
from layerseq.autodiff.parameters import align, covered_by
from layerseq.autodiff.pure import PureCall, conjugated
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.autodiff.tangent import Tangent
from layerseq.autodiff.weighted_mean import Mean
from layerseq.errors import BadTypeError, BadValueError
from layerseq.paths import is_node

Arguments = ParamSpec("Arguments")
Aux = TypeVar("Aux")
Result = TypeVar("Result")
Argnums = int | Sequence[int]
# A leaf of an argument: the argument's position, and the leaf's in it.
LeafIndex = tuple[int, int]


def scalar_of(loss: Any, hint: str = "") -> jax.Array:
    """The loss or a Mean's value, which must be one real float. `hint` is the fix for a tuple."""
    if isinstance(loss, Mean):
        return loss.value
    is_scalar = is_array_type(type(loss)) and np.ndim(loss) == 0
    if is_scalar and jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        return jnp.asarray(loss)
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
    f: Callable[Arguments, Any],
    has_aux: Literal[False] = False,
    wrt: Filter = nnx.Param,
    *,
    update_state: bool = True,
) -> Callable[Arguments, tuple[jax.Array, Tangent]]: ...
@overload
def value_and_grad(
    f: Callable[Arguments, tuple[Any, Aux]],
    has_aux: Literal[True],
    wrt: Filter = nnx.Param,
    *,
    update_state: bool = True,
) -> Callable[Arguments, tuple[tuple[jax.Array, Aux], Tangent]]: ...
@overload
def value_and_grad(
    f: Callable[Arguments, Any],
    has_aux: bool = False,
    wrt: Filter = nnx.Param,
    *,
    argnums: Argnums = 0,
    update_state: bool = True,
) -> Callable[Arguments, Any]: ...


def value_and_grad(
    f: Callable[..., Any],
    has_aux: bool = False,
    wrt: Filter = nnx.Param,
    *,
    argnums: Argnums = 0,
    update_state: bool = True,
) -> Callable[..., Any]:
    """A function that gives `f(model, *args)` and its gradient, a `Tangent`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> loss, tangent = ls.value_and_grad(lambda model, x: model(x).sum())(model, jnp.zeros(2))
    >>> float(loss), tangent["bias"].tolist()
    (0.0, [1.0])

    Complex gradients are conjugated, so that minus the tangent descends.

    Args:
        f: A function of `(model, *args, **kwargs)` that gives a real scalar or an `ls.Mean`.
        has_aux: Whether `f` gives `(loss, aux)`.
        wrt: An NNX filter for the Variables that count as parameters.
        argnums: The position of the argument to differentiate, or a tuple of positions for a tuple of
            gradients. An argument may be any pytree of modules and arrays. Its gradient has a Tangent in
            place of each module.
        update_state: Whether to keep what `f` does to state, such as running statistics and random streams.

    Returns:
        A function of `f`'s arguments that gives `(loss, tangent)`, or `((loss, aux), tangent)`.

    Raises:
        BadTypeError: From the function, if the loss is not a real scalar.
    """

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = _positions(argnums, len(args))
        chosen = _Differentiated(args, positions, wrt, is_inexact)
        for position in positions:
            if not chosen.has_any(position):
                raise BadTypeError(
                    f"argument {position} must be an NNX module, or hold modules or floats; got "
                    f"{describe(args[position])}."
                )
        call = PureCall(f, chosen.models, (chosen.fixed, kwargs), update_state)

        def evaluate(arguments: Any, free: PyTree) -> tuple[Any, Any]:
            fixed, kwargs = arguments
            loss, aux = _loss_and_aux(f(*chosen.rebuilt(fixed, free), **kwargs), has_aux)
            return scalar_of(loss, "To return more than the loss, pass has_aux=True."), aux

        def apply(run: Callable[..., Any], primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
            loss, pullback, aux = jax.vjp(run, *primals, has_aux=True)
            return loss, *call.pull(pullback, jnp.ones_like(loss), conjugate=True), aux

        loss, tangents, free, aux = call.transform(apply, evaluate, chosen.free)
        found = chosen.gradients(tangents, jax.tree.map(conjugated, free))
        if not isinstance(argnums, Iterable):
            gradients = found[positions[0]]
        else:
            gradients = tuple(found[position] for position in positions)
        if has_aux:
            return (loss, aux), gradients
        return loss, gradients

    return gradient


def _positions(argnums: Argnums, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if not all(isinstance(number, int) and -count <= number < count for number in numbers):
        raise BadValueError(f"argnums is {argnums}, but the function was given {count} positional arguments.")
    positions = [number % count for number in numbers]
    if not positions or len(set(positions)) < len(positions):
        raise BadValueError(f"argnums must name each of some arguments once, got {argnums}.")
    return positions


@overload
def grad(
    f: Callable[Arguments, Any],
    has_aux: Literal[False] = False,
    wrt: Filter = nnx.Param,
    *,
    update_state: bool = True,
) -> Callable[Arguments, Tangent]: ...
@overload
def grad(
    f: Callable[Arguments, tuple[Any, Aux]],
    has_aux: Literal[True],
    wrt: Filter = nnx.Param,
    *,
    update_state: bool = True,
) -> Callable[Arguments, tuple[Tangent, Aux]]: ...
@overload
def grad(
    f: Callable[Arguments, Any],
    has_aux: bool = False,
    wrt: Filter = nnx.Param,
    *,
    argnums: Argnums = 0,
    update_state: bool = True,
) -> Callable[Arguments, Any]: ...


def grad(
    f: Callable[..., Any],
    has_aux: bool = False,
    wrt: Filter = nnx.Param,
    *,
    argnums: Argnums = 0,
    update_state: bool = True,
) -> Callable[..., Any]:
    """Like `value_and_grad`, but gives only the `Tangent`, or `(tangent, aux)` with `has_aux`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> ls.grad(lambda model: model(jnp.ones(2)).sum())(model)["kernel"].tolist()
    [[1.0], [1.0]]

    Args:
        f: A function of `(model, *args, **kwargs)` that gives a real scalar or an `ls.Mean`.
        has_aux: Whether `f` gives `(loss, aux)`.
        wrt: An NNX filter for the Variables that count as parameters.
        argnums: As for `value_and_grad`.
        update_state: Whether to keep what `f` does to state, such as running statistics and random streams.

    Raises:
        BadTypeError: From the function, if the loss is not a real scalar.
    """
    both = value_and_grad(f, has_aux, wrt, argnums=argnums, update_state=update_state)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, tangent = both(*args, **kwargs)
        if has_aux:
            _, aux = value
            return tangent, aux
        return tangent

    return gradient


def vjp(
    f: Callable[..., Result],
    model: nnx.Module,
    *args: Any,
    wrt: Filter = nnx.Param,
    update_state: bool = True,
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
        *args: The other arguments. Each module in them gets a Tangent. What is neither a module nor an
            array, such as a string, has the cotangent None.
        wrt: An NNX filter for the Variables that count as parameters.
        update_state: Whether to keep what `f` does to state, such as running statistics and random streams.

    Returns:
        The value, and a function from its cotangent to `(tangent, *cotangents)`.
    """
    arguments = model, *args
    positions = [position for position, argument in enumerate(arguments) if _is_differentiable(argument)]
    chosen = _Differentiated(arguments, positions, wrt, lambda leaf: is_array_type(type(leaf)))
    call = PureCall(f, chosen.models, chosen.fixed, update_state)

    def evaluate(fixed: list[Any], free: PyTree) -> tuple[PyTree, None]:
        return f(*chosen.rebuilt(fixed, free)), None

    def apply(run: Callable[..., Any], primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
        return jax.vjp(run, *primals, has_aux=True)

    value, pullback, _ = call.transform(apply, evaluate, chosen.free)

    def pull(cotangent: PyTree) -> tuple[Any, ...]:
        cotangent = jax.tree.map(_like, cotangent, value)
        found = chosen.gradients(*call.pull(pullback, cotangent, conjugate=False))
        return tuple(map(found.get, range(len(arguments))))

    return value, pull


def _is_differentiable(argument: Any) -> bool:
    leaves = jax.tree.leaves(argument, is_leaf=is_node)
    if any(isinstance(leaf, nnx.Pytree) for leaf in leaves):
        return True
    return all(is_array_type(type(leaf)) for leaf in leaves)


def _like(direction: jax.typing.ArrayLike, value: jax.Array) -> jax.typing.ArrayLike:
    """`direction` in the dtype of `value`, as JAX demands. That of an integer has a dtype of its own."""
    if jnp.issubdtype(value.dtype, jnp.inexact):
        return jnp.asarray(direction, value.dtype)
    return direction


def jvp(
    f: Callable[..., Result],
    model: nnx.Module,
    tangent: Mapping[str, Any],
    *args: Any,
    update_state: bool = True,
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
        update_state: Whether to keep what `f` does to state, such as running statistics and random streams.

    Raises:
        StructureError: If the tangent's paths or shapes are not the model's.
    """
    found = covered_by(tangent, model)
    call = PureCall(f, [(model, found)], (model, *args), update_state)
    arrays, _ = align(tangent, model, found)
    along = call.packed(arrays)

    def evaluate(arguments: tuple[Any, ...]) -> tuple[PyTree, None]:
        return f(*arguments), None

    def apply(run: Callable[..., Any], primals: tuple[PyTree, ...]) -> tuple[Any, ...]:
        (packs,) = primals
        directions = list(map(_like, along, packs))
        return jax.jvp(run, primals, (directions,), has_aux=True)

    value, derivative, _ = call.transform(apply, evaluate, is_forward=True)
    return value, derivative


class _Differentiated:
    """Takes apart the arguments at `positions`, which are differentiated, and puts them together again.

    Their modules go into `models`. Their other leaves that pass `is_free` go into `free`, and are primals
    beside the parameters.
    """

    def __init__(
        self, args: Sequence[Any], positions: Iterable[int], wrt: Filter, is_free: Callable[[Any], bool]
    ):
        self._structures = {}
        self._module_places: list[LeafIndex] = []
        self.models: list[tuple[nnx.Module, Parameters]] = []
        self.free: dict[LeafIndex, jax.Array] = {}
        # All else: the other arguments whole, and for each of these a list of its leaves, with None if free.
        self.fixed = list(args)
        for position in positions:
            leaves, self._structures[position] = jax.tree.flatten(args[position], is_leaf=is_node)
            for number, leaf in enumerate(leaves):
                if isinstance(leaf, nnx.Pytree):
                    self._module_places.append((position, number))
                    self.models.append((leaf, Parameters(leaf, wrt)))  # type: ignore[arg-type]
                elif is_free(leaf):
                    self.free[position, number] = leaf
                    leaves[number] = None
            self.fixed[position] = leaves

    def has_any(self, position: int) -> bool:
        """Whether there is something to differentiate in an argument."""
        return any(place[0] == position for place in (*self._module_places, *self.free))

    def rebuilt(self, fixed: Sequence[Any], free: Mapping[LeafIndex, jax.Array]) -> list[Any]:
        """The arguments, from a transform's own versions of `fixed` and `free`."""
        args = list(fixed)
        for position, structure in self._structures.items():
            leaves = [free.get((position, number), leaf) for number, leaf in enumerate(fixed[position])]
            args[position] = jax.tree.unflatten(structure, leaves)
        return args

    def gradients(
        self, tangents: Sequence[Tangent], free: Mapping[LeafIndex, jax.Array]
    ) -> dict[int, PyTree]:
        """By position, each argument with gradients for its modules and free arrays, and None elsewhere."""
        found = dict(zip(self._module_places, tangents, strict=True)) | dict(free)
        gradients = {}
        for position, structure in self._structures.items():
            leaves = [found.get((position, number)) for number in range(len(self.fixed[position]))]
            gradients[position] = jax.tree.unflatten(structure, leaves)
        return gradients
