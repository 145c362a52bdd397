"""The example call that `ls.units` was given. An edit traces it again, to check the model at the new width.

Other arrays and attributes can stand in for the model's own during a trace, so the model never changes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, Shape
from layerseq.compiler import Graph, Loan
from layerseq.inspection.taps import Tapped
from layerseq.paths import Keywords, Private
from layerseq.resizing.equations import LayerMark, Steps
from layerseq.upstream.traces import fresh_caches

Attributes = Sequence[tuple[nnx.Pytree, Mapping[str, object]]]


class StandIns(NamedTuple):
    """Arrays, by their indices in `Graph.leaves`, and attributes that replace the model's own in a trace."""

    leaves: Mapping[int, Leaf]
    attributes: Attributes


AS_IT_IS = StandIns({}, ())


class TracedCall(NamedTuple):
    """The steps of a call. Its first values are the leaves of the graph."""

    steps: Steps
    inputs: range
    outputs: list[int]
    written: dict[int, int]  # the new value of each leaf that the call replaces


class _Log(Private):
    """The paths of the layers that a call has entered, and of those that raised, innermost first."""

    def __init__(self) -> None:
        self.called: dict[str, Shape] = {}
        self.failed: list[str] = []


class Example:
    """A call of a model. It keeps only the types of the arrays among its arguments."""

    def __init__(
        self,
        model: nnx.Module,
        call: Callable[..., Any] | None,
        inputs: tuple[Any, ...],
        kwargs: Keywords,
        outputs_may_change: bool,
    ):
        self.model = model
        self.outputs_may_change = outputs_may_change
        self._call = call
        items, self._tree = jax.tree.flatten((inputs, kwargs), is_leaf=paths.is_node)
        self._types = {
            position: _type_in_jax(item)
            for position, item in enumerate(items)
            if isinstance(item, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        }
        self._others = {position: item for position, item in enumerate(items) if position not in self._types}

    def graph(self) -> Graph:
        """All that the call can reach."""
        return Graph((self.model, self._call, tuple(self._others.values())), skip_data=True)

    def trace(self, graph: Graph, stand_ins: StandIns = AS_IT_IS) -> TracedCall:
        """The steps of the call."""
        return self._trace(graph, stand_ins, functools.partial(self._run, self.model))

    def describe(self, graph: Graph, number: int, stand_ins: StandIns = AS_IT_IS) -> str:
        """A step's operation and layer. It traces again, so that only an error pays for marking layers."""
        steps = self._trace(graph, stand_ins, functools.partial(self._run_marked, _Log())).steps.steps
        step = steps[min(number, len(steps) - 1)]
        name = step.name
        if name in ("row", "rows"):
            name = "scan"
        return f"'{name}' in {self._layer(step.layer)}"

    def failing_layer(self, graph: Graph, stand_ins: StandIns) -> str:
        """The innermost layer in which the call raises."""
        log = _Log()
        try:
            self._trace(graph, stand_ins, functools.partial(self._run_marked, log))
        except Exception:  # The user's code may raise anything. The caller has the same error already.
            log.failed.append("")
        return self._layer(next(iter(log.failed), ""))

    def called_layers(self, graph: Graph, stand_ins: StandIns = AS_IT_IS) -> dict[str, Shape]:
        """The path of each layer that the call runs, with the shape of its first argument if that has one."""
        log = _Log()
        self._trace(graph, stand_ins, functools.partial(self._run_marked, log))
        return log.called

    def _layer(self, path: str) -> str:
        for visit in paths.visits(self.model):
            if path and paths.join(visit.parts) == path:
                return f"layer '{path}' ({paths.name_of(visit.value)})"
        return f"the model's own code ({paths.name_of(self.model)})"

    def _run(self, model: Any, /, *inputs: Any, **kwargs: Any) -> PyTree:
        if self._call is None:
            return model(*inputs, **kwargs)
        return self._call(model, *inputs, **kwargs)

    def _run_marked(self, log: _Log, /, *inputs: Any, **kwargs: Any) -> PyTree:
        """Runs the call with a named scope around each layer, so that a step tells which layer it is in."""

        def hook(path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> PyTree:
            log.called[path] = getattr(next(iter(args), None), "shape", ())
            try:
                with jax.named_scope(LayerMark(path)):
                    return call(*args, **kwargs)
            except Exception:  # Notes the layer, whatever it raised, and raises again.
                log.failed.append(path)
                raise

        hooks = {}
        for visit in paths.visits(self.model):
            is_listed = visit.above is not None and isinstance(visit.above.value, paths.Container)
            is_layer = isinstance(visit.value, nnx.Module) or (is_listed and not paths.is_node(visit.value))
            if visit.parts and is_layer and callable(visit.value):
                path = paths.join(visit.parts)
                hooks[f"model/{path}"] = functools.partial(hook, path)
        return Tapped(_Caller(self.model, self._run), hooks)(*inputs, **kwargs)

    def _trace(self, graph: Graph, stand_ins: StandIns, run: Callable[..., PyTree]) -> TracedCall:
        targets: list[int] = []

        def lent(leaves: list[Leaf], arrays: dict[int, jax.Array]) -> list[Leaf]:
            items = self._others | arrays
            inputs, kwargs = jax.tree.unflatten(self._tree, [items[position] for position in sorted(items)])

            def call() -> tuple[PyTree, dict[int, Leaf]]:
                for module, attributes in stand_ins.attributes:
                    vars(module).update(attributes)
                result = run(*inputs, **kwargs)
                return result, {index: graph.current_leaf(index) for index in graph.variables}

            result, now = Loan(graph, leaves).run(call)
            for index, leaf in now.items():
                if leaf is not leaves[index] and isinstance(leaf, jax.Array):
                    targets.append(index)
            outputs = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
            return [now[index] for index in targets] + outputs

        leaves = [stand_ins.leaves.get(index, leaf) for index, leaf in enumerate(graph.leaves)]
        with graph.leaving_nothing(), fresh_caches():
            steps = Steps(jax.make_jaxpr(lent)(leaves, self._types))
        inputs = range(len(leaves), len(leaves) + len(self._types))
        written = dict(zip(targets, steps.results, strict=False))
        return TracedCall(steps, inputs, steps.results[len(targets) :], written)


def _type_in_jax(array: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)  # It may be a key.
    return jax.ShapeDtypeStruct(array.shape, dtype)


class _Caller(nnx.Module):
    """Lets `Tapped` call a function of the model."""

    def __init__(self, model: nnx.Module, run: Callable[..., PyTree]):
        self.model = model
        self.run = run

    def __call__(self, /, *inputs: Any, **kwargs: Any) -> PyTree:
        return self.run(self.model, *inputs, **kwargs)
