"""`grad`, `value_and_grad`, `vjp` and `jvp` with respect to a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.autodiff.parameters import align, covered_by
from layerseq.autodiff.structure import Parameters
from layerseq.autodiff.tangent import Origin, Tangent
from layerseq.autodiff.usage import used_outputs
from layerseq.errors import BadTypeError
from layerseq.graph.encoder import Mode, is_array_type, is_node
from layerseq.graph.graph import Graph
from layerseq.graph.tracing import describe
from layerseq.packing import rows
from layerseq.packing.rows import Layout, Parcel, map_rows


class _Call:
    """A call on a model, as a pure function of its unfrozen parameters."""

    def __init__(self, model: Any, found: Parameters, arguments: Any):
        self.found, self.values, self.origin = found, found.values(), Origin.of(model, found)
        self.graph = Graph((model, arguments), Mode.CARRY)
        self.active = [index for index, frozen in enumerate(found.frozen()) if not frozen]
        self.layout = Layout.of([self.values[index] for index in self.active])

    def packed(self, values: Sequence[Any]) -> list[Any]:
        """The function's input for one array per parameter."""
        return self.layout.pack([values[index] for index in self.active])

    def run(self, arrays: list[Any], function: Callable[..., tuple[Any, Any]]) -> tuple[Any, Parcel]:
        """Calls `function(model, arguments)` on a copy. Its second result travels with the changes."""
        starts = dict(zip(map(id, self.graph.nodes), self.graph.starts, strict=False))
        leaves = list(self.graph.leaves)
        for index, value in zip(self.active, self.layout.unpack(arrays), strict=True):
            leaves[starts[id(self.found.variables[index])]] = value
        copy = self.graph.blueprint.build(leaves)
        value, aux = function(*copy.root)
        changes, new = copy.changes(aux)
        return value, Parcel(new, changes)

    def finish(self, parcel: Parcel) -> Any:
        """Writes the call's changes to the model, and returns its second result."""
        return self.graph.apply(parcel.note, parcel.open())

    def pull(self, pullback: Callable[..., Any], cotangent: Any, conjugate: bool) -> tuple[Any, ...]:
        """The Tangent, and the cotangents of any further primals."""
        jaxpr, shape = jax.make_jaxpr(pullback, return_shape=True)(cotangent)
        inputs = jax.tree.leaves(cotangent)
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *inputs)
        packs, *rest = jax.tree.unflatten(jax.tree.structure(shape), outputs)
        if conjugate:
            packs = [jnp.conj(pack) if jnp.iscomplexobj(pack) else pack for pack in packs]
        counts = [None if isinstance(part, int) else len(part) for part in self.layout.parts]
        flags = self.layout.unpack(used_outputs(jaxpr, inputs, counts), _split_flags)
        found = dict(zip(self.active, zip(self.layout.unpack(packs), flags, strict=True), strict=True))
        frozen = [index for index in range(len(self.values)) if index not in found]
        zeros = map_rows(jnp.zeros_like, [self.values[index] for index in frozen])
        found.update((index, (zero, False)) for index, zero in zip(frozen, zeros, strict=True))
        arrays, used = ([found[index][side] for index in range(len(found))] for side in (0, 1))
        return Tangent(self.found.structure, arrays, used, self.origin), *rest


def _split_flags(flags: Any) -> list[Any]:
    return flags.tolist() if isinstance(flags, np.ndarray) else rows.unstack(flags)


def require_scalar(loss: Any, hint: str = "") -> None:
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


