"""A call on models, as a pure function of their parameters.

JAX differentiates pure functions of arrays, and a model is a mutable object. The compiler's `Differentiation`
bridges that. This file adds what it does not know: frozen parameters, and gradients as `Tangent`s.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import Array, PyTree
from layerseq.autodiff.closures import variables_reached
from layerseq.autodiff.parameters import zeros_for
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent, TangentOrigin, Used
from layerseq.autodiff.usage import used_outputs
from layerseq.compiler import Differentiation, unstack
from layerseq.upstream import jaxprs


class PureCall:
    """A call of `function`, as a pure function of the unfrozen parameters of some models among its arguments.

    With `update_state`, what the call does to other state is written back.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        models: Sequence[tuple[nnx.Module, Parameters]],
        arguments: Any,
        update_state: bool,
    ):
        self._function = function
        self._models = models
        self._origins = [TangentOrigin.of(model, found) for model, found in models]
        self._update_state = update_state
        self._values = [found.values() for _, found in models]
        # By the id of each Variable, so that one which several models share is differentiated once.
        active: dict[int, tuple[nnx.Variable[jax.Array], jax.Array]] = {}
        for (_, found), values in zip(models, self._values, strict=True):
            for variable, value in zip(found.variables, values, strict=True):
                if not is_frozen(variable):
                    active.setdefault(id(variable), (variable, value))
        self._active = list(active)
        variables = [variable for variable, _ in active.values()]
        self._call = Differentiation(function, arguments, variables, [value for _, value in active.values()])
        self._layout = self._call.layout

    def packed(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """The function's input for one array per parameter of its only model."""
        ((_, found),) = self._models
        by_id = dict(zip(map(id, found.variables), values, strict=True))
        return self._layout.pack([by_id[identity] for identity in self._active])

    def transform(
        self,
        apply: Callable[[Callable[..., Any], tuple[PyTree, ...]], tuple[Any, ...]],
        evaluate: Callable[..., tuple[PyTree, Any]],
        *more: PyTree,
        is_forward: bool = False,
    ) -> tuple[Any, ...]:
        """Runs one of JAX's transforms on the call, and gives that transform's results.

        `evaluate(arguments, *more)` gives `(value, aux)`. `apply(run, primals)` transforms `run`, the pure
        form of `evaluate`, as `jax.vjp(run, *primals, has_aux=True)` does. Its last result must be the aux of
        `run`, which carries the changed state too. In what is returned, `evaluate`'s own aux has that place.
        """
        return self._call.transform(
            apply, evaluate, *more, update_state=self._update_state, is_forward=is_forward
        )

    def pull(self, pullback: Callable[..., Any], cotangent: PyTree, conjugate: bool) -> tuple[Any, ...]:
        """Runs a pullback. Gives a list with each model's Tangent, then the cotangents of further primals."""
        inputs = jax.tree.leaves(cotangent)
        row_counts = [None if len(group) == 1 else len(group) for group in self._layout.groups]
        with self._call.backward_pass():
            # It is traced first, because its jaxpr tells what is unused. For a name, JAX would take the
            # pullback's repr, which prints all of its arrays.
            jaxpr, shape = jax.make_jaxpr(lambda given: pullback(given), return_shape=True)(cotangent)
            outputs = jaxprs.evaluate(jaxpr, inputs)
            used = used_outputs(jaxpr, inputs, row_counts)
        packs, *rest = jax.tree.unflatten(jax.tree.structure(shape), outputs)
        if conjugate:
            packs = [conjugated(pack) for pack in packs]
        flags = self._layout.unpack(list(map(_or_nonzero, used, packs)), _split_flags)
        return self._tangents(self._layout.unpack(packs), flags), *rest

    def _tangents(self, gradients: list[jax.Array], flags: list[Used]) -> list[Tangent]:
        """Each model's Tangent, with these entries for the active parameters, and zeros for the frozen."""
        entries = dict(zip(self._active, zip(gradients, flags, strict=True), strict=True))
        closed_over: frozenset[int] = frozenset()
        if all(flag is False for flag in flags):
            closed_over = variables_reached(self._function)
        tangents = []
        for (_, found), values, origin in zip(self._models, self._values, self._origins, strict=True):
            own = [entries.get(id(variable)) for variable in found.variables]
            frozen = [value for value, entry in zip(values, own, strict=True) if entry is None]
            zeros = iter(zeros_for(frozen))
            filled = [entry or (next(zeros), False) for entry in own]
            arrays = [array for array, _ in filled]
            used = [flag for _, flag in filled]
            tangent = Tangent(found.structure, arrays, used, origin)
            tangent._closed_over = closed_over
            tangents.append(tangent)
        return tangents


def call_with(
    values: Mapping[str, jax.Array], found: Parameters, f: Callable[..., Any], model: nnx.Module, *args: Any
) -> Any:
    """`f(model, *args)` for a copy of the model with other values of its parameters. Nothing is changed."""
    arrays = found.values()
    for index, path in enumerate(found.structure.paths):
        if path in values:
            arrays[index] = values[path].astype(arrays[index].dtype)
    call = Differentiation(f, (model, *args), found.variables, arrays)
    return call.call(lambda arguments: f(*arguments))


def conjugated(array: jax.Array) -> jax.Array:
    """The conjugate of a complex array; a real one as it is."""
    if jnp.iscomplexobj(array):
        return jnp.conj(array)
    return array


def _or_nonzero(flags: Used, gradient: jax.Array) -> Used:
    """Counts any nonzero gradient as used: a custom rule may give one that no chosen branch reaches."""
    if not isinstance(flags, jax.Array):
        return flags
    axes_of_a_row = tuple(range(flags.ndim, gradient.ndim))
    return flags | jnp.any(jnp.abs(gradient) > 0, axes_of_a_row)


def _split_flags(flags: Array) -> list[Any]:
    if isinstance(flags, np.ndarray):
        return flags.tolist()
    return unstack(flags)
