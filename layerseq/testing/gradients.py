"""Compares one layer's reverse and forward mode with finite differences, in float64 on the CPU.

In float32, the rounding error of a difference would hide a rule that is slightly wrong. Inputs often lie on
a kink, such as relu's at zero, so the main comparison is made at random points nearby.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerseq.arrays import Array
from layerseq.testing import interpreter
from layerseq.testing.derivatives import Traced
from layerseq.testing.sites import NEEDS_VALUES, Site
from layerseq.testing.vectors import Point, Pure, VectorFunction, as_vector, cpu, pull, push

_POINTS = 3
_JITTER = 1e-3
_STEPS = (1e-6, 1e-4, 1e-3, 1e-2)  # The large ones serve layers that round to float32 in a callback.
_FINER_STEPS = (1e-8, 1e-10)  # for a large input to a layer that varies quickly, as a sine does
_LARGE = 10  # Below this size, steps in proportion to an entry are much the same as plain ones.
_TOLERANCE = 1e-6
_MOST_UNCERTAINTY = 5e-3
_ROUNDING = 1e-14
_LEAST_SLOPE = 1e-12  # Below this, a slope is the rounding error of terms that cancel.
_TOLERANCE_AT_THE_INPUT = 1e-3
_TRIALS_OF_LINEARITY = 8

_CAUSES = {
    1: "The likely cause is a custom rule, or a stop_gradient",
    2: "The likely cause is a custom rule that uses a stop_gradient, or a value that JAX cannot follow",
}
_ELSEWHERE = "at other weights than its present ones"
_AT_INPUT = "The likely cause is a `where`, `abs` or `maximum` that changes its branch exactly here"


class NoDerivativeError(Exception):
    """JAX could not take a derivative. Its cause says why."""


class _Derivatives(NamedTuple):
    """A function of float64 arrays, with its two modes."""

    value: VectorFunction
    reverse: Callable[[Point, Array], list[jax.Array]]
    forward: Callable[[Point, Point], jax.Array] | None  # None where there is only a rule for reverse mode
    rtol: float = _TOLERANCE


def fault_of(site: Site, order: int, checked: Collection[int] = ()) -> str | None:
    """What is wrong with the derivatives of this order, or None.

    The parameters with the ids in `checked` have passed in a layer further in, and are taken together.
    """
    with _on_cpu_in_float64():
        function = Pure(site, np.float64)
        derivatives = _derivatives(site, function, order)._replace(rtol=site.rtol or _TOLERANCE)
        origin = [np.asarray(value) for value in function.origin]
        names = list(function.names)
        first_parameter = len(names) - len(function.parameters)
        for position, variable in enumerate(function.parameters.values(), first_parameter):
            if id(variable) in checked:
                names[position] = "its layers' parameters"
        random = np.random.default_rng(0)
        kind = "derivative" if order == 1 else "second derivative"
        for name in dict.fromkeys(names):
            chosen = [other == name for other in names]
            fault = _fault_nearby(derivatives, origin, chosen, random, is_relative=False)
            if not fault and any(_sizes(value).max(initial=0) > _LARGE for value in compress(origin, chosen)):
                fault = _fault_nearby(derivatives, origin, chosen, random, is_relative=True)
            if fault:
                return f"has a wrong {kind} by {name}: {fault}. {_CAUSES[order]}"
            if order == 1:
                fault = _fault_at(derivatives, origin, chosen, random)
            if fault:
                return f"is smooth at this input, but has a wrong {kind} by {name}: {fault}. {_AT_INPUT}"
        others = [
            *origin[:first_parameter],
            *(_other_weights(each, random) for each in origin[first_parameter:]),
        ]
        if function.parameters and _has_fault_at(derivatives, others, random):
            for name in dict.fromkeys(names):
                chosen = [other == name for other in names]
                if fault := _fault_nearby(derivatives, others, chosen, random, is_relative=False):
                    return f"has a wrong {kind} by {name} {_ELSEWHERE}: {fault}. {_CAUSES[order]}"
    return None


def _other_weights(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A rule that lacks a factor is right while that is 1, as it is at first. Each entry keeps its sign."""
    return np.asarray(np.where(weights == 0, 0.1, weights) * random.uniform(0.6, 0.9, weights.shape))


