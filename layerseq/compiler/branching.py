"""`switch`: `jax.lax.switch` for branches that change Variables, as dropout and BatchNorm do."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from layerseq.arrays import Leaf, PyTree, describe
from layerseq.compiler.graph.graph import Graph
from layerseq.compiler.graph.loan import lend
from layerseq.errors import StructureError, UsageError
from layerseq.paths import Label
from layerseq.upstream import jaxprs
from layerseq.upstream.primitives import gate


def switch(index: jax.Array, functions: Mapping[Label, Callable[[], PyTree]], reach: object) -> PyTree:
    """The result of the function at `index`, with what that one changes of all that `reach` leads to."""
    graph = Graph(reach, skip_data=True)
    branches = [_Branch(label, function, graph) for label, function in functions.items()]
    _require_like_outputs(branches)
    # Every branch gives back all the state that any of them changes.
    targets = sorted({target for branch in branches for target in branch.targets})

    def run(position: int, chosen: list[jax.Array]) -> tuple[list[jax.Array], list[Leaf]]:
        branch = branches[position]
        leaves = jaxprs.evaluate(branch.jaxpr, [])
        # The gate tells the search for unused parameters whether a gradient passes through this branch.
        outputs = [gate(jnp.asarray(leaf), chosen[position]) for leaf in leaves[: branch.size]]
        updated = dict(zip(branch.targets, leaves[branch.size :], strict=True))
        state = [updated.get(target, graph.leaves[target]) for target in targets]
        return outputs, state

    index = index.astype(jnp.int32)
    positions = range(len(branches))
    chosen = [index == position for position in positions]
    outputs, state = jax.lax.switch(index, [functools.partial(run, p) for p in positions], chosen)
    changes = branches[0].changes._replace(targets=tuple(targets))
    return changes.apply(graph, outputs + state)


class _Branch:
    """One branch, traced. Its jaxpr gives `size` outputs, and then one leaf for each target."""

    def __init__(self, label: Label, function: Callable[[], PyTree], graph: Graph):
        self.label = label

        def call(_: object) -> tuple[PyTree, PyTree]:
            y = function()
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
            f"Switch branch '{self.label}' changes {graph.place_of(node)} when "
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
