"""The group of a layer's units: the axes of the model's arrays that must change together in an edit.

Removing a unit takes a column from its kernel, an entry from its bias and a row from each kernel that reads
it. Only the model's code tells which arrays those are, so they are found from the trace of a call.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from layerseq.arrays import Shape, is_inexact
from layerseq.compiler import Graph
from layerseq.containers.layers import NORMS
from layerseq.errors import StructureError
from layerseq.optim.optimizer import serving, state_in
from layerseq.paths import Visit, join, visits
from layerseq.resizing.equations import Axis, FlatStep, Steps
from layerseq.resizing.example import Example, TracedCall
from layerseq.resizing.layouts import UnitLayout, labels_of, length_of
from layerseq.resizing.places import places_in
from layerseq.resizing.rules import Relations
from layerseq.resizing.sizes import is_depthwise
from layerseq.resizing.spread import ObstacleError, UnitSpread
from layerseq.resizing.unreached import Region, bare_branches

_MOST_FACTORS = 4  # of a reshape: a volume has three axes beside its channels


def relations_of(traced: TracedCall) -> Relations:
    """The relations of a call's steps, and those between each Variable and what the call writes to it."""
    relations = Relations(traced.steps)
    for leaf, value in traced.written.items():
        if len(relations.shapes[leaf]) == len(relations.shapes[value]):
            relations.pass_on(leaf, value, ())
    return relations


