"""Finds where NaN or inf first appears: in a layer's output, or on the way back in its gradient."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import Leaf, PyTree, is_inexact
from layerseq.autodiff.structure import Filter, Parameters
from layerseq.compiler import Graph, Loan
from layerseq.containers.tree import Place, tree
from layerseq.errors import UsageError
from layerseq.inspection.observe import require_callable, tap_every_layer
from layerseq.paths import Keywords
from layerseq.upstream.traces import is_tracer, is_tracing


def first_nonfinite(model: nnx.Module, x: PyTree, *inputs: Any, **kwargs: Any) -> str | None:
    """The path of the first layer whose output, or else whose gradient, has NaN or inf. Nothing changes.

    >>> ls.first_nonfinite(ls.Sequential(jnp.negative, jnp.sqrt, jnp.exp), jnp.ones(2))
    '1'
    >>> ls.first_nonfinite(ls.Sequential(jnp.negative, jnp.sqrt, jnp.exp), jnp.zeros(2))  # in the gradient
    '1'

    Of a model that JAX cannot differentiate, such as one with NumPy in it, only the outputs are searched.

    Args:
        model: A callable NNX module.
        x: Its input.
        *inputs: Further positional inputs.
        **kwargs: Keywords for the call.

    Returns:
        The path, which is "" if the fault is in the model's own code; or None if all is finite.

    Raises:
        UsageError: Inside a transform, where there are no values.
    """
    if is_tracing():
        raise UsageError("first_nonfinite needs values. Call it outside jit and other transforms.")
    require_callable(model)
    arguments = (x, *inputs), kwargs
    found = in_forward_pass(_call, model, arguments, forgives=False)
    if found is None:
        try:
            found = in_backward_pass(_call, model, arguments, nnx.Param, by_inputs=True)
        except Exception:
            # The user's code may raise anything. The plain call has worked, so this model has no backward
            # pass, as one with NumPy in it has none.
            return None
    if found is None:
        return None
    return paths.join(found.place.parts) if found.place else ""


def _call(model: Any, arguments: tuple[tuple[Any, ...], Keywords]) -> PyTree:
    args, kwargs = arguments
    return model(*args, **kwargs)


# Calls the model that it is given, with the other argument as its inputs.
ModelCall = Callable[[Any, PyTree], PyTree]
Side = Literal["input", "output"]


def is_finite(tree: PyTree) -> bool:
    """Whether no leaf has NaN or inf.

    A tracer has no value and counts as finite. So a fault inside a layer's own jit or scan is put down to
    that layer.
    """
    return all(map(_is_finite, jax.tree.leaves(tree)))


def _is_finite(leaf: Leaf) -> bool:
    if is_tracer(leaf) or not is_inexact(leaf):
        return True
    if isinstance(leaf, jax.Array):
        return bool(jnp.isfinite(leaf).all())
    return bool(np.isfinite(np.asarray(leaf)).all())  # JAX would narrow a float64, which may then overflow.


class Location(NamedTuple):
    """Where a value is first not finite. Without a place, that is in the code around the model."""

    place: Place | None


def in_forward_pass(use: ModelCall, model: nnx.Module, inputs: PyTree, forgives: bool) -> Location | None:
    """The first layer whose output is not finite. Nothing changes.

    With `forgives`, a layer does not count if a later one makes its output finite again, as a softmax does
    with the -inf of a mask.
    """
    found: list[Place] = []

    def hook(place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> PyTree:
        output = call(*args, **kwargs)
        if not found and not is_finite(output):
            found.append(place)
        elif found and forgives and not is_finite(args) and is_finite(output):
            found.clear()
        return output

    loan = Loan(Graph((model, inputs, use), skip_data=True))
    result = loan.run(lambda: use(tap_every_layer(model, hook).model, inputs))
    if found:
        return Location(found[0])
    if not is_finite(result):
        return Location(None)
    return None


def in_backward_pass(
    use: ModelCall, model: nnx.Module, inputs: PyTree, wrt: Filter, by_inputs: bool
) -> Location | None:
    """The first layer that turns a finite gradient into one that is not. Nothing changes."""
    graph = Graph((model, inputs, use), skip_data=True)
    parameters = Parameters(model, wrt)
    trained = [number for number, is_frozen in enumerate(parameters.frozen()) if not is_frozen]
    variables = [parameters.variables[number] for number in trained]
    events: list[tuple[Place, Side]] = []

    def hook(place: Place, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords) -> PyTree:
        args, kwargs = _probed((args, kwargs), lambda: events.append((place, "input")))
        return _probed(call(*args, **kwargs), lambda: events.append((place, "output")))

    leaves, structure = jax.tree.flatten(inputs, is_leaf=paths.is_node)
    free = {}
    if by_inputs:
        free = {n: leaf for n, leaf in enumerate(leaves) if hasattr(leaf, "shape") and is_inexact(leaf)}

    def weighted(values: list[jax.Array], free: dict[int, jax.Array]) -> jax.Array:
        lent = graph.leaves_with(zip(variables, values, strict=True))
        given = jax.tree.unflatten(structure, [free.get(n, leaf) for n, leaf in enumerate(leaves)])
        return Loan(graph, lent).run(lambda: _weighted_sum(use(tap_every_layer(model, hook).model, given)))

    values = parameters.values()
    gradients, _ = jax.grad(weighted, (0, 1))([values[number] for number in trained], free)
    places = list(tree(model).everything())
    if events:
        place, side = events[0]
        if side == "input":
            return Location(place)
        # The gradient reached the layer already bad, and from no other layer: so from its parent's own code.
        if not place.parts:
            return Location(None)
        return Location(_innermost(places, place.parts[:-1]))
    for number, gradient in reversed(list(zip(trained, gradients, strict=True))):
        if not is_finite(gradient):
            return Location(_innermost(places, parameters.structure.paths[number].split("/")))
    return None


def _innermost(places: Sequence[Place], parts: Sequence[paths.Label]) -> Place:
    """The innermost layer that has this path in it. The places come parents first."""
    path = paths.join(parts) + "/"
    around = [place for place in places if not place.parts or path.startswith(paths.join(place.parts) + "/")]
    return around[-1]


def _weighted_sum(output: PyTree) -> jax.Array:
    """A scalar to differentiate. Its weights are random, since equal ones give a softmax no gradient."""
    total = jnp.zeros(())
    for leaf in filter(is_inexact, jax.tree.leaves(output)):
        weights = np.random.default_rng(0).uniform(0.5, 1.5, np.shape(leaf)).astype(np.float32)
        total += jnp.sum(weights * jnp.real(leaf))
    return total


def _probed(tree: PyTree, on_nonfinite: Callable[[], None]) -> PyTree:
    """The identity, whose backward pass calls `on_nonfinite` if the gradient has NaN or inf."""

    @jax.custom_vjp
    def probe(array: jax.Array) -> jax.Array:
        return array

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        if not is_finite(gradient):
            on_nonfinite()
        return (gradient,)

    probe.defvjp(lambda array: (array, None), backward)
    leaves, structure = jax.tree.flatten(tree, is_leaf=paths.is_node)
    if not any(map(is_tracer, leaves)):
        return tree
    for number, leaf in enumerate(leaves):
        if is_tracer(leaf) and is_inexact(leaf):
            leaves[number] = probe(leaf)
    return jax.tree.unflatten(structure, leaves)