def value_and_grad(f: Callable[..., Any], has_aux: bool = False, wrt: Any = nnx.Param) -> Callable[..., Any]:
    """A function that gives `f(model, *args)` and its gradient, a `Tangent`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> loss, tangent = ls.value_and_grad(lambda model, x: model(x).sum())(model, jnp.zeros(2))
    >>> float(loss), tangent["bias"].tolist()
    (0.0, [1.0])

    With `has_aux`, `f` returns `(loss, aux)` and the result is `((loss, aux), tangent)`. State that `f`
    changes, such as running statistics, is written back. Complex gradients are conjugated, so that
    minus the tangent descends.
    """

    def evaluate(model: Any, arguments: Any) -> tuple[Any, Any]:
        result = f(model, *arguments[0], **arguments[1])
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise BadTypeError(f"with has_aux=True the function returns (loss, aux), got {describe(result)}.")
        loss, aux = result if has_aux else (result, None)
        require_scalar(loss, "To return more than the loss, pass has_aux=True.")
        return jnp.asarray(loss), aux

    @functools.wraps(f)
    def differentiated(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Tangent]:
        call = _Call(model, Parameters(model, wrt), (args, kwargs))
        run = functools.partial(call.run, function=evaluate)
        loss, pullback, parcel = jax.vjp(run, call.packed(call.values), has_aux=True)
        (tangent,) = call.pull(pullback, jnp.ones_like(loss), conjugate=True)
        aux = call.finish(parcel)
        return ((loss, aux) if has_aux else loss), tangent

    return differentiated


def grad(f: Callable[..., Any], has_aux: bool = False, wrt: Any = nnx.Param) -> Callable[..., Any]:
    """Like `value_and_grad`, but gives only the `Tangent`, or `(tangent, aux)` with `has_aux`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> ls.grad(lambda model: model(jnp.ones(2)).sum())(model)["kernel"].tolist()
    [[1.0], [1.0]]
    """
    both = value_and_grad(f, has_aux, wrt)

    @functools.wraps(f)
    def differentiated(model: Any, *args: Any, **kwargs: Any) -> Any:
        value, tangent = both(model, *args, **kwargs)
        return (tangent, value[1]) if has_aux else tangent

    return differentiated


def vjp(
    f: Callable[..., Any], model: Any, *args: Any, wrt: Any = nnx.Param
) -> tuple[Any, Callable[..., Any]]:
    """`f(model, *args)` and its pullback, which gives a `Tangent` and a cotangent for each argument.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> y, pullback = ls.vjp(lambda model, x: model(x), model, jnp.ones(2))
    >>> tangent, dx = pullback(jnp.ones(1))
    >>> dx.shape
    (2,)

    An argument that is not made of arrays and floats, such as a string or a module, has the cotangent None.
    """
    free = {index: arg for index, arg in enumerate(args) if _is_differentiable(arg)}
    call = _Call(model, Parameters(model, wrt), [None if i in free else arg for i, arg in enumerate(args)])

    def run(arrays: list[Any], free: dict[int, Any]) -> tuple[Any, Parcel]:
        return call.run(arrays, lambda m, fixed: (f(m, *(free.get(i, a) for i, a in enumerate(fixed))), None))

    value, pullback, parcel = jax.vjp(run, call.packed(call.values), free, has_aux=True)
    call.finish(parcel)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        tangent, cotangents = call.pull(pullback, jax.tree.map(_like, cotangent, value), conjugate=False)
        return tangent, *(cotangents.get(index) for index in range(len(args)))

    return value, pull


def _is_differentiable(argument: Any) -> bool:
    return all(is_array_type(type(leaf)) for leaf in jax.tree.leaves(argument, is_leaf=is_node))


def _like(array: Any, value: Any) -> Any:
    return jnp.asarray(array, value.dtype) if jnp.issubdtype(value.dtype, jnp.inexact) else array


def jvp(f: Callable[..., Any], model: Any, tangent: Mapping[str, Any], *args: Any) -> tuple[Any, Any]:
    """`f(model, *args)` and its derivative along `tangent`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> direction = {"bias": jnp.ones(1), "kernel": jnp.zeros((2, 1))}
    >>> ls.jvp(lambda model, x: model(x), model, direction, jnp.ones(2))[1].tolist()
    [1.0]
    """
    call = _Call(model, covered_by(tangent, model), args)
    primals = call.packed(call.values)
    directions = list(map(_like, call.packed(align(tangent, model, call.found)[0]), primals))
    run = functools.partial(call.run, function=lambda model, args: (f(model, *args), None))
    value, derivative, parcel = jax.jvp(run, (primals,), (directions,), has_aux=True)
    call.finish(parcel)
    return value, derivative
