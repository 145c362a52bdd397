"""One rule for each primitive: which axes of its operands and results must be resized together.

A rule must account for every axis of every operand, in one of four ways:

- *joined*: it has the size and order of another axis, as in an elementwise operation;
- *linked*: its positions map to some of another axis, as in a slice, a concatenation or a reshape;
- *reduced*: its positions are combined, as in a sum or a matrix product;
- *closed*: units cannot lie on it, as on the axis of a sort.

A primitive without a rule closes all its axes, so units never pass an operation unnoticed.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from layerseq.resizing.equations import Axis, FlatStep, Steps


class AxisLink(NamedTuple):
    """Position `here[i]` of one axis is position `there[i]` of the axis `other`."""

    here: np.ndarray
    other: Axis
    there: np.ndarray
    step: int


class Product(NamedTuple):
    """An axis that a reshape makes of several, or splits into several."""

    whole: Axis
    factors: list[Axis]
    step: int


class Reduction(NamedTuple):
    """An axis that a step reduces. In a contraction, `axes` has that of each operand."""

    axes: tuple[Axis, ...]
    is_sum: bool
    step: int


class Relations:
    """What all the steps of a trace ask of its axes."""

    def __init__(self, steps: Steps):
        self.shapes = steps.shapes
        self.same: dict[Axis, list[Axis]] = collections.defaultdict(list)
        self.made_from: dict[Axis, list[Axis]] = collections.defaultdict(list)  # result axis: operand axes
        self.links: dict[Axis, list[AxisLink]] = collections.defaultdict(list)
        self.products: dict[Axis, list[Product]] = collections.defaultdict(list)
        self.reductions: list[Reduction] = []
        self.closed: dict[Axis, int] = {}  # with the first step that cannot take units there
        self.number = 0  # of the step whose rule runs
        self._results: list[int] = []
        for number, step in enumerate(steps.steps):
            self.number, self._results = number, step.outputs
            _RULES.get(step.name, _unknown)(self, step)

    def axes(self, value: int, but: Collection[int] = ()) -> list[Axis]:
        """The axes of a value."""
        return [(value, axis) for axis in range(len(self.shapes[value])) if axis not in but]

    def size(self, axis: Axis) -> int:
        """The length of an axis."""
        return self.shapes[axis[0]][axis[1]]

    def elements(self, axes: Iterable[Axis]) -> int:
        """The product of the lengths of some axes."""
        return math.prod(map(self.size, axes))

    def join(self, first: Iterable[Axis], second: Iterable[Axis]) -> None:
        """Each pair of axes has one size and order, unless one of the two is broadcast."""
        for one, other in zip(first, second, strict=True):
            if self.size(one) == self.size(other) > 1:
                self.same[one].append(other)
                self.same[other].append(one)
                if other[0] in self._results:
                    self.made_from[other].append(one)
                elif one[0] in self._results:
                    self.made_from[one].append(other)

    def link(self, part: Axis, whole: Axis, positions: np.ndarray) -> None:
        """Position `i` of `part` is position `positions[i]` of `whole`."""
        own = np.arange(len(positions))
        self.links[part].append(AxisLink(own, whole, positions, self.number))
        self.links[whole].append(AxisLink(positions, part, own, self.number))

    def reduce(self, *axes: Axis, is_sum: bool = True) -> None:
        """The step combines all the positions of these axes."""
        self.reductions.append(Reduction(axes, is_sum, self.number))

    def close(self, axes: Iterable[Axis]) -> None:
        """Units cannot lie on these axes."""
        for axis in axes:
            self.closed.setdefault(axis, self.number)

    def pass_on(self, operand: int, result: int, but: Collection[int]) -> None:
        """Joins the axes of two values of one rank, and closes those in `but`."""
        self.join(self.axes(operand, but), self.axes(result, but))
        self.close([(value, axis) for value in (operand, result) for axis in but])


def _unknown(relations: Relations, step: FlatStep) -> None:
    for value in step.inputs + step.outputs:
        relations.close(relations.axes(value))


def _nothing(relations: Relations, step: FlatStep) -> None:
    pass


def _elementwise(relations: Relations, step: FlatStep) -> None:
    for value in step.inputs:
        if relations.shapes[value]:
            relations.join(relations.axes(value), relations.axes(step.outputs[0]))


def _bitcast(relations: Relations, step: FlatStep) -> None:
    if relations.shapes[step.inputs[0]] == relations.shapes[step.outputs[0]]:
        _elementwise(relations, step)
    else:
        _unknown(relations, step)


def _pairwise(relations: Relations, step: FlatStep) -> None:
    for operand, result in zip(step.inputs, step.outputs, strict=False):
        relations.pass_on(operand, result, ())


def _random(relations: Relations, step: FlatStep) -> None:
    keys = relations.axes(step.inputs[0])
    relations.close(keys + relations.axes(step.outputs[0])[: len(keys)])


def _iota(relations: Relations, step: FlatStep) -> None:
    relations.close([(step.outputs[0], step.params["dimension"])])


def _dot(relations: Relations, step: FlatStep) -> None:
    left, right = step.inputs
    (left_summed, right_summed), (left_batch, right_batch) = step.params["dimension_numbers"]
    for one, other in zip(left_summed, right_summed, strict=True):
        relations.join([(left, one)], [(right, other)])
        relations.reduce((right, other), (left, one))
    batch = [(left, axis) for axis in left_batch]
    relations.join(batch, [(right, axis) for axis in right_batch])
    free = relations.axes(left, (*left_summed, *left_batch)) + relations.axes(
        right, (*right_summed, *right_batch)
    )
    relations.join(batch + free, relations.axes(step.outputs[0]))


def _convolution(relations: Relations, step: FlatStep) -> None:
    if step.params["batch_group_count"] != 1:
        _unknown(relations, step)
        return
    specs = zip(step.inputs + step.outputs, step.params["dimension_numbers"], strict=True)
    image, kernel, result = ([(value, axis) for axis in spec] for value, spec in specs)
    relations.close(image[2:] + kernel[2:] + result[2:])
    relations.join([image[0], kernel[0]], result[:2])
    groups = step.params["feature_group_count"]
    if groups == 1:
        relations.join([image[1]], [kernel[1]])
        relations.reduce(kernel[1], image[1])
    elif groups == relations.size(image[1]):  # depthwise
        filters = relations.size(kernel[0])
        relations.link(kernel[0], image[1], np.arange(filters) // (filters // groups))
    else:
        relations.close([image[1], *kernel])


def _broadcast(relations: Relations, step: FlatStep) -> None:
    targets = [(step.outputs[0], axis) for axis in step.params["broadcast_dimensions"]]
    relations.join(relations.axes(step.inputs[0]), targets)


def _transpose(relations: Relations, step: FlatStep) -> None:
    relations.join(
        [(step.inputs[0], axis) for axis in step.params["permutation"]], relations.axes(step.outputs[0])
    )


def _squeeze(relations: Relations, step: FlatStep) -> None:
    relations.join(relations.axes(step.inputs[0], step.params["dimensions"]), relations.axes(step.outputs[0]))


def _reshape(relations: Relations, step: FlatStep) -> None:
    operand, result = step.inputs[0], step.outputs[0]
    if step.params["dimensions"] is not None or 0 in relations.shapes[operand]:
        _unknown(relations, step)
        return
    old = [axis for axis in relations.axes(operand) if relations.size(axis) > 1]
    new = [axis for axis in relations.axes(result) if relations.size(axis) > 1]
    while old:
        # The fewest leading axes of each side that have the same number of elements.
        taken, made = [old.pop(0)], [new.pop(0)]
        while relations.elements(taken) != relations.elements(made):
            if relations.elements(taken) < relations.elements(made):
                taken.append(old.pop(0))
            else:
                made.append(new.pop(0))
        few, many = sorted([taken, made], key=len)
        if len(many) == 1:
            relations.join(few, many)
        elif len(few) == 1:
            for axis in few + many:
                relations.products[axis].append(Product(few[0], many, relations.number))
        else:
            relations.close(few + many)


def _reduce(relations: Relations, step: FlatStep) -> None:
    operand, axes = step.inputs[0], step.params["axes"]
    relations.join(relations.axes(operand, axes), relations.axes(step.outputs[0]))
    for axis in axes:
        if step.name in ("argmax", "argmin"):  # Their result is a position.
            relations.close([(operand, axis)])
        else:
            relations.reduce((operand, axis), is_sum=step.name == "reduce_sum")


def _window(relations: Relations, step: FlatStep) -> None:
    names = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = zip(*(step.params[name] for name in names), strict=True)
    pooled = [axis for axis, setting in enumerate(settings) if setting != (1, 1, 1, (0, 0))]
    relations.pass_on(step.inputs[0], step.outputs[0], pooled)


def _pad(relations: Relations, step: FlatStep) -> None:
    padded = [axis for axis, amounts in enumerate(step.params["padding_config"]) if any(amounts)]
    relations.pass_on(step.inputs[0], step.outputs[0], padded)


def _along(parameter: str) -> Callable[[Relations, FlatStep], None]:
    """The rule of an operation that works along the axes that this parameter names."""

    def rule(relations: Relations, step: FlatStep) -> None:
        axes = np.atleast_1d(step.params.get(parameter, -1)) % len(relations.shapes[step.inputs[0]])
        for operand in step.inputs:
            for result in step.outputs:
                relations.pass_on(operand, result, axes.tolist())

    return rule


def _pieces(relations: Relations, whole: int, pieces: list[int], axis: int) -> None:
    start = 0
    for piece in pieces:
        size = relations.size((piece, axis))
        relations.join(relations.axes(piece, [axis]), relations.axes(whole, [axis]))
        relations.link((piece, axis), (whole, axis), np.arange(start, start + size))
        start += size


def _concatenate(relations: Relations, step: FlatStep) -> None:
    _pieces(relations, step.outputs[0], step.inputs, step.params["dimension"])


def _split(relations: Relations, step: FlatStep) -> None:
    _pieces(relations, step.inputs[0], step.outputs, step.params["axis"])


def _stack(relations: Relations, step: FlatStep) -> None:
    (whole,), rows = step.outputs, step.inputs
    _rows(relations, whole, rows, step.params.get("axis", 0))


def _unstack(relations: Relations, step: FlatStep) -> None:
    _rows(relations, step.inputs[0], step.outputs, step.params.get("axis", 0))


def _rows(relations: Relations, whole: int, rows: list[int], axis: int) -> None:
    relations.close([(whole, axis)])
    for row in rows:
        relations.join(relations.axes(row), relations.axes(whole, [axis]))


def _cut(relations: Relations, step: FlatStep, positions: Callable[[int, int], np.ndarray]) -> None:
    """`positions(axis, size)` gives the operand's position for each of the result's."""
    for operand, result in zip(relations.axes(step.inputs[0]), relations.axes(step.outputs[0]), strict=True):
        if relations.size(operand) == relations.size(result):
            relations.join([operand], [result])
        else:
            relations.link(result, operand, positions(result[1], relations.size(result)))


def _slice(relations: Relations, step: FlatStep) -> None:
    starts = step.params["start_indices"]
    strides = step.params["strides"] or (1,) * len(starts)
    _cut(relations, step, lambda axis, size: starts[axis] + strides[axis] * np.arange(size))


def _tile(relations: Relations, step: FlatStep) -> None:
    shape = relations.shapes[step.inputs[0]]
    _cut(relations, step, lambda axis, size: np.arange(size) % shape[axis])


def _dynamic_slice(relations: Relations, step: FlatStep) -> None:
    operand, part = step.inputs[0], step.outputs[0]
    if step.name == "dynamic_update_slice":
        relations.pass_on(operand, part, ())
        part = step.inputs[1]
    sizes = zip(relations.shapes[operand], relations.shapes[part], strict=True)
    relations.pass_on(operand, part, [axis for axis, (old, new) in enumerate(sizes) if old != new])


def _gather(relations: Relations, step: FlatStep) -> None:
    numbers = step.params["dimension_numbers"]
    _indexed(relations, step, step.outputs[0], *numbers)


def _scatter(relations: Relations, step: FlatStep) -> None:
    relations.pass_on(step.inputs[0], step.outputs[0], ())
    _indexed(relations, step, step.inputs[2], *step.params["dimension_numbers"])


def _indexed(relations: Relations, step: FlatStep, taken: int, *numbers: tuple[int, ...]) -> None:
    """`taken` holds windows of the first operand, at the indices in the second."""
    table, indices = step.inputs[:2]
    window, dropped, indexed, table_batch, indices_batch = numbers
    *index_axes, index_vector = relations.axes(indices)
    relations.close([index_vector, *((table, axis) for axis in dropped)])
    relations.join(index_axes, relations.axes(taken, window))
    relations.join([(table, axis) for axis in table_batch], [(indices, axis) for axis in indices_batch])
    for source, axis in zip(relations.axes(table, (*dropped, *table_batch)), window, strict=True):
        if source[1] in indexed or relations.size(source) != relations.size((taken, axis)):
            relations.close([source, (taken, axis)])
        else:
            relations.join([source], [(taken, axis)])


_NAMES: dict[Callable[[Relations, FlatStep], None], str] = {
    _elementwise: (
        "abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e "
        "bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq "
        "eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac "
        "imag integer_pow is_finite join le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul "
        "mulhi name ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real "
        "reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint "
        "shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage "
        "stop_gradient sub tan tanh tanpi xor zeta"
    ),
    _pairwise: "device_put layerseq_alarm layerseq_gate optimization_barrier",
    _nothing: "debug_callback debug_print",
    _random: "random_bits",
    _iota: "iota",
    _dot: "dot_general",
    _convolution: "conv_general_dilated",
    _broadcast: "broadcast_in_dim",
    _transpose: "transpose",
    _squeeze: "squeeze",
    _reshape: "reshape",
    _reduce: "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum",
    _window: "reduce_window_max reduce_window_min reduce_window_sum",
    _pad: "pad",
    _along("axis"): "cumlogsumexp cummax cummin cumprod cumsum top_k",
    _along("dimension"): "sort",
    _along("dimensions"): "rev",
    _concatenate: "concatenate",
    _split: "split",
    _stack: "rows stack",
    _unstack: "row unstack",
    _slice: "slice",
    _tile: "tile",
    _dynamic_slice: "dynamic_slice dynamic_update_slice",
    _gather: "gather",
    _scatter: "scatter scatter-add scatter-max scatter-min",
    _bitcast: "bitcast_convert_type",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