class UnitGroup:
    """The axes that carry one layer's units, and what each array does with them.

    Its layouts hold for any number of units, so it outlasts an edit. `count` and `traced` are not updated.
    """

    def __init__(self, example: Example, graph: Graph, kernel: nnx.Variable[Any], axis: int, path: str):
        self._example, self._graph, self._name = example, graph, path
        everything = list(visits(example.model))
        self.places = places_in(everything, graph)
        self.start = self._start(kernel, axis)
        self.traced = example.trace(graph)
        relations = relations_of(self.traced)
        self.factor, spread = self._first_spread(relations)
        self.count, self.layouts, self.has_blocks = spread.count, spread.layouts, spread.has_blocks
        # For each leaf with units, the layout of each axis that has them.
        self.members: dict[int, dict[int, UnitLayout]] = {}
        for value, number in sorted(self.layouts):
            if value in self.places:
                self.members.setdefault(value, {})[number] = self.layouts[value, number]
        self._require_only_model_arrays()
        self._integers = {leaf for leaf in self.members if not is_inexact(graph.leaves[leaf])}
        trained = [state_in(each).link for each in serving(self.variables())]
        self._trained = {id(variable) for link in trained if link for variable in link.variables}
        self._require_all_readers(everything)
        self.roles = Roles(self.traced.steps, relations, self.layouts, self._weights(), self.traced.inputs)
        self.depthwise = {id(place.module) for place in self.places.values() if is_depthwise(place.module)}

    def _first_spread(self, relations: Relations) -> tuple[int, UnitSpread]:
        """Tries each axis of a reshape: heads are the first of theirs, and an image's channels often last."""
        obstacles = []
        for factor in range(_MOST_FACTORS):
            try:
                return factor, UnitSpread(relations, self.start, factor)
            except ObstacleError as obstacle:
                obstacles.append(obstacle)
        first = obstacles[0]
        raise self.refusal(first.problem.format(self._example.describe(self._graph, first.step)))

    def variables(self) -> list[nnx.Variable[Any]]:
        """Those of its arrays that are in Variables."""
        variables = [self.places[leaf].variable for leaf in self.members]
        return [variable for variable in variables if variable is not None]

    def is_parameter(self, leaf: int) -> bool:
        """Whether an array is one that trains."""
        variable = self.places[leaf].variable
        return isinstance(variable, nnx.Param) or id(variable) in self._trained

    def is_fixed(self, leaf: int) -> bool:
        """Whether an array is neither a parameter nor a statistic, and so gets no new values, as a mask."""
        is_statistic = isinstance(self.places[leaf].variable, nnx.BatchStat)
        return not (is_statistic or self.is_parameter(leaf)) or leaf in self._integers

    def refusal(self, problem: str, advice: str = "") -> StructureError:
        """The error for an edit that is not possible."""
        return StructureError(f"the units of '{self._name}' cannot be edited: {problem}. {advice}".rstrip())

    def shape(self, value: int, count: int) -> Shape:
        """The shape of a leaf or of another value of the trace, with this many units."""
        shape = list(self.traced.steps.shapes[value])
        for axis in range(len(shape)):
            if (value, axis) in self.layouts:
                shape[axis] = length_of(self.layouts[value, axis], count)
        return tuple(shape)

    def blocks(self, count: int) -> np.ndarray:
        """With so many of the group's units, a row for each with the user's numbers that belong to it.

        Those are the same, unless a reshape has made each unit here a block of the layer's own.
        """
        if not self.has_blocks:
            return np.arange(count)[:, None]
        return np.argsort(labels_of(self.layouts[self.start], count), kind="stable").reshape(count, -1)

    def units_in(self, count: int) -> int:
        """How many units the user sees."""
        return self.blocks(count).size

    def _start(self, kernel: nnx.Variable[Any], axis: int) -> Axis:
        leaves = [index for index, place in self.places.items() if place.variable is kernel]
        if not leaves:
            raise self.refusal("the model no longer has that layer's array", "Call ls.units again.")
        if kernel.shape[axis] < 2:
            raise self.refusal(
                "there is only one, and a trace cannot tell its axis from one that is broadcast"
            )
        return leaves[0], axis

    def _weights(self) -> Mapping[int, bool]:
        """The arrays whose zeros would matter, and for each whether it is a parameter, which may get some.

        A norm's scale is left out: with that and the next kernel at zero, neither would get a gradient.
        """
        leaves = [leaf for leaf in self.members if not isinstance(self.places[leaf].module, NORMS)]
        return {leaf: self.is_parameter(leaf) for leaf in leaves}

    def _require_only_model_arrays(self) -> None:
        """Raises if the units lie on something that an edit of the model cannot change."""
        traced = self.traced
        carriers = {value for value, _ in self.layouts}
        fixed = {value for value in carriers if value < len(self._graph.leaves)} - self.members.keys()
        fixed.update(carriers.intersection(traced.steps.constants))
        if not carriers.isdisjoint(traced.inputs):
            where = self._step_with(carriers.intersection(traced.inputs))
            raise self.refusal(f"they reach the model's input, at {where}")
        if not carriers.isdisjoint(traced.outputs) and not self._example.outputs_may_change:
            where = self._step_with(carriers.intersection(traced.outputs))
            advice = "To change the output too, as for more classes, pass outputs=True."
            raise self.refusal(f"they reach the model's output, at {where}", advice)
        if fixed:
            problem = f"at {self._step_with(fixed)}, they meet a constant that is no array of the model"
            raise self.refusal(problem, "Keep it in an nnx.Variable of the layer.")

    def _step_with(self, values: set[int]) -> str:
        for number, step in enumerate(self.traced.steps.steps):
            if not values.isdisjoint(step.inputs + step.outputs):
                return self._example.describe(self._graph, number)
        return "an array that the call returns"

    def _require_all_readers(self, everything: list[Visit]) -> None:
        """Raises if the call leaves out a layer that may read the units, which an edit would then break."""
        reached = {value for step in self.traced.steps.steps for value in step.inputs}
        reached.update(self.traced.outputs, self.traced.written)
        advice = (
            "Give a call that reaches every layer: pass a Switch its index as an array, or pass call=, such "
            "as call=lambda model, x: (model(x), model.other_head(x))."
        )
        if self.start[0] not in reached:
            raise self.refusal("this call does not reach that layer", advice)
        lengths = {self.traced.steps.size(axis) for axis in self.layouts}
        member_visits = [visit for leaf in self.members for visit in self.places[leaf].visits]
        region = Region(member_visits, self.count, lengths)
        for leaf, place in self.places.items():
            array = self._graph.leaves[leaf]
            if leaf in reached or not is_inexact(array) or isinstance(place.variable, nnx.Intermediate):
                continue
            if any(region.may_read(visit, self.traced.steps.shapes[leaf]) for visit in place.visits):
                raise self.refusal(f"this call does not reach '{place.path}', which may read them", advice)
        branches = {join(branch.parts) for branch in bare_branches(everything) if region.contains(branch)}
        if branches:
            branches -= self._example.called_layers(self._graph).keys()
        if branches:
            raise self.refusal(f"this call does not reach '{min(branches)}', which may pass them on", advice)


