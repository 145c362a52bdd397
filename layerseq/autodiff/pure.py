"""`PureCall`: a call on models, as a pure function of their parameters."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq.arrays import Array, Leaf, PyTree
from layerseq.autodiff.closures import variables_reached
from layerseq.autodiff.parameters import zeros_for
from layerseq.autodiff.structure import Parameters, is_frozen
from layerseq.autodiff.tangent import Tangent, TangentOrigin, Used
from layerseq.autodiff.usage import used_outputs
from layerseq.compiler.graph import uncopyable
from layerseq.compiler.graph.difference import place_of
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.kinds import is_generator
from layerseq.compiler.graph.lending import Lending, lend_and_discard
from layerseq.compiler.graph.loan import Loan
from layerseq.compiler.graph.specs import Branch, Spec
from layerseq.compiler.packs import rows
from layerseq.compiler.packs.layout import Layout
from layerseq.compiler.rolling import scope
from layerseq.compiler.rolling.derivatives import Differentiable, differentiated
from layerseq.errors import UsageError
from layerseq.upstream import jaxprs


class PureCall:
    """A call of `function`, as a pure function of the unfrozen parameters of some models among its arguments.

    Those are differentiated in a copy, so that a function which closes over a model sees constants. All
    other state in reach is the real one. With `update_state`, what the call does to it is written back.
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
        self._graph = _graph_of(function, arguments)
        self._values = [found.values() for _, found in models]
        # By the id of each Variable, so that one which several models share is differentiated once.
        self._active: dict[int, jax.Array] = {}
        for (_, found), values in zip(models, self._values, strict=True):
            for variable, value in zip(found.variables, values, strict=True):
                if not is_frozen(variable):
                    self._active.setdefault(id(variable), value)
        self._layout = Layout.of(list(self._active.values()))
        self._numbers = [self._graph.numbers[identity] for identity in self._active]
        self._copied = _nodes_to_copy(self._graph, self._numbers)
        self._is_rolled = True
        # Only in a trace that will be rolled may the function have to run twice.
        self._stamps = self._graph.stamps() if scope.current() else ()
        self._is_state: list[bool] = []

    def packed(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        """The function's input for one array per parameter of its only model."""
        ((_, found),) = self._models
        by_id = dict(zip(map(id, found.variables), values, strict=True))
        return self._layout.pack([by_id[identity] for identity in self._active])

    def transform(
        self,
        apply: Callable[[Differentiable, tuple[PyTree, ...]], tuple[Any, ...]],
        evaluate: Callable[..., tuple[PyTree, Any]],
        *more: PyTree,
        is_forward: bool = False,
    ) -> tuple[Any, ...]:
        """`apply(run, primals)`, whose last result is `run`'s second, with that replaced by `evaluate`'s own.

        `evaluate(arguments, *more)` gives a value to differentiate and a second result.
        """
        lending = Lending(self._graph, self._copied)

        def run(packs: list[jax.Array], *more: PyTree) -> tuple[PyTree, list[jax.Array]]:
            leaves = _leaves_with(self._graph, self._numbers, self._layout.unpack(packs))
            returned = []

            def borrow(loan: Loan) -> tuple[PyTree, Any]:
                arguments, function = loan.root
                with contextlib.ExitStack() as stack:
                    if not self._update_state:
                        # An inner loan undoes the changes before the outer one can see them.
                        stack.enter_context(Loan(_graph_of(function, arguments)))
                    given, closed_over = _given_and_function(self._graph)
                    stack.enter_context(uncopyable.refused(self._graph, self._numbers, given, closed_over))
                    value, result = evaluate(arguments, *more)
                returned.append(result)
                return value, result

            value, arrays = lending.run(borrow, leaves)
            # Only flags are kept: the arrays are tracers, which must end with their trace.
            in_result = set(map(id, Graph(returned.pop(), Mode.TREE, skip_data=True).leaves))
            self._is_state = [id(array) not in in_result for array in arrays]
            return value, arrays

        primals = (self._layout.pack(list(self._active.values())), *more)
        *results, arrays = differentiated(apply, run, primals, is_forward, self)
        return *results, lending.finish(arrays)

    def is_state(self) -> list[bool]:
        """For each array that the last run let out, whether it is no part of its second result."""
        return self._is_state

    def start_over(self) -> None:
        """Undoes what the last run did in Python, before the function is differentiated unrolled."""
        self._graph.undo_outside()
        for number, before, now in zip(self._graph.stamped, self._stamps, self._graph.stamps(), strict=True):
            if now != before and not is_generator(self._graph.nodes[number]):  # The runtime checks those.
                raise UsageError(
                    "the function has a derivative rule that reads a variable, so it must be traced twice, "
                    f"but it advances or writes to {place_of(self._graph, number)}, which cannot be undone. "
                    "Do that outside the function, or bind the rule's variables as defaults, as in "
                    "lambda g, scale=scale: ..."
                )
        self._is_rolled = False

    def pull(self, pullback: Callable[..., Any], cotangent: PyTree, conjugate: bool) -> tuple[Any, ...]:
        """The list of Tangents, and the cotangents of any further primals."""
        # The backward pass is traced first, because its jaxpr tells what is unused.
        with scope.suspecting_the_roller():
            jaxpr, shape = jax.make_jaxpr(pullback, return_shape=True)(cotangent)
        inputs = jax.tree.leaves(cotangent)
        row_counts = [None if len(group) == 1 else len(group) for group in self._layout.groups]
        # The backward pass of an unrolled function is left for the outer trace to roll.
        with scope.finished("backward") if self._is_rolled else contextlib.nullcontext():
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
    graph = _graph_of(f, (model, args))
    numbers = [graph.numbers[id(variable)] for variable in found.variables]
    arrays = found.values()
    for index, path in enumerate(found.structure.paths):
        if path in values:
            arrays[index] = values[path].astype(arrays[index].dtype)

    def call(loan: Loan) -> Any:
        (copy, arguments), _ = loan.root
        return f(copy, *arguments)

    return lend_and_discard(graph, call, _leaves_with(graph, numbers, arrays), _nodes_to_copy(graph, numbers))


def _graph_of(function: Callable[..., Any], arguments: Any) -> Graph:
    """All that the call can reach. What the function is given comes apart from what it closes over."""
    return Graph((arguments, function), Mode.TREE, skip_data=True, arguments=1)


def _nodes_to_copy(graph: Graph, variables: list[int]) -> set[int]:
    """The nodes on the way from the arguments to the Variables with these numbers."""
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


def conjugated(array: jax.Array) -> jax.Array:
    """The conjugate of a complex array; a real one as it is."""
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
