"""`check_gradients`: reverse mode and forward mode against finite differences, layer by layer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, is_inexact
from layerseq.containers.tree import Place, tree
from layerseq.graph.graph import Graph
from layerseq.inspection.observe import Observation, observe
from layerseq.upstream.traces import is_tracer

_POINTS = 3
_JITTER = 1e-3
_STEPS = (1e-6, 1e-4, 1e-3, 1e-2)  # The large ones serve layers that round to float32 inside.
_TOLERANCE = 1e-6
_MOST_UNCERTAINTY = 5e-3
_ROUNDING = 1e-14


def check_gradients(model: nnx.Module, x: PyTree, **kwargs: Any) -> None:
    """Raises an `AssertionError` that names the first layer whose derivatives are wrong.

    >>> testing.check_gradients(ls.mlp([2, 4, 1], rngs=nnx.Rngs(0), dropout=0.5), jnp.ones((3, 2)))

    Each layer of a float64 copy is checked near the input that `model(x, **kwargs)` gives it, with its random
    masks held fixed. A layer with only a `custom_vjp` rule is checked in reverse mode alone. A gradient that
    is wrong on purpose, as behind `stop_gradient`, fails too.

    Args:
        model: A callable NNX module. It is left as it was.
        x: Its input.
        **kwargs: Keywords for the call.
    """
    with jax.enable_x64(True):
        graph = Graph((model, (x,), kwargs))
        leaves = [_widened(leaf) for leaf in graph.leaves]
        pristine, watched = (graph.copy(leaves) for _ in range(2))
        for node in [node for _, node in paths.walk((pristine, watched))]:
            if isinstance(node, nnx.Module) and vars(node).get("dtype") is not None:
                vars(node)["dtype"] = _widened(jnp.zeros((), vars(node)["dtype"])).dtype
        calls: dict[paths.Parts, Observation] = {}
        observe(lambda call: calls.update({call.parts: calls.get(call.parts, call)}), *watched)
        places = {place.parts: place for place in tree(pristine[0]).everything()}
        random, checked = np.random.default_rng(0), False
        for parts, call in calls.items():  # Innermost first, so that the blame falls on the cause.
            if not any(map(is_tracer, jax.tree.leaves((call.args, call.kwargs, call.output)))):
                checked |= _check_layer(places[parts], call, calls, random)
    if not checked and len(calls) > 1:
        raise AssertionError("there is nothing to check: no layer maps floats or parameters to floats.")


def _widened(leaf: Leaf) -> Any:
    return jnp.asarray(leaf, complex if jnp.iscomplexobj(leaf) else float) if is_inexact(leaf) else leaf


def _check_layer(
    place: Place, call: Observation, calls: dict[paths.Parts, Observation], random: np.random.Generator
) -> bool:
    """Checks the derivatives by the inputs and by the layer's own parameters; False if there are none."""
    graph = Graph((place.layer, call.args, call.kwargs))
    starts = dict(zip(map(id, graph.nodes), graph.starts, strict=False))
    done = {
        id(node)
        for child in place.children
        if child.parts in calls and not any(map(is_tracer, jax.tree.leaves(calls[child.parts].output)))
        for _, node in paths.walk(child.layer)
    }
    parameters = {
        starts[id(node)]: (
            f"its parameter '{paths.join(parts)}'" if id(node) not in done else "its layers' parameters"
        )
        for parts, node in paths.walk(place.layer)
        if isinstance(node, nnx.Param) and is_inexact(node.get_raw_value())
    }
    inputs = {index: "its input" for index in range(graph.starts[0]) if is_inexact(graph.leaves[index])}
    subjects = inputs | parameters
    if not subjects or not any(map(is_inexact, jax.tree.leaves(call.output))):
        return False

    def function(values: Sequence[Leaf]) -> jax.Array:
        replaced = dict(zip(subjects, values, strict=True))
        layer, args, kwargs = graph.copy([replaced.get(i, v) for i, v in enumerate(graph.leaves)])
        floats = [jnp.ravel(leaf) for leaf in jax.tree.leaves(layer(*args, **kwargs)) if is_inexact(leaf)]
        halves = [half for v in floats for half in ((v.real, v.imag) if jnp.iscomplexobj(v) else (v,))]
        return jnp.concatenate([half.astype(float) for half in halves])

    origin = [np.asarray(_widened(graph.leaves[index])) for index in subjects]
    if not np.isfinite(function(origin)).all() and all(np.isfinite(value).all() for value in origin):
        _blame(place, "gives an output that is not finite, so it has no derivative here")
    pending: dict[str, str] = dict.fromkeys(subjects.values(), "")
    for attempt in range(_POINTS):
        # Away from the exact kinks of relu and the like; upwards at last, to stay in the domain of a root.
        noise = [_noise(value, random) for value in origin]
        point = [
            v + _JITTER * (n if attempt < _POINTS - 1 else np.abs(n))
            for v, n in zip(origin, noise, strict=True)
        ]
        output, pullback = jax.vjp(function, point)
        weights = random.normal(size=output.shape)
        (gradient,) = pullback(weights)
        for subject in list(pending):
            direction = [
                _noise(v, random) * (s == subject) for v, s in zip(point, subjects.values(), strict=True)
            ]
            if fault := _compare(function, point, direction, weights, gradient):
                pending[subject] = fault
            else:
                del pending[subject]
        if not pending:
            return True
    subject, fault = next(iter(pending.items()))
    _blame(place, f"has a wrong derivative by {subject}: {fault}")
    return True


def _blame(place: Place, problem: str) -> None:
    name = paths.name_of(place.layer)
    who = f"layer '{paths.join(place.parts)}' ({name})" if place.parts else f"the model ({name})"
    raise AssertionError(f"{who} {problem}.")


def _noise(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    real = random.normal(size=value.shape)
    return np.asarray(real + 1j * random.normal(size=value.shape) if np.iscomplexobj(value) else real)


def _compare(
    function: Callable[..., Any],
    point: list[np.ndarray],
    direction: list[np.ndarray],
    weights: np.ndarray,
    gradient: list[jax.Array],
) -> str | None:
    """What is wrong with the derivative along `direction`, or None if some step size confirms it."""
    reverse = sum(float(np.sum(np.asarray(g) * d).real) for g, d in zip(gradient, direction, strict=True))
    try:
        forward = np.asarray(jax.jvp(function, (point,), (direction,))[1])
    except (TypeError, NotImplementedError):  # Reverse mode has worked, so this is a rule for it alone.
        forward = None

    def slope(step: float) -> tuple[np.ndarray, float]:
        a, b = (
            np.asarray(function([p + h * d for p, d in zip(point, direction, strict=True)]))
            for h in (step, -step)
        )
        return (a - b) / (2 * step), _ROUNDING * float(np.linalg.norm(a)) / step

    faults = []
    for step in _STEPS:
        with np.errstate(all="ignore"):
            (coarse, _), (fine, rounding) = slope(step), slope(step / 2)
            scale, uncertainty = np.linalg.norm(fine), np.linalg.norm(fine - coarse)
            allowed = _TOLERANCE * scale + 4 * min(uncertainty, _MOST_UNCERTAINTY * scale) + rounding
            expected = float(weights @ fine)
            if not abs(reverse - expected) <= allowed:
                faults.append(f"reverse mode gives {reverse:.6g}, but finite differences give {expected:.6g}")
            elif forward is not None and not np.linalg.norm(forward - fine) <= allowed:
                faults.append(
                    f"forward mode gives {weights @ forward:.6g}, but finite differences give {expected:.6g}"
                )
            else:
                return None
    return faults[0]
