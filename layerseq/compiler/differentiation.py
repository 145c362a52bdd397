"""`Differentiation`: a call on modules, as a pure function that JAX can differentiate.

The Variables are differentiated in a copy, with all that leads to them from the arguments. So a function that
closes over a model sees constants, as it would under `jax.grad`. All other state in reach is the real one.

In a trace of ours the call is rolled before it is differentiated, so that the backward pass is made of scans
too. Rolled afterwards, the gradient took five times the memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import jax
from flax import nnx

from layerseq.arrays import Leaf, PyTree
from layerseq.compiler.graph import uncopyable
from layerseq.compiler.graph.encoder import Mode
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import Lending, Loan
from layerseq.compiler.graph.specs import Branch
from layerseq.compiler.packs.layout import Layout
from layerseq.compiler.rolling import flow, replay, scope
from layerseq.compiler.rolling.planner import Planner
from layerseq.errors import UsageError
from layerseq.generators import is_generator
from layerseq.upstream import traces

Result = TypeVar("Result")
# A function of pytrees of arrays that gives a value to differentiate, and a list of other arrays.
Pure = Callable[..., tuple[Any, list[jax.Array]]]
# One of JAX's transforms, given a pure function and its primals. Its last result is that list of arrays.
Transform = Callable[[Pure, tuple[PyTree, ...]], tuple[Any, ...]]


class Differentiation:
    """A call of `function` on `arguments`, as a function of some Variables in them, which have `values`."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: object,
        variables: Sequence[nnx.Variable[jax.Array]],
        values: Sequence[jax.Array],
    ):
        self.layout = Layout.of(values)  # The pure function takes one array for each of its groups.
        self._graph = graph = _graph_of(function, arguments)
        self._variables = variables
        self._values = values
        self._numbers = [graph.numbers[id(variable)] for variable in variables]
        self._given, self._closed_over = cast(Branch, graph.root).children
        self._copied = graph.leading_to(self._numbers, [self._given])
        self._is_rolled = True
        # For each array that the last run let out, whether it is state, and no part of the result.
        self._is_state: list[bool] = []

    def call(self, evaluate: Callable[[Any], Result]) -> Result:
        """`evaluate` of a copy of the arguments that has the values. Nothing is changed."""
        loan = Loan(self._graph, self._leaves_with(self._values), self._copied)
        return loan.run(lambda: evaluate(loan.root[0]))

    def transform(
        self,
        apply: Transform,
        evaluate: Callable[..., tuple[PyTree, Any]],
        *more: PyTree,
        update_state: bool,
        is_forward: bool = False,
    ) -> tuple[Any, ...]:
        """The results of `apply`, with the second result of `evaluate` as the last.

        `evaluate(arguments, *more)` gives a value to differentiate and a second result. The primals are the
        packed values, and then `more`. With `update_state`, what it does to other state is written back.
        """
        lending = Lending(self._graph, self._copied)

        def run(packs: list[jax.Array], *more: PyTree) -> tuple[PyTree, list[jax.Array]]:
            returned = []

            def borrow(loan: Loan) -> tuple[PyTree, Any]:
                arguments, function = loan.root
                call = functools.partial(self._guarded, lambda: evaluate(arguments, *more))
                if update_state:
                    value, result = call()
                else:  # An inner loan undoes the changes before the outer one sees them.
                    value, result = Loan(_graph_of(function, arguments)).run(call)
                returned.append(result)
                return value, result

            value, arrays = lending.run(borrow, self._leaves_with(self.layout.unpack(packs)))
            # Only flags are kept: the arrays are tracers, which must end with their trace.
            in_result = set(map(id, Graph(returned.pop(), Mode.TREE, skip_data=True).leaves))
            self._is_state = [id(array) not in in_result for array in arrays]
            return value, arrays

        primals = (self.layout.pack(self._values), *more)
        *results, arrays = self._rolled(apply, run, primals, is_forward)
        return *results, lending.finish(arrays)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """The block in which a pullback from `transform` is called."""
        # That of an unrolled function is left for the outer trace to roll.
        marking = scope.finished("backward") if self._is_rolled else contextlib.nullcontext()
        with scope.suspecting_the_roller(), marking:
            yield

    def _guarded(self, call: Callable[[], Result]) -> Result:
        return uncopyable.refused(self._graph, self._numbers, [self._given], [self._closed_over], call)

    def _leaves_with(self, values: Sequence[jax.Array]) -> list[Leaf]:
        return self._graph.leaves_with(zip(self._variables, values, strict=True))

    def _rolled(
        self, apply: Transform, function: Pure, primals: tuple[PyTree, ...], is_forward: bool
    ) -> tuple[Any, ...]:
        """`apply(function, primals)`. In a trace that will be rolled, `function` is rolled first."""
        outer = scope.current()
        if outer is None or not outer.rolls:
            return apply(function, primals)
        # A transform between the two traces may differentiate too.
        inner = outer._replace(order=outer.order + (1 if scope.is_direct() else 2))

        def traced(*primals: PyTree) -> Any:
            return scope.within(inner, lambda: function(*primals))

        def rolled(*primals: PyTree) -> Any:
            return jax.tree.unflatten(jax.tree.structure(shape), replay.run(plan, jax.tree.leaves(primals)))

        fingerprints = self._graph.fingerprints()
        jaxpr, shape = jax.make_jaxpr(traced, return_shape=True)(*primals)
        if inner.order > 1:
            seeds = flow.for_any(jaxpr, self._is_state)._replace(by_inputs=True)
        elif is_forward:
            seeds = flow.for_forward(jaxpr)
        else:
            seeds = flow.for_reverse(jaxpr, len(jax.tree.leaves(shape[0])))
        planner = Planner(inner)
        with scope.suspecting_the_roller():
            plan = planner.plan(jaxpr, seeds)
        if planner.tokens.has_open_rule:  # Such a rule must run as its function is called, and not later.
            self._start_over(fingerprints)
            with traces.fresh_caches():  # JAX has kept what the rules gave when they ran late.
                return apply(function, primals)
        with scope.suspecting_the_roller(), scope.finished("derivative"):
            return apply(rolled, primals)

    def _start_over(self, fingerprints: Sequence[object]) -> None:
        """Undoes what the first run did in Python, before the function is differentiated unrolled."""
        graph = self._graph
        graph.undo_outside()
        for number in graph.moved_since(fingerprints):
            if not is_generator(graph.nodes[number]):  # The runtime refuses draws.
                raise UsageError(
                    "the function has a derivative rule that reads a variable, so it must be traced twice, "
                    f"but it advances or writes to {graph.place_of(number)}, which cannot be undone. "
                    "Do that outside the function, or bind the rule's variables as defaults, as in "
                    "lambda g, scale=scale: ..."
                )
        self._is_rolled = False


def _graph_of(function: Callable[..., Any], arguments: object) -> Graph:
    """All that the call can reach. What the function is given comes apart from what it closes over."""
    return Graph((arguments, function), Mode.TREE, skip_data=True, arguments=1)
