"""Traces the model at the new width before an edit is made, since the first trace hides fixed sizes.

`x.reshape(-1, 8)` and `x.reshape(-1, x.shape[-1])` give one jaxpr at a width of 8. Only a second trace shows
whether the code follows the width, and whether it computes a number from it, such as `1 / sqrt(width)`.
"""

import math
from typing import Any

import jax
import numpy as np

from layerseq.arrays import is_key, type_of
from layerseq.compiler import Graph
from layerseq.resizing.equations import FlatStep, Steps
from layerseq.resizing.example import Example, StandIns, TracedCall
from layerseq.resizing.group import UnitGroup, relations_of
from layerseq.resizing.sizes import resized
from layerseq.resizing.spread import ObstacleError, UnitSpread

_ADVICE = "Let the code take that size from the shape of an array."
# The parameters of primitives that enter the result as numbers: an exponent and a fill value. All others
# name axes or shapes.
_NUMERIC_PARAMETERS = ("y", "fill_value")


def stand_ins_at(example: Example, graph: Graph, group: UnitGroup, count: int) -> StandIns:
    """The model's types and sizes with this many units."""
    leaves, shapes = {}, {}
    for leaf in group.members:
        kind, shape = type_of(graph.leaves[leaf]), group.shape(leaf, count)
        leaves[leaf] = jax.ShapeDtypeStruct(shape, kind.dtype, weak_type=kind.weak_type)
        shapes[id(group.places[leaf].variable)] = shape
    return StandIns(leaves, resized(example.model, shapes, group.depthwise))


def step_using_width(
    example: Example, graph: Graph, group: UnitGroup, count: int, stand_ins: StandIns
) -> int | None:
    """The first step with a constant that depends on the width, or None. The divisor of a mean is allowed.

    Raises if the code fails, or takes other steps, with `count` units.
    """
    traced = _trace(example, graph, group, count, stand_ins)
    if count == 1:
        # JAX takes other steps for an axis of one, so the steps are compared at another width.
        _require_like_outputs(group, traced, count)
        other = group.count + 1
        return step_using_width(example, graph, group, other, stand_ins_at(example, graph, group, other))
    number = _first_difference(group, traced, count)
    if number is not None:
        where = example.describe(graph, number, stand_ins)
        raise group.refusal(
            f"with {group.units_in(count)} units, {where} meets a size that the code has fixed", _ADVICE
        )
    _require_like_outputs(group, traced, count)
    return _first_changed_constant(group, traced.steps)


def _trace(example: Example, graph: Graph, group: UnitGroup, count: int, stand_ins: StandIns) -> TracedCall:
    try:
        return example.trace(graph, stand_ins)
    except Exception as error:  # The user's code may raise anything at a width that it was not written for.
        layer = example.failing_layer(graph, stand_ins)
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        problem = (
            f"with {group.units_in(count)} units, {layer} meets a size that the code has fixed ({cause})"
        )
        raise group.refusal(problem, _ADVICE) from error


def _require_like_outputs(group: UnitGroup, traced: TracedCall, count: int) -> None:
    old = [group.shape(value, count) for value in group.traced.outputs]
    new = [traced.steps.shapes[value] for value in traced.outputs]
    if old != new:
        raise group.refusal(f"the shapes of the model's output would change from {old} to {new}")


def _first_difference(group: UnitGroup, traced: TracedCall, count: int) -> int | None:
    """The first step that differs from the group's own by more than the number of units."""
    old, new = group.traced.steps, traced.steps
    for number, (before, after) in enumerate(zip(old.steps, new.steps, strict=False)):
        if (before.name, before.inputs, before.outputs) != (after.name, after.inputs, after.outputs):
            return number
        if any(new.shapes[value] != group.shape(value, count) for value in after.inputs + after.outputs):
            return number
    if len(old.steps) != len(new.steps):
        return min(len(old.steps), len(new.steps))
    # Shapes do not show where a slice begins.
    try:
        layouts = UnitSpread(relations_of(traced), group.start, group.factor).layouts
    except ObstacleError as obstacle:
        return obstacle.step
    moved = {value for (value, _), _ in layouts.items() ^ group.layouts.items()}
    for number, step in enumerate(new.steps):
        if not moved.isdisjoint(step.outputs):
            return number
    return None


def _first_changed_constant(group: UnitGroup, new: Steps) -> int | None:
    old = group.traced.steps
    sums = [old.steps[number] for number in group.roles.mixing if old.steps[number].name == "reduce_sum"]
    # A mean divides a sum across the units by its number of terms, and that number may follow the width.
    terms = {(_terms(old, step), _terms(new, step)) for step in sums}
    totals = {step.outputs[0] for step in sums}
    for number, (before, after) in enumerate(zip(old.steps, new.steps, strict=True)):
        keeps_values = before.name in ("broadcast_in_dim", "convert_element_type", "reshape")
        if keeps_values and before.inputs[0] in totals:
            totals.add(before.outputs[0])
        if any(not _is_same(before.params.get(name), after.params.get(name)) for name in _NUMERIC_PARAMETERS):
            return number
        for value in before.inputs:
            if _is_same(old.constants.get(value), new.constants.get(value)):
                continue
            is_constant_scalar = not old.shapes[value] and value in new.constants
            if not is_constant_scalar or not _counts_terms(before, value, totals, old):
                return number
            if (float(old.constants[value]), float(new.constants[value])) not in terms:
                return number
    return None


def _counts_terms(step: FlatStep, value: int, totals: set[int], steps: Steps) -> bool:
    """Whether `value` stands where a mean or a variance has its number of terms."""
    if step.name == "sub":  # A variance subtracts its correction first.
        return step.inputs[0] == value and not steps.shapes[step.outputs[0]]
    return step.name == "div" and step.inputs[0] in totals


def _terms(steps: Steps, step: FlatStep) -> float:
    return math.prod(steps.shapes[step.inputs[0]][axis] for axis in step.params["axes"])


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, jax.Array) and is_key(first):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
