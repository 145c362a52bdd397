"""Finds every axis that carries a layer's units, by following them through the relations of `rules.py`.

It goes backwards too: a residual sum ties the units to the outputs of an earlier layer.
"""

import numpy as np

from layerseq.resizing.equations import Axis
from layerseq.resizing.layouts import NO_UNIT, UnitLayout, layout_of
from layerseq.resizing.rules import AxisLink, Product, Relations


class ObstacleError(Exception):
    """Units cannot pass a step. `problem` is a format string, with `{}` for the step's name and layer."""

    def __init__(self, step: int, problem: str):
        super().__init__(problem)
        self.step = step
        self.problem = problem


class _Bundle:
    """Axes of one size and order. `labels` has, for each position, the matching one of the starting axis."""

    def __init__(self, axes: list[Axis], size: int, step: int):
        self.axes = axes
        self.labels = np.full(size, NO_UNIT)
        self.step = step  # the one that led here


class UnitSpread:
    """Finds `layouts`, for each axis that carries the units of `start`, and their `count`.

    Positions of `start` that meet, as the halves of a gate do, are one unit. A reshape may spread them over
    several axes, such as heads and their depth. The units then lie on the `factor`th of those, as blocks.
    """

    def __init__(self, relations: Relations, start: Axis, factor: int):
        self._relations = relations
        self._bundles: dict[Axis, _Bundle] = {}
        self._units = np.arange(relations.size(start))  # for each position, the first of its unit
        self._products: dict[tuple[Axis, int], Product] = {}
        first = self._bundle(start, 0)
        first.labels = self._units.copy()
        self._pending = [first]
        self.has_blocks = False
        while self._pending or self._split_into_blocks(factor):
            while self._pending:
                self._follow(self._pending.pop())
            # Reshapes come last, since another step may tell which of their axes has the units.
            for product in list(self._products.values()):
                self._cross(product)
        self._require_one_factor_each()
        firsts, self._numbers = np.unique(self._units, return_inverse=True)
        self.count = len(firsts)
        self.layouts = self._layouts()

    def _bundle(self, axis: Axis, step: int) -> _Bundle:
        if axis not in self._bundles:
            bundle = self._bundles[axis] = _Bundle([axis], self._relations.size(axis), step)
            for member in bundle.axes:
                for other in self._relations.same.get(member, ()):
                    if other not in self._bundles:
                        self._bundles[other] = bundle
                        bundle.axes.append(other)
        return self._bundles[axis]

    def _follow(self, bundle: _Bundle) -> None:
        for axis in bundle.axes:
            for link in self._relations.links.get(axis, ()):
                self._carry(bundle, link)
            for product in self._relations.products.get(axis, ()):
                self._products[product.whole, product.step] = product

    def _carry(self, source: _Bundle, link: AxisLink) -> None:
        labels = source.labels[link.here]
        there, labels = link.there[labels != NO_UNIT], labels[labels != NO_UNIT]
        if not len(labels):
            return
        target = self._bundle(link.other, link.step)
        is_new = target.labels[there] == NO_UNIT
        if is_new.any():
            target.labels[there[is_new]] = labels[is_new]
            self._pending.append(target)
        met = target.labels[there]
        differs = self._units[met] != self._units[labels]
        for pair in zip(met[differs], labels[differs], strict=True):
            low, high = sorted(self._units[list(pair)])
            self._units[self._units == high] = low

    def _factors_with_units(self, product: Product) -> list[int]:
        return [number for number, factor in enumerate(product.factors) if factor in self._bundles]

    def _varying_factors(self, product: Product) -> list[int]:
        """Those along which the whole axis has different units."""
        sizes = [self._relations.size(factor) for factor in product.factors]
        labels = self._bundles[product.whole].labels
        grid = np.where(labels == NO_UNIT, NO_UNIT, self._units[labels]).reshape(sizes)
        return [axis for axis in range(len(sizes)) if np.diff(grid, axis=axis).any()]

    def _split_into_blocks(self, factor: int) -> bool:
        """Decides the first reshape that no other step has decided. Tells whether there was one."""
        for product in self._products.values():
            if not self._factors_with_units(product) and factor < len(self._varying_factors(product)):
                self._carry_across(product, self._varying_factors(product)[factor])
                self.has_blocks = True
                return True
        return False

    def _cross(self, product: Product) -> None:
        chosen = self._factors_with_units(product) or self._varying_factors(product)
        if len(chosen) == 1:
            self._carry_across(product, chosen[0])

    def _carry_across(self, product: Product, chosen: int) -> None:
        sizes = [self._relations.size(factor) for factor in product.factors]
        factor = product.factors[chosen]
        whole = np.arange(self._relations.size(product.whole))
        part = np.unravel_index(whole, sizes)[chosen]
        if factor in self._bundles:
            self._carry(self._bundles[factor], AxisLink(part, product.whole, whole, product.step))
        self._carry(self._bundles[product.whole], AxisLink(whole, factor, part, product.step))

    def _require_one_factor_each(self) -> None:
        for product in self._products.values():
            if len(self._factors_with_units(product)) != 1:
                raise ObstacleError(product.step, "{} spreads them over several axes")

    def _layouts(self) -> dict[Axis, UnitLayout]:
        layouts: dict[Axis, UnitLayout] = {}
        # In reverse, for a better error: no step led to the first bundle, so it has none to name.
        for bundle in reversed(dict.fromkeys(self._bundles.values())):
            labels = np.where(bundle.labels == NO_UNIT, NO_UNIT, self._numbers[bundle.labels])
            layout = layout_of(labels, self.count)
            if layout is None or self.count == 1:
                raise ObstacleError(bundle.step, "{} treats some of them differently from the others")
            layouts.update(dict.fromkeys(bundle.axes, layout))
        closed = [step for axis, step in self._relations.closed.items() if axis in layouts]
        if closed:
            raise ObstacleError(min(closed), "they meet {}, which has no rule for units on that axis")
        return layouts
