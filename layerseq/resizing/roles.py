"""What the arrays do with the units: which weights read them, and what else combines them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from layerseq.resizing.equations import Axis, FlatStep, Steps
from layerseq.resizing.layouts import UnitLayout
from layerseq.resizing.rules import Relations

# Operations whose result is their first operand in another form.
_FORMS = frozenset(
    "broadcast_in_dim convert_element_type copy device_put name neg reshape reshard rev row "  # noqa: SIM905
    "sharding_constraint squeeze stop_gradient transpose".split()
)


class _Origin(NamedTuple):
    """Zeros on this axis of an array give zeros at the same positions of a value. The least is the best."""

    factors: int  # how many others it was multiplied by
    is_buffer: bool
    axis: Axis


class Roles:
    """Reads the steps once, in order.

    `outgoing` has the axes of arrays at whose zeros a unit has no effect. `mixing` has the steps that combine
    the units and that no weight can shield. `added` has the arrays that are added to what the inputs give,
    and `kernels` those that go straight into a matrix product, a convolution or a look-up.
    """

    def __init__(
        self,
        steps: Steps,
        relations: Relations,
        layouts: Mapping[Axis, UnitLayout],
        weights: Mapping[int, bool],
        inputs: Collection[int],
    ):
        """`weights` has the arrays that may be given zeros, and tells of each whether it is a parameter."""
        self._relations, self._layouts = relations, layouts
        self._varying = set(inputs)
        self._origins = {
            axis: _Origin(0, not weights[axis[0]], axis) for axis in layouts if axis[0] in weights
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
            if is_sum and origins:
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
        if step.name not in _FORMS and step.name not in ("mul", "div", "add"):
            return
        for axis in self._relations.axes(step.outputs[0]):
            if axis not in self._layouts:
                continue
            operands = self._relations.made_from.get(axis, [])
            origins = [self._origins[other] for other in operands if other in self._origins]
            if not origins:
                continue
            best = min(origins)
            if step.name in _FORMS:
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
