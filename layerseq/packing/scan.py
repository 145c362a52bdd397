"""Replaces the loop over one run with a scan, where it can show that the result is the same.

The first repeat always runs for real, as a probe. If it has a side effect or changes the type of
the carry, its result stands and nothing has run twice. Otherwise it is undone and left as dead code.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from layerseq.graph.encoder import Mode
from layerseq.graph.graph import Changes, Graph, write
from layerseq.graph.specs import decode
from layerseq.graph.tracing import describe, type_of
from layerseq.packing import remat as rematerialise
from layerseq.packing import rows
from layerseq.packing.effects import Effects
from layerseq.packing.runs import Obstacle

_MOST_PEELS = 4
_KEEP_LOOP = "remove the side effect, or keep the loop"

# Takes a repeat's number, its layers and context (perhaps copies), and the carry; gives the next carry.
Advance = Callable[[int, Any, Any], Any]


class Outcome(NamedTuple):
    """How many repeats were done, and what stopped the scan if some are left for the loop."""

    carry: Any
    done: int
    obstacle: Obstacle | None


def scan_run(units: Sequence[Any], carry: Any, probe: Advance, advance: Advance, remat: Any) -> Outcome:
    """Folds over `units`, the layers and context of each repeat. `probe` is `advance` as the loop does it."""
    graphs = [Graph(unit, Mode.CARRY) for unit in units[:2]]
    if graphs[0].blueprint == graphs[1].blueprint:
        graphs += [Graph(unit, Mode.CARRY) for unit in units[2:]]
    if not _are_regular(graphs):
        reason = "a keyword or the fold step refers to layers of the run"
        return Outcome(carry, 0, Obstacle(reason, "capture only what the step needs, not the whole model"))

    for done, unit in enumerate(units[: min(_MOST_PEELS, len(units) - 1)]):
        effects = Effects(unit)
        if effects.unwatchable:
            reason = f"the layers can reach a {effects.unwatchable}, which has hidden state"
            return Outcome(carry, done, Obstacle(reason, _KEEP_LOOP))
        first, before = Graph(unit, Mode.CARRY), Graph(carry, Mode.CARRY)
        carry_watch = before.watch.arm()
        start, carry = carry, probe(done, unit, carry)
        changes, updated = first.as_copy().changes()
        after = Graph(carry, Mode.CARRY)
        if effects.happened() or changes.targets is None or carry_watch.changed():
            reason = "the layers change Python state or add Variables when called"
            return Outcome(carry, done + 1, Obstacle(reason, _KEEP_LOOP))
        if (
            after.nodes
            or after.blueprint != before.blueprint
            or _types(after.leaves) != _types(before.leaves)
        ):
            reason = f"the carry keeps changing: {describe(start)} becomes {describe(carry)}"
            obstacle = Obstacle(reason, "carry only arrays of fixed shape and dtype")
            continue
        scan = _Scan([first, *graphs[done + 1 :]], changes, before, lambda *rest, n=done: advance(n, *rest))
        try:
            return Outcome(scan.run(updated, after.leaves, remat), len(units), None)
        except Exception as error:  # The probe passed, so the scan is at fault, and the loop will work.
            reason = f"the layers cannot run in a scan ({type(error).__name__}: {str(error)[:120]})"
            return Outcome(carry, done + 1, Obstacle(reason, "keep the loop"))
    return Outcome(carry, done + 1, obstacle)


def _types(leaves: Sequence[Any]) -> list[Any]:
    return [type_of(leaf) for leaf in leaves]


def _are_regular(graphs: list[Graph]) -> bool:
    """Whether all repeats are alike, and each module is in all of them or in exactly one."""
    if any(graph.blueprint != graphs[0].blueprint for graph in graphs):
        return False
    columns = [set(map(id, column)) for column in zip(*(graph.nodes for graph in graphs), strict=True)]
    disjoint = sum(map(len, columns)) == len(set().union(*columns))
    return disjoint and all(len(column) in (1, len(graphs)) for column in columns)


class _Scan:
    """A scan over repeats, of which the first has just run as the probe."""

    def __init__(self, graphs: list[Graph], changes: Changes, carry: Graph, advance: Callable[..., Any]):
        self.graphs, self.changes, self.carry, self.advance = graphs, changes, carry, advance
        first = graphs[0]
        self.targets = changes.targets or ()
        # A leaf is shared if every repeat reads it from one module, or has the very same array.
        shared = [
            place == other if place else all(graph.leaves[i] is first.leaves[i] for graph in graphs)
            for i, (place, other) in enumerate(zip(first.places(), graphs[1].places(), strict=True))
        ]
        self.stacked = [i for i, is_shared in enumerate(shared) if not is_shared]
        self.carried = [i for i in self.targets if shared[i]]
        self.emitted = [i for i in self.targets if not shared[i]]

    def _body(self, carry: tuple[list[Any], list[Any]], row: list[Any]) -> tuple[Any, list[Any]]:
        first = self.graphs[0]
        leaves = list(first.leaves)
        for index, value in zip(self.carried + self.stacked, carry[1] + row, strict=True):
            leaves[index] = value
        copy = first.blueprint.build(leaves)
        value = self.advance(copy.root, self.carry.blueprint.build(carry[0]).root)
        changes, new = copy.changes(value)
        if changes.edits != self.changes.edits or changes.result != self.carry.blueprint.root:
            raise ValueError("a second call did not do what the first did")
        updated = dict(zip(self.targets, new[changes.result_size :], strict=True))
        carried = [updated[index] for index in self.carried]
        return (new[: changes.result_size], carried), [updated[index] for index in self.emitted]

    def run(self, updated: list[Any], probed: list[Any], remat: Any) -> Any:
        """The final carry. `updated` and `probed` are the leaves of the probe's changes and result."""
        graphs, first = self.graphs, self.graphs[0]
        carry = (self.carry.leaves, [first.leaves[index] for index in self.carried])
        row = [first.leaves[index] for index in self.stacked]
        jaxpr, shape = jax.make_jaxpr(self._body, return_shape=True)(carry, row)
        state = dict(zip(self.targets, updated, strict=True))
        if jaxpr.effects:  # The probe cannot be dead code, so it counts.
            graphs, carry = graphs[1:], (probed, [state[index] for index in self.carried])

        def body(carry: Any, row: list[Any]) -> Any:
            if _types(jax.tree.leaves((carry, row))) != list(jaxpr.in_avals):
                raise TypeError("a scan would change the type of an array")
            results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *jax.tree.leaves((carry, row)))
            return jax.tree.unflatten(jax.tree.structure(shape), results)

        packs = [rows.stack([graph.leaves[index] for graph in graphs]) for index in self.stacked]
        remat = remat or rematerialise.default_for_scan(jaxpr.effects)
        (leaves, carried), emitted = rematerialise.scan(body, carry, packs, len(graphs), remat)
        if _types(leaves + carried) != _types(carry[0] + carry[1]):
            raise TypeError("a scan would change the type of the carry")
        columns = dict(zip(self.emitted, map(rows.unstack, emitted), strict=True))
        state.update(zip(self.carried, carried, strict=True))
        for number, graph in enumerate(graphs):
            new = (columns[index][number] if index in columns else state[index] for index in self.targets)
            write(self.changes.edits, new, graph.nodes)
        return decode(self.carry.blueprint.root, iter(leaves), ())