def _has_fault_at(derivatives: _Derivatives, point: list[np.ndarray], random: np.random.Generator) -> bool:
    """By all arrays together. A point outside the layer's domain shows nothing."""
    if not np.isfinite(derivatives.value(point)).all():
        return False
    return _fault_nearby(derivatives, point, [True] * len(point), random, is_relative=False) is not None


@contextlib.contextmanager
def _on_cpu_in_float64() -> Iterator[None]:
    """A TPU has no float64, and most GPUs are slow in it."""
    with (
        jax.default_device(cpu()),
        jax.enable_x64(True),
        np.errstate(all="ignore"),
    ):
        yield


def _derivatives(site: Site, function: Pure, order: int) -> _Derivatives:
    try:
        try:
            return _modes(function, order, is_traced=True)
        except NEEDS_VALUES:
            return _modes(function, order, is_traced=False)
    except Exception:  # The user's code may refuse float64 with any error, as a float32 scan carry does.
        pass
    try:
        with jax.enable_x64(False):
            narrow = Pure(site, np.float32)
        return _modes(narrow, order, is_traced=True)
    except Exception as error:  # The user's code again. The check reports the error as the layer's fault.
        raise NoDerivativeError from error


def _modes(pure: Pure, order: int, is_traced: bool) -> _Derivatives:
    """The function to check is the layer at the first order, and a gradient of it at the second."""
    origin = pure.origin

    def finite_part(point: Point) -> jax.Array:
        output = pure(point)
        return jnp.where(jnp.isinf(output), 0, output)  # A layer may mask with -inf.

    def gradient(point: Point) -> jax.Array:
        def weighted(point: Point) -> jax.Array:
            output = finite_part(point)
            return output @ np.random.default_rng(1).normal(size=output.shape).astype(output.dtype)

        return as_vector(jax.grad(weighted)(list(point)))

    function = finite_part if order == 1 else gradient
    value = Traced(function, origin, widens=True) if is_traced else function

    def derived(transform: Callable[..., Any], argument: object) -> Callable[..., Any]:
        if isinstance(value, Traced):
            return value.derived(transform, argument)
        transform(function, origin, argument)  # So that it fails now, if it does.
        return functools.partial(transform, function)

    wide = [interpreter.with_floats(array, np.float64) for array in origin]
    reverse = derived(pull, np.zeros(value(wide).shape, jnp.finfo(origin[0].dtype).dtype))
    try:
        forward = derived(push, origin)
        forward(wide, wide)  # JAX refuses a custom_vjp only when the operation runs.
    except (TypeError, NotImplementedError):  # Reverse mode has worked, so this is a rule for it alone.
        return _Derivatives(value, reverse, None)
    return _Derivatives(value, reverse, forward)


