"""`Switch`: runs one of its branches, chosen by an index that may be traced."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerseq import paths
from layerseq.arrays import Array, Leaf, PyTree, describe
from layerseq.compiler.graph.difference import place_of
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.lending import lend
from layerseq.containers.calls import call_layer
from layerseq.containers.checks import checked
from layerseq.containers.keywords import Consumed, require_takers
from layerseq.containers.layer_list import LayerList
from layerseq.errors import BadIndexError, BadTypeError, StructureError, UsageError
from layerseq.paths import Keywords
from layerseq.upstream import jaxprs
from layerseq.upstream.primitives import gate
from layerseq.upstream.traces import is_tracer


class Switch(LayerList):
    """Runs the branch that `index` names. The others count as unused, so an optimizer skips them.

    >>> ls.Switch(lambda x: x + 1, lambda x: x * 2)(3, index=1)
    6

    `index` is a name or a position from 0, and may be traced: one compilation then serves all
    branches, which must give outputs of one shape and dtype. Out of range, it is an error.

    Args:
        *branches: Layers, one iterable of layers, or one dict of name to layer.
    """

    def __call__(self, x: PyTree, /, *, index: int | str | np.integer | Array, **kwargs: Any) -> PyTree:
        require_takers(self, kwargs)
        kwargs = {**kwargs, Consumed("index"): index}
        if isinstance(index, str):
            return call_layer(self, index, self[self._position(index)], x, kwargs)
        if np.ndim(index) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
            raise BadTypeError(
                f"Switch takes one integer index or a name, got {describe(index)}. "
                "For an index per example, call it under jax.vmap."
            )
        message = f"Switch index {{}} is out of range for {len(self)} branches."
        if len(self) and isinstance(index, jax.Array) and is_tracer(index):
            last = min(len(self) - 1, jnp.iinfo(index.dtype).max)  # A narrow dtype may not hold the length.
            y = self._call_traced(x, index, kwargs)
            is_outside = (index < 0) | (index > last)
            return checked(y, is_outside, BadIndexError, message, index)
        if not len(self) or not 0 <= int(index) < len(self):
            raise BadIndexError(message.format(index))
        position = int(index)
        return call_layer(self, paths.labels_of(self)[position], self[position], x, kwargs)

    def _empty(self) -> "Switch":
        return Switch()

    def _call_traced(self, x: PyTree, index: jax.Array, kwargs: Keywords) -> PyTree:
        graph = Graph((list(self), x, kwargs), skip_data=True)
        branches = [_Branch(self, graph, position, x, kwargs) for position in range(len(self))]
        _require_like_outputs(branches)
        # Every branch gives back all the state that any of them changes.
        targets = sorted({target for branch in branches for target in branch.targets})

        def run(branch: _Branch, chosen: list[jax.Array]) -> tuple[list[jax.Array], list[Leaf]]:
            leaves = jaxprs.evaluate(branch.jaxpr, [])
            # The gate tells the unused analysis whether a gradient passes through this branch.
            is_chosen = chosen[branch.position]
            outputs = [gate(jnp.asarray(leaf), is_chosen) for leaf in leaves[: branch.size]]
            updated = dict(zip(branch.targets, leaves[branch.size :], strict=True))
            state = [updated.get(target, graph.leaves[target]) for target in targets]
            return outputs, state

        index = index.astype(jnp.int32)
        chosen = [index == position for position in range(len(self))]
        functions = [functools.partial(run, branch) for branch in branches]
        outputs, state = jax.lax.switch(index, functions, chosen)
        changes = branches[0].changes._replace(targets=tuple(targets))
        return changes.apply(graph, outputs + state)


class _Branch:
    """One branch of a Switch, traced. Its jaxpr gives `size` outputs, and then one leaf for each target."""

    def __init__(self, switch: Switch, graph: Graph, position: int, x: PyTree, kwargs: Keywords):
        self.position = position
        self.label = paths.labels_of(switch)[position]

        def call(_: object) -> tuple[PyTree, PyTree]:
            y = call_layer(switch, self.label, switch[position], x, kwargs)
            return y, y  # One to describe in errors, and one to bring out.

        def run() -> list[Leaf]:
            y, self.changes, leaves = lend(graph, call)
            self.output = describe(y)
            self._require_no_edits(graph)
            return leaves

        self.jaxpr = jax.make_jaxpr(run)()
        self.targets = self.changes.targets
        self.size = len(self.jaxpr.out_avals) - len(self.targets)
        created = [record for _, _, record in self.changes.created]
        types = [(kind.shape, kind.dtype) for kind in self.jaxpr.out_avals[: self.size]]
        # What all branches must share.
        self.form = (self.changes.result, created, types)

    def _require_no_edits(self, graph: Graph) -> None:
        if not self.changes.edits:
            return
        node, _, _ = self.changes.edits[0]
        raise UsageError(
            f"Switch branch '{self.label}' changes {place_of(graph, node)} when "
            "called, which cannot depend on a traced index. Keep that state in a Variable made in "
            "__init__, return it, or pass a static index."
        )


def _require_like_outputs(branches: list[_Branch]) -> None:
    first, *others = branches
    for branch in others:
        if branch.form != first.form:
            raise StructureError(
                f"Switch branch '{first.label}' gives {first.output}, but branch '{branch.label}' gives "
                f"{branch.output}. A traced index needs like outputs; a static index or a name does not."
            )
