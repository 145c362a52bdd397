"""The laws that a layer under Flax's own transforms equals the plain call, state and gradients included."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from layerseq import paths
from layerseq.arrays import PyTree, is_array_type, is_inexact
from layerseq.testing.comparison import first_difference
from layerseq.testing.interpreter import computed
from layerseq.testing.laws import DoesNotApplyError, summary_of
from layerseq.testing.sites import Site, floats_in
from layerseq.testing.vectors import as_vector

# The keys are names for an error, such as "its output".
Results = dict[str, PyTree]
Transform = Callable[[Callable[..., PyTree]], Callable[..., PyTree]]

_IN_PYTHON = "The likely cause is state or a random draw in Python, or a function that closes over the layer"
_UNTRACEABLE = "The likely cause is Python or NumPy code that needs an array's value, or state in no Variable"


def jit(site: Site) -> str | None:
    """Compiled, it equals the plain call."""
    return _fault_under(nnx.jit, "nnx.jit", site)


def remat(site: Site) -> str | None:
    """Recomputed in the backward pass, it equals the plain call."""
    return _fault_under(nnx.remat, "nnx.remat", site)


def _fault_under(transform: Transform, name: str, site: Site) -> str | None:
    return _fault(
        name, site, lambda: _two_calls(site, transform), lambda: _two_calls(site, lambda call: call)
    )


def _fault(
    transform: str, site: Site, run: Callable[[], Results], plain: Callable[[], Results]
) -> str | None:
    expected = computed(lambda: OrderedDict(plain()))  # JAX would sort the names of a plain dict.
    try:
        actual = computed(lambda: OrderedDict(run()))
    except Exception as error:  # The plain call has worked, so any error of the user's layer breaks the law.
        return f"fails under {transform}: {summary_of(error)}. {_UNTRACEABLE}"
    found = first_difference(actual, expected, site.rtol)
    if found:
        return f"is not the same under {transform}: {found}. {_IN_PYTHON}"
    return None


def _state(site: Site) -> Results:
    return {f"its state '{path}'": variable.get_raw_value() for path, variable in site.variables().items()}


def _two_calls(original: Site, transform: Transform) -> Results:
    """A plain call, and then one that is differentiated, of a copy under `transform`."""
    site = original.copy()
    # A transform takes the modules and the arrays. All else is a setting.
    inputs = {
        name: leaf for name, leaf in site.inputs().items() if paths.is_node(leaf) or hasattr(leaf, "shape")
    }
    layers = [site.layer] if isinstance(site.layer, nnx.Module) else []

    @transform
    def call(layers: list[Any], inputs: dict[str, Any]) -> PyTree:
        layer = layers[0] if layers else site.layer
        return site._replace(layer=layer).with_inputs(inputs).call()

    def weighted(
        layers: list[Any], floats: dict[str, Any], others: dict[str, Any]
    ) -> tuple[jax.Array, PyTree]:
        output = call(layers, floats | others)
        vector = as_vector(output)
        weights = np.random.default_rng(0).normal(size=vector.shape).astype(vector.dtype)
        return vector @ weights, floats_in(output)

    results = {"its output": original.undone(lambda _: call(layers, inputs))}
    floats = {name: jnp.asarray(leaf) for name, leaf in site.float_inputs().items()}
    others = {name: leaf for name, leaf in inputs.items() if name not in floats}
    differentiated = nnx.grad(weighted, argnums=(nnx.DiffState(0, _is_float_parameter), 1), has_aux=True)
    gradients, output = original.undone(lambda _: differentiated(layers, floats, others))
    return results | {"the output of a second call": output} | _state(site) | {"its gradient": gradients}


def _is_float_parameter(path: object, value: object) -> bool:
    return isinstance(value, nnx.Param) and is_inexact(value.get_raw_value())


def stack(site: Site) -> str | None:
    """Two copies with other weights, stacked and scanned, equal the loop over them."""
    if not isinstance(site.layer, nnx.Module) or not site.args:
        raise DoesNotApplyError
    has_modules = any(map(paths.is_node, site.inputs().values()))
    has_settings = not all(is_array_type(type(leaf)) for leaf in jax.tree.leaves(site.args[0]))
    if has_modules or has_settings or _types_of(site.output()) != _types_of(site.args[0]):
        raise DoesNotApplyError

    def step(layer: Any, x: PyTree) -> PyTree:
        return layer(x, *site.args[1:], **site.kwargs)

    def looped(sites: list[Site]) -> PyTree:
        x = site.args[0]
        for each in sites:
            x = step(each.layer, x)
        return x

    def scanned(sites: list[Site]) -> PyTree:
        graph, _ = nnx.split(sites[0].layer)

        def body(x: PyTree, state: nnx.State) -> tuple[PyTree, nnx.State]:
            layer = nnx.merge(graph, state, copy=True)
            return step(layer, x), nnx.state(layer)

        stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *(nnx.state(each.layer) for each in sites))
        x, states = jax.lax.scan(body, site.args[0], stacked, length=len(sites))
        for row, each in enumerate(sites):
            nnx.update(each.layer, jax.tree.map(lambda array, row=row: array[row], states))
        return x

    def results(run: Callable[[list[Site]], PyTree]) -> Results:
        sites = [site.copy(), site.copy()]
        for variable in sites[1].variables().values():
            if _is_float_parameter((), variable):
                variable.set_raw_value(variable.get_raw_value() * 0.5)
        known = _state(sites[0])  # What a layer sows is not a part of the stacked state.
        output = site.undone(lambda _: run(sites))
        states = [_state(each) for each in sites]
        return {"its output": output} | {name: [state[name] for state in states] for name in known}

    return _fault("a scan over stacked copies", site, lambda: results(scanned), lambda: results(looped))


def _types_of(tree: PyTree) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [
        (np.shape(leaf), jnp.result_type(leaf)) if is_array_type(type(leaf)) else None for leaf in leaves
    ]