def _noise(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    noise = random.normal(size=value.shape)
    if np.iscomplexobj(value):
        return np.asarray(noise + 1j * random.normal(size=value.shape))
    return np.asarray(noise)


def _direction(point: Point, chosen: list[bool], random: np.random.Generator) -> list[np.ndarray]:
    pairs = zip(point, chosen, strict=True)
    return [np.asarray(_noise(np.asarray(value), random) * is_chosen) for value, is_chosen in pairs]


def _moved(point: Point, direction: Point, step: float) -> list[np.ndarray]:
    return [np.asarray(value + step * change) for value, change in zip(point, direction, strict=True)]


def _sizes(value: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(value), np.maximum(1, np.abs(value)), 0)


def _jittered(origin: list[np.ndarray], is_upwards: bool, random: np.random.Generator) -> list[np.ndarray]:
    """A point off the exact kinks of relu and the like. Upwards, it stays in the domain of a root."""
    changes = []
    for value in origin:
        noise = _noise(value, random)
        changes.append(_sizes(value) * (np.abs(noise) if is_upwards else noise))
    return _moved(origin, changes, _JITTER)


class _Slope(NamedTuple):
    """A central difference, and how far it can be trusted."""

    vector: np.ndarray
    uncertainty: float  # how much it changes with twice the step
    rounding: float

    @property
    def size(self) -> float:
        return float(np.linalg.norm(self.vector))


def _slope(function: VectorFunction, point: Point, direction: Point, step: float) -> _Slope:
    def value(step: float) -> np.ndarray:
        return np.asarray(function(_moved(point, direction, step)))

    above = value(step / 2)
    fine = (above - value(-step / 2)) / step
    coarse = (value(step) - value(-step)) / (2 * step)
    rounding = 2 * _ROUNDING * float(np.linalg.norm(above)) / step + _LEAST_SLOPE
    return _Slope(fine, float(np.linalg.norm(fine - coarse)), rounding)


class _Autodiff:
    """The derivative along one direction, as reverse mode and forward mode give it."""

    def __init__(
        self, derivatives: _Derivatives, point: Point, direction: Point, random: np.random.Generator
    ):
        self._weights = random.normal(size=derivatives.value(point).shape)
        pairs = zip(derivatives.reverse(point, self._weights), direction, strict=True)
        self._reverse = sum(float(np.sum(np.asarray(gradient) * change).real) for gradient, change in pairs)
        self._forward = None
        if derivatives.forward is not None:
            self._forward = np.asarray(derivatives.forward(point, direction))

    def against(self, slope: _Slope, allowed: float) -> str | None:
        """How it differs from a slope by more than `allowed`, or None."""
        expected = float(self._weights @ slope.vector)
        truth = f"but finite differences give {expected:.6g}"
        if not abs(self._reverse - expected) <= allowed:
            return f"reverse mode gives {self._reverse:.6g}, {truth}"
        if self._forward is not None and not np.linalg.norm(self._forward - slope.vector) <= allowed:
            return f"forward mode gives {self._weights @ self._forward:.6g}, {truth}"
        return None


def _fault_nearby(
    derivatives: _Derivatives,
    origin: list[np.ndarray],
    chosen: list[bool],
    random: np.random.Generator,
    is_relative: bool,
) -> str | None:
    """None if some step confirms the derivative at some point. Any one of them may straddle a kink.

    With `is_relative`, each entry's step suits its size. The effect of a plain step may be lost in rounding.
    """
    faults = []
    for attempt in range(_POINTS):
        point = _jittered(origin, attempt == _POINTS - 1, random)
        direction = _direction(point, chosen, random)
        if is_relative:
            direction = [_sizes(value) * change for value, change in zip(origin, direction, strict=True)]
        autodiff = _Autodiff(derivatives, point, direction, random)
        for step in _STEPS + _FINER_STEPS * is_relative:
            slope = _slope(derivatives.value, point, direction, step)
            if step in _FINER_STEPS and slope.rounding > _MOST_UNCERTAINTY * slope.size:
                break  # It would confirm anything.
            uncertainty = min(slope.uncertainty, _MOST_UNCERTAINTY * slope.size)
            fault = autodiff.against(slope, derivatives.rtol * slope.size + 4 * uncertainty + slope.rounding)
            if fault is None:
                return None
            faults.append(fault)
    return faults[0]


def _fault_at(
    derivatives: _Derivatives, origin: list[np.ndarray], chosen: list[bool], random: np.random.Generator
) -> str | None:
    """None unless the layer is smooth at the point itself, and autodiff gives another slope."""
    function, step = derivatives.value, _STEPS[0]
    direction = _direction(origin, chosen, random)
    slope = _slope(function, origin, direction, step)
    above, at, below = (np.asarray(function(_moved(origin, direction, h))) for h in (step, 0, -step))
    kink = float(np.linalg.norm(above - 2 * at + below)) / step
    allowed = max(_TOLERANCE_AT_THE_INPUT, derivatives.rtol) * slope.size + 10 * (
        kink + slope.uncertainty + slope.rounding
    )
    is_measured = slope.size > 0 and kink + slope.uncertainty <= _TOLERANCE_AT_THE_INPUT * slope.size
    if not is_measured:
        return None
    fault = _Autodiff(derivatives, origin, direction, random).against(slope, allowed)
    if fault is None:
        return None
    # A median of ties has no kink along any line, and yet no derivative: its slopes do not add up.
    for _ in range(_TRIALS_OF_LINEARITY):
        other = _direction(origin, chosen, random)
        alone = _slope(function, origin, other, step).vector
        both = _slope(function, origin, _moved(direction, other, 1), step).vector
        if not np.linalg.norm(both - alone - slope.vector) <= allowed:
            return None
    return fault