# Operations that only move, cast or negate the entries of their first operand, so that zeros stay zeros.
_REARRANGING = frozenset(
    "broadcast_in_dim convert_element_type copy device_put name neg reshape reshard rev row "  # noqa: SIM905
    "sharding_constraint squeeze stop_gradient transpose".split()
)


class _Origin(NamedTuple):
    """An array's axis whose zeros give zeros at the same positions of some value.

    Of several, the smallest tuple is chosen: a parameter before a buffer, and then the fewest factors.
    """

    is_buffer: bool
    factors: int  # how many others it was multiplied by
    axis: Axis


class Roles:
    """What the arrays do with the units, which tells how to initialise new ones without changing the output.

    Attributes:
        outgoing: The axes of the weights that read the units. With zeros there, a unit has no effect.
        mixing: The steps that combine the units with no weight to zero, as the mean of a LayerNorm does.
        added: The arrays that are added to a value computed from the inputs, as a bias is.
        kernels: The arrays that go straight into a matrix product, a convolution or a look-up.
    """

    def __init__(
        self,
        steps: Steps,
        relations: Relations,
        layouts: Mapping[Axis, UnitLayout],
        weights: Mapping[int, bool],
        inputs: Collection[int],
    ):
        """`weights` tells of each array whether it is a parameter. No other may be given zeros."""
        self._relations, self._layouts = relations, layouts
        self._varying = set(inputs)
        self._origins = {
            axis: _Origin(not weights[axis[0]], 0, axis) for axis in layouts if axis[0] in weights
        }
        self.outgoing: set[Axis] = set()
        self.mixing: list[int] = []
        self.added: set[int] = set()
        self.kernels: set[int] = set()
        for step in steps.steps:
            self._read(step)
        for axes, is_sum, number in relations.reductions:
            if axes[0] not in layouts:
                continue
            origins = [self._origins[axis] for axis in axes if axis in self._origins]
            if is_sum and not all(origin.is_buffer for origin in origins):
                self.outgoing.add(min(origins, key=lambda origin: origin[:2]).axis)
            else:
                self.mixing.append(number)

    def _read(self, step: FlatStep) -> None:
        if not self._varying.isdisjoint(step.inputs):
            self._varying.update(step.outputs)
        if step.name in ("dot_general", "conv_general_dilated", "gather"):
            axes = [axis for value in step.inputs for axis in self._relations.axes(value)]
            origins = [self._origins[axis] for axis in axes if axis in self._origins]
            self.kernels.update(origin.axis[0] for origin in origins if not origin.factors)
        if step.name not in _REARRANGING and step.name not in ("mul", "div", "add"):
            return
        for axis in self._relations.axes(step.outputs[0]):
            if axis not in self._layouts:
                continue
            operands = self._relations.made_from.get(axis, [])
            origins = [self._origins[other] for other in operands if other in self._origins]
            if not origins:
                continue
            best = min(origins)
            if step.name in _REARRANGING:
                self._origins[axis] = best
            elif step.name == "add":
                if step.outputs[0] in self._varying and not best.factors:
                    self.added.add(best.axis[0])
            elif self._keeps_zeros(step, operands):
                self._origins[axis] = best._replace(factors=best.factors + 1)

    def _keeps_zeros(self, step: FlatStep, operands: list[Axis]) -> bool:
        if step.name == "div":
            return all(value != step.inputs[1] for value, _ in operands)
        # A factor that is computed from weights alone, such as one over their norm, may be infinite at zero.
        return all(axis in self._origins or axis[0] in self._varying for axis in operands)
