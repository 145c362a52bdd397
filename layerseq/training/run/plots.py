"""Draws a history: a panel of curves for each metric, and one of colours for each statistic of the layers."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from layerseq.errors import UsageError
from layerseq.training.step.stats import split_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WINDOWS = 100  # of a long curve
_FEWEST_IN_WINDOW = 4
_MOST_COLUMNS = 200  # of a panel of colours
_MOST_LABELS = 20


class Curve(NamedTuple):
    """The values of one metric, each with the number of steps before it."""

    steps: np.ndarray
    values: np.ndarray


def figure_of(curves: Mapping[str, Curve]) -> "Figure":
    """The panels for these metrics."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise UsageError("history.plot needs Matplotlib: pip install matplotlib.") from error
    names: dict[str, None] = {}
    statistics: dict[str, dict[str, Curve]] = {}
    for name, curve in curves.items():
        parts = split_name(name)
        if parts is None:
            names[name.removeprefix("val_")] = None
        else:
            statistic, layer = parts
            statistics.setdefault(statistic, {})[layer] = curve
    count = len(names) + len(statistics)
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    size = (5.5 if statistics else 4.5) * columns, 3.5 * rows
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    panels = iter(grid.flat)
    for name in names:
        _draw_curves(next(panels), name, curves.get(name), curves.get(f"val_{name}"))
    for statistic, layers in statistics.items():
        _draw_layers(next(panels), statistic, layers)
    for axes in panels:
        axes.remove()
    return figure


def _draw_curves(axes: "Axes", name: str, training: Curve | None, validation: Curve | None) -> None:
    if training is not None:
        _draw_training(axes, *training)
    if validation is not None:
        axes.plot(*validation, ".-", color="C1", label="validation")
    shown = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
    if name == "loss" and len(shown) and shown.min() > 0 and shown.max() > 20 * shown.min():
        axes.set_yscale("log")
    axes.set_xlabel("step")
    axes.set_ylabel(name, parse_math=False)
    axes.legend()


def _draw_training(axes: "Axes", steps: np.ndarray, values: np.ndarray) -> None:
    is_finite = np.isfinite(values)
    steps, values = steps[is_finite], values[is_finite]
    window = len(values) // _WINDOWS
    if window >= _FEWEST_IN_WINDOW:
        axes.plot(steps, values, color="C0", alpha=0.2, linewidth=0.5)
        steps, values = _window_means(steps, window), _window_means(values, window)
    axes.plot(steps, values, color="C0", marker="." if len(values) == 1 else "", label="training")


def _window_means(values: np.ndarray, window: int) -> np.ndarray:
    return values[: len(values) // window * window].reshape(-1, window).mean(1)


def _draw_layers(axes: "Axes", statistic: str, layers: Mapping[str, Curve]) -> None:
    """A row for each layer, from the first down. It is blank where the value is zero or missing."""
    from matplotlib.colors import LogNorm

    last = max(1, *(curve.steps.max(initial=0) for curve in layers.values()))
    columns = max(1, min(_MOST_COLUMNS, max(len(curve.steps) for curve in layers.values())))
    means = np.ma.masked_invalid([_column_means(curve, columns, last) for curve in layers.values()])
    means = np.ma.masked_less_equal(means, 0)
    scale = LogNorm() if means.count() else LogNorm(1, 10)
    extent = 0, last, len(layers) - 0.5, -0.5
    image = axes.imshow(means, norm=scale, aspect="auto", interpolation="nearest", extent=extent)
    axes.figure.colorbar(image, ax=axes)
    labelled = list(enumerate(layers))[:: math.ceil(len(layers) / _MOST_LABELS)]
    axes.set_yticks(*zip(*labelled, strict=True), parse_math=False, fontsize="small")
    axes.set_xlabel("step")
    axes.set_title(statistic, parse_math=False)


def _column_means(curve: Curve, columns: int, last: int) -> np.ndarray:
    is_finite = np.isfinite(curve.values)
    column = np.maximum(curve.steps[is_finite] - 1, 0).astype(int) * columns // last
    counts = np.bincount(column, minlength=columns)
    return np.bincount(column, curve.values[is_finite], columns) / np.where(counts, counts, np.nan)
